// The review page: queue navigation, the current item, keyboard shortcuts and the undo stack.

import { fetchJson } from "./api.js";
import { renderEmptyState, renderError, setChildren, h, isTyping, renderLoading, renderPicture } from "./dom.js";
import { requireObserver } from "./observer.js";
import { openDialog, showErrorToast } from "./overlays.js";
import { createItemView } from "./review-item.js";
import { SHORTCUT_HELP, QUEUES } from "./review-queues.js";
import { getTileUrl } from "./review-tiles.js";
import { formatNumber, formatProbability, words } from "./words.js";

const PREVIEW_COUNT = 6;
const MAX_SKIPPED = 5000;
const callReviewApi = (route, body) => fetchJson(`/api/review${route}`, body);

const [nav, header, itemContainer, previewStrip] = [
  h("nav.queues", { "aria-label": "Queues" }),
  h("header.head"),
  h("div"),
  h(".ahead"),
];
const statusLine = h("p.last.clip", { role: "status" });
const main = h("section.work", header, itemContainer, previewStrip);
setChildren(document.getElementById("page"), h(".review", nav, main));

let summary = null;
let position = { name: null, offset: 0 };
let page = null;
let itemKeys = {};
let isBusy = false;
let loadCount = 0;
let skipped = []; // [crop id, excluded species or null], oldest first.
const undoStack = []; // Each saved action, with the page state to restore.

const session = {
  getParts: () => summary.parts,
  showNext: () => showPosition(position),
  refreshCounts: async () => {
    summary = await callReviewApi("");
    updateNav();
  },

  /** Run `task` unless another is running, so that a repeated key press cannot decide an item not yet displayed. */
  async runExclusive(task) {
    if (isBusy) return;
    main.setAttribute("aria-busy", (isBusy = true));
    try {
      await task();
    } catch (error) {
      showErrorToast(error);
    } finally {
      main.setAttribute("aria-busy", (isBusy = false));
    }
  },

  async save(route, body, message) {
    if (!(await requireObserver())) throw new Error("Nothing was saved. Each decision is recorded with your name.");
    const { action } = await callReviewApi(`/${route}`, body);
    undoStack.push({ action, message, position, skipped });
    updateHeader(`✓ ${message}`);
  },

  skipTiles(tiles, getExcludedSpecies) {
    if (position.name === "lookalikes")
      skipped = [...skipped, ...tiles.map((tile) => [tile.crop_id, getExcludedSpecies(tile)])].slice(-MAX_SKIPPED);
  },
};

async function undoLastAction() {
  const last = undoStack.at(-1);
  if (!last) return;
  await callReviewApi("/undo", { action: last.action });
  undoStack.pop();
  skipped = last.skipped;
  updateHeader(`Undone: ${last.message}`);
  await showPosition(last.position);
}

async function moveBy(delta) {
  if (!page?.items.length) return;
  if (position.name === "lookalikes") {
    const { tiles } = page.items[0];
    if (tiles.every((tile) => skipped.some(([id]) => id === tile.crop_id))) skipped = []; // Every crop was skipped: start over.
    if (delta > 0) session.skipTiles(tiles, () => null);
    return showPosition(position);
  }
  await showPosition({ ...position, offset: (position.offset + delta + page.total) % page.total });
}

function groupExcludedSpecies() {
  const byCrop = Object.fromEntries(skipped.map(([id]) => [id, []]));
  for (const [id, species] of skipped) if (species) byCrop[id].push(species);
  return byCrop;
}

function findFirstQueue() {
  const order = summary.has_candidates ? Object.keys(QUEUES) : ["lookalikes", ...Object.keys(QUEUES)];
  return order.find((name) => QUEUES[name] && summary.counts[name]);
}

async function showPosition({ name, offset }) {
  const loadId = ++loadCount;
  itemKeys = {};
  try {
    if (!Object.hasOwn(QUEUES, name)) {
      await session.refreshCounts();
      name = findFirstQueue() ?? words.queues[0];
    }
    if (name !== position.name) setChildren(itemContainer, h(".card", renderLoading()));
    const pageRequest =
      name === "lookalikes"
        ? callReviewApi("/grid", { passed: groupExcludedSpecies() })
        : callReviewApi(`/queues/${name}?offset=${offset}&limit=${PREVIEW_COUNT + 1}`);
    const responses = await Promise.all([pageRequest, callReviewApi("")]);
    if (loadId !== loadCount) return;
    [page, summary] = responses;
    position = { name, offset: page.offset };
    history.replaceState(null, "", `#${name}`);
    updatePage();
  } catch (error) {
    setChildren(
      itemContainer,
      h(
        ".card",
        renderError(error, () => showPosition({ name, offset })),
      ),
    );
    setChildren(previewStrip);
  }
}

function updatePage() {
  const [item, ...upcomingItems] = page.items;
  const view =
    item &&
    (QUEUES[position.name].createView ?? createItemView)(
      item,
      { ...QUEUES[position.name], name: position.name },
      session,
    );
  itemKeys = view?.keys ?? {};
  updateNav();
  updateHeader();
  setChildren(itemContainer, view?.element ?? h(".card", renderDoneState()));
  const renderPreview = ({ tiles, unknown, candidates: [best] }, index) =>
    h(
      "button.coming",
      {
        "aria-label": `Go to number ${position.offset + index + 2}`,
        onclick: () => session.runExclusive(() => moveBy(index + 1)),
      },
      renderPicture(getTileUrl(tiles[0], 160)),
      h(
        "span",
        h("span.clip", unknown ? "Unfamiliar" : best.species),
        !unknown && h("span.muted.number", formatCertainty(tiles, best)),
      ),
    );
  const formatCertainty = (tiles, best) =>
    tiles.every((tile) => tile.suggestion === best.species) ? formatProbability(best.probability) : "mixed";
  setChildren(
    previewStrip,
    upcomingItems.length > 0 &&
      upcomingItems.every((entry) => entry.candidates.length) && [
        h("span.eyebrow", "Next"),
        h(".strip", upcomingItems.map(renderPreview)),
      ],
  );
  scrollTo(0, 0);
}

function renderDoneState() {
  const next = findFirstQueue();
  if (next && next !== position.name)
    return renderEmptyState(
      "All done here",
      QUEUES[position.name].doneMessage,
      h("a.button.primary", { href: `#${next}` }, `Go to ${QUEUES[next].title}`),
    );
  return renderEmptyState(
    "Nothing is waiting",
    `New ${words.visits} appear here after \`vsfg run FOLDER\`, which also learns from your decisions.`,
  );
}

function updateNav() {
  const renderLink = ([name, { title }]) =>
    h(
      summary.counts[name] ? "a" : "a.idle",
      { href: `#${name}`, "aria-current": name === position.name && "true" },
      h("span.clip", title),
      h("span.count.number", summary.counts[name] ? formatNumber(summary.counts[name]) : "✓"),
    );
  const visibleQueues = Object.entries(QUEUES).filter(
    ([name, queue]) => !queue.hideWhenEmpty || summary.counts[name] || name === position.name,
  );
  const groups = [...new Set(visibleQueues.map(([, { group }]) => group))];
  setChildren(
    nav,
    groups.map((group) => [
      h("span.eyebrow", group),
      visibleQueues.filter(([, queue]) => queue.group === group).map(renderLink),
    ]),
  );
  nav.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

function updateHeader(message) {
  const { title, help } = QUEUES[position.name];
  if (message) statusLine.textContent = message;
  const isGrid = position.name === "lookalikes";
  const renderButton = (label, run, isEnabled, attributes) =>
    h("button.button", { disabled: !isEnabled, onclick: () => session.runExclusive(run), ...attributes }, label);
  const pager = page.items.length > 0 && [
    !isGrid && renderButton("‹", () => moveBy(-1), page.total > 1, { "aria-label": "Back", title: "Back (B)" }),
    h(
      "span.muted.small.number.position",
      isGrid
        ? `${formatNumber(page.total)} to name`
        : `${formatNumber(position.offset + 1)} of ${formatNumber(page.total)}`,
    ),
    renderButton(isGrid ? "Skip" : "›", () => moveBy(1), page.total > 1, { "aria-label": "Skip", title: "Skip (S)" }),
  ];
  const tools = h(
    ".tools",
    pager,
    renderButton("Undo", undoLastAction, undoStack.length, { title: "Undo (Z)" }),
    h("button.button.quiet.keys", { onclick: showShortcutHelp }, "Keys"),
  );
  setChildren(header, h("h1", title), statusLine, tools, h("p.muted.help", help));
}

const showShortcutHelp = () =>
  openDialog(
    "Keys",
    h(
      "dl.keylist",
      SHORTCUT_HELP.map(([key, description]) => [h("dt", h("kbd", key)), h("dd", description)]),
    ),
  );

const PAGE_KEYS = {
  z: () => session.runExclusive(undoLastAction),
  s: () => session.runExclusive(() => moveBy(1)),
  b: () => session.runExclusive(() => moveBy(-1)),
  "?": showShortcutHelp,
};

document.addEventListener("keydown", (event) => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isHandledByTarget = ["Enter", " "].includes(key) && event.target.closest?.("a, button:not(.pick)");
  const hasModifier = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  const run = PAGE_KEYS[key] ?? itemKeys[key];
  if (!run || isHandledByTarget || hasModifier || isTyping(event) || document.querySelector("dialog")) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("Arrow")) run();
});
// Blur a clicked button, so that Enter and Space remain page shortcuts.
main.addEventListener("click", ({ detail, target }) => detail && target.closest("button:not(.pick)")?.blur());
addEventListener("hashchange", () => showPosition({ name: location.hash.slice(1), offset: 0 }));

setChildren(itemContainer, h(".card", renderLoading()));
await showPosition({ name: location.hash.slice(1), offset: 0 });
callReviewApi("/refresh", {}).catch(showErrorToast);

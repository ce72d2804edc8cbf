// The view of one queue item: its tiles, its candidates and its command bar.

import { getCropUrl } from "./api.js";
import { setChildren, h, renderMeter, renderPicture } from "./dom.js";
import { openDialog } from "./overlays.js";
import { createDetailFields, openFrameEditor } from "./review-frame.js";
import { promptForName, formatLabel } from "./review-names.js";
import { toTarget, createTileGrid } from "./review-tiles.js";
import {
  capitalize,
  formatCount,
  formatNumber,
  formatPercent,
  formatProbability,
  formatLocalTime,
  words,
} from "./words.js";

export const renderKeyCap = (key) => h("kbd", { "aria-hidden": "true" }, key === "Enter" ? "↵" : key.toUpperCase());

/** Return {element, keys}. `session`, from review.js, saves decisions and advances the queue. */
export function createItemView(item, queue, session) {
  const grid = createTileGrid(item.tiles, {
    selectable: !queue.isSelectionFixed,
    isSelected: (tile) => queue.isSelected?.(tile, item) ?? true,
    getCaption: (tile) => queue.getCaption?.(tile, item),
    onChange: updateBar,
    onCorrect: (tile) => session.runExclusive(() => relabelTile(tile)),
    onOpen: (tile) => session.runExclusive(() => editFrame(tile)),
  });
  const formatTileCount = (count) => formatCount(count, item.tiles[0].crop_id ? "crop" : "frame");
  const getTargets = () => [
    ...grid.getSelected(),
    ...(grid.getSelected().length === item.tiles.length ? item.others : []),
  ];
  const buildLabelRequest = (tiles, getName) => ({
    targets: tiles.map((tile) => ({ ...toTarget(tile), species: getName(tile) })),
    queue: queue.name,
  });
  const formatSaveMessage = (name, count) =>
    name ? `${formatLabel(name)}: ${formatTileCount(count)}` : `Kept ${formatTileCount(count)}`;

  async function saveAndAdvance(route, body, message, getExcludedSpecies = () => null) {
    await session.save(route, body, message);
    session.skipTiles(grid.getDeselected(), getExcludedSpecies);
    await session.showNext();
  }

  const labelSelection = (species, isNew = false) =>
    saveAndAdvance(
      "label",
      { ...buildLabelRequest(getTargets(), () => species), new_name: isNew },
      formatSaveMessage(species, getTargets().length),
      () => species,
    );

  async function relabelTile(tile) {
    const selection = await promptForName("Name this one");
    if (!selection) return;
    await session.save(
      "label",
      { ...buildLabelRequest([tile], () => selection.species), new_name: selection.isNew },
      formatSaveMessage(selection.species, 1),
    );
    grid.markDecided(tile, selection.species);
    await (grid.getSelected().length + grid.getDeselected().length ? session.refreshCounts() : session.showNext());
  }

  async function editFrame(tile) {
    let hasChanged = false;
    const save = async (body, message) => {
      await session.save("label", { ...body, queue: body.targets[0].species ? queue.name : null }, message);
      hasChanged = true;
    };
    await openFrameEditor(tile, { parts: session.getParts(), name: queue.name === "boxless" && item.names[0], save });
    if (hasChanged) await session.showNext();
  }

  async function editDetails() {
    const details = createDetailFields();
    let isSubmitted = false;
    const form = h(
      "form.stack",
      { method: "dialog", onsubmit: () => (isSubmitted = true) },
      details.element,
      h("button.button.primary", "Save"),
    );
    const dialog = openDialog(`Details of ${formatTileCount(getTargets().length)}`, form);
    form.querySelector("input").focus();
    await new Promise((resolve) => dialog.addEventListener("close", resolve));
    if (isSubmitted)
      await session.save(
        "label",
        { targets: getTargets().map(toTarget), ...details.getChanges() },
        `Details saved for ${formatTileCount(getTargets().length)}`,
      );
  }

  const submitSpelling = (means) =>
    saveAndAdvance("spelling", { written: item.names[0], means }, `${item.names[0]} means ${means}`);
  const [first, second] = item.tiles.map(toTarget);
  const commands = queue.getCommands(item, {
    labelSelection,
    editDetails,
    submitSpelling,
    editFrame: () => editFrame(grid.getCurrent()),
    promptForLabel: () =>
      promptForName(`Name ${formatTileCount(getTargets().length)}`).then(
        (selection) => selection && labelSelection(selection.species, selection.isNew),
      ),
    promptForSpelling: () =>
      promptForName(`${item.names[0]} means`).then((selection) => selection && submitSpelling(selection.species)),
    confirmSuggestions: () =>
      saveAndAdvance(
        "label",
        buildLabelRequest(getTargets(), (tile) => tile.suggestion),
        `Confirmed ${formatTileCount(getTargets().length)}`,
        (tile) => tile.suggestion,
      ),
    markChecked: (message) =>
      saveAndAdvance("check", { queue: queue.name, targets: grid.getSelected().map(toTarget) }, message),
    submitPair: (isSame) =>
      saveAndAdvance("pair", { first, second, same: isSame }, isSame ? "The same picture" : "Different pictures"),
  });
  const isEnabled = (command) =>
    grid.getSelected().length > 0 && !(command.requiresFullSelection && grid.getDeselected().length);
  const createHandler = (command) => () =>
    isEnabled(command) && !grid.scrollToUnseen() && session.runExclusive(command.run);

  const bar = h(".answers");
  function updateBar() {
    const renderButton = (command) => {
      const kind = command.key === "Enter" ? ".primary" : command.danger ? ".danger" : "";
      return h(
        `button.button${kind}`,
        { disabled: !isEnabled(command), onclick: createHandler(command) },
        h("span.clip", command.label),
        renderKeyCap(command.key),
      );
    };
    const [selectedCount, totalCount] = [
      grid.getSelected().length,
      grid.getSelected().length + grid.getDeselected().length,
    ];
    const hiddenCount = getTargets().length - selectedCount;
    const countText = `${selectedCount} of ${totalCount} selected${hiddenCount ? `, with ${formatNumber(hiddenCount)} more like them` : ""}`;
    const toggleButton =
      !queue.isSelectionFixed &&
      totalCount > 1 &&
      h("button.button.quiet.tally", { title: "Select all, or none", onclick: grid.toggleAll }, countText);
    setChildren(bar, commands.map(renderButton), toggleButton);
  }
  updateBar();

  const choices = queue.hidesChoices
    ? []
    : listChoices(item).map((choice, index) => ({
        ...choice,
        key: String(index + 1),
        run: () => labelSelection(choice.species),
      }));
  const hasPanel = item.candidates.length > 0 || (choices.length > 0 && queue.name !== "lookalikes");
  const chips =
    !hasPanel &&
    choices.length > 0 &&
    choices.map((choice) =>
      h(
        "button.button.chip",
        { onclick: createHandler(choice) },
        renderKeyCap(choice.key),
        h("span.clip", formatLabel(choice.species)),
      ),
    );
  const element = h(
    ".card.item",
    h(".item-head", renderHeading(item, queue), chips && h(".row.chips", chips)),
    h(
      hasPanel ? ".item-body.beside" : ".item-body",
      grid.element,
      hasPanel && renderCandidatePanel(item, choices, createHandler),
    ),
    bar,
  );
  const keys = {
    ArrowLeft: () => grid.moveFocus(-1, 0),
    ArrowRight: () => grid.moveFocus(1, 0),
    ArrowUp: () => grid.moveFocus(0, -1),
    ArrowDown: () => grid.moveFocus(0, 1),
    " ": grid.toggle,
    a: grid.toggleAll,
    e: () => session.runExclusive(() => editFrame(grid.getCurrent())),
    c: () => !queue.isSelectionFixed && session.runExclusive(() => relabelTile(grid.getCurrent())),
  };
  for (const command of [...commands, ...choices])
    keys[command.key] = keys[command.alternateKey ?? command.key] = createHandler(command);
  return { element, keys };
}

/** Return up to nine choices: the item's `names`, followed by its other candidates. */
function listChoices({ names, candidates }) {
  const namedChoices = names.map((species) => ({
    species,
    ...candidates.find((candidate) => candidate.species === species),
    isLabel: true,
  }));
  return [...namedChoices, ...candidates.filter(({ species }) => !names.includes(species))].slice(0, 9);
}

function renderHeading(item, queue) {
  const { tiles, others, unknown } = item;
  const count = tiles.length + others.length;
  if (queue.name === "lookalikes") {
    const suggestions = new Set(tiles.map((tile) => tile.suggestion));
    const title = unknown
      ? "A new group"
      : suggestions.size > 2
        ? formatCount(suggestions.size, words.species, words.species_plural)
        : [...suggestions].map(formatLabel).join(" and ");
    return h(
      "div",
      h("h2", title),
      h(
        "p.muted.small",
        unknown ? "They look alike, and like nothing named so far." : "Suggested from the names given so far.",
      ),
    );
  }
  if (queue.name === "empty") return h("h2", formatCount(count, "frame"));
  const [{ station, taken_at: time, file }] = tiles;
  const origin = [station, words.times && time && formatLocalTime(time)].filter(Boolean).join(" · ") || file;
  const question = queue.getQuestion?.(item) ?? item.question;
  const facts = [
    question && queue.name !== "pairs" && queue.name !== "spelling" && origin,
    formatCount(count, tiles[0].crop_id ? "crop" : "frame"),
  ];
  return h("div", h("h2", question ?? origin), h("p.muted.small", facts.filter(Boolean).join(" · ")));
}

function renderCandidatePanel({ context, unknown }, choices, createHandler) {
  const renderRow = (choice) => {
    const hasProbability = !unknown && choice.probability != null;
    const isAdjusted = hasProbability && formatPercent(choice.probability) !== formatPercent(choice.without_context);
    return h(
      "button.candidate",
      { onclick: createHandler(choice) },
      renderKeyCap(choice.key),
      h(
        "span.about",
        h(
          "span.line",
          h("b.clip", formatLabel(choice.species), choice.subspecies && h("i", ` ${choice.subspecies}`)),
          hasProbability && h("span.number", formatProbability(choice.probability)),
        ),
        hasProbability && renderMeter(choice.probability),
        (isAdjusted || choice.isLabel || choice.first_record) &&
          h(
            "span.notes",
            choice.isLabel && h("span.badge", "labelled"),
            choice.first_record && choice.probability >= 0.2 && h("span.badge.warn", `first at this ${words.station}`),
            isAdjusted && h("span.muted", `${formatProbability(choice.without_context)} without context`),
          ),
      ),
      h(
        "span.examples",
        (choice.examples ?? []).slice(0, 2).map(({ crop_id: id }) => renderPicture(getCropUrl(id))),
      ),
    );
  };
  return h(
    ".stack.tight.candidates",
    h("span.eyebrow", `${capitalize(words.species)}`),
    unknown && h("p.note.warn", `This looks like no ${words.species} named so far.`),
    choices.map(renderRow),
    context.map(({ message, changed_first: changedFirst }) =>
      h(changedFirst ? "p.note.warn" : "p.note", changedFirst && h("b", "Context changed the answer. "), message),
    ),
  );
}

// The view of one withheld picture, which is fetched only on request and cannot be cleared before it has been displayed.

import { sendRequest } from "./api.js";
import { setChildren, h } from "./dom.js";
import { requireObserver } from "./observer.js";
import { renderKeyCap } from "./review-item.js";
import { addHintBox } from "./review-tiles.js";
import { formatLocalTime, words } from "./words.js";

async function loadFrame({ picture_id, frame_ms, file, hint }) {
  const response = await sendRequest("/api/review/people/reveal", { picture_id, frame_ms });
  const url = URL.createObjectURL(await response.blob());
  const image = h("img", { src: url, alt: file });
  const element = h(".pick", h("span.picture", image));
  if (hint) addHintBox(element, hint);
  await image.decode().finally(() => URL.revokeObjectURL(url));
  const isPartial = response.headers.get("X-Made-From") === "crops";
  return h(
    "figure.tile",
    element,
    isPartial && h("p.note.warn", "The original cannot be reached. Only its stored crops are shown."),
  );
}

/** Return {element, keys}, like `createItemView`. */
export function createPeopleView({ tiles, question, evidence_keys }, queue, session) {
  const [{ picture_id, file, station, taken_at: time }] = tiles;
  const body = h(
    ".item-body",
    h(".state", h("h2", "Hidden"), h("p", "Reveal this picture to check it. It stays withheld until you clear it.")),
  );
  const bar = h(".answers");
  let isRevealed = false;

  async function revealFrames() {
    if (!(await requireObserver())) return;
    setChildren(body, h(".tiles.frames", { "data-count": tiles.length }, await Promise.all(tiles.map(loadFrame))));
    isRevealed = true;
    updateBar();
  }

  async function saveAnswer(route, fields, message) {
    await session.save(`people/${route}`, { picture_id, ...fields }, `${message}: ${file}`);
    await session.showNext();
  }

  const commands = [
    { key: "r", label: "Reveal", isEnabled: () => !isRevealed, run: revealFrames },
    {
      key: "p",
      label: "A person: keep withheld",
      isEnabled: () => true,
      run: () => saveAnswer("confirm", {}, "Kept withheld"),
    },
    {
      key: "x",
      label: "No person: clear",
      danger: true,
      isEnabled: () => isRevealed,
      run: () => saveAnswer("clear", { evidence_keys }, "Cleared"),
    },
  ];
  const createHandler = (command) => () => command.isEnabled() && session.runExclusive(command.run);

  function updateBar() {
    setChildren(
      bar,
      commands.map((command) =>
        h(
          command.danger ? "button.button.danger" : "button.button",
          { disabled: !command.isEnabled(), onclick: createHandler(command) },
          h("span.clip", command.label),
          renderKeyCap(command.key),
        ),
      ),
    );
  }
  updateBar();

  const details = [station, words.times && time && formatLocalTime(time), file].filter(Boolean).join(" · ");
  return {
    element: h(".card.item", h(".item-head", h("div", h("h2", question), h("p.muted.small", details))), body, bar),
    keys: Object.fromEntries(commands.map((command) => [command.key, createHandler(command)])),
  };
}

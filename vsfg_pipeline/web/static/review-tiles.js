// An item's tile grid. A click or Space toggles a tile, arrow keys move the focus, and a caption relabels its tile.

import { getCropUrl, getFrameUrl } from "./api.js";
import { h, renderPicture } from "./dom.js";
import { formatLabel } from "./review-names.js";
import { formatLocalTime, words } from "./words.js";

const COMMAND_BAR_HEIGHT = 70;

export const getTileUrl = (tile, size = 640) =>
  tile.crop_id ? getCropUrl(tile.crop_id) : getFrameUrl(tile.picture_id, tile.frame_ms, size);

export const toTarget = ({ picture_id, frame_ms, box }) => ({ picture_id, frame_ms, box });

/** `getCaption(tile)` may return a name to show as an editable caption. Unless `selectable`, a click opens the frame. */
export function createTileGrid(tiles, { selectable, isSelected, getCaption, onChange, onCorrect, onOpen }) {
  const captions = [...new Set(tiles.map(getCaption))];
  const cells = tiles.map((tile, index) => {
    const handleClick = () => (selectable ? setSelected([cell], !cell.selected) : onOpen(tile));
    const attributes = { type: "button", title: tile.file, "aria-label": `Picture ${index + 1}: ${tile.file}` };
    const button = h("button.pick", { ...attributes, onclick: handleClick }, renderPicture(getTileUrl(tile)));
    if (tile.hint) addHintBox(button, tile.hint);
    const name = getCaption(tile);
    const buildToolAttributes = (label, run) => ({
      type: "button",
      tabindex: -1,
      title: label,
      "aria-label": label,
      onclick: () => run(tile),
    });
    const element = h(
      "figure.tile",
      { onfocusin: () => (currentCell = cell) },
      button,
      h("button.open", buildToolAttributes("Open the whole frame", onOpen), "⤢"),
      name === undefined
        ? h(
            "figcaption.clip.muted",
            [tile.station, words.times && tile.taken_at && formatLocalTime(tile.taken_at)]
              .filter(Boolean)
              .join(" · ") || tile.file,
          )
        : h(
            "button.caption.clip",
            buildToolAttributes(`Correct this one: ${formatLabel(name) ?? "no name"}`, onCorrect),
            formatLabel(name) ?? "Name this one",
          ),
    );
    // These classes mark the boundaries between species in a mixed grid.
    element.classList.toggle("other", captions.indexOf(name) % 2 === 1);
    element.classList.toggle("first", captions.length > 1 && (!index || getCaption(tiles[index - 1]) !== name));
    const cell = { tile, element, button, selected: isSelected(tile), isDecided: false };
    return cell;
  });
  let currentCell = cells[0];
  const getUndecidedCells = () => cells.filter((cell) => !cell.isDecided);

  function updatePressedState() {
    for (const cell of selectable ? cells : []) cell.button.setAttribute("aria-pressed", String(cell.selected));
  }

  function setSelected(changedCells, value) {
    for (const cell of changedCells) cell.selected = value && !cell.isDecided;
    updatePressedState();
    onChange();
  }

  /** Move the focus. While it is outside the grid, the first key press only focuses the current tile. */
  function moveFocus(dx, dy) {
    const columnCount = cells.filter(({ element }) => element.offsetTop === cells[0].element.offsetTop).length;
    const step = element.contains(document.activeElement) ? dx + dy * columnCount : 0;
    (cells[cells.indexOf(currentCell) + step] ?? currentCell).button.focus();
  }

  /** Mark `tile` as labeled individually, and exclude it from the selection. */
  function markDecided(tile, name) {
    const cell = cells.find((entry) => entry.tile === tile);
    cell.isDecided = true;
    cell.element.classList.add("done");
    cell.element.lastChild.replaceWith(h("figcaption.clip", `✓ ${formatLabel(name)}`));
    setSelected([cell], false);
  }

  const sizeClass = !tiles[0].crop_id ? "frames" : tiles.length > 12 ? "many" : tiles.length > 4 ? "some" : "few";
  const element = h(
    `.tiles.${sizeClass}`,
    { "data-count": tiles.length },
    cells.map((cell) => cell.element),
  );
  updatePressedState();

  let hasSeenLastTile = false;
  const lastButton = cells.at(-1).button;
  const isLastTileHidden = () =>
    lastButton.getBoundingClientRect().bottom - lastButton.offsetHeight / 4 > innerHeight - COMMAND_BAR_HEIGHT;
  new IntersectionObserver(([{ isIntersecting }]) => (hasSeenLastTile ||= isIntersecting), {
    rootMargin: `0px 0px -${COMMAND_BAR_HEIGHT}px`,
    threshold: 0.75,
  }).observe(lastButton);

  /** Scroll down if tiles below the viewport are unseen, and return whether it did. Callers then decide nothing. */
  function scrollToUnseen() {
    if (hasSeenLastTile || cells.length <= 2 || !isLastTileHidden()) return false;
    const previousScrollY = scrollY;
    scrollBy(
      0,
      Math.min(lastButton.getBoundingClientRect().bottom + 2 * COMMAND_BAR_HEIGHT - innerHeight, 0.7 * innerHeight),
    );
    return scrollY > previousScrollY;
  }

  return {
    element,
    moveFocus,
    markDecided,
    scrollToUnseen,
    getCurrent: () => currentCell.tile,
    getSelected: () =>
      getUndecidedCells()
        .filter((cell) => cell.selected)
        .map((cell) => cell.tile),
    getDeselected: () =>
      getUndecidedCells()
        .filter((cell) => !cell.selected)
        .map((cell) => cell.tile),
    toggle: () => selectable && setSelected([currentCell], !currentCell.selected),
    toggleAll: () => selectable && setSelected(cells, !getUndecidedCells().every((cell) => cell.selected)),
  };
}

/** Overlay a box on the image in `container`, which is letterboxed to 4:3. */
export function addHintBox(container, [x, y, width, height]) {
  const image = container.querySelector("img");
  image.addEventListener("load", () => {
    const relativeAspect = image.naturalWidth / image.naturalHeight / (4 / 3);
    const [widthPercent, heightPercent] = [100 * Math.min(relativeAspect, 1), 100 * Math.min(1 / relativeAspect, 1)];
    const [left, top] = [50 + (x - 0.5) * widthPercent, 50 + (y - 0.5) * heightPercent];
    image.after(
      h("span.hint", {
        style: {
          left: `${left}%`,
          top: `${top}%`,
          width: `${width * widthPercent}%`,
          height: `${height * heightPercent}%`,
        },
      }),
    );
  });
}

// The box editor: an image with selectable boxes, where dragging draws a new one. A box is [x, y, w, h] in 0..1.

import { setChildren, h } from "./dom.js";

const MIN_DRAG_PIXELS = 8;
const KEY_STEP = 0.02;
export const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, low = 0, high = 1) => Math.min(Math.max(value, low), high);
const roundCoordinates = (box) => box.map((coordinate) => Number(coordinate.toFixed(4)));

function positionElement(element, [left, top, width, height]) {
  for (const [name, fraction] of Object.entries({ left, top, width, height }))
    element.style[name] = `${100 * fraction}%`;
  return element;
}

/**
 * Call onPick(index) when a box is selected, onDraw(box) when one is drawn, and onPoint([x, y]) on any click.
 * While the editor has focus, arrow keys move a draft box, Shift with an arrow key resizes it, and Enter accepts it.
 * Return {element, image, setBoxes}, where setBoxes takes [{box, label, selected}].
 */
export function createBoxEditor({ src, alt = "", onPick, onDraw, onPoint }) {
  const image = h("img", { src, alt, draggable: "false" });
  const layer = h("div");
  const outline = h(".box.drawing", { hidden: true });
  const help = "Drag to draw a box. With the keyboard: arrows move it, Shift and arrows size it, Enter takes it.";
  const element = h(".boxes", onDraw ? { tabindex: 0, role: "group", "aria-label": help } : {}, image, layer, outline);
  let dragStart = null;
  let draft = null;
  let hasDragged = false;

  function setDraft(box) {
    draft = box;
    outline.hidden = !box;
    if (box) positionElement(outline, box);
  }

  function commitDraft() {
    const box = draft;
    setDraft(null);
    if (box?.[2] && box[3]) onDraw(roundCoordinates(box));
  }

  function getPoint(event) {
    const { left, top, width, height } = image.getBoundingClientRect();
    return [clamp((event.clientX - left) / width), clamp((event.clientY - top) / height)];
  }

  element.addEventListener("pointerdown", (event) => {
    dragStart = onDraw && event.button === 0 ? event : null;
    hasDragged = false;
  });
  element.addEventListener("pointermove", (event) => {
    if (!dragStart || !event.buttons) return;
    hasDragged ||= Math.hypot(event.clientX - dragStart.clientX, event.clientY - dragStart.clientY) > MIN_DRAG_PIXELS;
    if (!hasDragged) return;
    element.setPointerCapture(event.pointerId);
    const [[x0, y0], [x1, y1]] = [getPoint(dragStart), getPoint(event)];
    setDraft([Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)]);
  });
  element.addEventListener("pointerup", () => {
    if (dragStart && hasDragged) commitDraft();
    dragStart = null;
  });
  element.addEventListener("pointercancel", () => setDraft((dragStart = null)));
  element.addEventListener("blur", () => setDraft(null));
  element.addEventListener(
    "click",
    (event) => !hasDragged && event.detail && onPoint?.(roundCoordinates(getPoint(event))),
  );
  element.addEventListener("keydown", (event) => {
    if (event.target !== element) return;
    if (event.key in ARROW_DIRECTIONS) setDraft(draft ? nudgeBox(draft, event) : [0.3, 0.3, 0.4, 0.4]);
    else if (draft && event.key === "Enter") commitDraft();
    else if (draft && event.key === "Escape") setDraft(null);
    else return;
    event.preventDefault();
    event.stopPropagation();
  });

  function setBoxes(boxes) {
    const buttons = boxes.map(({ box, label, selected }, index) => {
      const handleClick = (event) => (!hasDragged || !event.detail) && onPick?.(index);
      const attributes = { type: "button", "aria-pressed": String(Boolean(selected)), onclick: handleClick };
      const button = h(
        "button.box",
        { ...attributes, "aria-label": `Box ${label ?? index + 1}` },
        label && h("span", label),
      );
      button.style.zIndex = Math.round(10 * (1 - box[2] * box[3])); // Smaller boxes stay clickable inside larger ones.
      button.classList.toggle("at-top", box[1] < 0.08);
      return positionElement(button, box);
    });
    const focusedIndex = [...layer.children].indexOf(document.activeElement);
    setChildren(layer, buttons);
    buttons[focusedIndex]?.focus();
  }

  return { element, image, setBoxes };
}

function nudgeBox([x, y, w, h], event) {
  const [dx, dy] = ARROW_DIRECTIONS[event.key].map((sign) => sign * KEY_STEP);
  if (event.shiftKey) return [x, y, clamp(w + dx, KEY_STEP, 1 - x), clamp(h + dy, KEY_STEP, 1 - y)];
  return [clamp(x + dx, 0, 1 - w), clamp(y + dy, 0, 1 - h), w, h];
}

// Toasts and dialogs.

import { h, renderMessage } from "./dom.js";

const MAX_TOASTS = 3;

/** Show a temporary message. `action` is an optional button: {label, run}. */
export function showToast(text, { isError = false, action } = {}) {
  const runAction = () => {
    element.remove();
    action.run();
  };
  const button = action && h("button.button.quiet", { onclick: runAction }, action.label);
  const element = h(isError ? ".toast.bad" : ".toast", h("span", renderMessage(text)), button);
  const toasts = document.getElementById("toasts");
  toasts.append(element);
  if (toasts.children.length > MAX_TOASTS) toasts.firstChild.remove();
  setTimeout(() => element.remove(), isError || action ? 9000 : 4000);
}

export const showErrorToast = (error) => showToast(error.message, { isError: true });

/** Open a modal dialog and return its element, which has close() and a "close" event. */
export function openDialog(title, content, { wide = false } = {}) {
  const closeButton = h("button.button.quiet", { type: "button", onclick: () => element.close() }, "Close");
  const element = h(
    wide ? "dialog.wide" : "dialog",
    {
      "aria-label": title,
      onclose: () => element.remove(),
      onpointerdown: (event) => event.target === element && element.close(),
    },
    h(".stack", h("header", h("h2", title), closeButton), content),
  );
  document.body.append(element);
  element.showModal();
  return element;
}

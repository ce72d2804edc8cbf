// The observer's name: its header button and its prompt. The name is kept in localStorage and sent with each request.

import { getObserverName, setObserverName } from "./api.js";
import { renderField, setChildren, h } from "./dom.js";
import { openDialog } from "./overlays.js";
import { capitalize, words } from "./words.js";

const button = document.getElementById("observer");

function updateButton() {
  const name = getObserverName();
  setChildren(button, h("span.initial", name ? [...name][0].toUpperCase() : "?"), h("span.name", name || "Your name"));
  button.setAttribute("aria-label", `${capitalize(words.observer)}: ${name || "no name yet"}`);
}

function promptForObserver() {
  const input = h("input.input", { value: getObserverName(), maxlength: 80, required: true, autofocus: true });
  const saveName = () => {
    setObserverName(input.value.trim());
    updateButton();
  };
  const form = h(
    "form.stack",
    { method: "dialog", onsubmit: saveName },
    h("p.muted", "Your name is recorded with each decision, so that disagreements can be talked over."),
    renderField("Name", input),
    h("button.button.primary", "Save"),
  );
  const dialog = openDialog("Who is working?", form);
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(getObserverName())));
}

/** Return the observer's name, prompting for it if none is stored. Return "" if the prompt is dismissed. */
export const requireObserver = async () => getObserverName() || promptForObserver();

button.addEventListener("click", promptForObserver);
updateButton();

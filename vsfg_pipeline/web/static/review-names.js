// The species name prompt, with autocompletion. A new name must be selected explicitly.

import { fetchJson } from "./api.js";
import { setChildren, h } from "./dom.js";
import { openDialog } from "./overlays.js";
import { capitalize, formatCount, words } from "./words.js";

/** Return the display text of a label. */
export const formatLabel = (name) => (name === "blank" ? `No ${words.subject}` : name === "unknown" ? "Unknown" : name);

/** Resolve to {species, isNew}, or to null if the dialog is dismissed. */
export function promptForName(title) {
  const list = h(".options", { role: "listbox", id: "names" });
  const input = h("input.input", {
    role: "combobox",
    "aria-controls": "names",
    "aria-expanded": "true",
    "aria-label": capitalize(words.species),
    placeholder: `Type a few letters of the ${words.species}`,
    maxlength: 200,
    autofocus: true,
    autocomplete: "off",
    autocorrect: "off",
    spellcheck: "false",
  });
  let options = [];
  let activeIndex = 0;
  let selection = null;
  let pendingRequest;

  function selectOption(option) {
    if (!option) return;
    selection = { species: option.name, isNew: option.match === "new" };
    dialog.close();
  }

  function updateOptions() {
    const rows = options.map((option, index) => {
      const attributes = { role: "option", id: `name-${index}`, "aria-selected": String(index === activeIndex) };
      return h(".option", { ...attributes, onclick: () => selectOption(option) }, renderOption(option));
    });
    setChildren(list, rows.length ? rows : h("p.muted.small", "No name is in use yet. Type the first."));
    input.setAttribute("aria-activedescendant", `name-${activeIndex}`);
  }

  async function fetchCompletions() {
    const typed = input.value.trim();
    try {
      const completions = await fetchJson(`/api/review/names?typed=${encodeURIComponent(typed)}`);
      if (typed !== input.value.trim()) return;
      const isNew = typed && !completions.some(({ match }) => match === "exact");
      options = isNew ? [...completions, { name: typed, match: "new" }] : completions;
      activeIndex = !typed || completions[0]?.match === "slip" ? -1 : 0; // A likely typo may be a new species: preselect neither.
      updateOptions();
    } catch (error) {
      options = [];
      setChildren(list, h("p.note.bad", error.message));
    }
  }

  input.addEventListener("input", () => (pendingRequest = fetchCompletions()));
  input.addEventListener("keydown", async (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || (!step && event.key !== "Enter")) return;
    event.preventDefault();
    await pendingRequest; // Enter must apply to the options for the current text, not to an outdated list.
    if (!step) return selectOption(options[activeIndex]);
    activeIndex = (Math.max(activeIndex + step, -1) + options.length) % (options.length || 1);
    updateOptions();
  });
  const dialog = openDialog(title, [input, list]);
  dialog.classList.add("naming");
  pendingRequest = fetchCompletions();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(selection)));
}

function renderOption({ name, match, scientific_name: scientificName, uses }) {
  if (match === "new") return [h("span", "Add ", h("b", name)), h("span.badge", `new ${words.species}`)];
  const note =
    match === "slip" ? h("span.badge.warn", "Did you mean this?") : uses ? formatCount(uses, "photo") : "checklist";
  return [h("span", h("b", name), scientificName && h("i.muted", ` ${scientificName}`)), h("span.muted.small", note)];
}

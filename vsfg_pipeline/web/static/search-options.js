// The search options: known attributes of the subject, and result filters.

import { renderField, setChildren, h, renderSelect } from "./dom.js";
import { capitalize, words } from "./words.js";

const KNOWN_ATTRIBUTES = ["sex", "age", "season"];
const WIDE_SCREEN = matchMedia("(min-width: 861px)");

/** Create the options card. It has only the fields that `words` enables and that have values to choose from. */
export function createOptionsCard({ filters: values, species, reranks }, onChange) {
  const attributes = KNOWN_ATTRIBUTES.filter((name) => words.attributes.includes(name));
  const renderChoiceField = (name, column, emptyLabel, choices = values[column]) =>
    choices?.length > 0 && renderField(capitalize(words[column]), renderSelect({ name }, emptyLabel, choices));
  const hasTimes = words.times && (values.station?.length > 0 || values.season?.length > 0);
  const renderDateField = (name, label, type = "date") =>
    hasTimes && renderField(label, h("input.input", { type, name }));

  const known = createFieldGroup("What you know", "It tips close calls, and rules nothing out.", [
    reranks && renderChoiceField("known_species", "species", "Not known", species),
    ...attributes.map((name) => renderChoiceField(`known_${name}`, name, "Not known")),
    values.station?.length > 0 &&
      h(
        ".dates.occasion",
        renderChoiceField("taken_at_station", "station", "Not known"),
        renderDateField("taken_at", "Taken", "datetime-local"),
      ),
  ]);
  const filters = createFieldGroup("Filter the photos", null, [
    ...["species", "station", ...attributes].map((name) => renderChoiceField(name, name, "Any")),
    hasTimes && h(".dates", renderDateField("since", "From"), renderDateField("until", "To")),
  ]);
  known.element.classList.add("known");
  filters.element.open = WIDE_SCREEN.matches;
  const element = h(".options", { onchange: onChange }, known.element, filters.element);

  return {
    element,
    addTo: (form) =>
      [...known.getFilledControls(), ...filters.getFilledControls()].forEach(({ name, value }) =>
        form.set(name, value),
      ),
    isFiltering: () => filters.getFilledControls().length > 0,
    reset: () => [known, filters].forEach((group) => group.clear()),
    clearKnown: known.clear,
    clearFilters() {
      filters.clear();
      onChange();
    },
  };
}

function createFieldGroup(title, hint, fields) {
  const countBadge = h("span.badge.good", { hidden: true });
  const body = h(".stack.tight", hint && h("p.muted.small", hint), h(".fields", fields));
  const controls = [...body.querySelectorAll("[name]")];
  const getFilledControls = () => controls.filter((control) => control.value);
  const updateBadge = () =>
    (setChildren(countBadge, `${getFilledControls().length} set`).hidden = !getFilledControls().length);
  const element = h(
    "details.card",
    { hidden: !controls.length, onchange: updateBadge },
    h("summary", h("h3", title), countBadge),
    body,
  );
  function clear() {
    controls.forEach((control) => (control.value = ""));
    updateBadge();
  }
  return { element, getFilledControls, clear };
}

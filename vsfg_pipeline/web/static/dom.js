// DOM helpers. Strings become only text nodes and attribute values, so user input is never parsed as HTML.

/**
 * Create an element, in the hyperscript convention:
 * h("button.button.primary", {onclick, disabled: true, style: {left: "5%"}}, "Text", child, [more], null)
 * The attributes are optional. False, null and undefined attributes and children are skipped.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes.filter(Boolean));
  return setChildren(element, rest);
}

/** Replace an element's children. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && typeof child !== "boolean"));
  return element;
}

/** Return the nodes of a message, with each span in backticks as a <code> element. */
export const renderMessage = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

export const renderField = (label, control) => h("label.field", h("span", label), control);

export const renderMeter = (fraction) => h("span.meter", h("span", { style: { width: `${100 * fraction}%` } }));

/** Return a square image that is replaced by an explanation if the service withholds it or fails to serve it. */
export function renderPicture(src, alt = "") {
  const showReason = async () => {
    const status = await fetch(src).then(
      (response) => response.status,
      () => 0,
    );
    setChildren(frame, status === 403 ? "Hidden: a person is in this photo" : "The picture cannot be reached");
  };
  const frame = h("span.picture", h("img", { src, alt, loading: "lazy", draggable: "false", onerror: showReason }));
  return frame;
}

export const renderLoading = (text = "Loading…") => h(".state", { role: "status" }, h(".spinner"), h("p", text));

export const renderEmptyState = (title, text, ...actions) =>
  h(".state", h("h2", title), h("p", renderMessage(text)), actions);

export function renderError(error, retry) {
  const retryButton = retry && h("button.button", { onclick: retry }, "Try again");
  return h(
    ".state.failed",
    { role: "alert" },
    h("h2", "That did not work"),
    h("p", renderMessage(error.message)),
    retryButton,
  );
}

/** Return whether a key event targets a form field or a dialog, in which case page shortcuts must ignore it. */
export const isTyping = (event) => Boolean(event.target.closest?.("input, select, textarea, dialog"));

/** Return a <select> of `values`, preceded by an option with the text `emptyLabel` and the value "". */
export const renderSelect = (attributes, emptyLabel, values) =>
  h(
    "select.input",
    attributes,
    h("option", { value: "" }, emptyLabel),
    values.map((value) => h("option", { value }, value)),
  );

/** Fill `element` with render(await load()). Show a spinner meanwhile, and an error with a retry button on failure. */
export function loadInto(element, load, render) {
  const tryLoad = () => {
    setChildren(element, renderLoading());
    load()
      .then((data) => setChildren(element, render(data)))
      .catch((error) => setChildren(element, renderError(error, tryLoad)));
  };
  tryLoad();
  return element;
}

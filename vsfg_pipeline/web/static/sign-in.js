// The sign-in page. A token in the URL fragment, which reaches no server or log, is submitted automatically.

import { fetchJson } from "./api.js";
import { renderField, setChildren, h, renderMessage } from "./dom.js";

const input = h("input.input", { type: "password", required: true, autofocus: true, autocomplete: "current-password" });
const errorNote = h("p.note.bad", { role: "alert", hidden: true });

async function signIn(token) {
  try {
    await fetchJson("/sign-in", { token });
    location.reload();
  } catch (error) {
    setChildren(errorNote, renderMessage(error.message)).hidden = false;
  }
}

function handleSubmit(event) {
  event.preventDefault();
  signIn(input.value);
}

setChildren(
  document.getElementById("page"),
  h(
    "form.card.stack.sign-in",
    { onsubmit: handleSubmit },
    h("h1", "Sign in"),
    h(
      "p.muted",
      renderMessage("Enter the token that `vsfg serve` printed when it started. This browser remembers it."),
    ),
    renderField("Token", input),
    errorNote,
    h("button.button.primary", "Sign in"),
  ),
);

const urlToken = new URLSearchParams(location.hash.slice(1)).get("token");
if (urlToken) {
  history.replaceState(null, "", location.pathname + location.search);
  signIn(urlToken);
}

// The search page: the current subject, its history entry, and the search request.

import { fetchJson } from "./api.js";
import { renderEmptyState, renderError, setChildren, h, isTyping, renderLoading } from "./dom.js";
import { renderAnswer } from "./search-answer.js";
import {
  renderDescriptionForm,
  renderDropZone,
  listenForPhotos,
  createSubjectCard,
  buildSubjectFormData,
} from "./search-subject.js";
import { createOptionsCard } from "./search-options.js";
import { formatCount, words } from "./words.js";

const PAGE_SIZE = 20;
const MAX_RESULTS = 160;

const page = document.getElementById("page");
const sidebar = h(".stack");
const answers = h("section.stack.answers", { "aria-label": "Answer" });
let choices, options, card, abortController;

/** {file, box}, {cropId} or {text}; null on the first screen. */
let subject = null;
/** Earlier subjects by history key, for the Back button. The history state itself would not retain a File. */
const subjectHistory = new Map();

async function initializePage() {
  setChildren(page, renderLoading());
  try {
    choices = await fetchJson("/search/choices");
  } catch (error) {
    const notReady = renderEmptyState(
      "Search is not ready",
      error.message,
      h("a.button", { href: "/search" }, "Look again"),
    );
    return setChildren(page, error.status === 503 ? notReady : renderError(error, initializePage));
  }
  options = createOptionsCard(choices, () => runSearch());
  listenForPhotos((file) => navigateTo({ file }));
  addEventListener("popstate", (event) => showSubject(subjectHistory.get(event.state) ?? getSubjectFromUrl()));
  addEventListener("keydown", (event) => {
    const field = document.querySelector("input[type=search]");
    if (event.key !== "/" || isTyping(event) || !field) return;
    event.preventDefault();
    field.select();
  });
  showSubject(getSubjectFromUrl());
}

function getSubjectFromUrl() {
  const cropId = new URLSearchParams(location.search).get("crop");
  return cropId ? { cropId } : null;
}

function navigateTo(nextSubject) {
  const key = createId();
  subjectHistory.set(key, nextSubject);
  history.pushState(
    key,
    "",
    nextSubject?.cropId ? `/search?crop=${encodeURIComponent(nextSubject.cropId)}` : "/search",
  );
  showSubject(nextSubject);
}

function showSubject(nextSubject) {
  abortController?.abort();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  subject = nextSubject;
  options.clearKnown(); // Those values described the previous subject.
  card?.release();
  const descriptionForm = renderDescriptionForm(subject?.text, choices.by_description, (text) => navigateTo({ text }));
  if (!subject) return setChildren(page, renderStartScreen(descriptionForm));

  card = createSubjectCard(subject, choices.detects, (box) => {
    subject = { ...subject, box };
    runSearch();
  });
  const newSearchButton = h("button.button", { onclick: () => navigateTo(null) }, "New search");
  options.element.dataset.asking = subject.text ? "text" : subject.file ? "photo" : "crop";
  setChildren(
    sidebar,
    h(
      ".card.stack",
      h(".row.spread", h("h1.panel-title", "Search"), newSearchButton),
      subject.text ? descriptionForm : card.element,
    ),
    options.element,
  );
  setChildren(answers, renderLoading("Searching…"));
  setChildren(page, h(".search", sidebar, answers));
  scrollTo(0, 0);
  runSearch();
}

function renderStartScreen(descriptionForm) {
  options.reset();
  const speciesPhrase = choices.species.length ? `the likeliest ${words.species_plural}, and ` : "";
  return h(
    ".stack.welcome",
    h("h1", words.question ?? `Which ${words.subject} is this?`),
    h("p.muted", `See ${speciesPhrase}the closest of ${formatCount(choices.crops, "photo")}.`),
    renderDropZone((file) => navigateTo({ file })),
    descriptionForm,
  );
}

async function runSearch(k = PAGE_SIZE, searchId = createId()) {
  abortController?.abort();
  abortController = new AbortController();
  const form = buildSubjectFormData(subject);
  options.addTo(form);
  form.set("k", k);
  answers.setAttribute("aria-busy", "true");
  try {
    const answer = await fetchJson("/search", form, { signal: abortController.signal });
    card.showAnswer(answer);
    const actions = {
      showMore: answer.results.length === k && k < MAX_RESULTS && (() => runSearch(2 * k, searchId)),
      clearFilters: options.isFiltering() && options.clearFilters,
      searchWith: (cropId) => navigateTo({ cropId }),
    };
    setChildren(answers, renderAnswer(answer, subject, searchId, actions));
  } catch (error) {
    if (error.name === "AbortError") return;
    const isPermanent = error.status >= 400 && error.status < 429;
    setChildren(answers, h(".card", renderError(error, !isPermanent && (() => runSearch()))));
    card.showFailure();
  }
  answers.removeAttribute("aria-busy");
}

// crypto.randomUUID is unavailable over plain HTTP, which other devices on the network use.
const createId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

initializePage();

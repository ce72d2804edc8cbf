// Render a search answer's candidates and similar photos, and post usage events for them.

import { fetchJson, getCropUrl } from "./api.js";
import { renderEmptyState, h, renderMeter, renderPicture } from "./dom.js";
import { showToast } from "./overlays.js";
import { compareCandidates, compareWithResult } from "./search-compare.js";
import { formatResultLabel, formatOrigin, formatCaptureTime, formatAttributes } from "./search-labels.js";
import { capitalize, formatProbability, words } from "./words.js";

const MIN_CANDIDATES = 3;
const MIN_PROBABILITY = 0.01;

/** `actions` is {showMore, clearFilters, searchWith}. The first two are false when they do not apply. */
export function renderAnswer(answer, subject, searchId, actions) {
  const candidates = answer.candidates.filter(
    (candidate, index) => index < MIN_CANDIDATES || candidate.probability >= MIN_PROBABILITY,
  );
  const lists = { candidates, results: answer.results };
  const getSpecies = (entry) => entry.species ?? entry.predicted_species;
  const buildUsageItem = (list, index) => ({ list, rank: index + 1, species: getSpecies(lists[list][index]) });
  const postUsage = (action, items) => fetchJson("/api/usage", { search: searchId, action, items }).catch(console.warn);
  const logUsage = (action, list, index) => postUsage(action, [buildUsageItem(list, index)]);
  postUsage(
    "shown",
    Object.keys(lists).flatMap((list) => lists[list].map((_, index) => buildUsageItem(list, index))),
  );

  const acceptItem = (list, index) => {
    logUsage("accepted", list, index);
    showToast("Noted for the figures on how search is doing. No label was changed.");
  };
  const querySubject = subject.file ? { ...subject, box: answer.box } : subject;
  const openResult = (index) =>
    compareWithResult(querySubject, answer.results, index, {
      onShow: (resultIndex) => logUsage("clicked", "results", resultIndex),
      onAccept: (resultIndex) => acceptItem("results", resultIndex),
      searchWith: actions.searchWith,
    });
  const openComparison = (index) => {
    logUsage("clicked", "candidates", index);
    compareCandidates(querySubject, candidates, answer.unknown, index, (candidateIndex) =>
      acceptItem("candidates", candidateIndex),
    );
  };
  return [
    !subject.text && renderCandidatesCard(answer, candidates, openComparison),
    renderResultsCard(answer.results, subject, openResult, actions),
  ];
}

function renderCandidatesCard(answer, candidates, openComparison) {
  const title = h("h2", `Candidate ${words.species_plural}`);
  if (!candidates.length) {
    const text = `There are none yet, because they come from labelled photos. Label a few ${words.subjects}, and they appear.`;
    return h(".card.stack.tight", title, h("p.muted", text));
  }
  const unknownNote = `It looks like none of the labelled ${words.species_plural}. These are only the nearest, so they have no probability.`;
  return h(
    ".card.stack",
    h(".row.spread", title, answer.accepted && h("span.badge.good", "Confident")),
    answer.unknown && h("p.note.warn", h("strong", "Unknown. "), unknownNote),
    answer.context.map(({ message }) => h("p.note.context", h("strong", "Adjusted by context. "), message)),
    h(
      "ol.candidates",
      candidates.map((candidate, index) => renderCandidateRow(candidate, answer, () => openComparison(index))),
    ),
  );
}

function renderCandidateRow(candidate, answer, onclick) {
  const subspecies = words.attributes.includes("subspecies") && candidate.subspecies;
  const [withContext, withoutContext] = [candidate.probability, candidate.without_context].map(formatProbability);
  return h(
    "li",
    h(
      ".example",
      candidate.examples.slice(0, 1).map(({ crop_id }) => renderPicture(getCropUrl(crop_id))),
    ),
    h(
      ".name",
      h("h3", candidate.species),
      candidate.scientific_name && h("i.muted.small", candidate.scientific_name),
      subspecies && h("span.badge", `${capitalize(words.subspecies)}: ${subspecies}`),
      candidate.first_record && h("span.badge.warn", `First for this ${words.station}`),
    ),
    h(
      ".chance",
      !answer.unknown && [
        h(
          "p",
          h("strong.number", withContext),
          withContext !== withoutContext && h("span.muted.small", ` was ${withoutContext}`),
        ),
        renderMeter(candidate.probability),
      ],
    ),
    h("button.button.quiet", { onclick, "aria-label": `Compare ${candidate.species}` }, "Compare"),
  );
}

function renderResultsCard(results, subject, openResult, { showMore, clearFilters }) {
  const clearButton = clearFilters && h("button.button.quiet", { onclick: clearFilters }, "Clear the filters");
  if (!results.length) {
    const reason = clearButton ? "None passes all of the filters." : "No other photo is searchable yet.";
    return h(".card", renderEmptyState("No photo was found", reason, clearButton));
  }
  return h(
    ".card.stack",
    h(".row.spread", h("h2", subject.text ? "Photos that fit" : "Similar photos"), clearButton),
    h(
      ".grid.results",
      results.map((result, index) => renderResultTile(result, () => openResult(index))),
    ),
    showMore && h("button.button.more", { onclick: showMore }, "Show more"),
  );
}

function renderResultTile(result, onclick) {
  return h(
    "button.result",
    { onclick },
    h(
      "span.thumbnail",
      renderPicture(getCropUrl(result.crop_id)),
      h("span.similarity.number", { title: "Similarity" }, result.similarity.toFixed(2)),
    ),
    h(result.confirmed ? "strong" : "i.muted", formatResultLabel(result)),
    [formatAttributes(result), formatOrigin(result), formatCaptureTime(result)].map(
      (line) => line && h("span.muted.small.clip", line),
    ),
  );
}

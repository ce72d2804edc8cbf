// The overview's cards for model scores and search usage.

import { h, renderMeter, renderMessage } from "./dom.js";
import { renderFigure } from "./overview-species.js";
import { formatCount, formatNumber, formatPercent, words } from "./words.js";

const SCORE_LABELS = {
  first_candidate: "first candidate right",
  three_candidates: "right among three",
  map_at_r: "MAP@R of similar photos",
  same_item: `same ${words.subject} found again`,
};

const formatDate = (time) => new Date(time).toLocaleDateString("en-GB", { dateStyle: "long" });
const renderReportLink = ({ report }, label) => report && h("a.button", { href: report, target: "_blank" }, label);

export function renderModelCard({ in_use: model, newest }) {
  const scores = Object.keys(SCORE_LABELS).filter((name) => name in model.scores);
  const trainingData = model.species
    ? `on ${formatCount(model.species, words.species, words.species_plural)}`
    : "without labels";
  const description =
    model.kind === "pretrained"
      ? "It is used as it comes, until one that is trained on your photos does better. `vsfg evaluate` scores it."
      : `Trained on ${formatDate(model.created)}, ${trainingData}, and scored on photos that it did not train on.`;
  return [
    h(".row", h("h2", "Model"), h("span.badge", model.kind === "pretrained" ? "Pretrained" : "Trained on your photos")),
    scores.length > 0 &&
      h(
        ".figures",
        scores.map((name) => renderFigure(`${formatNumber(100 * model.scores[name], 1)}%`, SCORE_LABELS[name])),
      ),
    h("p.muted", renderMessage(description)),
    model.verdict?.promoted && h("p.note.good", h("strong", "It beat the model before it. "), model.verdict.reason),
    newest &&
      h(
        "p.note",
        h("strong", `The model trained on ${formatDate(newest.created)} is not in use. `),
        newest.verdict?.reason,
      ),
    h(".row", renderReportLink(model, "Open the report"), newest && renderReportLink(newest, "Report on that model")),
    h("p.muted.small.identity", `${model.id} · ${model.encoder}`),
  ];
}

export function renderUsageCard({ days, searches, converted, ranks, rare, rare_shown, rare_below }) {
  const title = h("h2", "How search is doing");
  if (!days) return [title, h("p.muted", renderMessage("No log is kept, because `service.usage_days` is 0."))];
  if (!searches) {
    return [
      title,
      h(
        "p.muted",
        "Nobody has searched yet. What is shown, opened and accepted is counted here, on this computer only.",
      ),
    ];
  }
  const renderRankRow = ({ rank, shown, clicked }) =>
    h(
      "li",
      { title: `${clicked} of ${shown}` },
      h("span.muted", String(rank)),
      renderMeter(clicked / shown),
      h("span", formatPercent(clicked / shown)),
    );
  return [
    title,
    h(
      ".figures",
      renderFigure(formatNumber(searches), searches === 1 ? "search" : "searches"),
      renderFigure(formatPercent(converted / searches), "ended in an accepted answer"),
      renderFigure(rare ? `${rare_shown} of ${rare}` : "–", `rare ${words.species_plural} shown`),
    ),
    h(".stack.tight", h("h3.eyebrow", "Photos opened, by rank"), h("ol.ranks.small.number", ranks.map(renderRankRow))),
    h(
      "p.muted.small",
      `The last ${formatCount(days, "day")}. Rare means labelled in fewer than ${rare_below} ${words.visits}.`,
    ),
  ];
}

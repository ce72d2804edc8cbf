// The overview page. The cards load independently, so that one failed request does not hide the others.

import { fetchJson } from "./api.js";
import { renderEmptyState, setChildren, h, loadInto } from "./dom.js";
import { renderExportsCard } from "./overview-exports.js";
import { renderModelCard, renderUsageCard } from "./overview-quality.js";
import { renderRunCard } from "./overview-run.js";
import { renderSpeciesCard, renderTotals } from "./overview-species.js";
import { renderTimelineCard } from "./overview-timeline.js";
import { words } from "./words.js";

const loadCard = (url, render) => loadInto(h("section.card.stack"), () => fetchJson(url), render);

function renderOverview(run) {
  if (!run.batches && !run.finished) {
    const text = "Copy a folder of photos to this computer and run `vsfg run FOLDER`. What it finds appears here.";
    return h(
      ".card",
      renderEmptyState("Nothing has been added yet", text, h("a.button", { href: "/overview" }, "Look again")),
    );
  }
  const observationCards = loadInto(
    h(".stack.sections"),
    () => fetchJson("/api/overview/stations"),
    (summary) => [renderTotals(run, summary), renderSpeciesCard(summary), words.times && renderTimelineCard(summary)],
  );
  return [
    renderRunCard(run),
    observationCards,
    h(".pair", loadCard("/api/overview/model", renderModelCard), loadCard("/api/usage", renderUsageCard)),
    words.exports.length > 0 && renderExportsCard(),
  ];
}

setChildren(
  document.getElementById("page"),
  h(
    ".stack.sections",
    h("h1", "Overview"),
    loadInto(h(".stack.sections"), () => fetchJson("/api/overview/run"), renderOverview),
  ),
);

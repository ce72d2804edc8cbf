// The overview's totals and its species-by-station table.

import { renderEmptyState, setChildren, h, renderMeter } from "./dom.js";
import { capitalize, formatCount, formatNumber, formatPercent, words } from "./words.js";

const INITIAL_ROW_COUNT = 12;

const sumField = (rows, name) => rows.reduce((total, row) => total + (row[name] ?? 0), 0);

/** Format `part` of `total` as a percentage that is 0% or 100% only when it is exactly that. */
const formatShare = (part, total) =>
  part && part < total
    ? formatPercent(Math.min(Math.max(part / total, 0.01), 0.99))
    : total
      ? formatPercent(part / total)
      : "–";

export const renderFigure = (value, label) => h(".figure", h("strong", value), h("span.muted.small", label));

export function renderTotals(run, summary) {
  const confirmedSpecies = new Set(
    summary.cells.filter((cell) => cell.species && cell.unreviewed < cell.visits).map((cell) => cell.species),
  );
  const cameraDays = sumField(summary.stations, "camera_days");
  const reviewLink =
    summary.unreviewed > 0 && words.pages.includes("review") && h("a.button.primary", { href: "/review" }, "Review");
  return h(
    "section.card.totals",
    { "aria-label": "Totals" },
    renderFigure(formatNumber(run.crops), `${words.subjects} in ${formatCount(run.files, "file")}`),
    renderFigure(formatNumber(summary.visits), words.visits),
    renderFigure(formatNumber(confirmedSpecies.size), `${words.species_plural} confirmed`),
    cameraDays > 0 && renderFigure(formatNumber(cameraDays, 1), "camera-days"),
    h(
      ".row.spread",
      renderFigure(formatShare(summary.unreviewed, summary.visits), `of ${words.visits} unreviewed`),
      reviewLink,
    ),
  );
}

export function renderSpeciesCard({ stations, cells, visits, unreviewed, estimated_counts: estimatedCounts }) {
  const hasStations = stations.some(({ station }) => station !== null);
  const title = h("h2", capitalize(words.species_plural) + (hasStations ? ` by ${words.station}` : ""));
  if (!cells.length) {
    return h(
      "section.card",
      title,
      renderEmptyState(`No ${words.visits} yet`, `They appear once a run has found ${words.subjects}.`),
    );
  }
  const columns = hasStations ? stations : [];
  const rows = [...new Set(cells.map((cell) => cell.species))]
    .map((species) => ({ species, speciesCells: cells.filter((cell) => cell.species === species) }))
    .sort((first, second) => sumField(second.speciesCells, "visits") - sumField(first.speciesCells, "visits"));
  const body = h("tbody");
  let metric = "visits";
  let visibleRowCount = INITIAL_ROW_COUNT;

  function updateTable() {
    const maxValue = cells.reduce((max, cell) => Math.max(max, cell[metric] ?? 0), 1e-9);
    const renderCell = (speciesCells, { station, camera_days }) => {
      const cell = speciesCells.find((entry) => entry.station === station);
      const value = cell ? cell[metric] : metric === "visits" || camera_days >= 1 ? 0 : null;
      const title = cell && `${formatCount(cell.visits, words.visit, words.visits)}, ${cell.unreviewed} unreviewed`;
      return h(
        value ? "td.heat" : "td.muted",
        { title, style: { "--heat": (value ?? 0) / maxValue } },
        value === null ? "–" : formatNumber(value, 2),
      );
    };
    const renderRow = ({ species, speciesCells }) =>
      h(
        "tr",
        h("th", { scope: "row" }, species ?? h("i", "Not identified")),
        hasStations
          ? columns.map((column) => renderCell(speciesCells, column))
          : h("td.bar", renderMeter(sumField(speciesCells, "visits") / maxValue)),
        h("td", h("strong", formatNumber(sumField(speciesCells, "visits")))),
        h("td", formatShare(sumField(speciesCells, "unreviewed"), sumField(speciesCells, "visits"))),
      );
    setChildren(body, rows.slice(0, visibleRowCount).map(renderRow));
    showAllButton.hidden = visibleRowCount >= rows.length;
    measureButtons.forEach((button) => button.setAttribute("aria-pressed", button.value === metric));
  }

  const showAllButton = h(
    "button.button.more",
    { onclick: () => updateTable((visibleRowCount = rows.length)) },
    `Show all ${rows.length}`,
  );
  const measureButtons = Object.entries({ visits: capitalize(words.visits), visits_per_day: "Per camera-day" }).map(
    ([value, label]) => h("button.button", { value, onclick: () => updateTable((metric = value)) }, label),
  );
  const formatCameraDays = ({ camera_days, dates_inferred }) =>
    camera_days === null ? "–" : formatNumber(camera_days, 1) + (dates_inferred ? "*" : "");
  const renderFooterRow = (name, formatColumn, ...trailingCells) =>
    h(
      "tr",
      h("th", { scope: "row" }, name),
      [...columns.map(formatColumn), ...trailingCells].map((cell) => h("td", cell)),
    );
  const stationHeaders = hasStations ? columns.map(({ station }) => station ?? `No ${words.station}`) : [""];
  const headers = [capitalize(words.species), ...stationHeaders, `All ${words.visits}`, "Unreviewed"];
  const hasEffort = sumField(columns, "camera_days") > 0;
  const table = h(
    "table.table.species",
    h(
      "thead",
      h(
        "tr",
        headers.map((name) => h("th", name)),
      ),
    ),
    body,
    hasStations &&
      h(
        "tfoot",
        hasEffort &&
          renderFooterRow("Camera-days", formatCameraDays, formatNumber(sumField(columns, "camera_days"), 1), ""),
        renderFooterRow(
          "Unreviewed",
          (column) => formatShare(column.unreviewed, column.visits),
          "",
          formatShare(unreviewed, visits),
        ),
      ),
  );
  updateTable();
  const inferredDatesNote =
    columns.some((column) => column.dates_inferred) &&
    " * From the first and last photo where no dates were given. A planned end is cut at the last card that was read.";
  return h(
    "section.card.stack",
    h(".row.spread", title, hasEffort && h(".switch", measureButtons)),
    h(".scroll", { tabindex: 0 }, table),
    showAllButton,
    h(
      "p.muted.small",
      `An unreviewed ${words.visit} counts under the model's first candidate, unless it looks like none.`,
      inferredDatesNote,
    ),
    estimatedCounts > 0 &&
      h(
        "p.muted.small",
        `In ${formatCount(estimatedCounts, words.visit, words.visits)}, nobody counted the ${words.subjects}. Exports mark those counts as estimates.`,
      ),
  );
}

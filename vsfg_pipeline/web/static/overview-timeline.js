// The overview's chart of visits and camera effort over time.

import { fetchJson } from "./api.js";
import { renderError, setChildren, h, renderSelect } from "./dom.js";
import { capitalize, formatCount, formatNumber, formatLocalTime, words } from "./words.js";

const MAX_AXIS_LABELS = 7;
const DATE_FORMATS = {
  day: { day: "numeric", month: "short" },
  week: { day: "numeric", month: "short", year: "numeric" },
  month: { month: "short", year: "numeric" },
  year: { year: "numeric" },
};

/** Return the timeline card, which stays hidden if no photo has a capture time. */
export function renderTimelineCard({ stations, cells }) {
  const listDistinct = (rows, name) => [...new Set(rows.map((row) => row[name]))].filter(Boolean).sort();
  const renderPicker = (name, emptyLabel, values) =>
    renderSelect(
      { name, "aria-label": capitalize(words[name]), hidden: !values.length, onchange: loadTimeline },
      emptyLabel,
      values,
    );
  const pickers = [
    renderPicker("species", `All ${words.species_plural}`, listDistinct(cells, "species")),
    renderPicker("station", `All ${words.stations}`, listDistinct(stations, "station")),
  ];
  const body = h(".stack.tight");
  const card = h(
    "section.card.stack",
    { hidden: true },
    h(".row.spread", h("h2", "Over time"), h(".pickers", pickers)),
    body,
  );
  let abortController;

  async function loadTimeline() {
    abortController?.abort();
    abortController = new AbortController();
    const parameters = new URLSearchParams(
      pickers.filter((picker) => picker.value).map((picker) => [picker.name, picker.value]),
    );
    try {
      const timeline = await fetchJson(`/api/overview/timeline?${parameters}`, undefined, {
        signal: abortController.signal,
      });
      card.hidden = !timeline.periods.length;
      setChildren(body, renderChart(timeline));
    } catch (error) {
      if (error.name === "AbortError") return;
      card.hidden = false;
      setChildren(body, renderError(error, loadTimeline));
    }
  }
  loadTimeline();
  return card;
}

function renderChart({ period, periods }) {
  const axisMax = 2 * Math.ceil(Math.max(1, ...periods.map((entry) => entry.visits)) / 2);
  const maxCameraDays = Math.max(0, ...periods.map((entry) => entry.camera_days));
  const labelInterval = Math.ceil(periods.length / MAX_AXIS_LABELS);
  const readout = h("span.small.readout", { "aria-live": "polite" });
  const renderBar = (kind, fraction) => h(`span.${kind}`, { style: { height: `${100 * fraction}%` } });

  const columns = periods.map(({ start, visits, unreviewed, camera_days }, index) => {
    const date = formatLocalTime(start, DATE_FORMATS[period]);
    const effort = maxCameraDays ? `, ${formatNumber(camera_days, 1)} camera-days` : "";
    const text = `${period === "week" ? "Week of " : ""}${date}: ${formatCount(visits, words.visit, words.visits)}, ${formatNumber(unreviewed)} unreviewed${effort}`;
    const updateReadout = () => setChildren(readout, text);
    return h(
      ".period",
      { role: "img", "aria-label": text, tabindex: -1, onpointerenter: updateReadout, onfocus: updateReadout },
      h(
        ".bars",
        renderBar("unreviewed", unreviewed / axisMax),
        renderBar("confirmed", (visits - unreviewed) / axisMax),
      ),
      h(".bars", renderBar("effort", maxCameraDays && camera_days / maxCameraDays)),
      index % labelInterval === 0 && index + labelInterval / 2 < periods.length && h("span.date", date),
    );
  });
  const handleKeydown = ({ key }) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (offset) columns[columns.indexOf(document.activeElement) + offset]?.focus();
  };
  const renderLegendEntry = (kind, label) => h("span.key.small.muted", h(`span.${kind}`), label);
  return [
    h(
      maxCameraDays ? ".chart" : ".chart.no-effort",
      h(
        ".axis",
        { "aria-hidden": "true" },
        h(
          "div",
          [axisMax, axisMax / 2, 0].map((tick) => h("span", formatNumber(tick))),
        ),
        maxCameraDays > 0 && h("span", formatNumber(maxCameraDays, 1)),
      ),
      h(
        ".periods",
        {
          tabindex: 0,
          role: "group",
          "aria-label": `${capitalize(words.visits)} by ${period}; arrow keys step through them`,
          onkeydown: handleKeydown,
        },
        columns,
      ),
    ),
    h(
      ".row.spread",
      h(
        ".row",
        renderLegendEntry("confirmed", `Confirmed ${words.visits} a ${period}`),
        renderLegendEntry("unreviewed", "Unreviewed"),
        maxCameraDays > 0 && renderLegendEntry("effort", "Camera-days"),
      ),
      readout,
    ),
  ];
}

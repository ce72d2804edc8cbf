// The overview's card for the last run and its problems.

import { h, renderMessage } from "./dom.js";
import { capitalize, formatCount, formatNumber, words } from "./words.js";

const LEVEL_CLASSES = { failure: "bad", warning: "warn", note: "" };
const SECONDS_PER_UNIT = { day: 86400, hour: 3600, minute: 60 };

function formatTimeAgo(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  const unit = Object.keys(SECONDS_PER_UNIT).find((name) => seconds >= SECONDS_PER_UNIT[name]);
  return unit ? `${formatCount(Math.floor(seconds / SECONDS_PER_UNIT[unit]), unit)} ago` : "just now";
}

const formatDateTime = (time) => new Date(time).toLocaleString("en-GB", { dateStyle: "full", timeStyle: "short" });

function renderStatusBadge({ running, finished, notices }) {
  if (notices.some(({ level }) => level === "failure")) return h("span.badge.bad", "Needs attention");
  if (running.length) return h("span.badge.good", `Under way: ${running.join(", ").toLowerCase()}`);
  if (!finished) return h("span.badge", "Waiting");
  return notices.some(({ level }) => level === "warning")
    ? h("span.badge.warn", "Finished, with warnings")
    : h("span.badge.good", "All is well");
}

function renderNotice({ level, title, advice, details }) {
  const heading = [h("strong", `${title}. `), renderMessage(advice)];
  if (!details.length) return h(`p.note.${LEVEL_CLASSES[level]}`, heading);
  return h(
    `details.note.${LEVEL_CLASSES[level]}`,
    h("summary", heading),
    h(
      "ul",
      details.map((line) => h("li", renderMessage(line))),
    ),
  );
}

function renderBatchTable({ latest, batches }) {
  const headers = [
    batches > latest.length ? `Latest of ${formatNumber(batches)} batches` : "Batch",
    "Read",
    "Files",
    capitalize(words.subjects),
  ];
  const renderRow = ({ batch, read, files, crops }) =>
    h(
      "tr",
      h("th", { scope: "row" }, batch),
      [read ? formatTimeAgo(read) : "not yet", formatNumber(files), formatNumber(crops)].map((cell) => h("td", cell)),
    );
  return h(
    "table.table",
    h(
      "thead",
      h(
        "tr",
        headers.map((name) => h("th", name)),
      ),
    ),
    h("tbody", latest.map(renderRow)),
  );
}

export function renderRunCard(run) {
  const summary = run.finished
    ? [`${capitalize(formatTimeAgo(run.finished))}: ${formatDateTime(run.finished)}.`]
    : renderMessage("Nothing has been read yet. `vsfg run` reads the folders that were added.");
  return h(
    "section.card.run",
    h(
      ".stack.tight",
      h(".row", h("h2", "Last run"), renderStatusBadge(run)),
      h("p.muted", summary),
      run.notices.map(renderNotice),
    ),
    run.latest.length > 0 && renderBatchTable(run),
  );
}

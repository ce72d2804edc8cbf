// The workspace's `words` settings, and formatters for numbers and times.

export const words = JSON.parse(document.body.dataset.words);

export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const formatNumber = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });

/** formatCount(3, words.visit, words.visits) returns "3 visits". */
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;

export const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

/** Format a probability without ever rounding it to 100% or 0%. */
export const formatProbability = (fraction) =>
  fraction > 0.99 ? ">99%" : fraction < 0.01 ? "<1%" : formatPercent(fraction);

/** Format a station's local time, which has no time zone, without converting it to the browser's. */
export function formatLocalTime(time, options = { dateStyle: "medium", timeStyle: "short" }) {
  const utc = new Date(`${time.slice(0, 10)}T${time.slice(11, 19) || "00:00"}Z`);
  return utc.toLocaleString("en-GB", { ...options, timeZone: "UTC" });
}

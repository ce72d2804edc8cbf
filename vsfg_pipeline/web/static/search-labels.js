// Format a search result's labels, time and origin.

import { formatLocalTime, words } from "./words.js";

/** Return the label or else the predicted species, which always ends in a question mark. */
export const formatResultLabel = (result) =>
  result.taxon ?? result.species ?? (result.predicted_species ? `${result.predicted_species}?` : "Not labelled");

export const formatAttributes = (result) =>
  words.attributes
    .map((name) => result[name])
    .filter(Boolean)
    .join(" · ");

export const formatCaptureTime = (result) => words.times && result.taken_at && formatLocalTime(result.taken_at);

/** Return the station or else the file name, which is all that distinguishes catalog photos. */
export const formatOrigin = (result) => result.station ?? result.path.split(/[\\/]/).at(-1);

// The overview's export card.

import { sendRequest } from "./api.js";
import { setChildren, h, renderMessage } from "./dom.js";
import { capitalize, words } from "./words.js";

const FORMATS = {
  observations: [capitalize(words.visits), `CSV: a row for each ${words.visit} and ${words.species}`],
  csv: [capitalize(words.subjects), `CSV: a row for each ${words.subject}, with its labels`],
  "camtrap-dp": ["Camtrap DP", "A package for publishing"],
  megadetector: ["MegaDetector", "JSON of every box"],
  coco: ["COCO", "JSON of boxes and labels"],
};

export function renderExportsCard() {
  const statusElement = h(".stack.tight", { role: "status" });
  const buttons = words.exports.map((format) => {
    const [name, description] = FORMATS[format];
    return h(
      "button.button.export",
      { onclick: () => downloadExport(format, name) },
      h("span", name),
      h("span.muted.small", description),
    );
  });

  async function downloadExport(format, name) {
    buttons.forEach((button) => (button.disabled = true));
    setChildren(statusElement, h("p.note", `Writing ${name}…`));
    try {
      const response = await sendRequest(`/api/exports/${format}`, {});
      const [, filename] = response.headers.get("Content-Disposition").match(/filename="(.+)"/);
      const href = URL.createObjectURL(await response.blob());
      h("a", { href, download: filename }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
      const notes = JSON.parse(decodeURIComponent(response.headers.get("X-Notes")));
      setChildren(
        statusElement,
        h("p.note.good", `${filename} is in your downloads.`),
        notes.map((note) => h("p.note.warn", renderMessage(note))),
      );
    } catch (error) {
      setChildren(statusElement, h("p.note.bad", renderMessage(error.message)));
    }
    buttons.forEach((button) => (button.disabled = false));
  }

  return h(
    "section.card.stack",
    h(
      ".stack.tight",
      h("h2", "Export"),
      h("p.muted", "Photos with people are left out, and sensitive places are hidden."),
    ),
    h(".grid.exports", buttons),
    statusElement,
  );
}

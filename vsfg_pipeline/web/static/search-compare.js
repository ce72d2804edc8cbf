// Dialogs that show the query beside a result or two candidates, with close-ups of their parts.

import { fetchJson, getFrameUrl } from "./api.js";
import { setChildren, h, renderLoading, renderPicture, renderMessage } from "./dom.js";
import { openDialog } from "./overlays.js";
import { formatResultLabel, formatCaptureTime, formatAttributes } from "./search-labels.js";
import { buildSubjectFormData } from "./search-subject.js";
import { capitalize, formatProbability, words } from "./words.js";

const CLOSE_UP_PIXELS = 320;
const CLOSE_UP_FRACTION = 0.3; // Relative to the crop's longer side.

export function compareWithResult(subject, results, initialIndex, { onShow, onAccept, searchWith }) {
  const query = !subject.text && createQueryColumn(subject);
  const body = h(".stack");
  const dialog = openDialog(query ? "Compare with a match" : "Photo", body, { wide: true });
  let index;

  function showResult(nextIndex) {
    if (!results[nextIndex]) return;
    onShow((index = nextIndex));
    const result = results[index];
    const facts = [
      `Similarity ${result.similarity.toFixed(2)}`,
      formatAttributes(result),
      result.station,
      formatCaptureTime(result),
    ];
    const match = createColumn(
      { cropId: result.crop_id },
      h("h3", formatResultLabel(result)),
      facts.filter(Boolean).join(" · "),
    );
    const acceptMatch = () => {
      onAccept(index);
      dialog.close();
    };
    const renderStepButton = (offset, label) =>
      h("button.button", { onclick: () => showResult(index + offset), disabled: !results[index + offset] }, label);
    setChildren(
      body,
      renderColumns([query, match].filter(Boolean)),
      h("p.muted.small.path", result.path),
      h(
        ".row.spread",
        h(
          ".row",
          renderStepButton(-1, "Previous"),
          h("span.muted.number", `${index + 1} of ${results.length}`),
          renderStepButton(1, "Next"),
        ),
        h(
          ".row",
          h(
            "a.button.quiet",
            { href: getFrameUrl(result.picture_id, result.frame_ms, 2560), target: "_blank" },
            "Whole photo",
          ),
          h("button.button", { onclick: () => searchWith(result.crop_id) }, "More like this"),
          h("button.button.primary", { onclick: acceptMatch }, "It is a match"),
        ),
      ),
    );
    if (!dialog.contains(document.activeElement)) dialog.querySelector("button").focus();
  }

  dialog.addEventListener("keydown", ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") showResult(index + (key === "ArrowLeft" ? -1 : 1));
  });
  showResult(initialIndex);
}

/** Compare the first candidate with the one at `chosenIndex`, or with the second if `chosenIndex` is 0. */
export function compareCandidates(subject, candidates, unknown, chosenIndex, onAccept) {
  const query = createQueryColumn(subject);
  const body = h(".stack");
  const dialog = openDialog("Compare candidates", body, { wide: true });
  const sides = [0, chosenIndex || 1].filter((index) => candidates[index]).map((index) => ({ index, example: 0 }));
  const formatCandidate = (candidate) =>
    unknown ? candidate.species : `${candidate.species} · ${formatProbability(candidate.probability)}`;

  function createCandidateColumn(side, position) {
    const { examples, species } = candidates[side.index];
    const updateSide = (changes, control) => {
      Object.assign(side, changes);
      columns[position] = createCandidateColumn(side, position);
      updateColumns();
      columns[position][control].focus();
    };
    const picker = h(
      "select.input",
      {
        "aria-label": `Candidate ${position + 1}`,
        onchange: () => updateSide({ index: picker.selectedIndex, example: 0 }, "picker"),
      },
      candidates.map((candidate, index) => h("option", { selected: index === side.index }, formatCandidate(candidate))),
    );
    const showNextExample = () => updateSide({ example: (side.example + 1) % examples.length }, "nextButton");
    const nextButton = h(
      "button.button.quiet",
      { onclick: showNextExample, disabled: examples.length < 2 },
      "Another example",
    );
    const acceptCandidate = () => {
      onAccept(side.index);
      dialog.close();
    };
    const footer = h(
      ".row",
      h("button.button.primary", { onclick: acceptCandidate, "aria-label": `It is ${species}` }, "It is this one"),
      nextButton,
    );
    const example = examples[side.example];
    const caption = example && `Labelled example ${side.example + 1} of ${examples.length}`;
    return { ...createColumn(example && { cropId: example.crop_id }, picker, caption), footer, picker, nextButton };
  }

  const columns = sides.map(createCandidateColumn);
  const updateColumns = () => setChildren(body, renderColumns([query, ...columns]));
  updateColumns();
}

const createQueryColumn = (subject) => createColumn(subject, h("h3", `Your ${words.subject}`), subject.file?.name);

/** Return the elements of a column. Its crop and its close-ups of known parts load asynchronously. */
function createColumn(subject, heading, caption) {
  const crop = h(".crop", h("span.picture", renderLoading("")));
  const closeUps = h(".close-ups");
  const loadCrop = async () => {
    if (!subject) throw new Error("No example of it can be shown.");
    const { image, points } = await fetchJson("/search/parts", buildSubjectFormData(subject));
    const source = h("img", { src: image });
    await source.decode();
    setChildren(crop, renderPicture(image));
    if (!words.close_ups) return;
    const names = Object.keys(points).sort();
    const noPartsNote = "No close-ups yet: its parts are neither marked nor learnt.";
    setChildren(
      closeUps,
      names.length ? names.map((name) => renderCloseUp(source, name, points[name])) : h("p.muted.small", noPartsNote),
    );
  };
  loadCrop().catch((error) => setChildren(crop, h("span.picture", h("p", renderMessage(error.message)))));
  return { heading: h(".heading", heading), crop, closeUps, caption: h("p.muted.small", caption) };
}

function renderCloseUp(image, name, { x, y, marked }) {
  const [width, height] = [image.naturalWidth, image.naturalHeight];
  const side = Math.min(CLOSE_UP_FRACTION * Math.max(width, height), width, height);
  const getStart = (center, length) => Math.min(Math.max(center * length - side / 2, 0), length - side);
  const canvas = h("canvas", { width: CLOSE_UP_PIXELS, height: CLOSE_UP_PIXELS, role: "img", "aria-label": name });
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.drawImage(image, getStart(x, width), getStart(y, height), side, side, 0, 0, CLOSE_UP_PIXELS, CLOSE_UP_PIXELS);
  return h(
    "figure",
    { title: marked ? "Marked by a person" : "Placed by the model" },
    canvas,
    h("figcaption.small", capitalize(name)),
  );
}

function renderColumns(columns) {
  const cells = columns.map((column) =>
    h(".side", column.heading, column.crop, column.caption, column.closeUps, column.footer ?? h("div")),
  );
  return h(".side-by-side", { style: { "--columns": columns.length } }, cells);
}

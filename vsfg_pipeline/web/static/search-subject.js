// Inputs for the search subject: a photo, a box in it, a crop of the lake, or a description.

import { getCropUrl, sendRequest } from "./api.js";
import { createBoxEditor } from "./boxes.js";
import { renderField, setChildren, h, renderPicture, renderMessage } from "./dom.js";
import { showToast } from "./overlays.js";
import { formatCount, words } from "./words.js";

/** Return the subject as FormData for /search and /search/parts. */
export function buildSubjectFormData({ file, box, cropId, text }) {
  const form = new FormData();
  for (const [name, value] of Object.entries({ image: file, box: box?.join(","), crop_id: cropId, text })) {
    if (value) form.set(name, value);
  }
  return form;
}

/** Call onPhoto(file) when a file is dropped or pasted anywhere on the page. */
export function listenForPhotos(onPhoto) {
  const acceptFiles = (event, files) => {
    if (!files.length) return;
    event.preventDefault();
    if (files.length > 1) showToast(`One photo at a time: searching with the first of ${files.length}.`);
    onPhoto(files[0]);
  };
  const setDropping = (isDropping) => document.body.classList.toggle("dropping", isDropping);
  addEventListener("paste", (event) => acceptFiles(event, event.clipboardData.files));
  addEventListener("dragover", (event) => {
    event.preventDefault();
    setDropping(event.dataTransfer.types.includes("Files"));
  });
  addEventListener("dragleave", (event) => event.relatedTarget || setDropping(false));
  addEventListener("drop", (event) => {
    setDropping(false);
    acceptFiles(event, event.dataTransfer.files);
  });
}

export function renderDropZone(onPhoto) {
  const handleChange = () => input.files.length && onPhoto(input.files[0]);
  const input = h("input", { type: "file", accept: "image/*,.heic,.heif", hidden: true, onchange: handleChange });
  return h(
    ".drop-zone",
    h("img", { src: "/static/photo.svg", alt: "", width: 72, height: 72 }),
    h("h2", "Drop or paste a photo"),
    h("button.button.primary", { onclick: () => input.click() }, "Choose a photo"),
    h("p.muted.small", "It is not stored, and does not join the collection."),
    input,
  );
}

export function renderDescriptionForm(text, isAvailable, onText) {
  if (!isAvailable) {
    return h(
      "p.muted.small",
      renderMessage("To search by description too, turn on `search.description.enabled` and use `vsfg run`."),
    );
  }
  const input = h("input.input", {
    type: "search",
    value: text,
    placeholder: words.description,
    required: true,
    maxlength: 1000,
  });
  const handleSubmit = (event) => {
    event.preventDefault();
    if (input.value.trim()) onText(input.value.trim());
  };
  return h(
    "form.describe",
    { onsubmit: handleSubmit },
    renderField(text ? "Description" : "Or describe it", input),
    h("button.button", "Find"),
  );
}

/** Return {element, showAnswer, showFailure, release}. Call onBox(box) when a box is selected or drawn. */
export function createSubjectCard({ file, cropId }, hasDetector, onBox) {
  if (file) return createPhotoCard(file, hasDetector, onBox);
  const element =
    cropId && h(".query-crop", renderPicture(getCropUrl(cropId), `The ${words.subject} being searched for`));
  return { element, showAnswer() {}, showFailure() {}, release() {} };
}

function createPhotoCard(file, hasDetector, onBox) {
  let detectedBoxes = null;
  let drawnBox = null;
  const selectBox = (box) => {
    showBoxes(box);
    onBox(box);
  };
  const editor = createBoxEditor({
    src: URL.createObjectURL(file),
    alt: "Your photo",
    onPick: (index) => selectBox(getAllBoxes()[index]),
    onDraw: (box) => selectBox((drawnBox = box)),
  });
  const hint = h("p.muted.small", `Looking for ${words.subjects}…`);
  const release = () => URL.revokeObjectURL(editor.image.src);
  const getAllBoxes = () => [...(detectedBoxes ?? []), ...(drawnBox ? [drawnBox] : [])];

  function showBoxes(selectedBox) {
    const getLabel = (box, index) =>
      box === drawnBox ? "Yours" : detectedBoxes.length > 1 ? String(index + 1) : undefined;
    editor.setBoxes(
      getAllBoxes().map((box, index) => ({ box, label: getLabel(box, index), selected: box === selectedBox })),
    );
  }

  async function showConverted() {
    release();
    try {
      editor.image.src = URL.createObjectURL(
        await (await sendRequest("/search/preview", buildSubjectFormData({ file }))).blob(),
      );
    } catch {
      editor.element.hidden = true; // The search request fails too, and displays the error.
    }
  }
  editor.image.addEventListener("error", showConverted, { once: true });

  function showAnswer(answer) {
    if (!detectedBoxes) {
      detectedBoxes = answer.boxes;
      showBoxes(drawnBox ?? detectedBoxes[0]);
    }
    const countText = `${formatCount(detectedBoxes.length, words.subject, words.subjects)} found.`;
    if (detectedBoxes.length)
      setChildren(
        hint,
        `${countText} ${detectedBoxes.length > 1 ? "Pick one, or drag" : "Drag"} to draw your own box.`,
      );
    else if (answer.box) setChildren(hint, "Drag to draw another box.");
    else if (!hasDetector) setChildren(hint, `Several ${words.subjects} in the photo? Drag a box round one.`);
    else setChildren(hint, `No ${words.subject} was picked out, so the whole photo was used. Drag to draw a box.`);
  }

  const showFailure = () => detectedBoxes || setChildren(hint, file.name);
  return { element: h(".stack.tight", editor.element, hint), showAnswer, showFailure, release };
}

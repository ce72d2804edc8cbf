// The frame editor: draw a missed box, label a box, mark its parts, and list its earlier labels.

import { fetchJson, getFrameUrl } from "./api.js";
import { ARROW_DIRECTIONS, createBoxEditor } from "./boxes.js";
import { renderField, setChildren, h, loadInto, renderMessage, renderSelect } from "./dom.js";
import { openDialog } from "./overlays.js";
import { promptForName, formatLabel } from "./review-names.js";
import { capitalize, formatLocalTime, words } from "./words.js";

const FIXED_VALUES = { sex: ["female", "male"], occlusion: ["none", "partial", "heavy"] };
const SUGGESTED_VALUES = { age: ["adult", "subadult", "juvenile"], season: ["spring", "summer", "autumn", "winter"] };
const STATUS_CAPTIONS = { weak: "too faint", static: "static", rejected: "rejected" };

/** Create the count and attribute fields. `getChanges()` returns only the values that differ from `initial`. */
export function createDetailFields(initial = { attributes: {} }) {
  const count = h("input.input", { type: "number", min: 1, max: 999999, value: initial.count, inputmode: "numeric" });
  const controls = words.attributes.map((name) => {
    const control = FIXED_VALUES[name]
      ? renderSelect({}, "", FIXED_VALUES[name])
      : h("input.input", { maxlength: 200, list: `usual-${name}` });
    control.value = initial.attributes[name] ?? "";
    return [name, control];
  });
  const lists = Object.entries(SUGGESTED_VALUES).map(([name, values]) =>
    h(
      "datalist",
      { id: `usual-${name}` },
      values.map((value) => h("option", { value })),
    ),
  );
  const fields = controls.map(([name, control]) => renderField(capitalize(words[name]), control));
  const getChanges = () => ({
    count: count.value && count.valueAsNumber !== initial.count ? count.valueAsNumber : null,
    attributes: Object.fromEntries(
      controls
        .map(([name, { value }]) => [name, value.trim()])
        .filter(([name, value]) => value && value !== initial.attributes[name]),
    ),
  });
  return { element: h(".fields", renderField("Count in the frame", count), fields, lists), getChanges };
}

/**
 * Open the editor, and resolve when it closes. `save(body, message)` stores a label request or throws.
 * `name` is the default species of a new box.
 */
export function openFrameEditor(tile, { parts, name, save }) {
  const target = { picture_id: tile.picture_id, frame_ms: tile.frame_ms ?? 0 };
  const src = getFrameUrl(target.picture_id, target.frame_ms, 2048);
  const body = h(".editor");
  const loadFrame = () =>
    fetchJson(`/api/review/frames/${encodeURIComponent(target.picture_id)}?frame_ms=${target.frame_ms}`);

  function renderEditor({ subjects, station, taken_at: time }, focusBox, notice) {
    const sidebar = h(".stack");
    const frameSubject = subjects.pop();
    const editor = createBoxEditor({
      src,
      alt: tile.file,
      onPick: (index) => selectSubject(subjects[index]),
      onDraw: addBox,
    });
    editor.image.addEventListener("load", ({ target }) =>
      body.style.setProperty("--aspect-ratio", target.naturalWidth / target.naturalHeight),
    );

    function addBox(box) {
      subjects = [
        ...subjects.filter(({ status }) => status !== "new"),
        { box, status: "new", attributes: {}, parts: {}, statements: [] },
      ];
      selectSubject(subjects.at(-1));
    }

    function selectSubject(subject) {
      const getCaption = ({ label, status }) =>
        formatLabel(label) ?? STATUS_CAPTIONS[status] ?? (status === "new" ? "new" : "no name");
      editor.setBoxes(
        subjects.map((other) => ({ box: other.box, label: getCaption(other), selected: other === subject })),
      );
      const saveLabel = async (species, fields, message) => {
        await save({ ...fields, targets: [{ ...target, box: subject.box, species }] }, message);
        setChildren(body, renderEditor(await loadFrame(), subject.box, message));
      };
      setChildren(
        sidebar,
        notice && h("p.note.good", { role: "status" }, notice),
        renderSubjectForm(subject, { src, image: editor.image, parts, name, saveLabel }),
      );
      notice = null;
    }

    selectSubject(
      subjects.find(
        ({ box }) => focusBox && box.every((coordinate, index) => Math.abs(coordinate - focusBox[index]) < 0.001),
      ) ?? frameSubject,
    );
    const help = h(
      "p.muted.small",
      [
        station,
        words.times && time && formatLocalTime(time),
        `Drag over a ${words.subject} that was missed, or pick a box.`,
      ]
        .filter(Boolean)
        .join(" · "),
    );
    return [h(".stack.tight", editor.element, help), sidebar];
  }

  const dialog = openDialog(
    tile.file,
    loadInto(body, loadFrame, (frame) => renderEditor(frame, tile.box ?? tile.hint)),
    { wide: true },
  );
  return new Promise((resolve) => dialog.addEventListener("close", resolve));
}

function renderSubjectForm(subject, { src, image, parts, name, saveLabel }) {
  const isCrop = subject.status === "kept";
  let selectedName = subject.box && !isCrop && name ? { species: name } : null;
  const details = createDetailFields(subject);
  const marker = subject.box && parts.length > 0 && createPartMarker(subject, src, image, parts);
  const errorNote = h("p.note.bad", { role: "alert", hidden: true });
  const getNameText = () => formatLabel(selectedName?.species ?? subject.label) ?? `Choose the ${words.species}…`;
  const changeName = async () => {
    selectedName = (await promptForName(capitalize(words.species))) ?? selectedName;
    nameButton.textContent = getNameText();
  };
  const nameButton = h("button.button.name", { type: "button", onclick: changeName }, getNameText());
  const trySave = (...args) =>
    saveLabel(...args).catch((error) => (setChildren(errorNote, renderMessage(error.message)).hidden = false));
  const handleSubmit = (event) => {
    event.preventDefault();
    const fields = {
      ...details.getChanges(),
      parts: marker ? marker.changes : {},
      new_name: selectedName?.isNew ?? false,
    };
    trySave(
      selectedName?.species ?? "",
      fields,
      subject.box && !isCrop ? "Box saved. The next run crops it." : "Saved.",
    );
  };
  const rejectBox = () => trySave("blank", {}, "Box rejected.");
  return h(
    "form.stack",
    { onsubmit: handleSubmit },
    h(
      ".stack.tight",
      h("span.eyebrow", !subject.box ? "The whole frame" : isCrop ? "This box" : "Not a crop yet"),
      nameButton,
    ),
    marker && marker.element,
    details.element,
    errorNote,
    h(
      ".row.saving",
      h("button.button.primary", subject.box && !isCrop ? "Keep this box" : "Save"),
      isCrop && h("button.button.danger", { type: "button", onclick: rejectBox }, `No ${words.subject}`),
    ),
    subject.statements.length > 0 && h("ul.statements", subject.statements.map(renderStatement)),
  );
}

function renderStatement({ by, at, value }) {
  const values = [
    formatLabel(value.species),
    value.count,
    ...words.attributes.map((name) => value[name]),
    ...Object.keys(value.parts ?? {}),
  ];
  const text = values.filter(Boolean).join(", ");
  const time = new Date(at).toLocaleDateString("en-GB", { dateStyle: "medium" });
  return (
    text && h("li", h("b", by), `: ${text} `, value.overrules && h("span.badge", "ruling"), h("span.muted", ` ${time}`))
  );
}

/** Create a close-up of the box, where a click or the arrow keys position a part. Points are in 0..1 of the picture. */
function createPartMarker({ box: [x, y, boxWidth, boxHeight], parts: marked }, src, image, names) {
  const changes = {};
  const zoom = h("img", { src, alt: "", draggable: "false" });
  const dots = h("div");
  const view = h(
    ".closeup",
    { tabindex: 0, role: "group", "aria-label": "Close-up. Tap, or use the arrows, to place the part." },
    zoom,
    dots,
  );
  const buttons = h(".stack.tight");
  let activePart = names[0];
  let viewport = [x, y, boxWidth, boxHeight];
  const getPoint = (part) => (part in changes ? changes[part] : marked[part]);

  function fitViewport() {
    const aspectRatio = image.naturalWidth / image.naturalHeight;
    const viewWidth = 1.1 * Math.max(boxWidth, boxHeight / aspectRatio);
    viewport = [
      x + (boxWidth - viewWidth) / 2,
      y + (boxHeight - viewWidth * aspectRatio) / 2,
      viewWidth,
      viewWidth * aspectRatio,
    ];
    Object.assign(zoom.style, {
      width: `${100 / viewport[2]}%`,
      left: `${(-100 * viewport[0]) / viewport[2]}%`,
      top: `${(-100 * viewport[1]) / viewport[3]}%`,
    });
    updateMarks();
  }

  function updateMarks() {
    const getPosition = ([px, py]) => ({
      left: `${(100 * (px - viewport[0])) / viewport[2]}%`,
      top: `${(100 * (py - viewport[1])) / viewport[3]}%`,
    });
    setChildren(
      dots,
      names.filter(getPoint).map((part) => h("span.dot", { style: getPosition(getPoint(part)) }, h("span", part))),
    );
    const createPartHandler = (part) => () => {
      activePart = part;
      updateMarks();
      view.focus();
    };
    const renderPartButton = (part) =>
      h(
        "button.button",
        { type: "button", "aria-pressed": String(part === activePart), onclick: createPartHandler(part) },
        capitalize(part),
        getPoint(part) && " ✓",
      );
    const clearButton = h(
      "button.button.quiet",
      { type: "button", disabled: !getPoint(activePart), onclick: () => setPoint(null) },
      "Unmark",
    );
    setChildren(buttons, names.map(renderPartButton), clearButton);
  }

  function setPoint(point) {
    changes[activePart] = point && point.map((coordinate) => Number(Math.min(Math.max(coordinate, 0), 1).toFixed(4)));
    updateMarks();
  }

  view.addEventListener("click", ({ clientX, clientY }) => {
    const { left, top, width } = view.getBoundingClientRect();
    setPoint([
      viewport[0] + (viewport[2] * (clientX - left)) / width,
      viewport[1] + (viewport[3] * (clientY - top)) / width,
    ]);
    activePart = names.find((part) => !getPoint(part)) ?? activePart;
    updateMarks();
  });
  view.addEventListener("keydown", (event) => {
    if (!(event.key in ARROW_DIRECTIONS)) return;
    event.preventDefault();
    const origin = getPoint(activePart) ?? [x + boxWidth / 2, y + boxHeight / 2];
    setPoint(
      origin.map((coordinate, axis) => coordinate + 0.02 * ARROW_DIRECTIONS[event.key][axis] * viewport[2 + axis]),
    );
  });
  image.decode().then(fitViewport, updateMarks);
  return { element: h(".parts", view, buttons), changes };
}

// The definition of each queue: its title, help text and commands.
//
// `getCommands(item, actions)` returns the buttons, each with its shortcut key. review-item.js implements `actions`.

import { formatLabel } from "./review-names.js";
import { createPeopleView } from "./review-people.js";
import { capitalize, words } from "./words.js";

const { subject, species, visits } = words;

const buildNameCommand = (actions, isPrimary = false) => ({
  key: isPrimary ? "Enter" : "n",
  alternateKey: "n",
  label: "Name…",
  run: actions.promptForLabel,
});
const buildCommonCommands = (actions) => [
  { key: "u", label: "Unknown", run: () => actions.labelSelection("unknown") },
  { key: "x", label: `No ${subject}`, danger: true, run: () => actions.labelSelection("blank") },
  { key: "d", label: "Details…", run: actions.editDetails },
];
const buildConfirmCommands = (actions, name, verb = "Confirm") =>
  name
    ? [
        { key: "Enter", label: `${verb} ${formatLabel(name)}`, run: () => actions.labelSelection(name) },
        buildNameCommand(actions),
      ]
    : [buildNameCommand(actions, true)];

const VISIT_QUEUE = {
  group: "Identify",
  getCaption: (tile, { unknown }) => (unknown || tile.unknown ? null : tile.suggestion),
  isSelected: (tile, { candidates, unknown }) =>
    unknown || !candidates.length || (!tile.unknown && (!tile.suggestion || tile.suggestion === candidates[0].species)),
  getCommands: (item, actions) => [
    ...buildConfirmCommands(actions, !item.unknown && item.candidates[0]?.species),
    ...buildCommonCommands(actions),
  ],
};

const QUEUE_DEFINITIONS = {
  recent: {
    ...VISIT_QUEUE,
    title: capitalize(words.recent),
    help: `The ${visits} in the latest batches, least certain first.`,
    doneMessage: `Every ${words.visit} in the latest batches has a name.`,
  },
  earlier: {
    ...VISIT_QUEUE,
    title: `Earlier ${visits}`,
    help: `Older ${visits} that have no name yet, least certain first.`,
    doneMessage: `Every older ${words.visit} has a name.`,
  },
  lookalikes: {
    group: "Identify",
    title: "Look-alikes",
    help: "Tap a picture to leave it out, or its caption to correct it. Each grid learns from the last.",
    doneMessage: `Every ${subject} has a name.`,
    getCaption: (tile) => tile.suggestion,
    getCommands: (item, actions) => [
      ...(item.unknown
        ? [buildNameCommand(actions, true)]
        : [
            { key: "Enter", label: "Confirm as captioned", run: actions.confirmSuggestions },
            buildNameCommand(actions),
          ]),
      ...buildCommonCommands(actions),
    ],
  },
  unknowns: {
    group: "Identify",
    title: "Unknowns",
    help: `These look like no ${species} that has been named, or someone could not tell.`,
    doneMessage: "Nothing unfamiliar is waiting.",
    getCommands: (item, actions) => [buildNameCommand(actions, true), ...buildCommonCommands(actions)],
  },
  conflicts: {
    group: "Labels",
    title: "Conflicts",
    help: "These have two names, and are left out of training until one is chosen. Your answer is a ruling.",
    doneMessage: "Nobody disagrees.",
    getCommands: (item, actions) => [buildNameCommand(actions), ...buildCommonCommands(actions)],
  },
  doubts: {
    group: "Labels",
    title: "Likely wrong",
    help: `These look much more like another ${species} than the one that they are labelled.`,
    doneMessage: "No label looks wrong.",
    getQuestion: ({ tiles }) => `Labelled ${tiles[0].label}`,
    getCommands: ({ tiles }, actions) => [
      ...buildConfirmCommands(actions, tiles[0].label, "Keep"),
      ...buildCommonCommands(actions),
    ],
  },
  unpinned: {
    group: "Labels",
    title: `Which ${subject}?`,
    help: `The frame has a label, and it is not clear which ${subject} it means. Select the ones that it does.`,
    doneMessage: `Every label has its ${subject}.`,
    isSelected: (tile, { tiles, names }) => tiles.length === 1 || names.includes(tile.suggestion),
    getCommands: ({ names }, actions) => [
      ...buildConfirmCommands(actions, names.length === 1 && names[0]),
      ...buildCommonCommands(actions),
    ],
  },
  boxless: {
    group: "Labels",
    title: "No box found",
    isSelectionFixed: true,
    hidesChoices: true,
    help: "The label counts as an observation already. With a box, it can be searched and trained on too.",
    doneMessage: "Every label has a box.",
    getCommands: (item, actions) => [
      { key: "Enter", label: "Draw the box", run: actions.editFrame },
      { key: "l", label: "Leave without a box", run: () => actions.markChecked("Left without a box") },
      buildNameCommand(actions),
    ],
  },
  spelling: {
    group: "Labels",
    title: "Spelling",
    isSelectionFixed: true,
    hidesChoices: true,
    help: "A name that is one letter from another counts for nothing until you say what it means.",
    doneMessage: "No name looks misspelt.",
    getCommands: ({ names: [written, likely] }, actions) => [
      { key: "Enter", label: `It means ${likely}`, run: () => actions.submitSpelling(likely) },
      { key: "o", label: `It is its own ${species}`, run: () => actions.submitSpelling(written) },
      { key: "n", label: "It means another…", run: actions.promptForSpelling },
    ],
  },
  pairs: {
    group: "Pictures",
    title: "Near duplicates",
    isSelectionFixed: true,
    help: "Duplicates share a label, and count once in training and search. The next run applies your answer.",
    doneMessage: "No pair is in doubt.",
    getQuestion: () => "Are these the same picture?",
    getCommands: (item, actions) => [
      { key: "y", label: "The same picture", run: () => actions.submitPair(true) },
      { key: "n", label: "Different pictures", run: () => actions.submitPair(false) },
    ],
  },
  static: {
    group: "Pictures",
    title: "Static objects",
    help: `This never moved, so it is left out of training and search. A sitting ${subject} can look like that.`,
    doneMessage: "No static object is waiting.",
    getCommands: (item, actions) => [
      {
        key: "Enter",
        label: `None is a ${subject}`,
        requiresFullSelection: true,
        run: () => actions.markChecked("Confirmed a static object"),
      },
      { ...buildNameCommand(actions), label: `Name as a ${subject}…` },
      { key: "k", label: "Keep without a name", run: () => actions.labelSelection("") },
    ],
  },
  empty: {
    group: "Pictures",
    title: "Judged empty",
    help: `The likeliest to hide a ${subject} come first. Open a frame to draw a box, or tap it to leave it out.`,
    doneMessage: "Every empty frame has been looked at.",
    getCommands: (item, actions) => [
      { key: "Enter", label: "Confirm as empty", run: () => actions.labelSelection("blank") },
      buildNameCommand(actions),
    ],
  },
  people: {
    group: "Pictures",
    title: "People",
    createView: createPeopleView,
    hideWhenEmpty: true,
    help: "These pictures are withheld from exports and, by default, from the pages, because a person may be in them.",
    doneMessage: "Every withheld picture has been reviewed.",
  },
};

// `people` does not depend on words.queues: it is the only way for the page to release a withheld picture.
export const QUEUES = Object.fromEntries([...words.queues, "people"].map((name) => [name, QUEUE_DEFINITIONS[name]]));

export const SHORTCUT_HELP = [
  ["Enter", "Give the highlighted answer"],
  ["1 – 9", `Name the selection as that ${species}`],
  ["N", "Type a name for the selection"],
  ["← ↑ → ↓", "Move between pictures"],
  ["Space", "Select or leave out this picture"],
  ["A", "Select all, or none"],
  ["C", "Correct this picture alone"],
  ["E", "Open its frame, to draw a box or mark parts"],
  ["D", "Set the count and attributes"],
  ["U", `${capitalize(species)} unknown`],
  ["X", `No ${subject} here`],
  ["S", "Skip"],
  ["B", "Back"],
  ["Z", "Undo"],
  ["R", "Reveal a withheld picture"],
  ["P", "Keep it withheld: a person is in it"],
];

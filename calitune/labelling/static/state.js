// All that the page knows. Actions change it and call `redraw`, and the page is drawn from it.
//
// An answer is a list of labels, or null where there is none. A change is {id, before, after}, with
// the optional fields of `Change` in changes.py.

export const CANNOT_TELL = "cannot tell";
export const LEAVE_OUT = "leave out";

export const state = {
  project: null, // as the server last told it: `State` in changes.py
  answers: new Map(), // the saved ones, by id
  unsaved: [], // changes, in order; each stays until the server has replied to it
  trouble: "", // why the server cannot be used just now
  refused: new Map(), // from an id to the reason why its change was not made
  own: new Set(), // the ids that this tab has answered
  outdated: new Map(), // what this tab held before another tab or an editor changed an answer
  lost: new Map(), // answers that have gone from the file, and can be put back
  warnings: [],
  history: [], // for each step, the changes that take it back, and where the cursor was

  view: "batch",
  sheets: {}, // by view: {view, groups, tiles, current}, or {message} in its place
  search: "",
  shown: new Map(), // from an id to whether its picture arrived; absent while it is on its way
  movedAt: 0, // when the cursor last moved by itself
  ignored: "", // why the last key did nothing

  size: 120,
  zoom: null, // {id, scale, range} while it is open; a scale of 1 fits the frame
  window: null, // {black, white} if the zoom does not use the project's
};

const drawers = [];

export function onRedraw(...added) {
  drawers.push(...added);
}

export function redraw() {
  drawers.forEach((draw) => draw());
}

/** The sheet on the screen, unless a message stands in its place. */
export function sheet() {
  return state.sheets[state.view]?.tiles?.length ? state.sheets[state.view] : null;
}

export const isClass = (name) => name !== CANNOT_TELL && name !== LEAVE_OUT;
export const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);

function lastChange(id) {
  return state.unsaved.findLast((change) => change.id === id);
}

export function answer(id) {
  const change = lastChange(id);
  return change ? change.after : (state.answers.get(id) ?? null);
}

export function isChecked(id) {
  return lastChange(id)?.checked ?? state.project.checked.includes(id);
}

/** A suspect's earlier answer is the very thing in doubt, so it does not count. */
export function answerOf({ id, label }) {
  return label && !isChecked(id) ? null : answer(id);
}

export function unanswered(tiles) {
  return tiles.filter((tile) => answerOf(tile) === null);
}

/** The labels that a multi-label key changes. A suggestion is none of them until it is accepted. */
export function labelsOf(tile) {
  return (answerOf(tile) ?? tile.label ?? []).filter(isClass);
}

/** The saved classes, and those that only unsaved answers name. */
export function classNames() {
  const coming = state.unsaved.flatMap(({ after }) => after ?? []).filter(isClass);
  return [...new Set([...state.project.classes.map(({ name }) => name), ...coming])];
}

/** None if it names a class that has since been renamed, since accepting it would revive that. */
export function suggestionOf({ suggested }) {
  return suggested?.every((name) => classNames().includes(name)) ? suggested : null;
}

// Giving, renaming and taking back answers. One is given only for an image that was shown.

import { tilesInSight } from "./grid.js";
import { before, save } from "./saving.js";
import { advance, load, move, search, select } from "./sheets.js";
import {
  answer,
  answerOf,
  CANNOT_TELL,
  isChecked,
  labelsOf,
  LEAVE_OUT,
  sheet,
  state,
  suggestionOf,
  unanswered,
} from "./state.js";

const GLANCE = 400; // milliseconds; an Enter that comes sooner was meant for the last image

/** Save the changes as one step, which `undo` takes back. */
function step(changes) {
  const back = changes.map(({ id, after, rename }) => {
    const checked = isChecked(id);
    return { id, before: after, after: answer(id), checked, rename: rename?.toReversed() };
  });
  state.history.push({ back, shown: sheet(), current: sheet().current });
  save(changes.map((change) => ({ ...change, before: before(change.id) })));
}

function give(tiles, after) {
  step(tiles.map(({ id, label, picture }) => ({ id, after, picture, checked: Boolean(label) })));
}

function ignore(why) {
  state.ignored = why;
  return true;
}

function isUnseen() {
  const hasArrived = state.shown.get(sheet().current.id);
  return !hasArrived && ignore("Nothing was saved, since this image has not been shown.");
}

function isTooSoon() {
  const isSoon = Math.abs(Date.now() - state.movedAt) < GLANCE;
  return isSoon && ignore("That came too soon after the last answer, so it was ignored.");
}

function answerAndAdvance(labels) {
  give([sheet().current], labels);
  advance();
}

/** For multi-label data, a class is switched on or off, and the cursor stays. */
export function chooseClass(name) {
  if (!sheet() || isUnseen()) return;
  if (!state.project.several) return answerAndAdvance([name]);
  const labels = new Set(labelsOf(sheet().current));
  if (!labels.delete(name)) labels.add(name);
  // Switching a slip off again does not say that a new image has no label.
  give([sheet().current], labels.size || state.view !== "batch" ? [...labels].sort() : null);
  state.movedAt = 0;
}

/** This also answers an image that could not be read. */
export function cannotTell() {
  const { id, earlier } = sheet().current;
  if (state.shown.has(id) || !isUnseen()) answerAndAdvance(earlier ?? [CANNOT_TELL]);
}

export function noLabel() {
  if (state.project.several && !isUnseen()) answerAndAdvance([]);
}

export function keepLabel() {
  if (sheet().current.label && !isUnseen()) answerAndAdvance(sheet().current.label);
}

export function leaveOut() {
  if (state.view !== "batch" && !isUnseen()) answerAndAdvance([LEAVE_OUT]);
}

/** Enter: take the current image as it stands, with its answer or else its suggestion, and go on. */
export function confirm() {
  const { current, tiles } = sheet();
  if (state.view === "answers") return move(1);
  if (isTooSoon()) return;
  if (!unanswered(tiles).length) return load(state.view);
  if (answerOf(current)) return advance();
  const suggested = suggestionOf(current.group);
  if (suggested && !isUnseen()) answerAndAdvance(suggested);
}

/** The group's images that are on the screen and have no answer. */
export function acceptable(group) {
  const tiles = state.zoom ? [sheet().current] : tilesInSight(group);
  return suggestionOf(group) ? unanswered(tiles).filter(({ id }) => state.shown.get(id)) : [];
}

export function accept(group) {
  const tiles = acceptable(group);
  if (!tiles.length || isTooSoon()) return;
  give(tiles, group.suggested);
  select(tiles.at(-1));
  advance();
}

/** If `name` is a class already, the two are merged. */
export function rename(old, name) {
  const ids = new Set([...state.answers.keys(), ...state.unsaved.map(({ id }) => id)]);
  const changes = [...ids]
    .filter((id) => answer(id)?.includes(old))
    .map((id) => {
      const after = [...new Set(answer(id).map((each) => (each === old ? name : each)))].sort();
      state.outdated.delete(id);
      return { id, after, checked: isChecked(id), rename: [old, name] };
    });
  if (old !== name && changes.length) step(changes);
  state.warnings = []; // such as the one that this name is misspelt
  search("");
  select(sheet().groups.find(({ title }) => title === name)?.tiles[0]);
}

export function undo() {
  if (!state.history.length) return;
  const { back, shown, current } = state.history.pop();
  save(back);
  state.view = shown.view;
  state.sheets[shown.view] = shown;
  select(current);
}

export function putBack() {
  save([...state.lost].map(([id, after]) => ({ id, before: null, after })));
}

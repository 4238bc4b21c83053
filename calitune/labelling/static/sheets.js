// Loading a view's sheet, and moving its cursor. A sheet has groups, and a group has tiles.

import { sync } from "./saving.js";
import { redraw, sheet, state, unanswered } from "./state.js";
import * as answers from "./views/answers.js";
import * as batch from "./views/batch.js";
import * as suspects from "./views/suspects.js";

export const VIEWS = { batch, suspects, answers };
const MORE = 200; // tiles

export async function load(view) {
  const waiting = (state.sheets[view] = { message: VIEWS[view].waiting });
  state.view = view;
  redraw();
  try {
    await sync(); // the next batch learns from every answer so far
    if (state.trouble && (view !== "answers" || !state.project)) throw new Error(state.trouble);
    const groups = await VIEWS[view].groups();
    if (state.sheets[view] === waiting) state.sheets[view] = sheetOf(view, groups);
  } catch (error) {
    Object.assign(waiting, { message: error.message, hasFailed: true });
  }
  state.movedAt = Date.now();
  redraw();
}

export function switchTo(view) {
  state.zoom = null;
  if (view === "answers" || !state.sheets[view]?.tiles) return load(view);
  state.view = view;
}

export function search(text) {
  state.search = text;
  if (state.project) state.sheets.answers = sheetOf("answers", answers.groups());
}

function sheetOf(view, groups) {
  if (!groups.length) return { message: VIEWS[view].empty() };
  for (const group of groups) {
    group.all = group.picks.map((pick) => ({ ...pick, group }));
    group.tiles = group.all.slice(0, group.most);
    group.all.forEach(({ id }) => state.outdated.delete(id)); // it shows the present answer
  }
  const tiles = groups.flatMap((group) => group.tiles);
  return { view, groups, tiles, current: tiles[0] };
}

export function showMore(group) {
  group.tiles = group.all.slice(0, group.tiles.length + MORE);
  sheet().tiles = sheet().groups.flatMap(({ tiles }) => tiles);
}

export function select(tile) {
  sheet().current = tile ?? sheet().current;
  state.movedAt = 0;
}

export function move(step) {
  const { tiles, current } = sheet();
  select(tiles[tiles.indexOf(current) + step]);
}

/** On to the next image without an answer, finishing this group first. */
export function advance() {
  const { tiles, current } = sheet();
  const onwards = (among) => {
    const place = among.indexOf(current);
    return unanswered([...among.slice(place), ...among.slice(0, place)])[0];
  };
  select(onwards(current.group.tiles) ?? onwards(tiles));
  state.movedAt = Date.now();
}

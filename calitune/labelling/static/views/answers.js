// "All answers": every row of corrections.csv, by class, the latest first.

import { asText, byName, count } from "../dom.js";
import { answer, isClass, state } from "../state.js";

const FIRST = 16; // images of each class, until more are asked for
const DISPUTED = {
  title: "Answered in two ways",
  note: "A merge left different answers for these. Give each the right one.",
};

export const waiting = "Reading the answers…";
export const empty = () =>
  state.search ? "No answer's file or class has that in its name." : "There are no answers yet.";

export function groups() {
  const wanted = state.search.trim().normalize().toLowerCase();
  const matches = (text) => text.normalize().toLowerCase().includes(wanted);
  const all = new Set([...state.answers.keys(), ...state.unsaved.map(({ id }) => id)]);
  const ids = [...all].filter(answer).reverse();
  const { disputed, classes } = state.project;
  const rows = ids.flatMap((id) => {
    const names = answer(id).length ? answer(id) : [asText([])];
    return names.filter((name) => matches(name) || matches(id)).map((name) => ({ id, name }));
  });
  const found = [...Map.groupBy(rows, ({ name }) => name)].map(([name, picks]) => {
    const isOwn = isClass(name) && answer(picks[0].id).length > 0;
    const inSource = classes.some((each) => each.name === name && each.in_source);
    const note = count(picks.length, "answer");
    return { title: name, note, picks, most: FIRST, isOwn, renames: isOwn && !inSource };
  });
  found.sort((a, b) => b.isOwn - a.isOwn || byName(a.title, b.title));
  const picks = Object.keys(disputed).map((id) => ({ id }));
  return picks.length ? [{ ...DISPUTED, picks }, ...found] : found;
}

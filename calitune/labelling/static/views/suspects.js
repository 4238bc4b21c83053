// "Suspect labels": those that the last audit doubted.

import { ask } from "../server.js";
import { answer } from "../state.js";
import { bySuggestion } from "./batch.js";

export const waiting = "Reading the audit…";
export const empty = () => "There are no suspect labels to check. Each dvc repro audits the labels anew.";

/** `earlier` is a suspect's row in corrections.csv, which "cannot tell" must not replace. */
export async function groups() {
  const picks = await ask("suspects");
  return bySuggestion(picks.map((pick) => ({ ...pick, earlier: answer(pick.id) })));
}

// "New images": a batch without answers, grouped by what the model suggests.

import { ask } from "../server.js";
import { state } from "../state.js";

const RANDOM = {
  title: "Drawn at random",
  note: "These answers test the model, so it suggests nothing.",
};
const TYPICAL = {
  title: "Chosen for variety",
  note: "Later batches come with suggestions, once there are two classes.",
};

export const waiting = "Choosing images…";
export const empty = () => "No image is left without an answer. Run dvc repro to train.";

/** A pick is `Tile` in page.py. */
export function bySuggestion(picks) {
  const groups = Map.groupBy(picks, (pick) => JSON.stringify([pick.random, pick.suggested]));
  return [...groups.values()].map((picks) => {
    const { random, suggested } = picks[0];
    return { picks, random, suggested, ...(suggested ? {} : random ? RANDOM : TYPICAL) };
  });
}

export async function groups() {
  const picks = await ask("batch");
  if (picks.some((pick) => pick.shared)) {
    state.warnings.push("Another tab or a file has these images too, since no others are left.");
  }
  // The random images come first, before any suggestion has been read.
  return bySuggestion(picks).sort((a, b) => b.random - a.random);
}

// Sending changes until they are saved, and hearing of other tabs' and editors' changes.
//
// The server refuses a change whose `before` is out of date, so no tab replaces an answer unasked.

import { asText, count } from "./dom.js";
import { ask, shareToken, tab } from "./server.js";
import { answer, isSame, redraw, state } from "./state.js";

const PAUSE = 2000; // milliseconds between attempts, and between looks for news
const MOST_NAMED = 3;

let last = Promise.resolve();

/** What a change starts from. So the first one to another's answer is refused, with the reason. */
export function before(id) {
  const held = state.outdated.has(id) ? state.outdated.get(id) : answer(id);
  state.outdated.delete(id);
  return held;
}

export function save(changes) {
  for (const change of changes) {
    state.refused.delete(change.id);
    state.lost.delete(change.id);
    state.own.add(change.id);
    state.unsaved.push(change);
  }
  store();
  sync();
}

/** One request at a time, so that changes arrive in order. A failure goes to `state.trouble`. */
export function sync() {
  return (last = last.then(send, send));
}

export function keepInSync() {
  sync().finally(() => setTimeout(keepInSync, PAUSE));
}

async function send() {
  const changes = [...state.unsaved];
  const hadTrouble = state.trouble;
  try {
    const project = await ask("answers", { version: state.project?.version ?? "" }, changes);
    state.trouble = "";
    if (!project && !hadTrouble) return;
    state.unsaved.splice(0, changes.length);
    if (project) receive(project, new Set(changes.map(({ id }) => id)));
    if (hadTrouble) reloadPictures();
  } catch (error) {
    state.trouble = error.message;
  }
  redraw();
}

function reloadPictures() {
  state.shown.forEach((hasArrived, id) => hasArrived || state.shown.delete(id));
}

function receive(project, sent) {
  const [earlier, held] = [state.project, state.answers];
  state.project = project;
  state.answers = new Map(Object.entries(project.answers));
  Object.entries(project.refused).forEach(([id, why]) => state.refused.set(id, why));
  state.warnings.push(...project.warnings);
  store();
  if (!earlier) return begin();

  const replaced = [];
  for (const id of new Set([...held.keys(), ...state.answers.keys()])) {
    const [was, now] = [held.get(id) ?? null, state.answers.get(id) ?? null];
    if (sent.has(id) || isSame(was, now)) continue;
    if (now) state.lost.delete(id);
    if (now && !state.outdated.has(id)) state.outdated.set(id, was);
    if (!now) state.outdated.delete(id);
    // An editor that saves an old copy of corrections.csv drops the answers given since.
    if (!now && (state.own.has(id) || !project.taken_back.includes(id))) state.lost.set(id, was);
    else if (now && was && state.own.has(id)) replaced.push(`${id} to ${asText(now)}`);
  }
  if (replaced.length) {
    const named = replaced.slice(0, MOST_NAMED).join("; ");
    const more = replaced.length > MOST_NAMED ? "; and more" : "";
    const answers = count(replaced.length, "answer");
    state.warnings.push(`Another tab or an editor changed ${answers} of yours: ${named}${more}.`);
  }
  for (const { name, id, tried, kept, tab: other } of project.clashes) {
    const isNew = other !== tab && !earlier.clashes.some((clash) => clash.name === name);
    if (isNew && tried && kept && state.own.has(id)) {
      state.warnings.push(`Another tab answered ${id} with ${asText(tried)}. Your ${asText(kept)} was kept.`);
    }
  }
}

// Unsaved changes outlive their tab in the browser's storage, and the next tab sends them.

const prefix = () => `unsaved ${state.project.project} `;

function store() {
  try {
    if (state.unsaved.length) localStorage.setItem(prefix() + tab, JSON.stringify(state.unsaved));
    else localStorage.removeItem(prefix() + tab);
  } catch {
    // The storage is full. The changes are still in this tab, which warns before it closes.
  }
}

function begin() {
  shareToken();
  navigator.locks.request(prefix() + tab, () => new Promise(() => {})); // held while this tab lives
  for (const key of Object.keys(localStorage).filter((key) => key.startsWith(prefix()))) {
    navigator.locks.request(key, () => {
      save(JSON.parse(localStorage.getItem(key)) ?? []);
      localStorage.removeItem(key);
    });
  }
}

addEventListener("beforeunload", (event) => state.unsaved.length && event.preventDefault());
addEventListener("focus", sync);

// What each key and button does, and the frame around the grid.

import { askForClass, classOfKey, drawClasses, setClasses } from "./classes.js";
import { $, count } from "./dom.js";
import { ask, Project } from "./server.js";
import { asText, pictureAddress, Sheet } from "./sheet.js";
import { drawZoom } from "./zoom.js";

const CANNOT_TELL = "cannot tell";
const LEAVE_OUT = "leave out";
const VIEWS = {
  batch: {
    waiting: "Choosing images…",
    empty: "No image is left without an answer. Run dvc repro to train.",
  },
  suspects: {
    waiting: "Reading the audit…",
    empty: "There are no suspect labels to check. Each dvc repro audits the labels anew.",
  },
};

const isClass = (name) => name !== CANNOT_TELL && name !== LEAVE_OUT;

const project = new Project(draw, offerToRestore);
const sheets = {}; // the latest of each view
const history = []; // for each step, the function that takes it back
let view = "batch";
let sheet = null; // null while a message stands in its place
let isZoomed = false;

// Showing a batch

async function load(wanted) {
  view = wanted;
  delete sheets[wanted];
  const waiting = say(VIEWS[wanted].waiting);
  try {
    await project.refresh(); // the next batch learns from every answer so far
    const picks = await ask(wanted, {});
    if (!waiting.isConnected) return; // the user has moved on
    if (picks.length) show(new Sheet(wanted, picks, project, { accept, select, zoom }));
    else say(VIEWS[wanted].empty);
  } catch (error) {
    waiting.textContent = error.message;
  }
}

function say(message) {
  const paragraph = document.createElement("p");
  paragraph.textContent = message;
  $("main").replaceChildren(paragraph);
  sheet = null;
  draw();
  return paragraph;
}

function show(shown) {
  view = shown.view;
  sheet = sheets[view] = shown;
  $("main").replaceChildren(...sheet.groups.map((group) => group.element));
  drawAndScroll();
}

function switchTo(wanted) {
  if (sheets[wanted]) show(sheets[wanted]);
  else load(wanted);
}

// Answering

function answer(tiles, labels) {
  const [shown, current] = [sheet, sheet.current];
  const reversed = tiles.map(({ id }) => {
    return { id, before: labels, after: project.answer(id), checked: project.isChecked(id) };
  });
  const changes = tiles.map(({ id, label }) => {
    return { id, before: project.before(id), after: labels, checked: label !== null };
  });
  project.save(changes);
  history.push(() => {
    project.save(reversed);
    shown.current = current;
    show(shown);
  });
}

function answerAndAdvance(labels) {
  answer([sheet.current], labels);
  sheet.advance();
  drawAndScroll();
}

/** For multi-label data, a class is switched on or off, and the cursor stays. */
function chooseClass(name) {
  if (!sheet) return;
  if (!project.state.several) return answerAndAdvance([name]);
  const labels = new Set(labelsOf(sheet.current));
  if (!labels.delete(name)) labels.add(name);
  answer([sheet.current], [...labels].sort());
  drawAndScroll();
}

/** The labels that the next key starts from. */
function labelsOf(tile) {
  const start = project.state.several ? (tile.label ?? tile.suggested) : null;
  return (sheet.answerOf(tile) ?? start ?? []).filter(isClass);
}

function accept(group, tiles = sheet.unanswered(group.tiles)) {
  if (sheet.current.group !== group) sheet.current = group.tiles[0];
  answer(tiles, group.suggested);
  sheet.advance();
  drawAndScroll();
}

/** What Enter does now, and the words that say so. */
function nextStep() {
  if (!sheet.unanswered().length) {
    return { hint: "Every image here has its answer.", act: () => load(view) };
  }
  const { group } = sheet.current;
  const left = sheet.unanswered(isZoomed ? [sheet.current] : group.tiles); // those in sight
  if (group.suggested && left.length) {
    const images = `${count(left.length, "image")} as ${asText(group.suggested)}`;
    const hint = `A class's key corrects this image. Enter accepts ${images}.`;
    return { hint, act: () => accept(group, left) };
  }
  let hint = "Press the key of this image's class, or + for a new class.";
  if (project.state.several) hint = "Press the key of each label that applies, then Enter.";
  else if (sheet.answerOf(sheet.current)) hint = "A key changes this answer. Enter goes on.";
  if (!project.state.classes.length && !project.queue.length) {
    hint = "There are no classes yet. Press + and name the class of this image.";
  }
  return { hint, act: () => sheet.advance() };
}

function offerToRestore(changes) {
  const gone = `Another tab or an editor took ${count(changes.length, "answer")} out of corrections.csv.`;
  project.warnings.push({ text: gone, restore: () => project.save(changes) });
}

function restore() {
  project.warnings.forEach((warning) => warning.restore?.());
  dismiss();
  draw();
}

function undo() {
  history.pop()?.();
}

function select(tile) {
  sheet.current = tile;
  draw();
}

function zoom() {
  isZoomed = !isZoomed;
  draw();
}

function dismiss() {
  project.failures.clear();
  project.warnings = [];
  isZoomed = false;
}

// Drawing

function draw() {
  const { state, queue, failures } = project;
  for (const name of Object.keys(VIEWS)) $(`#view-${name}`).ariaCurrent = name === view;
  drawNotice();
  const saved = failures.size ? "" : "Saved in corrections.csv";
  $("#saving").textContent = queue.length ? "Saving…" : saved;
  $("#undo").disabled = !history.length;
  if (!state) return;

  const counts = new Map(state.classes);
  const coming = queue.flatMap(({ after }) => after ?? []).filter(isClass);
  setClasses([...new Set([...counts.keys(), ...coming])], chooseClass);
  drawClasses(counts, sheet ? labelsOf(sheet.current) : []);
  document.body.classList.toggle("long-captions", state.several || view === "suspects");
  $("#project").textContent = state.name;
  $("#progress").textContent = state.progress;
  $("#find").hidden = !counts.size;
  $("#no-label").hidden = !state.several;
  $("#keep").hidden = $("#leave-out").hidden = view !== "suspects";
  drawSheet();
}

function drawNotice() {
  const { failures, warnings } = project;
  const failed = failures.size ? [`${count(failures.size, "answer")} could not be saved.`] : [];
  const lines = [...failed, ...new Set(failures.values()), ...warnings.map(({ text }) => text)];
  $("#notice").hidden = !lines.length;
  $("#notice").classList.toggle("failed", failures.size > 0);
  $("#restore").hidden = !warnings.some((warning) => warning.restore);
  $("#notice p").textContent = lines.join("\n");
}

function drawSheet() {
  const id = sheet?.current.id;
  const left = sheet?.unanswered().length;
  const size = sheet?.tiles.length;
  drawZoom(isZoomed ? id : undefined);
  $("#next").classList.toggle("ready", left === 0);
  $("#hint").textContent = sheet ? nextStep().hint : "";
  $("#done-text").textContent = sheet ? `${size - left} of ${size}` : "";
  $("#preview-id").textContent = $("#preview-id").title = id ?? "";
  $("#preview").style.visibility = $("#done").style.visibility = sheet ? "" : "hidden";
  if (!sheet) return;
  $("#done").value = 1 - left / size;
  $("#preview").src = pictureAddress(id, "small");
  sheet.draw();
}

function drawAndScroll() {
  draw();
  sheet?.current.group.element.scrollIntoView({ block: "nearest" }); // all that Enter accepts
  sheet?.current.element.scrollIntoView({ block: "nearest" });
}

// Keys and buttons. Letters and digits are left to the classes.

const KEYS = {
  ArrowLeft: () => sheet.move(-1),
  ArrowRight: () => sheet.move(1),
  ArrowUp: () => sheet.moveRow(-1),
  ArrowDown: () => sheet.moveRow(1),
  Enter: () => nextStep().act(),
  " ": zoom,
  "+": () => askForClass(true, chooseClass),
  "/": () => askForClass(false, chooseClass),
  "?": () => answerAndAdvance([CANNOT_TELL]),
  "-": () => project.state.several && answerAndAdvance([]),
  "=": () => sheet.current.label && answerAndAdvance(sheet.current.label),
  Delete: () => sheet.current.label && answerAndAdvance([LEAVE_OUT]),
};
const BUTTONS = {
  "#open-zoom, #preview, #zoom": " ",
  "#new-class": "+",
  "#find": "/",
  "#cannot-tell": "?",
  "#no-label": "-",
  "#keep": "=",
  "#leave-out": "Delete",
  "#dismiss": "Escape",
};

function actionOf(key) {
  if (key === "Backspace") return undo;
  if (key === "Escape") return dismiss;
  if (!sheet) return undefined;
  const name = classOfKey(key.toLowerCase());
  return name === undefined ? KEYS[key] : () => chooseClass(name);
}

function press(key) {
  actionOf(key)?.();
  drawAndScroll();
}

addEventListener("keydown", (event) => {
  const isTyping = event.target.closest("dialog");
  const pressesButton = event.target.matches("button") && ["Enter", " "].includes(event.key);
  const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
  const key = isShortcut ? event.key === "z" && "Backspace" : event.key;
  if (isTyping || pressesButton || !key || !actionOf(key)) return;
  event.preventDefault();
  // A key that is held down must not answer images that nobody has seen.
  if (!event.repeat || key.startsWith("Arrow")) press(key);
});
// A button gives up the focus, or Enter and Space would press it again.
addEventListener("click", (event) => event.target.closest("button")?.blur(), { capture: true });
addEventListener("focus", () => project.refresh().catch(() => {}));

for (const [selector, key] of Object.entries(BUTTONS)) {
  document.querySelectorAll(selector).forEach((button) => (button.onclick = () => press(key)));
}
$("#restore").onclick = restore;
$("#undo").onclick = undo;
$("#next").onclick = () => load(view);
$("#view-batch").onclick = () => switchTo("batch");
$("#view-suspects").onclick = () => switchTo("suspects");
$("#size").oninput = (event) => document.body.style.setProperty("--size", `${event.target.value}px`);

load("batch");

// What each key and button does. Letters and digits are left to the classes.

import * as answering from "./answering.js";
import { classOfKey, drawClasses } from "./classes.js";
import { $ } from "./dom.js";
import { askForClass } from "./finder.js";
import { drawFrame, drawPreview } from "./frame.js";
import { drawGrid, modelOf, tileBeyond } from "./grid.js";
import { keyOf } from "./keys.js";
import { keepInSync } from "./saving.js";
import { load, move, search, select, showMore, switchTo } from "./sheets.js";
import { onRedraw, redraw, sheet, state } from "./state.js";
import { drawZoom, toggleZoom } from "./zoom.js";

const DOUBLE_CLICK = 500; // milliseconds, as most systems have it

const ON_A_SHEET = {
  ArrowLeft: () => move(-1),
  ArrowRight: () => move(1),
  ArrowUp: () => select(tileBeyond(-1)),
  ArrowDown: () => select(tileBeyond(1)),
  Enter: answering.confirm,
  "Shift+Enter": () => answering.accept(sheet().current.group),
  " ": toggleZoom,
  "+": () => askForClass({ title: "Name a new class", allowsNew: true }, answering.chooseClass),
  "/": () => askForClass({ title: "Find a class" }, answering.chooseClass),
  "?": answering.cannotTell,
  "-": answering.noLabel,
  "=": answering.keepLabel,
  Delete: answering.leaveOut,
};
const ALWAYS = { Backspace: answering.undo, Escape: () => (state.zoom ? toggleZoom() : dismiss()) };

const groupOf = (element) => modelOf(element.closest(".group"));
const CLICKS = {
  "[data-key]": (element) => actionOf(element.dataset.key)?.(),
  "nav button": (button) => switchTo(button.value),
  "#classes button": (button) => answering.chooseClass(button.value),
  ".tile": (tile) => select(modelOf(tile)),
  ".accept": (button) => answering.accept(groupOf(button)),
  ".more": (button) => showMore(groupOf(button)),
  ".rename": (button) => askForNewName(groupOf(button).title),
  "#next": () => load(state.view),
  "#dismiss": dismiss,
  "#restore": answering.putBack,
  "#forget": () => state.lost.clear(),
};

function actionOf(key) {
  if (Object.hasOwn(ALWAYS, key)) return ALWAYS[key];
  if (!sheet()) return undefined;
  const name = classOfKey(key);
  return name === undefined ? ON_A_SHEET[key] : () => answering.chooseClass(name);
}

function askForNewName(old) {
  const title = `A new name for ${old}, or the class to merge it into`;
  askForClass({ title, allowsNew: true, old }, (name) => answering.rename(old, name));
}

function dismiss() {
  state.refused.clear();
  state.warnings = [];
}

function act(action) {
  state.ignored = "";
  action();
  redraw();
}

addEventListener("keydown", (event) => {
  const { target } = event;
  const key = keyOf(event);
  if (target.closest("dialog")) return;
  if (target.matches("input:not([type=range])")) {
    if (key === "Enter" || key === "Escape") target.blur();
    return;
  }
  if (target.matches("button") && (key === "Enter" || key === " ")) {
    if (event.repeat) event.preventDefault();
    return;
  }
  if (target.matches("input") && key.startsWith("Arrow")) return;
  const isControl = event.ctrlKey || event.metaKey;
  const isUndo = isControl && key === "z" && !event.altKey && !event.shiftKey;
  const action = isUndo ? answering.undo : !isControl && !event.altKey && actionOf(key);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not answer images that nobody has seen.
  if (!event.repeat || key.startsWith("Arrow")) act(action);
});

let clickedAt = 0;
addEventListener("click", ({ target, detail }) => {
  // A button or a slider gives up the focus, or it would take Enter, Space and the arrows.
  if (detail) target.closest("button, [type=range]")?.blur();
  if (detail > 1 && Math.abs(Date.now() - clickedAt) < DOUBLE_CLICK) return;
  clickedAt = Date.now();
  const selector = Object.keys(CLICKS).find((each) => target.closest(each));
  if (selector) act(() => CLICKS[selector](target.closest(selector)));
});
$("main").ondblclick = ({ target }) => target.closest(".tile.current") && act(toggleZoom);
$("#size").oninput = ({ target }) => act(() => (state.size = target.valueAsNumber));
$("#search").oninput = ({ target }) => act(() => search(target.value));

// A view that could not be loaded is tried again once the server is back.
let hadTrouble = false;
function retry() {
  const isBack = hadTrouble && !state.trouble;
  hadTrouble = Boolean(state.trouble);
  if (isBack && state.sheets[state.view].hasFailed) load(state.view);
}

onRedraw(drawFrame, drawClasses, drawGrid, drawPreview, drawZoom, retry);
load("batch");
keepInSync();

// The classes: their keys and colours, their list, and the box that finds or adds one by name.

import { $, fromTemplate } from "./dom.js";

const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const MOST_MATCHES = 8;

const styles = new Map(); // from a name to {key, colour, row}
let coloursUsed = 0;

/** A class keeps its key for as long as it exists, so that nobody's fingers have to relearn. */
export function setClasses(names, choose) {
  const gone = [...styles.keys()].filter((name) => !names.includes(name));
  const added = names.filter((name) => !styles.has(name));
  gone.forEach((name) => styles.delete(name));
  for (const name of added) {
    const hue = 150 + 137.5 * coloursUsed++; // a golden angle apart
    styles.set(name, { key: freeKey(name), colour: `oklch(0.82 0.12 ${hue % 360})` });
    styles.get(name).row = buildRow(name, choose);
  }
  // Only when needed: a button that is replaced under the mouse loses its click.
  if (gone.length || added.length) {
    $("#classes").replaceChildren(...sortedNames().map((name) => styles.get(name).row));
  }
}

/** The initial of one of the name's words if it is free, or else any of its letters. */
function freeKey(name) {
  const initials = name.match(/\p{Lu}|(?<![\p{L}\p{N}])[\p{L}\p{N}]/gu) ?? [];
  const wishes = (initials.join("") + name + KEYS).toLowerCase();
  return [...wishes].find((key) => KEYS.includes(key) && classOfKey(key) === undefined);
}

export function classOfKey(key) {
  return [...styles].find(([, style]) => style.key === key)?.[0];
}

export function paint(element, labels) {
  const colour = labels?.length === 1 && styles.get(labels[0])?.colour;
  element.style.setProperty("--colour", colour || "initial");
}

function buildRow(name, choose) {
  const row = fromTemplate("class");
  paint(row, [name]);
  $("kbd", row).textContent = styles.get(name)?.key?.toUpperCase() ?? "";
  $("bdi", row).textContent = name;
  $("button", row).onclick = () => choose(name);
  return row;
}

function drawRow(row, note, isPressed) {
  $("small", row).textContent = note;
  $("button", row).ariaPressed = isPressed;
  return row;
}

function sortedNames() {
  return [...styles.keys()].sort((a, b) => a.localeCompare(b, undefined, { numeric: true }));
}

export function drawClasses(counts, pressed) {
  styles.forEach(({ row }, name) => drawRow(row, counts.get(name) ?? "", pressed.includes(name)));
}

/** Ask for a name. Enter takes it as it is typed if `isNew`, and otherwise its best match. */
export function askForClass(isNew, choose) {
  const dialog = $("#finder");
  const input = $("input", dialog);
  let options = [];
  let selected = 0;

  const finish = (name) => {
    dialog.close();
    choose(name);
  };
  const draw = () => {
    const rows = options.map((name, place) => {
      const note = styles.has(name) ? "" : "new class";
      return drawRow(buildRow(name, finish), note, place === selected);
    });
    $("ul", dialog).replaceChildren(...rows);
  };
  input.oninput = () => {
    options = optionsFor(input.value, isNew);
    selected = 0;
    draw();
  };
  input.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (step === undefined || event.isComposing || !options.length) return;
    event.preventDefault();
    selected = (selected + step + options.length) % options.length;
    if (step) draw();
    else finish(options[selected]);
  };
  input.value = "";
  input.oninput();
  dialog.showModal();
}

function optionsFor(text, isNew) {
  const typed = text.trim().replace(/\s+/g, " ").normalize();
  if (!typed) return [];
  const place = (name) => name.toLowerCase().indexOf(typed.toLowerCase());
  const matches = sortedNames().filter((name) => place(name) >= 0);
  matches.sort((a, b) => place(a) - place(b) || a.length - b.length);
  const best = matches.slice(0, MOST_MATCHES);
  if (best[0]?.toLowerCase() === typed.toLowerCase()) return best;
  return isNew ? [typed, ...best] : [...best, typed];
}

// Drawing the list of classes, with their keys and colours. The server assigns the keys.

import { $, byName, fromTemplate, setText } from "./dom.js";
import { classNames, isSame, labelsOf, sheet, state } from "./state.js";

const ONE_COLUMN = 13; // classes at most
let drawn = [];

const classNamed = (name) => state.project.classes.find((each) => each.name === name);

export function classOfKey(key) {
  return state.project?.classes.find((each) => each.key === key)?.name;
}

/** A colour goes with the key, so that a class keeps both. Hues are a golden angle apart. */
export function paint(element, labels) {
  const found = labels?.length === 1 && classNamed(labels[0]);
  const number = found?.key ? parseInt(found.key, 36) : 36 + state.project.classes.indexOf(found);
  const colour = `oklch(${number % 2 ? 0.86 : 0.76} 0.12 ${(150 + 137.5 * number) % 360})`;
  element.style.setProperty("--colour", found ? colour : "initial");
}

export function drawRow(row, name, note, isPressed) {
  paint(row, [name]);
  setText($("kbd", row), classNamed(name)?.key?.toUpperCase() ?? "");
  setText($("bdi", row), name);
  setText($("small", row), note);
  Object.assign($("button", row), { value: name, title: name, ariaPressed: isPressed });
  return row;
}

export function drawClasses() {
  if (!state.project) return;
  const [list, names] = [$("#classes"), classNames().sort(byName)];
  // Only when needed: a button that is replaced under the mouse loses its click.
  if (!isSame(names, drawn)) list.replaceChildren(...names.map(() => fromTemplate("class")));
  drawn = names;
  document.body.classList.toggle("many-classes", names.length > ONE_COLUMN);
  const pressed = sheet() ? labelsOf(sheet().current) : [];
  names.forEach((name, place) => {
    drawRow(list.children[place], name, `${classNamed(name)?.count ?? ""}`, pressed.includes(name));
  });
}

// The box that asks for a class's name.

import { drawRow } from "./classes.js";
import { $, byName, fromTemplate } from "./dom.js";
import { classNames, redraw } from "./state.js";

const MOST_SLIPS = 2; // letters by which a name may be mistyped and still be found
const dialog = $("#finder");
const input = $("input", dialog);

/**
 * Give `choose` a name. Only if `allowsNew` can it be one that no class has.
 * `old` is the class that is being renamed, if any.
 */
export function askForClass({ title, allowsNew, old }, choose) {
  const names = classNames().filter((name) => name !== old);
  let options = [];
  let selected = 0;

  const finish = (name) => {
    close();
    choose(name);
    redraw();
  };
  const draw = () => {
    const rows = options.map((name, place) => {
      const notes = old ? ["rename", "merge"] : ["new class", ""];
      return drawRow(fromTemplate("class"), name, notes[+names.includes(name)], place === selected);
    });
    $("ul", dialog).replaceChildren(...rows);
    rows[selected]?.scrollIntoView({ block: "nearest" });
    $("#finder-empty").hidden = allowsNew || options.length > 0;
    $("#finder-ok").disabled = !options[selected];
  };
  input.oninput = () => {
    const typed = input.value.trim().replace(/\s+/g, " ").normalize();
    options = typed || old || !allowsNew ? matches(typed, names) : [];
    const isKnown = options[0]?.toLowerCase() === typed.toLowerCase();
    if (allowsNew && typed && !isKnown) options.unshift(typed);
    selected = typed ? 0 : -1;
    draw();
  };
  input.onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
    if (step === undefined || event.isComposing) return;
    event.preventDefault();
    if (!step) return $("#finder-ok").click();
    selected = Math.max(0, Math.min(selected + step, options.length - 1));
    draw();
  };
  $("ul", dialog).onclick = ({ target, detail }) => {
    if (target.closest("button") && detail <= 1) finish(target.closest("button").value);
  };
  $("#finder-ok").onclick = () => finish(options[selected]);
  $("#finder-title").textContent = title;
  input.value = "";
  input.oninput();
  dialog.showModal();
}

/** The names that hold the text, the likeliest first, and then those that are spelt nearly so. */
function matches(text, names) {
  const typed = text.toLowerCase();
  const most = Math.min(MOST_SLIPS, Math.floor(typed.length / 3));
  const scored = names.toSorted(byName).map((name) => {
    const place = name.toLowerCase().indexOf(typed);
    return { name, place, slips: place < 0 ? slips(typed, name.toLowerCase()) : 0 };
  });
  const order = (a, b) => a.slips - b.slips || a.place - b.place || a.name.length - b.name.length;
  const found = scored.filter((each) => each.slips <= most);
  return (typed ? found.sort(order) : found).map(({ name }) => name);
}

/** The edit distance from `typed` to the nearest start of `name`. */
function slips(typed, name) {
  let row = Array.from({ length: name.length + 1 }, (_, place) => place);
  for (const letter of typed) {
    const next = [row[0] + 1];
    for (let place = 0; place < name.length; place++) {
      next.push(Math.min(row[place] + (letter !== name[place]), row[place + 1] + 1, next[place] + 1));
    }
    row = next;
  }
  return Math.min(...row);
}

/** A closed dialog would keep the focus until the next frame, and swallow a quick key. */
function close() {
  document.activeElement.blur();
  dialog.close();
}

$("#finder-cancel").onclick = dialog.oncancel = close;
// A click beside it closes it, unless that is the second of the double click that opened it.
dialog.onclick = (event) => event.target === dialog && event.detail === 1 && close();

// Drawing the sheet as a grid of images.

import { paint } from "./classes.js";
import { $, asText, fromTemplate, setText } from "./dom.js";
import { address } from "./server.js";
import { answerOf, redraw, sheet, state, suggestionOf, unanswered } from "./state.js";

const main = $("main");
const elements = new WeakMap(); // from a group or a tile to its element, and back
let drawn = {}; // what is on the screen

export const modelOf = (element) => elements.get(element);
export const imageOf = (tile) => $("img", elements.get(tile));

export function drawGrid() {
  const shown = state.sheets[state.view];
  if (drawn.shown !== shown || drawn.tiles !== shown.tiles || !sheet()) build(shown);
  sheet()?.groups.forEach(drawGroup);
  const unsaved = new Set(state.trouble ? state.unsaved.map(({ id }) => id) : []);
  sheet()?.tiles.forEach((tile) => drawTile(tile, unsaved));
  if (sheet() && (drawn.current !== shown.current || drawn.size !== state.size)) {
    const { group } = shown.current;
    const section = elements.get(group);
    if (section.offsetHeight < main.clientHeight) section.scrollIntoView({ block: "nearest" });
    elements.get(shown.current).scrollIntoView({ block: "nearest" });
  }
  drawn = { shown, tiles: shown.tiles, current: shown.current, size: state.size };
}

function elementOf(model, template) {
  if (!elements.has(model)) {
    const element = fromTemplate(template);
    elements.set(model, element).set(element, model);
  }
  return elements.get(model);
}

function build({ groups, message }) {
  if (message) {
    const paragraph = document.createElement("p");
    paragraph.textContent = message;
    return main.replaceChildren(paragraph);
  }
  const sections = groups.map((group) => {
    const section = elementOf(group, "group");
    $(".tiles", section).append(...group.tiles.map((tile) => elementOf(tile, "tile")));
    return section;
  });
  main.replaceChildren(...sections);
}

function drawGroup(group) {
  const section = elements.get(group);
  const suggested = suggestionOf(group);
  paint(section, suggested ?? (group.isOwn ? [group.title] : null));
  section.classList.toggle("current", group === sheet().current.group);
  section.classList.toggle("unsuggested", !group.suggested && state.view === "batch");
  setText($("h2", section), group.title ?? (suggested ? `${asText(suggested)}?` : "No suggestion"));
  setText($("p", section), group.note ?? "");
  $(".accept", section).hidden = !suggested;
  $(".accept", section).disabled = !unanswered(group.tiles).length;
  $(".rename", section).hidden = !group.renames;
  $(".more", section).hidden = group.tiles.length === group.all.length;
}

function drawTile(tile, unsaved) {
  const element = elements.get(tile);
  const answer = answerOf(tile);
  const hasFailed = unsaved.has(tile.id) || state.refused.has(tile.id);
  element.classList.toggle("current", tile === sheet().current);
  element.classList.toggle("answered", answer !== null);
  element.classList.toggle("failed", hasFailed);
  paint(element, answer);
  let caption = tile.label ? `Labelled ${asText(tile.label)}` : "";
  if (answer) caption = state.project.disputed[tile.id]?.join(" or ") ?? asText(answer);
  if (hasFailed) caption = unsaved.has(tile.id) ? `Not saved: ${caption}` : caption || "Not saved";
  setText($("figcaption", element), caption);
  element.title = `${tile.id}\n${caption}`;

  const image = $("img", element);
  if (!image.src || (image.complete && !image.naturalWidth && !state.shown.has(tile.id))) {
    image.loading = state.view === "answers" ? "lazy" : "eager";
    image.alt = tile.id;
    image.src = address("picture", { id: tile.id, size: "small" });
    image.onload = image.onerror = (event) => arrived(tile.id, image, event.type === "load");
  }
}

let nextFrame;

async function arrived(id, image, isWhole) {
  state.shown.set(id, isWhole);
  cancelAnimationFrame(nextFrame);
  nextFrame = requestAnimationFrame(redraw);
  if (isWhole) return;
  const reply = await fetch(image.src).then((response) => response.json()).catch(() => ({}));
  image.alt = reply.detail ?? id;
}

/** The tiles of which at least three quarters of the picture is on the screen. */
export function tilesInSight(group) {
  const frame = main.getBoundingClientRect();
  return group.tiles.filter((tile) => {
    const { top, bottom, height } = imageOf(tile).getBoundingClientRect();
    return Math.min(bottom, frame.bottom) - Math.max(top, frame.top) >= 0.75 * height;
  });
}

/** The tile above or below the current one. That goes by the screen, since groups share its rows. */
export function tileBeyond(step) {
  const from = elements.get(sheet().current).getBoundingClientRect();
  const places = sheet().tiles.map((tile) => {
    const to = elements.get(tile).getBoundingClientRect();
    const rows = Math.round(((to.y - from.y) * step) / from.height);
    return { tile, rows, across: Math.abs(to.x - from.x) };
  });
  const beyond = places.filter(({ rows }) => rows > 0);
  return beyond.sort((a, b) => a.rows - b.rows || a.across - b.across)[0]?.tile;
}

// One batch of images as a grid, grouped by suggestion, with a cursor on one of them.

import { paint } from "./classes.js";
import { $, fromTemplate } from "./dom.js";
import { address } from "./server.js";

const RANDOM = {
  title: "Drawn at random",
  note: "These answers test the model, so it suggests nothing.",
};
const TYPICAL = {
  title: "Chosen for variety",
  note: "Later batches come with suggestions, once there are two classes.",
};

export function asText(labels) {
  return labels.join(", ") || "no label";
}

export function pictureAddress(id, size) {
  return address("picture", { id, size });
}

export class Sheet {
  /** A pick is {id, random, suggested}, and a suspect also has the `label` that is doubted. */
  constructor(view, picks, project, actions) {
    this.view = view;
    this.project = project;
    const groups = Map.groupBy(picks, (pick) => JSON.stringify([pick.random, pick.suggested]));
    this.groups = [...groups.values()].map((picks) => buildGroup(picks, actions));
    // The random images come first, before any suggestion has been read.
    this.groups.sort((a, b) => b.random - a.random);
    this.tiles = this.groups.flatMap((group) => group.tiles);
    this.current = this.tiles[0];
  }

  unanswered(tiles = this.tiles) {
    return tiles.filter((tile) => this.answerOf(tile) === null);
  }

  /** A suspect's earlier answer is the very thing in doubt, so it does not count. */
  answerOf({ id, label }) {
    return label && !this.project.isChecked(id) ? null : this.project.answer(id);
  }

  /** On to the next image without an answer, finishing this group first. */
  advance() {
    const onwards = (tiles) => {
      const place = tiles.indexOf(this.current);
      return this.unanswered([...tiles.slice(place), ...tiles.slice(0, place)])[0];
    };
    this.current = onwards(this.current.group.tiles) ?? onwards(this.tiles) ?? this.current;
  }

  move(step) {
    this.current = this.tiles[this.tiles.indexOf(this.current) + step] ?? this.current;
  }

  /** Up and down go by the screen, since groups share its rows. */
  moveRow(step) {
    const from = this.current.element.getBoundingClientRect();
    const places = this.tiles.map((tile) => {
      const to = tile.element.getBoundingClientRect();
      const rows = Math.round(((to.y - from.y) * step) / from.height);
      return { tile, rows, across: Math.abs(to.x - from.x) };
    });
    const beyond = places.filter(({ rows }) => rows > 0);
    beyond.sort((a, b) => a.rows - b.rows || a.across - b.across);
    this.current = beyond[0]?.tile ?? this.current;
  }

  draw() {
    for (const group of this.groups) {
      const left = this.unanswered(group.tiles).length;
      paint(group.element, group.suggested);
      group.element.classList.toggle("current", group === this.current.group);
      $("button", group.element).style.visibility = group.suggested && left ? "" : "hidden";
    }
    this.tiles.forEach((tile) => this.#drawTile(tile));
  }

  #drawTile(tile) {
    const answer = this.answerOf(tile);
    const hasFailed = this.project.failures.has(tile.id);
    const { classList } = tile.element;
    classList.toggle("current", tile === this.current);
    classList.toggle("answered", answer !== null);
    classList.toggle("failed", hasFailed);
    paint(tile.element, answer ?? []);
    let caption = tile.label ? `Labelled ${asText(tile.label)}` : "";
    if (answer) caption = asText(answer);
    else if (hasFailed) caption = "Not saved";
    $("figcaption", tile.element).textContent = tile.element.title = caption;
  }
}

function buildGroup(picks, actions) {
  const { random, suggested } = picks[0];
  const element = fromTemplate("group");
  const group = { element, random, suggested };
  const heading = suggested ? { title: `${asText(suggested)}?` } : random ? RANDOM : TYPICAL;
  element.classList.toggle("unsuggested", !suggested);
  $("h2", element).textContent = heading.title;
  $("p", element).textContent = heading.note ?? "";
  $("button", element).onclick = () => actions.accept(group);
  group.tiles = picks.map((pick) => buildTile(pick, group, actions));
  $(".tiles", element).append(...group.tiles.map((tile) => tile.element));
  return group;
}

function buildTile(pick, group, actions) {
  const element = fromTemplate("tile");
  const tile = { ...pick, group, element };
  const image = $("img", element);
  image.src = pictureAddress(pick.id, "small");
  image.alt = pick.id;
  image.onerror = () =>
    fetch(image.src)
      .then((response) => response.json())
      .then(({ detail }) => (image.alt = detail))
      .catch(() => {}); // the server is gone, and the id stands in
  element.onclick = () => actions.select(tile);
  element.ondblclick = actions.zoom;
  return tile;
}

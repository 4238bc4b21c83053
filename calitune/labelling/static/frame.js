// Drawing what surrounds the grid: the header, the notices, the preview and the hint.

import { $, asText, count, setText } from "./dom.js";
import { imageOf } from "./grid.js";
import { answerOf, classNames, sheet, state, suggestionOf, unanswered } from "./state.js";

const MOST_ASPECT = 3; // of a tile
const MOST_REASONS = 3;

/** Before the grid, which scrolls to its cursor in the space that is left. */
export function drawFrame() {
  const { project, view } = state;
  for (const button of $("nav").children) button.ariaCurrent = button.value === view;
  setText($("#saving"), savingText());
  $("#undo").disabled = !state.history.length;
  $("#search").hidden = view !== "answers";
  if ($("#search").value !== state.search) $("#search").value = state.search;
  drawNotices();
  drawProgress();
  if (!project) return;

  const aspect = Math.max(1 / MOST_ASPECT, Math.min(project.aspect, MOST_ASPECT));
  document.body.style.setProperty("--aspect", aspect);
  document.body.style.setProperty("--size", `${Math.round(state.size * Math.sqrt(aspect))}px`);
  document.body.classList.toggle("long-captions", project.several || view === "suspects");
  setText($("#project"), project.name);
  setText($("#progress"), project.progress);
  $("#find").hidden = !project.classes.length;
  $("#no-label").hidden = !project.several;
  $("#keep").hidden = view !== "suspects";
  $("#leave-out").hidden = view === "batch";
}

function savingText() {
  const { unsaved, refused, trouble, project } = state;
  if (unsaved.length && !trouble) return "Saving…";
  const failed = new Set([...unsaved.map(({ id }) => id), ...refused.keys()]);
  if (failed.size) return `${count(failed.size, "answer")} not saved`;
  return project && !trouble && !state.lost.size ? "Saved in corrections.csv" : "";
}

function drawNotices() {
  const { trouble, unsaved, refused, warnings, lost, project } = state;
  const disputed = Object.keys(project?.disputed ?? {}).length;
  const waiting = "Unsaved answers are kept in this browser, and are sent again by themselves.";
  const settle = `corrections.csv has different answers for ${count(disputed, "image")}. Settle that under All answers.`;
  const gone = `Another tab or an editor took ${count(lost.size, "answer")} out of corrections.csv.`;
  const notices = {
    "#trouble": [trouble, trouble && unsaved.length && waiting, disputed && settle],
    "#notice": [...[...new Set(refused.values())].slice(-MOST_REASONS), ...new Set(warnings)],
    "#lost": [lost.size && gone],
  };
  for (const [selector, lines] of Object.entries(notices)) {
    $(selector).hidden = !lines.some(Boolean);
    setText($("p", $(selector)), lines.filter(Boolean).join("\n"));
  }
  $("#notice").classList.toggle("failed", refused.size > 0);
}

function drawProgress() {
  const tiles = (state.view !== "answers" && sheet()?.tiles) || [];
  const done = tiles.length - unanswered(tiles).length;
  $("#next").hidden = state.view === "answers";
  $("#next").classList.toggle("ready", done > 0 && done === tiles.length);
  $("#done").hidden = !tiles.length;
  $("#done").value = done / (tiles.length || 1);
  setText($("#done-text"), tiles.length ? `${done} of ${tiles.length}` : "");
  const magnifying = state.zoom ? " Scroll to magnify, and drag to move." : "";
  setText($("#hint"), state.ignored || (sheet() ? hint() + magnifying : ""));
  $("#hint").classList.toggle("ignored", Boolean(state.ignored));
}

function hint() {
  const { current, tiles } = sheet();
  const { several } = state.project;
  const suggested = suggestionOf(current.group);
  if (state.view === "answers") return "Click an image, and press a class's key to change its answer.";
  if (!classNames().length) return "There are no classes yet. Press + and name the class of this image.";
  if (!unanswered(tiles).length) return "Every image here has its answer. Enter goes on.";
  if (answerOf(current)) return "A key changes this answer. Enter goes on.";
  const keys = several ? "the key of each label that applies, then Enter" : "the key of its class";
  if (suggested) return `Enter accepts ${asText(suggested)} for this image. Or press ${keys}.`;
  return several ? `Press ${keys}.` : "Press the key of this image's class, or + for a new class.";
}

/** A copy of the tile's picture, so that it is never one image behind. */
export function drawPreview() {
  const [canvas, current] = [$("#preview"), sheet()?.current];
  const image = current && imageOf(current);
  setText($("#preview-id"), ($("#preview-id").title = current?.id ?? ""));
  canvas.width = image?.naturalWidth || 1;
  canvas.height = image?.naturalHeight || 1;
  if (image?.naturalWidth) canvas.getContext("2d").drawImage(image, 0, 0);
}

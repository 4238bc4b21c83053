// The current image over the whole grid, with the file's own pixels and a window of the user's.

import { $, setText } from "./dom.js";
import { address, ask } from "./server.js";
import { redraw, sheet, state } from "./state.js";

const LARGEST_PIXEL = 32; // on the screen
const frame = $("#zoom-frame");
const image = $("img", frame);

export function toggleZoom() {
  state.zoom = state.zoom ? null : {};
}

/** The screen's pixels for each of the file's, when it just fits the frame. */
function fitted() {
  return Math.min(frame.clientWidth / image.naturalWidth, frame.clientHeight / image.naturalHeight);
}

export function drawZoom() {
  const id = state.zoom && sheet()?.current.id;
  $("#zoom").hidden = !id;
  if (!id) return;
  if (state.zoom.id !== id) {
    const zoom = (state.zoom = { id, scale: 1, range: null });
    image.removeAttribute("src"); // the last image must not stand in while this one loads
    ask("range", { id }).then((range) => ((zoom.range = range), redraw()), () => {});
  }
  const wanted = address("picture", { id, size: "large", ...state.window });
  // One at a time, since a slider asks for many.
  if (image.getAttribute("src") !== wanted && image.complete) image.src = wanted;

  const pixel = image.naturalWidth ? fitted() * state.zoom.scale : 0;
  image.style.width = `${Math.floor(pixel * image.naturalWidth)}px`;
  image.style.imageRendering = pixel >= 2 && state.zoom.scale > 1 ? "pixelated" : "auto";
  const about = `${image.naturalWidth} × ${image.naturalHeight} px at ${Math.round(100 * pixel)}%`;
  setText($("#zoom-size"), pixel ? about : "Loading…");
  drawWindow();
}

function drawWindow() {
  const [min, max] = state.zoom.range ?? [0, 255];
  const values = state.window ?? { black: min, white: max };
  for (const input of $("#zoom").querySelectorAll("input")) {
    input.disabled = !state.zoom.range;
    if (input.type === "range") Object.assign(input, { min, max });
    const isBlank = input.type === "number" && !state.window;
    if (input !== document.activeElement) input.value = isBlank ? "" : values[input.name];
  }
  $("#zoom-reset").disabled = !state.window;
}

/** Keeps the point of the picture that is under (x, y) where it is. */
function magnify(scale, { clientX: x, clientY: y } = centre()) {
  const from = image.getBoundingClientRect();
  const least = Math.min(1, 1 / fitted());
  state.zoom.scale = Math.max(least, Math.min(scale, Math.max(4, LARGEST_PIXEL / fitted())));
  drawZoom();
  const to = image.getBoundingClientRect();
  frame.scrollLeft += to.x + ((x - from.x) * to.width) / from.width - x;
  frame.scrollTop += to.y + ((y - from.y) * to.height) / from.height - y;
}

function centre() {
  const { x, y, width, height } = frame.getBoundingClientRect();
  return { clientX: x + width / 2, clientY: y + height / 2 };
}

/** Set the window to the darkest and the brightest value in sight. */
async function stretch() {
  const [seen, all] = [frame, image].map((element) => element.getBoundingClientRect());
  const within = (proportion) => Math.max(0, Math.min(proportion, 1));
  const [left, right] = [seen.left, seen.right].map((x) => within((x - all.left) / all.width));
  const [top, bottom] = [seen.top, seen.bottom].map((y) => within((y - all.top) / all.height));
  const range = await ask("range", { id: state.zoom.id, left, top, right, bottom }).catch(() => {});
  if (range) state.window = { black: range[0], white: range[1] };
  redraw();
}

function setLevel({ target }) {
  const [black, white] = state.zoom.range;
  const value = target.type === "range" ? +target.valueAsNumber.toPrecision(6) : target.valueAsNumber;
  const window = { black, white, ...state.window, [target.name]: value };
  if (window.black < window.white) state.window = window;
  redraw();
}

image.onload = redraw;
frame.onwheel = (event) => {
  event.preventDefault();
  if (image.naturalWidth) magnify(state.zoom.scale * Math.exp(-event.deltaY / 400), event);
};
frame.onpointermove = ({ buttons, movementX, movementY }) => {
  if (buttons) frame.scrollBy(-movementX, -movementY);
};
$("#zoom-fit").onclick = () => magnify(1);
$("#zoom-own").onclick = () => magnify(1 / fitted());
$("#zoom-stretch").onclick = stretch;
$("#zoom-reset").onclick = () => ((state.window = null), redraw());
$("#zoom").oninput = setLevel;
addEventListener("resize", drawZoom);

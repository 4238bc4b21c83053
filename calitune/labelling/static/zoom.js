// The current image over the whole grid. The wheel magnifies it around the pointer.

import { $ } from "./dom.js";
import { pictureAddress } from "./sheet.js";

const MOST = 16;
const frame = $("#zoom");
const image = $("img", frame);

function magnify(scale) {
  image.style.scale = Math.min(Math.max(scale, 1), MOST);
}

frame.onpointermove = (event) => {
  const { x, y } = frame.getBoundingClientRect();
  image.style.transformOrigin = `${event.clientX - x}px ${event.clientY - y}px`;
};
frame.onwheel = (event) => {
  event.preventDefault();
  magnify(image.style.scale * (event.deltaY < 0 ? 1.25 : 0.8));
};

/** `id` is the image to show, or undefined to go back to the grid. */
export function drawZoom(id) {
  frame.hidden = id === undefined;
  if (frame.hidden || image.dataset.id === id) return;
  image.dataset.id = id;
  image.removeAttribute("src"); // the last image must not stand in while this one loads
  image.src = pictureAddress(id, "large");
  magnify(1);
}

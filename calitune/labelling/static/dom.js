// Names reach the page through `textContent` alone, so they stay text whatever they hold.

export const $ = (selector, within = document) => within.querySelector(selector);

export function fromTemplate(id) {
  return $(`template#${id}`).content.firstElementChild.cloneNode(true);
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

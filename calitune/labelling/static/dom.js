// Names reach the page through `textContent` alone, so they stay text whatever they hold.

export const $ = (selector, within = document) => within.querySelector(selector);

export function fromTemplate(id) {
  return $(`template#${id}`).content.firstElementChild.cloneNode(true);
}

/** Only when it differs: a screen reader repeats new text, and a selection in it is lost. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export function asText(labels) {
  return labels.join(", ") || "no label";
}

export function byName(a, b) {
  return a.localeCompare(b, undefined, { numeric: true });
}

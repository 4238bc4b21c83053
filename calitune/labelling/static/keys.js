// What a key press means, in any keyboard layout.

const SIGNS = "+/?-=";
// The signs' places on a US keyboard, without and with Shift.
const PLACES = { Slash: "/?", Equal: "=+", Minus: "--" };

/**
 * A Latin letter, a digit or one of our signs means itself, wherever the layout has it. Any other
 * character means what a US keyboard has in its place, which is printed on most keys too.
 */
export function keyOf({ key = "", code, shiftKey }) {
  if (key === "Enter" && shiftKey) return "Shift+Enter";
  if (/^[a-z0-9]$/i.test(key)) return key.toLowerCase();
  const isCharacter = [...key].length === 1 || key === "Process"; // as input methods report one
  if (!isCharacter || key === " " || SIGNS.includes(key)) return key;
  if (shiftKey && key < "\x7f") return key;
  const place = code.match(/^(?:Key|Digit|Numpad)(\w)$/)?.[1].toLowerCase();
  return place ?? PLACES[code]?.[+shiftKey] ?? key;
}

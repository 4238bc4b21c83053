// Talking to `calitune label`.

import { state } from "./state.js";

export const tab = crypto.randomUUID();
let token = new URLSearchParams(location.search).get("token");

export function address(path, query = {}) {
  return `${path}?${new URLSearchParams({ ...query, token })}`;
}

export async function ask(path, query = {}, body = {}) {
  const response = await fetch(address(path, { ...query, tab }), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("calitune label is not running. Start it again, and open its new address.");
  });
  if (response.status === 401 && takeNewerToken()) return ask(path, query, body);
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server replied ${response.status}.`);
}

/** So that a tab of this project from before a restart can carry on. */
export function shareToken() {
  localStorage.setItem(`token ${state.project.project}`, token);
}

function takeNewerToken() {
  const newer = localStorage.getItem(`token ${state.project?.project}`);
  if (!newer || newer === token) return false;
  token = newer;
  history.replaceState(null, "", address("/"));
  return true;
}

addEventListener("pagehide", () => navigator.sendBeacon(address("close", { tab })));

// Requests to the server, and rollout requests as links.

import { getElement } from "./dom.js";

const PARAM_PREFIX = "param.";

/** GET `path`, or POST `body` to it. A failure throws an Error whose message can be shown to the user. */
export async function fetchJson(path, { body, signal }) {
  const token = getElement("token").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch(() => Promise.reject(new Error("The server does not respond. Is it still running?")));
  const content = await response.json().catch(() => null); // a proxy's error page is not JSON
  if (response.ok && content) return content;
  const status = `${response.status} ${response.statusText}`.trim();
  const message = content?.detail ?? `A proxy or gateway responded instead of the server (HTTP ${status}). Try again.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** The URL fragment that reproduces a rollout request. It never contains the token. */
export function formatLink({ instruction, task, params, seed }) {
  const query = new URLSearchParams({ instruction, ...(task && { task }), seed });
  for (const [key, value] of Object.entries(params)) query.set(PARAM_PREFIX + key, value);
  return `#${query}`;
}

/** The inverse of `formatLink`, or null. An invalid number becomes NaN, which the server rejects. */
export function parseLink(fragment) {
  const query = new URLSearchParams(fragment.slice(1));
  if (!query.has("instruction")) return null;
  const parseNumber = (text) => (text.trim() ? Number(text) : NaN);
  const params = [...query]
    .filter(([key]) => key.startsWith(PARAM_PREFIX))
    .map(([key, value]) => [key.slice(PARAM_PREFIX.length), parseNumber(value)]);
  return {
    instruction: query.get("instruction"),
    task: query.get("task"),
    params: Object.fromEntries(params),
    seed: parseNumber(query.get("seed") ?? "0"),
  };
}

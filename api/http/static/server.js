// Requests to the server that the page came from.

import { find } from "./dom.js";
import { loadKey, saveKey } from "./storage.js";

const POLL_MS = 3000;
const POLL_TIMEOUT_MS = 20_000;

let key = loadKey();
let asking = null; // the open API key dialog, shared by all requests that got a 401
let isLocked = false; // the server wants a key, and the user has not given one
let outages = 0;

/** The card of the model that the server had when it last answered. */
export let model = null;
/** Changes when the server has another model or has been away, since it may then count files differently. */
export const serverIdentity = () => JSON.stringify([model?.id, model?.root, model?.max_model_len, outages]);

/** An error in the API's format. `status` is 0 if the server did not answer. */
export class ServerError extends Error {
  constructor(status, { message, param, code } = {}) {
    super(message ?? `The server answered with status ${status}.`);
    Object.assign(this, { status, param, code });
  }

  /** Whether the same request may succeed later. */
  get isTemporary() {
    return [0, 401, 408, 429, 502, 503, 504].includes(this.status);
  }
}

/** Sends a GET, or a POST if there is a body, and returns the JSON of the response. */
export async function getJson(path, body, timeoutMs) {
  return (await request(path, body, timeoutMs)).json().catch(unreachable);
}

/** Yields each chunk of a chat's answer. */
export async function* streamChat(body, signal) {
  isLocked = false; // a question asks for the key again
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ServerError(0, { message: "The connection was lost before the answer ended." });
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(500, chunk.error);
      yield chunk;
    }
  }
}

/** Asks for the model while the page is visible, and calls `report` with an error or with null. */
export async function watchServer(report) {
  let failure = null;
  for (;;) {
    if (!isLocked && !document.hidden) {
      try {
        [model] = (await getJson("v1/models", undefined, POLL_TIMEOUT_MS)).data;
        if (failure) outages++;
        failure = null;
      } catch (error) {
        failure = error;
      }
      report(failure);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** `limit` is an AbortSignal, or the milliseconds that each attempt may take. */
async function request(path, body, limit) {
  const sentKey = key;
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal: typeof limit === "number" ? AbortSignal.timeout(limit) : limit,
  }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401 && !isLocked && (key !== sentKey || (await (asking ??= askForKey())))) {
    return request(path, body, limit);
  }
  const failure = await response.json().catch(() => null); // a proxy's error page may be HTML
  throw new ServerError(response.status, failure?.error ?? {});
}

function unreachable() {
  throw new ServerError(0, { message: "The server cannot be reached." });
}

/** Asks for an API key, and returns whether one was given. It is kept until the tab closes. */
async function askForKey() {
  const dialog = find("#key");
  const form = dialog.querySelector("form");
  form.querySelector(".problem").textContent = key ? "That key was refused." : "";
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  asking = null;
  isLocked = !dialog.returnValue;
  if (!isLocked) saveKey((key = form.elements.key.value.trim()));
  form.reset();
  return !isLocked;
}

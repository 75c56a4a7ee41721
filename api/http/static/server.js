// Requests to the server that the page came from.

const dialog = document.querySelector("#key");
let asking = null; // the open API key dialog, shared by all requests that got a 401

export async function getJson(path, body) {
  return (await request(path, body)).json();
}

/** Yields each chunk of a chat's answer. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function request(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await (asking ??= askForKey(key)))) {
    return request(path, body, signal);
  }
  const failure = await response.json().catch(() => null); // a proxy's error page may be HTML
  throw new Error(failure?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** Asks for an API key, and returns whether one was given. It is kept until the tab closes. */
async function askForKey(refused) {
  const form = dialog.querySelector("form");
  form.querySelector(".problem").textContent = refused ? "That key was refused." : "";
  form.reset();
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  asking = null;
  if (dialog.returnValue) sessionStorage.setItem("key", form.elements.key.value.trim());
  return Boolean(dialog.returnValue);
}

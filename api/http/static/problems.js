// Puts the API's errors into the page's words: files by their names, options by their labels.

import { model } from "./server.js";

const PART = /^messages\[(\d+)\](?:\.content\[(\d+)\])?/;
const LABELS = { temperature: "Temperature", max_tokens: "Maximum tokens per answer" };
const LARGER_CONTEXT = "The server's --max-model-len sets that limit.";

/**
 * Explains why a request failed. `files` holds the attachments of each of its messages, and
 * `isFollowUp` says whether it had earlier questions.
 */
export function explained(error, { files = [], isFollowUp = false, lowDetail = false } = {}) {
  const { status, code, param } = error;
  if (status === 401) return "This server needs an API key. Send a question to enter it.";
  if (code === "overloaded" || status === 429) return "The server is busy. Try again in a moment.";
  if (status === 502 || status === 504) return "The server cannot be reached.";
  if (status === 413 && !code) return "That is more than the server takes at once. Send fewer or smaller files.";

  const hasFiles = files.at(-1)?.length > 0;
  const cause = withoutFields(error);
  const remedies = [isFollowUp && "start a new chat", hasFiles && "remove a file"];
  if (code === "context_length_exceeded") {
    remedies.push(hasFiles ? !lowDetail && "choose Low detail in Options" : "shorten the text");
    const subject = isFollowUp ? "The conversation" : "The question";
    return `${subject} is too long for ${context()}. ${advice(remedies)} ${LARGER_CONTEXT}`;
  }
  const [, count, most] = cause.match(/^the request has (\d+ \w+), .* at most (\d+)/) ?? [];
  if (count) return `This chat has ${count}, and the server takes at most ${most}. ${advice(remedies)}`;

  const [, message, part] = param?.match(PART) ?? [];
  const name = files[message]?.[part]?.name ?? LABELS[param];
  return name ? `${name}: ${withStop(cause)}` : sentence(cause);
}

export function contextFull() {
  return `The answer filled ${context()}. Start a new chat to go on. ${LARGER_CONTEXT}`;
}

function context() {
  const size = model?.max_model_len;
  return size ? `the model's context of ${size.toLocaleString("en")} tokens` : "the model's context";
}

/** The API's message starts with the field's name and ends with the error's code. */
function withoutFields({ message, param, code }) {
  const [start, end] = [`${param}: `, ` (${code})`];
  return message.slice(message.startsWith(start) ? start.length : 0, message.endsWith(end) ? -end.length : undefined);
}

function advice(remedies) {
  return sentence(new Intl.ListFormat("en", { type: "disjunction" }).format(remedies.filter(Boolean)));
}

const withStop = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);
const sentence = (text) => text && withStop(text[0].toUpperCase() + text.slice(1));

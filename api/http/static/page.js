// Ties the composer, the options and the conversation together.

import { Attachment } from "./attachment.js";
import { getJson, streamChat } from "./server.js";
import { Turn } from "./turn.js";

const find = (selector) => document.querySelector(selector);
const question = find("#question");
const options = find("#options form").elements;
const detail = () => (options.low.checked ? "low" : "auto");

let messages = [];
let attachments = []; // the files attached to the unsent message
let running = null; // the AbortController of the request in progress

function attach(files) {
  for (const file of files) {
    const added = new Attachment(file, (removed) => {
      setAttachments(attachments.filter((each) => each !== removed));
      question.focus();
    });
    setAttachments([...attachments, added]);
    added.count(detail());
  }
  question.focus();
}

function setAttachments(wanted) {
  attachments = wanted;
  find("#attachments").replaceChildren(...wanted.map((each) => each.card));
}

function setRunning(controller) {
  running = controller;
  find("#send").textContent = controller ? "Stop" : "Send";
}

function showProblem(text) {
  find("#problem").textContent = text;
}

function requestBody(turns) {
  const number = (input) => (input.value === "" ? null : input.valueAsNumber);
  const system = options.system.value.trim();
  return {
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: number(options.temperature),
    max_tokens: number(options.tokens),
    reasoning_effort: options.think.checked ? null : "none",
  };
}

async function send() {
  const [text, files, history] = [question.value.trim(), attachments, messages];
  if (!text && !files.length) return;
  question.value = "";
  setAttachments([]);
  showProblem("");
  setRunning(new AbortController());
  const { signal } = running;
  const turn = new Turn(text, files);
  find("#turns").append(turn.view);
  find("main").scrollTop = 0; // scrolls to the end, because the column is reversed

  let asked, problem;
  try {
    const parts = await Promise.all(files.map((each) => each.part(detail())));
    asked = { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
    for await (const chunk of streamChat(requestBody([...history, asked]), signal)) turn.add(chunk);
  } catch (error) {
    if (!signal.aborted) problem = withFileName(error.message, files);
  }
  setRunning(null);
  if (history !== messages) return; // a new chat has begun
  if (turn.hasBegun) {
    turn.end({ stopped: signal.aborted, problem });
    messages.push(asked, { role: "assistant", content: turn.answer });
  } else {
    // Put the message back into the composer, so that the user can edit and resend it.
    turn.view.remove();
    question.value = [text, question.value].filter(Boolean).join("\n");
    setAttachments([...files, ...attachments]);
    showProblem(problem ?? "");
  }
}

function withFileName(message, files) {
  return message.replace(/^messages\[\d+\]\.content\[(\d+)\]/, (place, n) => files[n]?.name ?? place);
}

find("#composer").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : send();
  if (matchMedia("(hover: hover)").matches) question.focus(); // a phone would raise its keyboard
};
question.onkeydown = (event) => {
  // With an input method, as for Japanese, Enter chooses a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !find("dialog[open]")) running?.abort();
};
find("#new-chat").onclick = () => {
  running?.abort();
  messages = [];
  find("#turns").replaceChildren();
  showProblem("");
  question.focus();
};
find("#open-options").onclick = () => find("#options").showModal();
options.low.onchange = () => attachments.forEach((each) => each.count(detail()));

find("#attach").onclick = () => find("#files").click();
find("#files").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Word and Excel put a picture of the text beside the text.
  if (!files.length || types.includes("text/rtf")) return;
  event.preventDefault();
  attach(files);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};

getJson("v1/models").then(
  ({ data: [model] }) => (find("#model").textContent = model.id),
  (error) => showProblem(error.message),
);

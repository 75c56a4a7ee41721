// Shows a growing text as Markdown. The server parses it, and new text shows plain until then.

import { getJson } from "./server.js";

const TAGS = /^(p|h[1-6]|[uo]l|li|blockquote|pre|code|em|strong|s|hr|table|thead|tbody|t[rhd])$/;
const SYNTAX = /[\n*_`~|#>&\\-]|^\d/; // text without these needs no parsing
const VERBATIM = /^(\{|\[\s*[{["]|<doctag>|(<\w+>)*<loc_\d)/; // JSON and DocTags, which Markdown would garble
const MIN_PAUSE_MS = 250;
const PAUSE_PER_PARSE = 50; // so parsing takes at most a fiftieth of one of the server's cores
const TIMEOUT_MS = 20_000; // a request that hangs would block the queue for every answer

let queue = Promise.resolve(); // one request at a time, also when a reload formats many answers

export class Markdown {
  text = "";
  parsed = 0; // characters that the elements show
  settled = 0; // characters whose blocks are final, and are not sent again
  settledBlocks = 0;
  plain = Object.assign(document.createElement("span"), { className: "plain" });

  constructor(view) {
    this.view = view;
    view.append(this.plain);
  }

  append(text) {
    this.text += text;
    this.plain.append(text);
    this.view.classList.toggle("verbatim", VERBATIM.test(this.text));
    this.format();
  }

  end() {
    this.hasEnded = true;
    this.endPause?.();
    this.format();
  }

  /** Parses until the elements have caught up. After a temporary failure it can be called again. */
  async format() {
    if (this.isBusy || this.isRefused) return;
    this.isBusy = true;
    try {
      while (this.isBehind) {
        const parsing = queue.then(() => this.parse());
        queue = parsing.catch(() => {});
        await this.pause(Math.max(MIN_PAUSE_MS, PAUSE_PER_PARSE * 1000 * (await parsing)));
      }
    } catch (error) {
      this.isRefused = !error.isTemporary;
      await this.pause(8 * MIN_PAUSE_MS);
    }
    this.isBusy = false;
  }

  get isBehind() {
    const unparsed = this.text.slice(this.parsed).trimEnd();
    if (!unparsed || VERBATIM.test(this.text) || !this.view.isConnected) return false;
    return SYNTAX.test(unparsed) || (this.hasEnded && SYNTAX.test(this.text));
  }

  pause(milliseconds) {
    return new Promise((resolve) => setTimeout((this.endPause = resolve), this.hasEnded ? 0 : milliseconds));
  }

  /** Parses the text after the settled blocks, and returns the seconds that the server spent. */
  async parse() {
    const sent = this.text.slice(this.settled).trimEnd();
    const reply = await getJson("playground/markdown", { text: sent }, TIMEOUT_MS);
    this.plain.remove();
    update(this.view, [...reply.settled, ...reply.open].map(built), this.settledBlocks);
    this.parsed = this.settled + sent.length;
    this.settled += sent.split(/(?<=\n|\r(?!\n))/, reply.settled_lines).join("").length;
    this.settledBlocks += reply.settled.length;
    const rest = this.text.slice(this.parsed);
    this.plain.textContent = this.hasEnded ? rest.trimEnd() : rest;
    lastLine(this.view).append(this.plain);
    return reply.seconds;
  }
}

function built(node) {
  if (typeof node === "string") return new Text(node);
  const element = document.createElement(TAGS.test(node.tag) ? node.tag : "span");
  if (node.start !== undefined) element.start = node.start;
  if (node.align) element.style.textAlign = node.align;
  for (const child of node.children) element.append(built(child));
  return element;
}

/** Sets the children from index `first` on. Nodes that stay keep their selection and scrolling. */
function update(parent, wanted, first = 0) {
  const shown = [...parent.childNodes].slice(first);
  wanted.forEach((node, index) => {
    const old = shown[index];
    if (!old) parent.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  shown.slice(wanted.length).forEach((node) => node.remove());
}

/** Returns the element in which the text goes on. */
function lastLine(element) {
  const last = element.lastChild;
  return last?.matches?.("p, h1, h2, h3, h4, h5, h6, ul, ol, li, blockquote, pre") ? lastLine(last) : element;
}

// A question and its answer. What a user or a model wrote enters the page only as text nodes.

import { Boxes } from "./boxes.js";
import { copyText, counted, fromTemplate } from "./dom.js";
import { Markdown } from "./markdown.js";
import { contextFull } from "./problems.js";
import { model } from "./server.js";

const SLOW_SECONDS = 10;
const REDRAW_MS = 300;
const COPIED_MS = 2000;

export class Turn {
  view = fromTemplate("turn");
  markdown = new Markdown(this.find(".answer"));
  reasoning = "";
  // The lines around the answer. Until it ends, they are what a reload should show.
  notes = { reasoning: "Thought", problem: "", speed: "Stopped by a reload" };

  /** An answer's boxes go on this question's pictures, or else on those of the `previous` turn. */
  constructor({ question, files, detail, scales }, previous) {
    Object.assign(this, { question, files, detail });
    const pictures = files.filter((file) => !file.isVideo);
    const source = files.length || !previous ? { files: pictures, detail } : previous.boxes;
    this.boxes = new Boxes(source.files, source.detail, scales);
    this.find(".source").after(this.boxes.view);
    this.find(".question").textContent = question;
    this.find(".attachments").append(...files.map((each) => each.card));
    this.find(".copy").onclick = () => this.copy();
    this.find(".show-source").onclick = () => this.toggleSource();
  }

  toJSON() {
    const { question, files, detail, reasoning, answer, notes } = this;
    return { question, files, detail, scales: this.boxes.scales, reasoning, answer, notes };
  }

  restore({ reasoning, answer, notes }) {
    this.write(reasoning, answer);
    this.showEnd(notes);
  }

  get answer() {
    return this.markdown.text;
  }

  get hasBegun() {
    return this.firstAt !== undefined;
  }

  async userMessage() {
    const parts = await Promise.all(this.files.map((each) => each.part(this.detail)));
    return { role: "user", content: this.question ? [...parts, { type: "text", text: this.question }] : parts };
  }

  /** Shows the time spent waiting, because on a CPU a photo can take most of a minute. */
  begin() {
    this.sentAt = performance.now();
    const canBeQuicker = this.files.length && this.detail !== "low";
    const timer = setInterval(() => {
      if (this.hasBegun || !this.view.isConnected) return clearInterval(timer);
      const seconds = Math.round((performance.now() - this.sentAt) / 1000);
      const hint = canBeQuicker && seconds >= SLOW_SECONDS ? " · Low detail, in Options, is quicker" : "";
      this.find(".speed").textContent = `Waiting for the first token: ${seconds} s${hint}`;
    }, 1000);
  }

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    this.lastAt = performance.now();
    if (!this.hasBegun) this.find(".speed").textContent = "";
    this.firstAt ??= this.lastAt;
    this.finishReason = choice.finish_reason;
    this.write(choice.delta.reasoning, choice.delta.content);
  }

  write(reasoning, content) {
    if (reasoning) {
      this.reasoning += reasoning;
      this.find(".reasoning").hidden = false;
      this.find(".reasoning p").append(reasoning);
    }
    if (!content) return;
    if (!this.answer) this.find(".reasoning summary").textContent = "Thought";
    this.markdown.append(this.answer ? content : content.trimStart());
    this.redraw ??= setTimeout(() => {
      this.redraw = null;
      this.boxes.update(this.answer);
    }, REDRAW_MS);
  }

  /** Does what the server's absence has left undone. */
  catchUp() {
    this.markdown.format();
    if (this.boxes.boxes.length && !this.boxes.hasBegun) this.boxes.showPicture();
  }

  /** `limit` is the request's `max_tokens`. The server may have a lower one. */
  end({ stopped, problem, limit }) {
    const reasoningTokens = this.usage?.completion_tokens_details.reasoning_tokens;
    const isCut = this.finishReason === "length";
    const isFull = isCut && this.usage?.total_tokens >= model?.max_model_len;
    const reached = this.usage?.completion_tokens === limit ? "the token limit in Options" : "the server's token limit";
    const speed = [
      stopped && "Stopped",
      isCut && !isFull && `Cut off at ${reached}`,
      `First token in ${((this.firstAt - this.sentAt) / 1000).toFixed(2)} s`,
      ...(this.usage ? this.figures() : []),
    ];
    this.showEnd({
      reasoning: reasoningTokens ? `Thought for ${counted(reasoningTokens, "token")}` : "Thought",
      problem: problem ?? (isFull ? contextFull() : ""),
      speed: speed.filter(Boolean).join(" · "),
    });
  }

  showEnd(notes) {
    this.notes = notes;
    this.markdown.end();
    this.view.ariaBusy = "false";
    this.find(".reasoning summary").textContent = notes.reasoning;
    this.find(":scope > .problem").textContent = notes.problem;
    this.find(".speed").textContent = notes.speed;
    this.find(".actions").hidden = !this.answer;
  }

  figures() {
    const { prompt_tokens: prompt, completion_tokens: output } = this.usage;
    const { image_tokens: images, cached_tokens: cached } = this.usage.prompt_tokens_details;
    const seconds = (this.lastAt - this.firstAt) / 1000;
    const number = (value) => value.toLocaleString("en");
    return [
      output > 1 && seconds > 0 && `${((output - 1) / seconds).toFixed(1)} tokens/s`,
      `${number(prompt)} in (${number(images)} image, ${number(cached)} cached)`,
      `${number(output)} out`,
    ];
  }

  async copy() {
    const button = this.find(".copy");
    button.textContent = await copyText(this.answer).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  }

  toggleSource() {
    const source = this.find(".source");
    source.textContent = this.answer;
    source.hidden = !source.hidden;
    this.find(".answer").hidden = !source.hidden;
    this.find(".show-source").ariaPressed = !source.hidden;
  }

  find(selector) {
    return this.view.querySelector(selector);
  }
}

// A question and its answer. What a user or a model wrote enters the page only as text nodes.

import { counted } from "./attachment.js";

const SLOW_SECONDS = 10;

export class Turn {
  constructor(question, attachments) {
    this.view = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
    this.find(".question").textContent = question;
    this.find(".attachments").append(...attachments.map((each) => each.card));
    this.sentAt = performance.now();
    this.showWait(attachments.length > 0);
  }

  /** Shows the time spent waiting, because on a CPU a photo can take most of a minute. */
  showWait(hasFiles) {
    const timer = setInterval(() => {
      if (this.hasBegun || !this.view.isConnected) return clearInterval(timer);
      const seconds = Math.round((performance.now() - this.sentAt) / 1000);
      const hint = hasFiles && seconds >= SLOW_SECONDS ? " · Low detail, in Options, is quicker" : "";
      this.find(".speed").textContent = `Waiting for the first token: ${seconds} s${hint}`;
    }, 1000);
  }

  get answer() {
    return this.find(".answer").textContent;
  }

  get hasBegun() {
    return this.firstAt !== undefined;
  }

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    this.lastAt = performance.now();
    if (!this.hasBegun) this.find(".speed").textContent = "";
    this.firstAt ??= this.lastAt;
    this.finishReason = choice.finish_reason;
    const { content, reasoning } = choice.delta;
    if (reasoning) {
      this.find(".reasoning").hidden = false;
      this.find(".reasoning p").append(reasoning);
    }
    if (content) {
      this.find("summary").textContent = "Thought";
      this.find(".answer").append(this.find(".answer").firstChild ? content : content.trimStart());
    }
  }

  end({ stopped, problem }) {
    this.view.ariaBusy = "false";
    this.find(".problem").textContent = problem ?? "";
    const reasoningTokens = this.usage?.completion_tokens_details.reasoning_tokens;
    this.find("summary").textContent = reasoningTokens ? `Thought for ${counted(reasoningTokens, "token")}` : "Thought";
    this.find(".speed").textContent = [
      stopped && "Stopped",
      this.finishReason === "length" && "Cut off at the token limit",
      `First token in ${((this.firstAt - this.sentAt) / 1000).toFixed(2)} s`,
      ...(this.usage ? this.figures() : []),
    ]
      .filter(Boolean)
      .join(" · ");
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

  find(selector) {
    return this.view.querySelector(selector);
  }
}

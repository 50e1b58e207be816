// Draws the turns of the conversation.

import { copyButton, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = { length: "reached the token limit", stopped: "stopped" };

export function questionNode(turn) {
  const images = (turn.images ?? []).map((src) => element("img", { src, alt: "An attached picture" }));
  const pictures = images.length ? [element("div", { className: "pictures" }, images)] : [];
  return element("article", { className: "user", dir: "auto", ariaLabel: "You" }, [...pictures, turn.content]);
}

// An answer is {content, reasoning, tokens, rate, ending, error}, and is still being written while it has no ending.
export class AnswerView {
  #answer;
  #thoughts = new MarkdownView();
  #content = new MarkdownView();
  #summary = element("summary");
  #reasoning = element("details", { className: "reasoning" }, [this.#summary, this.#thoughts.node]);
  #error = element("p", { className: "error", role: "alert" });
  #copy = copyButton(() => this.#answer.content);
  #regenerate = element("button", { className: "quiet regenerate" });
  #speed = element("span", { className: "speed" });
  #wasThinking = false;

  constructor(answer, regenerate) {
    this.#answer = answer;
    this.#regenerate.onclick = regenerate;
    const actions = element("div", { className: "actions" }, [this.#copy, this.#regenerate, this.#speed]);
    const parts = [this.#reasoning, this.#content.node, this.#error, actions];
    this.node = element("article", { className: "assistant", ariaLabel: "Assistant" }, parts);
    this.draw();
  }

  draw() {
    const { content, reasoning, tokens, rate, ending, error } = this.#answer;
    this.node.setAttribute("aria-busy", !ending);
    this.#thoughts.show(reasoning);
    this.#content.show(content);

    // Opens and closes only on a change, so that the reader's own choice holds in between.
    const isThinking = Boolean(reasoning && !content && !ending);
    if (isThinking !== this.#wasThinking) this.#reasoning.open = this.#wasThinking = isThinking;
    this.#reasoning.hidden = !reasoning;
    this.#summary.textContent = isThinking ? "Thinking…" : "Reasoning";

    this.#error.hidden = !error;
    this.#error.textContent = error ?? "";
    this.#copy.hidden = !content;
    this.#regenerate.textContent = error ? "Try again" : "Regenerate";
    const count = `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
    const facts = [tokens && count, rate && `${rate.toFixed(1)} tokens/s`, ENDINGS[ending]];
    this.#speed.textContent = facts.filter(Boolean).join(" · ");
  }
}

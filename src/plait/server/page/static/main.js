// Holds the conversation, and connects the controls to it.

import { Attachments } from "./attachments.js";
import { chat, properties } from "./client.js";
import { requestFor, showDefaults } from "./settings.js";
import { Stored } from "./storage.js";
import { AnswerView, questionNode } from "./turns.js";

const byId = (id) => document.getElementById(id);
const [scroller, transcript, message] = ["scroller", "transcript", "message"].map(byId);
const hasTouchKeyboard = matchMedia("(pointer: coarse)").matches;
const turns = new Stored("sessionStorage", "turns", []);
const attachments = new Attachments(updateComposer, showNotice);
let running = null; // The AbortController of the answer being written.

function canSend() {
  return !attachments.isReading && Boolean(message.value.trim() || attachments.count);
}

function showNotice(text) {
  Object.assign(byId("notice"), { hidden: !text, textContent: text });
}

function send() {
  if (running || !canSend()) return;
  const question = { role: "user", content: message.value, images: attachments.take() };
  turns.value.push(question);
  transcript.append(questionNode(question));
  message.value = "";
  updateComposer();
  answer();
}

function regenerate() {
  turns.value.pop();
  transcript.lastChild.remove();
  answer();
}

async function answer() {
  // A question that failed without an answer is left out, or one that is too long would fail every later request.
  const failed = (turn) => turn?.error && !turn.content;
  const history = turns.value.filter((turn, index) => !failed(turn) && !failed(turns.value[index + 1]));
  const turn = { role: "assistant", content: "", reasoning: "", tokens: 0 };
  const view = new AnswerView(turn, regenerate);
  turns.value.push(turn);
  transcript.append(view.node);
  scrollToEnd();
  const { signal } = (running = new AbortController());
  updateComposer();
  focusMessage();
  try {
    await receive(chat(requestFor(history), signal), turn, drawOncePerFrame(view));
    showNotice("");
  } catch (error) {
    Object.assign(turn, signal.aborted ? { ending: "stopped" } : { ending: "error", error: error.message });
  }
  keepingAtEnd(() => view.draw());
  turns.save();
  running = null;
  updateComposer();
}

async function receive(chunks, turn, onChange) {
  let firstAt;
  for await (const { choices, timings } of chunks) {
    const { delta = {}, finish_reason: ending } = choices[0] ?? {};
    if (delta.content || delta.reasoning_content) {
      turn.content += delta.content ?? "";
      turn.reasoning += delta.reasoning_content ?? "";
      // An estimate of one token a chunk, until the server's own figures arrive with the last one.
      firstAt ??= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      if (seconds > 0.2) turn.rate = turn.tokens / seconds;
      turn.tokens++;
    }
    if (timings) Object.assign(turn, { tokens: timings.predicted_n, rate: timings.predicted_per_second });
    if (ending) turn.ending = ending;
    if (!turn.ending) onChange();
  }
}

function drawOncePerFrame(view) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => keepingAtEnd(() => view.draw()));
  };
}

// Follows the answer, unless the reader has scrolled up.
function keepingAtEnd(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  change();
  if (wasAtEnd) scrollToEnd();
}

function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

function updateComposer() {
  byId("stop").hidden = !running;
  byId("send").hidden = Boolean(running);
  byId("send").disabled = !canSend();
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

function focusMessage() {
  if (!hasTouchKeyboard) message.focus();
}

function newChat() {
  running?.abort();
  turns.save([]);
  attachments.take();
  transcript.replaceChildren();
  focusMessage();
}

async function connect() {
  try {
    const server = await properties();
    byId("model").textContent = server.model_alias;
    document.title = `${server.model_alias} · plait`;
    attachments.allow(server.max_images ?? 0);
    showDefaults(server.default_generation_settings.params);
  } catch (error) {
    showNotice(error.message);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("stop").onclick = () => {
  running?.abort();
  focusMessage();
};
byId("new-chat").onclick = newChat;
message.oninput = updateComposer;
message.onkeydown = (event) => {
  // A touch keyboard has no Shift+Enter, and an input method uses Enter to pick a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || hasTouchKeyboard) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
};
window.onpagehide = () => turns.save();

for (const turn of turns.value) {
  if (turn.role === "assistant") turn.ending ??= "stopped";
  transcript.append(turn.role === "user" ? questionNode(turn) : new AnswerView(turn, regenerate).node);
}
scrollToEnd();
updateComposer();
connect();

// The settings dialog, and what it adds to a request.

import { Stored } from "./storage.js";

const stored = new Stored("localStorage", "settings", {});
const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const numbers = [...form.querySelectorAll("input[type=number]")];

for (const field of form.querySelectorAll("[name]")) field.value = stored.value[field.name] ?? "";
form.oninput = () => stored.save(Object.fromEntries(new FormData(form)));
form.onreset = () => stored.save({});
dialog.oncancel = (event) => {
  if (!form.reportValidity()) event.preventDefault();
};
document.getElementById("open-settings").onclick = () => dialog.showModal();

export function showDefaults(defaults) {
  for (const field of numbers) field.placeholder ||= defaults[field.name] ?? "";
}

function contentOf({ content, images = [] }) {
  if (!images.length) return content;
  return [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: content }];
}

export function requestFor(turns) {
  const { system, thinking } = form.elements;
  const messages = turns.map((turn) => ({ role: turn.role, content: contentOf(turn) }));
  if (system.value.trim()) messages.unshift({ role: "system", content: system.value });
  const request = { messages };
  for (const field of numbers) if (field.value) request[field.name] = field.valueAsNumber;
  if (thinking.value) request.chat_template_kwargs = { enable_thinking: thinking.value === "on" };
  return request;
}

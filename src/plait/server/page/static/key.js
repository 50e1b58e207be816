// The API key, kept for as long as the tab is open.

import { Stored } from "./storage.js";

export const key = new Stored("sessionStorage", "key", "");

const dialog = document.getElementById("key");

// Resolves to whether a key was given.
export async function askForKey() {
  const input = dialog.querySelector("input");
  dialog.querySelector(".error").hidden = !key.value;
  dialog.returnValue = input.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue) key.save(input.value.trim());
  return Boolean(dialog.returnValue);
}

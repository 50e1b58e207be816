// Talks to the server. Addresses are relative, so the page also works under a proxy's path prefix.

import { askForKey, key } from "./key.js";

export async function properties() {
  return (await request("props")).json();
}

// Yields the chunks of a streamed chat completion.
export async function* chat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  for await (const line of lines(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection was lost before the answer ended.");
}

async function request(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...(key.value && { Authorization: `Bearer ${key.value}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached. Check that it is still running.");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    const body = await response.json().catch(() => null);
    const { message = `The server answered ${response.status} ${response.statusText}.`, code } = body?.error ?? {};
    const advice = code === "context_length_exceeded" ? ". Start a new chat, or give the server a larger -c." : "";
    throw new Error(message + advice);
  }
}

// Ends quietly on a broken connection, which the caller tells from the missing last line.
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const found = (rest + value).split("\n");
    rest = found.pop();
    yield* found;
  }
}

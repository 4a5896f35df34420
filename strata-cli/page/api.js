// Calls to the server. Addresses are relative, so the page also works under a proxy's prefix.

import { state, update } from "./state.js";

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {number} context_length
 * @property {boolean} loaded
 * @property {{chat: boolean, thinking_switch: boolean, images: boolean}} capabilities
 * @property {Record<string, string | number | boolean | null>} defaults
 */

/**
 * @typedef {object} Chunk
 * @property {{delta: {content?: string, reasoning_content?: string}, finish_reason: string | null}[]} choices
 * @property {{completion_tokens: number, total_tokens: number}} [usage]
 * @property {{decode_tok_s: number}} [timings]
 */

export class ApiError extends Error {
  /** @param {{message: string, code?: string}} error */
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

/** @type {(path: string, request?: RequestInit) => Promise<Response>} */
async function call(path, request = {}) {
  const headers = new Headers({ "content-type": "application/json" });
  if (state.preferences.key) headers.set("authorization", `Bearer ${state.preferences.key}`);
  const response = await fetch(path, { ...request, headers }).catch((cause) => {
    throw request.signal?.aborted ? cause : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) update({ needsKey: true });
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? { message: `The server answered with the status ${response.status}.` });
}

export async function loadModels() {
  const { data } = await (await call("v1/models")).json();
  update({ models: data, needsKey: false });
}

/** @type {(model: string) => Promise<import("./live.js").Live>} */
export async function loadLive(model) {
  return (await call(`live/${encodeURIComponent(model)}`)).json();
}

/**
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const piece = await reader?.read().catch(() => undefined);
    if (!piece || piece.done) throw new Error("The connection broke off before the answer was complete.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}

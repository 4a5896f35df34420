// Asking the model: a new question, an edited one, another answer, or more of one.

/** @import { Chat, Message } from "./chat.js" */

import { ApiError, loadModels, streamChat } from "./api.js";
import { append, thread, toWire } from "./chat.js";
import { add, open, save } from "./library.js";
import { explain, modelOf, state, update } from "./state.js";

const SAVE_MS = 2000;

/** @type {(text: string, images: string[], parent?: number) => void} */
export function ask(text, images, parent = state.chat.last) {
  const { chat } = state;
  append(chat, { role: "user", parent, text, images });
  add(chat);
  answer(chat.last);
}

/** @param {number} question Its index. */
export function answer(question) {
  const { chat } = state;
  // Leaving out the same turns as before keeps the server's cached prefix.
  const { dropped, context } = thread(chat, question).at(-2) ?? {};
  write(chat, append(chat, { role: "assistant", parent: question, text: "", dropped, context }));
}

/** @param {Message} message */
export function resume(message) {
  write(state.chat, message);
}

export function stop() {
  state.answers.get(state.chat.id)?.abort();
}

/** @type {(chat: Chat, message: Message) => Promise<void>} */
async function write(chat, message) {
  const controller = new AbortController();
  state.answers.set(chat.id, controller);
  Object.assign(message, { finish: undefined, error: undefined });
  open(chat);
  const saving = setInterval(() => save(chat), SAVE_MS);
  try {
    if (!modelOf(chat)) await loadModels();
    const model = modelOf(chat);
    if (message.context !== model?.context_length) message.dropped = 0;
    Object.assign(message, { model: model?.id, context: model?.context_length });
    await receiveWithinContext(chat, message, controller.signal);
  } catch (error) {
    Object.assign(message, controller.signal.aborted ? { finish: "cancelled" } : { error: explain(error) });
  }
  clearInterval(saving);
  state.answers.delete(chat.id);
  await save(chat);
  // The answer may have loaded its model in place of another.
  if (state.models.length > 1) await loadModels().catch(() => {});
}

/**
 * While the context is full, it leaves out the oldest quarter of the turns and asks again.
 * @type {(chat: Chat, message: Message, signal: AbortSignal) => Promise<void>}
 */
async function receiveWithinContext(chat, message, signal) {
  const earlier = thread(chat, message.parent);
  const { dropped } = message;
  for (;;) {
    const sent = earlier.slice(message.dropped);
    try {
      return await receive(chat, sent, message, signal);
    } catch (error) {
      if (!(error instanceof ApiError && error.code === "context_length_exceeded")) throw error;
      if (sent.length <= 1) {
        message.dropped = dropped;
        throw error;
      }
      message.dropped = (message.dropped ?? 0) + 2 * Math.ceil((sent.length - 1) / 8);
    }
  }
}

/** @type {(chat: Chat, earlier: Message[], message: Message, signal: AbortSignal) => Promise<void>} */
async function receive(chat, earlier, message, signal) {
  const continues = Boolean(message.text || message.reasoning);
  const tokensBefore = message.usage?.tokens ?? 0;
  // A question that failed must not fail every later one.
  const hasFailed = (/** @type {Message | undefined} */ turn) => turn?.error && !turn.text;
  const sent = earlier.filter((turn, index) => !hasFailed(turn) && !hasFailed(earlier[index + 1]));
  const request = {
    ...chat.options.sampling,
    model: message.model,
    messages: toWire(chat.options.system, continues ? [...sent, message] : sent),
    continue_final_message: continues,
  };
  for await (const { choices, usage, timings } of streamChat(request, signal)) {
    for (const { delta, finish_reason } of choices) {
      message.text += delta.content ?? "";
      message.reasoning = (message.reasoning ?? "") + (delta.reasoning_content ?? "");
      if (finish_reason) message.finish = finish_reason === "length" ? "length" : "stop";
    }
    if (usage && timings) {
      const tokens = tokensBefore + usage.completion_tokens;
      message.usage = { tokens, speed: timings.decode_tok_s, total: usage.total_tokens };
    }
    update();
  }
}

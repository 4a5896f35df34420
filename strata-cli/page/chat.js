// A chat as data. Its messages form a tree, so that an edit or a retry keeps what it replaces.

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {number} parent The index of the message before it, or -1.
 * @property {string} text
 * @property {string[]} [images] As data URLs.
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {"stop" | "length" | "cancelled"} [finish] Unset while it is written, and if it broke off.
 * @property {string} [error]
 * @property {number} [dropped] The messages before it that did not fit in the context.
 * @property {number} [context] The size of that context.
 * @property {{tokens: number, speed: number, total: number}} [usage]
 */

/** @typedef {Record<string, number | boolean>} Sampling Fields of a request. */
/** @typedef {{model: string, system: string, sampling: Sampling}} Options */

/**
 * @typedef {object} Chat
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {Options} options
 * @property {Message[]} messages Oldest first, of all versions.
 * @property {number} last The index of the last message that is shown, or -1.
 */

const TITLE_LENGTH = 80;

/** @type {(options: Options) => Chat} */
export function newChat(options) {
  const id = crypto.getRandomValues(new BigUint64Array(1)).join("");
  return { id, title: "", updated: Date.now(), options: structuredClone(options), messages: [], last: -1 };
}

/**
 * The messages that lead to one, and that one.
 * @param {Chat} chat
 */
export function thread(chat, last = chat.last) {
  const messages = [];
  for (let message = chat.messages[last]; message; message = chat.messages[message.parent]) messages.push(message);
  return messages.reverse();
}

/** @type {(chat: Chat, message: Message) => Message} */
export function append(chat, message) {
  chat.last = chat.messages.push(message) - 1;
  chat.updated = Date.now();
  chat.title ||= [...message.text.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("") || "Image";
  return message;
}

/** @type {(chat: Chat, message: Message) => Message[]} */
export function versions(chat, message) {
  return chat.messages.filter((other) => other.parent === message.parent);
}

/**
 * Shows a version, with the newest messages that followed it.
 * @type {(chat: Chat, message: Message) => void}
 */
export function choose(chat, message) {
  for (let next = chat.messages.indexOf(message); next >= 0; ) {
    chat.last = next;
    next = chat.messages.findLastIndex((other) => other.parent === chat.last);
  }
}

/**
 * The text around a match, an empty text for a match in the title, or nothing.
 * @type {(chat: Chat, query: string) => string | undefined}
 */
export function search(chat, query) {
  const wanted = query.trim().toLowerCase();
  if (chat.title.toLowerCase().includes(wanted)) return "";
  for (const { text } of chat.messages) {
    const at = text.toLowerCase().indexOf(wanted);
    if (at >= 0) return (at > 12 ? "…" : "") + text.slice(Math.max(0, at - 12), at + 80);
  }
}

/**
 * In OpenAI's format.
 * @type {(system: string, messages: Message[]) => object[]}
 */
export function toWire(system, messages) {
  const wire = messages.map(({ role, text, images = [], reasoning }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
    return { role, content, reasoning_content: reasoning || undefined };
  });
  return system.trim() ? [{ role: "system", content: system }, ...wire] : wire;
}

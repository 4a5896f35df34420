// Chats as files.

/** @import { Chat } from "./chat.js" */

import { thread, toWire } from "./chat.js";
import { add } from "./library.js";
import { explain, notify, state } from "./state.js";

const VERSION = 1;

/** @type {(name: string, text: string) => void} */
function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {Chat} chat */
export function exportMarkdown(chat) {
  const system = chat.options.system ? [`## System\n\n${chat.options.system}`] : [];
  const turns = thread(chat).map(({ role, model, text, images = [] }) => {
    const heading = role === "user" ? "You" : (model ?? "Assistant");
    return [`## ${heading}`, ...images.map((url) => `![](${url})`), text].join("\n\n");
  });
  download(`${chat.title}.md`, `${[`# ${chat.title}`, ...system, ...turns].join("\n\n")}\n`);
}

/**
 * As a request, which `/load` in `strata chat` reads.
 * @param {Chat} chat
 */
export function exportRequest(chat) {
  const { sampling, system } = chat.options;
  download(`${chat.title}.json`, JSON.stringify({ ...sampling, messages: toWire(system, thread(chat)) }, null, 2));
}

export function exportAll() {
  download("strata-chats.json", JSON.stringify({ version: VERSION, chats: state.chats }));
}

/** @type {(chat: Chat) => boolean} */
function isWellFormed({ id, title, updated, options, messages, last }) {
  const areTexts = (/** @type {unknown[]} */ values) => values.every((value) => typeof value === "string");
  return (
    areTexts([id, title, options?.model, options?.system]) &&
    /^\w+$/.test(id) &&
    options.sampling instanceof Object &&
    Number.isFinite(updated) &&
    Array.isArray(messages) &&
    last in messages &&
    messages.every(
      ({ role, parent, text, reasoning = "", images = [], usage = { tokens: 0, speed: 0, total: 0 } }, index) =>
        ["user", "assistant"].includes(role) &&
        (parent === -1 || (parent in messages && parent < index)) &&
        Array.isArray(images) &&
        areTexts([text, reasoning, ...images]) &&
        [usage.tokens, usage.speed, usage.total].every(Number.isFinite),
    )
  );
}

/**
 * Adds the chats of {@link exportAll} that this browser lacks.
 * @param {File} file
 */
export async function importAll(file) {
  try {
    /** @type {{version: unknown, chats: Chat[]}} */
    const { version, chats } = JSON.parse(await file.text());
    if (version !== VERSION || !Array.isArray(chats) || !chats.every(isWellFormed)) {
      throw new Error("it was not written by “Export all”.");
    }
    const fresh = chats.filter((chat) => state.chats.every(({ id }) => id !== chat.id));
    await Promise.all(fresh.map(add));
    notify(
      `Imported ${fresh.length} of ${chats.length} chats.${fresh.length < chats.length ? " The rest are here already." : ""}`,
    );
  } catch (error) {
    notify(`Cannot import ${file.name}: ${explain(error)}`);
  }
}

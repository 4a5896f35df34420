// All that the page shows. Whatever changes it calls `update`, and the page is drawn again with the next frame.

/** @import { Chat, Message, Options } from "./chat.js" */

import { newChat } from "./chat.js";

/** @typedef {"settings" | "live" | ""} Panel */
/** @typedef {{key: string, theme: string, panel: Panel, options: Options}} Preferences `options` are a new chat's. */

const NOTICE_MS = 7000;

/** @returns {Preferences} */
function storedPreferences() {
  /** @type {Preferences} */
  const defaults = { key: "", theme: "auto", panel: "", options: { model: "", system: "", sampling: {} } };
  try {
    return { ...defaults, ...JSON.parse(localStorage.getItem("strata") ?? "{}") };
  } catch {
    return defaults;
  }
}

const preferences = storedPreferences();

/** Up to this width, the list of chats and the panel lie over the chat. */
export const narrow = matchMedia("(max-width: 1023px)");

export const state = {
  preferences,
  models: /** @type {import("./api.js").Model[]} */ ([]),
  needsKey: false,
  chats: /** @type {Chat[]} */ ([]),
  /** It joins `chats` with its first message. */
  chat: newChat(preferences.options),
  /** The answers in progress, by their chat's id. */
  answers: /** @type {Map<string, AbortController>} */ (new Map()),
  /** Those of the next message. */
  images: /** @type {string[]} */ ([]),
  editing: /** @type {Message | null} */ (null),
  query: "",
  showsChats: !narrow.matches,
  panel: /** @type {Panel} */ (narrow.matches ? "" : preferences.panel),
  notice: /** @type {{text: string, undo?: () => void} | null} */ (null),
};

let draw = () => {};
let isDue = false;

/** @param {() => void} drawPage */
export function onUpdate(drawPage) {
  draw = drawPage;
}

/** @param {Partial<typeof state>} changes */
export function update(changes = {}) {
  Object.assign(state, changes);
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    draw();
  });
}

/**
 * Updates at once, and puts the keyboard into an element.
 * @type {(selector: string, changes?: Partial<typeof state>) => void}
 */
export function focus(selector, changes = {}) {
  Object.assign(state, changes);
  draw();
  /** @type {HTMLElement | null} */ (document.querySelector(selector))?.focus();
}

/** @type {(text: string, undo?: () => void) => void} */
export function notify(text, undo) {
  const notice = { text, undo };
  update({ notice });
  setTimeout(() => state.notice === notice && update({ notice: null }), NOTICE_MS);
}

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

/** @param {Partial<Preferences>} changes */
export function prefer(changes) {
  Object.assign(preferences, changes);
  try {
    localStorage.setItem("strata", JSON.stringify({ ...storedPreferences(), ...changes }));
  } catch (error) {
    notify(`This browser does not keep the settings: ${explain(error)}`);
  }
  update();
}

/** A chat's model, or the server's first if it no longer has that one. */
export function modelOf(chat = state.chat) {
  const { models } = state;
  return models.find(({ id }) => id === chat.options.model) ?? models.find((model) => model.capabilities.chat);
}

// The chats that this browser keeps, in IndexedDB. Tabs tell each other of their changes.

/** @import { Chat, Options } from "./chat.js" */

import { newChat } from "./chat.js";
import { explain, focus, narrow, notify, prefer, state, update } from "./state.js";

const otherTabs = new BroadcastChannel("strata");

/** @type {Promise<IDBDatabase>} */
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("strata", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** @type {<T>(mode: IDBTransactionMode, act: (chats: IDBObjectStore) => IDBRequest<T>) => Promise<T | undefined>} */
async function transact(mode, act) {
  try {
    const transaction = (await database).transaction("chats", mode);
    const request = act(transaction.objectStore("chats"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch (error) {
    notify(`This browser does not keep the chats, so export those that you need: ${explain(error)}`);
  }
}

export async function loadChats() {
  const stored = (await transact("readonly", (chats) => chats.getAll())) ?? [];
  update({ chats: [...stored.filter(({ id }) => id !== state.chat.id), ...state.chats] });
}

otherTabs.onmessage = async ({ data: id }) => {
  const chat = await transact("readonly", (chats) => chats.get(id));
  if (state.answers.has(id)) return;
  const chats = state.chats.filter((other) => other.id !== id).concat(chat ?? []);
  update({ chats, chat: chat && state.chat.id === id ? chat : state.chat });
};

/** @param {Chat} chat */
export async function add(chat) {
  if (!state.chats.includes(chat)) state.chats.push(chat);
  await save(chat);
}

/**
 * One that is still empty, or was removed, is not kept.
 * @param {Chat} chat
 */
export async function save(chat) {
  update();
  if (!state.chats.includes(chat)) return;
  await transact("readwrite", (chats) => chats.put(chat));
  otherTabs.postMessage(chat.id);
}

/** @param {Chat} chat */
export async function remove(chat) {
  state.answers.get(chat.id)?.abort();
  update({ chats: state.chats.filter((other) => other !== chat) });
  if (chat === state.chat) open();
  notify(`Deleted “${chat.title}”.`, () => add(chat));
  await transact("readwrite", (chats) => chats.delete(chat.id));
  otherTabs.postMessage(chat.id);
}

/** Shows a chat, or a new one. Its id is in the address, so that reloading and going back work. */
export function open(chat = newChat(state.preferences.options)) {
  const hash = chat.messages.length ? `#${chat.id}` : "";
  if (hash !== location.hash) history.pushState(null, "", hash || location.pathname);
  // On a phone, the keyboard would cover the chat.
  const target = matchMedia("(pointer: coarse)").matches ? "#transcript" : "#question";
  focus(target, { chat, editing: null, showsChats: state.showsChats && !narrow.matches });
}

export function openAddress() {
  const chat = state.chats.find(({ id }) => `#${id}` === location.hash);
  if (!chat) history.replaceState(null, "", location.pathname);
  open(chat ?? (state.chat.messages.length ? undefined : state.chat));
}

/**
 * Changes the options of this chat and of later ones.
 * @param {Partial<Options>} changes
 */
export function setOptions(changes) {
  Object.assign(state.chat.options, changes);
  prefer({ options: structuredClone(state.chat.options) });
  save(state.chat);
}

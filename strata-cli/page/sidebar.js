// The list of chats.

/** @import { Chat } from "./chat.js" */

import { search } from "./chat.js";
import { chooseFiles, field, icon, iconButton } from "./controls.js";
import { open, remove, save } from "./library.js";
import { focus, state, update } from "./state.js";
import { exportAll, importAll } from "./transfer.js";
import { html, nothing } from "./vendor/lit-html.js";

const DAY_MS = 86_400_000;

/** @param {number} time */
function period(time) {
  const days = (new Date().setHours(0, 0, 0, 0) - time) / DAY_MS;
  if (days <= 0) return "Today";
  if (days <= 1) return "Yesterday";
  return days <= 6 ? "This week" : new Date(time).toLocaleDateString("en", { month: "long", year: "numeric" });
}

/** @param {Chat} chat */
function rename(chat) {
  chat.title = prompt("The chat's name", chat.title)?.trim() || chat.title;
  save(chat);
}

/** @type {(chat: Chat, excerpt?: string) => unknown} */
const entry = (chat, excerpt) =>
  html`<div class="entry ${state.answers.has(chat.id) ? "pulse" : ""}">
    <a href="#${chat.id}" aria-current=${chat === state.chat ? "page" : "false"} @click=${() => open(chat)}>
      <span>${chat.title}</span>${excerpt ? html`<small>${excerpt}</small>` : nothing}
    </a>
    ${iconButton("edit", "Rename chat", () => rename(chat))} ${iconButton("delete", "Delete chat", () => remove(chat))}
  </div>`;

export function sidebar() {
  const newestFirst = state.chats.toSorted((a, b) => b.updated - a.updated);
  const found = newestFirst
    .map((chat) => ({ chat, excerpt: search(chat, state.query), when: period(chat.updated) }))
    .filter(({ excerpt }) => excerpt !== undefined);
  const entries = found.map(
    ({ chat, excerpt, when }, index) =>
      html`${when === found[index - 1]?.when ? nothing : html`<h2>${when}</h2>`}${entry(chat, excerpt)}`,
  );
  const empty = html`<p>${state.query ? "No chat has that." : "Your chats stay in this browser."}</p>`;
  const openFirst = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || !found[0]) return;
    event.preventDefault();
    open(found[0].chat);
  };
  return html`<nav aria-label="Chats">
    <header>
      <img src="page/icon.svg" alt="" />
      <h1>Strata</h1>
      ${iconButton("chats", "Hide chats", () => focus("main header button", { showsChats: false }))}
    </header>
    <button class="new" title="Ctrl+Shift+O" @click=${() => open()}>${icon("new")} New chat</button>
    <input id="search" type="search" aria-label="Search chats" placeholder="Search" title="Ctrl+K" .value=${state.query}
      @input=${(/** @type {Event} */ event) => update({ query: field(event).value })} @keydown=${openFirst} />
    <div class="entries">${found.length ? entries : empty}</div>
    <footer>
      <button class="plain" ?disabled=${!state.chats.length} @click=${exportAll}>Export all</button>
      <button class="plain" @click=${() => chooseFiles(".json", (files) => files.forEach(importAll))}>Import</button>
    </footer>
  </nav>`;
}

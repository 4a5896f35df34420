// The messages of the open chat.

/** @import { Message } from "./chat.js" */

import { answer, ask, resume } from "./answer.js";
import { choose, thread, versions } from "./chat.js";
import { copyButton, field, fitText, iconButton, sends } from "./controls.js";
import { save } from "./library.js";
import "./markdown.js";
import { focus, modelOf, state } from "./state.js";
import { html, nothing } from "./vendor/lit-html.js";

/** In pixels, as scroll positions are rounded. */
const AT_END = 4;

const isBusy = () => state.answers.has(state.chat.id);

/** @param {Message} message */
export function edit(message) {
  focus(".editor textarea", { editing: message });
}

/** @param {Message} message */
function editor(message) {
  const close = () => focus("#question", { editing: null });
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const text = field(event).closest("form")?.querySelector("textarea")?.value ?? "";
    if (!isBusy() && (text.trim() || message.images?.length)) ask(text, message.images ?? [], message.parent);
  };
  const onKey = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === "Escape") close();
    else if (sends(event)) submit(event);
    event.stopPropagation();
  };
  const fit = (/** @type {Event} */ event) => fitText(field(event));
  return html`<form class="editor" @submit=${submit}>
    <textarea aria-label="Edited message" .value=${message.text} @keydown=${onKey} @input=${fit} @focus=${fit}></textarea>
    <div><button type="button" @click=${close}>Cancel</button><button class="primary">Save and send</button></div>
  </form>`;
}

/** @param {Message} message */
function versionPicker(message) {
  const { chat } = state;
  const all = versions(chat, message);
  const index = all.indexOf(message);
  /** @type {(name: "previous" | "next", label: string, other?: Message) => unknown} */
  const step = (name, label, other) => {
    const show = () => {
      choose(chat, other ?? message);
      save(chat);
    };
    return iconButton(name, label, show, !other || isBusy());
  };
  if (all.length === 1) return nothing;
  return html`${step("previous", "Previous version", all[index - 1])}
    <span class="version">${index + 1}/${all.length}</span>
    ${step("next", "Next version", all[index + 1])}`;
}

/** @param {Message} message */
function question(message) {
  if (state.editing === message) return editor(message);
  return html`<article class="question" aria-label="You">
    ${message.images?.map((url) => html`<img src=${url} alt="Attached image" />`)}
    ${message.text ? html`<p dir="auto">${message.text}</p>` : nothing}
    <footer>
      ${versionPicker(message)} ${copyButton("Copy message", () => message.text)}
      ${iconButton("edit", "Edit", () => edit(message), isBusy())}
    </footer>
  </article>`;
}

/** @param {Message} message */
function facts({ finish, usage, model, error }) {
  const ending = { stop: "", length: "Reached its limit", cancelled: "Stopped", none: error ? "" : "Broke off" };
  const speed = usage?.speed ? `${usage.speed.toFixed(1)} tok/s` : "";
  const parts = [state.models.length > 1 && model, ending[finish ?? "none"], usage && `${usage.tokens} tokens`, speed];
  return parts.filter(Boolean).join(" · ");
}

/** @type {(message: Message, isLast: boolean) => unknown} */
function reply(message, isLast) {
  const { text, reasoning, error, finish } = message;
  const isWriting = isLast && isBusy();
  const canContinue = isLast && finish !== "stop" && (text || reasoning);
  const thoughts = html`<details class="reasoning">
    <summary class=${isWriting && !text ? "pulse" : ""}>${isWriting && !text ? "Reasoning…" : "Reasoning"}</summary>
    <markdown-text dir="auto" .text=${reasoning}></markdown-text>
  </details>`;
  const wait = html`<p class="pulse">${modelOf()?.loaded === false ? "Loading the model…" : "Reading the prompt…"}</p>`;
  const actions = html`${versionPicker(message)} ${copyButton("Copy answer", () => text)}
    ${iconButton("retry", "Retry", () => answer(message.parent), isBusy())}
    ${canContinue ? html`<button @click=${() => resume(message)}>Continue</button>` : nothing}
    <span class="facts">${facts(message)}</span>`;
  return html`<article class="reply" aria-label="Answer" aria-busy=${isWriting}>
    ${reasoning?.trim() ? thoughts : nothing} ${isWriting && !text && !reasoning ? wait : nothing}
    <markdown-text dir="auto" .text=${text}></markdown-text>
    ${error ? html`<p class="error" role="alert">${error}</p>` : nothing}
    <footer>${isWriting ? nothing : actions}</footer>
  </article>`;
}

function welcome() {
  const model = modelOf();
  const about = model && `${model.id}, with a context of ${model.context_length.toLocaleString()} tokens.`;
  return html`<div class="welcome">
    <img src="page/icon.svg" alt="" />
    <h2>Ask anything</h2>
    <p>${about ?? (state.models.length ? "None of this server's models has a chat template." : "")}</p>
  </div>`;
}

export function transcript() {
  const messages = thread(state.chat);
  const dropped = messages.at(-1)?.dropped;
  const limit = html`<p class="limit">The context is full, so the model no longer reads the messages above.</p>`;
  /** @type {(message: Message, index: number) => unknown} */
  const show = (message, index) =>
    html`${index > 0 && index === dropped ? limit : nothing}
    ${message.role === "user" ? question(message) : reply(message, index === messages.length - 1)}`;
  return html`<div id="transcript" role="log" aria-label="Messages" tabindex="-1">
    ${messages.length ? html`<div class="column">${messages.map(show)}</div>` : welcome()}
  </div>`;
}

let shown = "";
let follows = true;
let lastTop = 0;

/**
 * Draws, and scrolls to the end unless the reader has scrolled up since this chat or its newest message appeared.
 * @param {() => void} draw
 */
export function keepingEndInView(draw) {
  const view = document.getElementById("transcript");
  if (!view) return draw();
  const now = `${state.chat.id} ${state.chat.messages.length}`;
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < AT_END;
  follows = shown !== now || isAtEnd || (follows && view.scrollTop >= lastTop);
  draw();
  if (follows) view.scrollTop = view.scrollHeight;
  shown = now;
  lastTop = view.scrollTop;
}

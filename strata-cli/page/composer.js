// Where the next message is written.

import { ask, stop } from "./answer.js";
import { thread } from "./chat.js";
import { chooseFiles, field, fitText, icon, iconButton, sends } from "./controls.js";
import { attach, IMAGE_TYPES, imageRefusal } from "./images.js";
import { modelOf, notify, state, update } from "./state.js";
import { edit } from "./transcript.js";
import { html, nothing } from "./vendor/lit-html.js";

const isBusy = () => state.answers.has(state.chat.id);

/** @param {Event} event */
function send(event) {
  event.preventDefault();
  const area = /** @type {HTMLTextAreaElement} */ (document.getElementById("question"));
  const { images } = state;
  if (isBusy() || !(area.value.trim() || images.length)) return;
  if (images.length && imageRefusal()) return notify(imageRefusal());
  state.images = [];
  ask(area.value, images);
  area.value = "";
  fitText(area);
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (sends(event)) send(event);
  const last = thread(state.chat).findLast(({ role }) => role === "user");
  if (event.key === "ArrowUp" && !field(event).value && last && !isBusy()) {
    event.preventDefault();
    edit(last);
  }
}

/** @type {(url: string, index: number) => unknown} */
const thumbnail = (url, index) =>
  html`<span class="thumbnail">
    <img src=${url} alt="Image ${index + 1}" />
    ${iconButton("close", "Remove image", () => update({ images: state.images.toSpliced(index, 1) }))}
  </span>`;

function contextUse() {
  const used = thread(state.chat).findLast(({ usage }) => usage)?.usage?.total;
  const context = modelOf()?.context_length;
  return used && context ? `${used.toLocaleString()} of ${context.toLocaleString()} tokens` : "";
}

export function composer() {
  const label = isBusy() ? "Stop" : "Send";
  const add = () => chooseFiles(IMAGE_TYPES.join(), attach);
  return html`<div class="column">
    <form class="composer" @submit=${send}>
      ${state.images.length ? html`<div class="thumbnails">${state.images.map(thumbnail)}</div>` : nothing}
      ${imageRefusal() ? nothing : iconButton("image", "Attach images", add)}
      <textarea id="question" rows="1" dir="auto" aria-label="Message" placeholder="Write a message"
        @keydown=${onKey} @input=${(/** @type {Event} */ event) => fitText(field(event))}></textarea>
      <button type="button" class="primary round" aria-label=${label} title=${label} @click=${isBusy() ? stop : send}>
        ${icon(isBusy() ? "stop" : "send")}
      </button>
    </form>
    <p class="hints"><span>Enter sends, Shift+Enter adds a line, Esc stops</span><span>${contextUse()}</span></p>
  </div>`;
}

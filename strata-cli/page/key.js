// The dialog that asks for the API key.

import { loadModels } from "./api.js";
import { field } from "./controls.js";
import { explain, focus, prefer, state, update } from "./state.js";
import { html } from "./vendor/lit-html.js";

let complaint = "";

/** @param {SubmitEvent} event */
async function submit(event) {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  prefer({ key: String(new FormData(form).get("key")).trim() });
  try {
    await loadModels();
    complaint = "";
    form.reset();
    focus("#question");
  } catch (error) {
    complaint = Object(error).code === "invalid_api_key" ? "The server does not know that key." : explain(error);
    prefer({ key: "" });
  }
}

export const keyDialog = () =>
  html`<dialog aria-labelledby="key-title" @close=${(/** @type {Event} */ event) => field(event).matches("[open]") || update({ needsKey: false })}>
    <form @submit=${submit}>
      <h2 id="key-title">This server needs an API key</h2>
      <p>It is one of those that the server was started with. This browser will remember it.</p>
      <input name="key" type="password" aria-label="API key" autocomplete="current-password" required />
      <p class="complaint" role="alert">${complaint}</p>
      <button class="primary">Connect</button>
    </form>
  </dialog>`;

/** A dialog is modal only if a script opens it. */
export function showKeyDialog() {
  const dialog = document.querySelector("dialog");
  if (state.needsKey && !dialog?.open) dialog?.showModal();
  if (!state.needsKey && dialog?.open) dialog.close();
}

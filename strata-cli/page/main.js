// The page's frame, its keys, and its start.

/** @import { Panel } from "./state.js" */

import { stop } from "./answer.js";
import { loadModels } from "./api.js";
import { composer } from "./composer.js";
import { field, icon, iconButton } from "./controls.js";
import { listenForImages } from "./images.js";
import { keyDialog, showKeyDialog } from "./key.js";
import { loadChats, open, openAddress, save, setOptions } from "./library.js";
import { liveView, poll } from "./live.js";
import { settings } from "./settings.js";
import { sidebar } from "./sidebar.js";
import { explain, focus, modelOf, narrow, notify, onUpdate, prefer, state, update } from "./state.js";
import { keepingEndInView, transcript } from "./transcript.js";
import { html, nothing, render } from "./vendor/lit-html.js";

const PANELS = { live: "Live view", settings: "Settings" };

const isCovered = () => narrow.matches && (state.showsChats || state.panel !== "");

/** @param {Panel} panel */
function showPanel(panel) {
  prefer({ panel });
  focus(panel ? "aside" : `#show-${state.panel}`, { panel });
  poll();
}

const uncover = () => (state.panel ? showPanel("") : focus("main header button", { showsChats: false }));

function modelPicker() {
  const models = state.models.filter((model) => model.capabilities.chat);
  const chosen = modelOf();
  if (models.length < 2) return html`<span class="model">${chosen?.id}</span>`;
  const choose = (/** @type {Event} */ event) => setOptions({ model: field(event).value });
  return html`<select class="model" aria-label="Model" @change=${choose}>
    ${models.map(({ id, loaded }) => html`<option value=${id} .selected=${id === chosen?.id}>${id}${loaded ? "" : " (not loaded)"}</option>`)}
  </select>`;
}

/** @param {"live" | "settings"} panel */
const panelButton = (panel) =>
  html`<button id="show-${panel}" class="plain" aria-label=${PANELS[panel]} aria-expanded=${state.panel === panel}
    @click=${() => showPanel(state.panel === panel ? "" : panel)}>${icon(panel)}<span>${PANELS[panel]}</span></button>`;

const chatButtons = () =>
  html`${iconButton("chats", "Show chats", () => focus("nav .new", { showsChats: true }))}
  ${iconButton("new", "New chat", () => open())}`;

/** @param {"live" | "settings"} panel */
const sidePanel = (panel) =>
  html`<aside aria-label=${PANELS[panel]} tabindex="-1">
    <header><h2>${PANELS[panel]}</h2>${iconButton("close", "Close", () => showPanel(""))}</header>
    <div>${panel === "live" ? liveView() : settings()}</div>
  </aside>`;

function notice() {
  if (!state.notice) return nothing;
  const { text, undo } = state.notice;
  const takeBack = () => {
    undo?.();
    update({ notice: null });
  };
  return html`<p>${text}${undo ? html`<button class="plain" @click=${takeBack}>Undo</button>` : nothing}</p>`;
}

const page = () =>
  html`${state.showsChats ? sidebar() : nothing}
    <main ?inert=${isCovered()}>
      <header>
        ${state.showsChats ? nothing : chatButtons()} ${modelPicker()} ${panelButton("live")} ${panelButton("settings")}
      </header>
      ${transcript()} ${composer()}
    </main>
    ${state.panel ? sidePanel(state.panel) : nothing}
    ${isCovered() ? html`<div class="backdrop" @click=${uncover}></div>` : nothing}
    <div class="notice" role="status">${notice()}</div>
    ${keyDialog()}`;

/** @param {KeyboardEvent} event */
function onKey(event) {
  const chord = (event.ctrlKey || event.metaKey) && `${event.shiftKey ? "shift+" : ""}${event.key.toLowerCase()}`;
  if (state.needsKey) return;
  if (chord === "k") focus("#search", { showsChats: true });
  else if (chord === "shift+o") open();
  else if (event.key === "Escape" && !event.isComposing) return isCovered() ? uncover() : stop();
  else return;
  event.preventDefault();
}

onUpdate(() => {
  document.documentElement.dataset.theme = state.preferences.theme;
  document.title = state.chat.title ? `${state.chat.title} – Strata` : "Strata";
  keepingEndInView(() => render(page(), document.body));
  showKeyDialog();
});
addEventListener("keydown", onKey);
addEventListener("popstate", openAddress);
addEventListener("pagehide", () => state.chats.filter(({ id }) => state.answers.has(id)).forEach(save));
narrow.addEventListener("change", () => update({ showsChats: !narrow.matches, panel: "" }));
listenForImages();

update();
await Promise.all([
  loadChats().then(openAddress),
  loadModels().catch((error) => state.needsKey || notify(explain(error))),
]);
poll();

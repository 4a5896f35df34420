// The panel with the chat's system prompt and sampling, and the page's own settings.

import { field, icon } from "./controls.js";
import { setOptions } from "./library.js";
import { modelOf, notify, prefer, state, update } from "./state.js";
import { exportMarkdown, exportRequest } from "./transfer.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @typedef {{name: string, label: string, min: number, max?: number, whole?: boolean, unset?: string}} NumberField */

/** @type {NumberField[]} */
const NUMBERS = [
  { name: "temperature", label: "Temperature", min: 0, max: 100 },
  { name: "top_k", label: "Top k", min: 0, whole: true },
  { name: "top_p", label: "Top p", min: 0, max: 1 },
  { name: "min_p", label: "Min p", min: 0, max: 1 },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 100 },
  { name: "presence_penalty", label: "Presence penalty", min: -100, max: 100 },
  { name: "frequency_penalty", label: "Frequency penalty", min: -100, max: 100 },
  { name: "max_tokens", label: "Max tokens", min: 1, whole: true, unset: "no limit" },
  { name: "seed", label: "Seed", min: 0, whole: true, unset: "random" },
];

/** @type {(name: string, value?: number | boolean) => void} */
function setSampling(name, value) {
  const { [name]: _, ...others } = state.chat.options.sampling;
  setOptions({ sampling: value === undefined ? others : { ...others, [name]: value } });
}

/** @param {NumberField} number */
function numberField({ name, label, min, max, whole, unset }) {
  const stored = state.chat.options.sampling[name] ?? "";
  const change = (/** @type {Event} */ event) => {
    const input = field(event);
    if (input.validity.valid) setSampling(name, input.value ? input.valueAsNumber : undefined);
  };
  const leave = (/** @type {Event} */ event) => {
    if (field(event).validity.valid) return;
    notify(`${label}: ${field(event).validationMessage}`);
    field(event).value = String(stored);
  };
  return html`<label class="row">
    ${label}
    <input type="number" min=${min} max=${max ?? nothing} step=${whole ? 1 : "any"} .value=${stored}
      placeholder=${modelOf()?.defaults[name] ?? unset ?? ""} @change=${change} @blur=${leave} />
  </label>`;
}

/** @type {<T>(label: string, options: [string, T][], chosen: T, choose: (value: T) => void) => unknown} */
const choice = (label, options, chosen, choose) =>
  html`<div class="row" role="group" aria-label=${label}>
    ${label}
    <span class="segments">
      ${options.map(([text, value]) => html`<button aria-pressed=${value === chosen} @click=${() => choose(value)}>${text}</button>`)}
    </span>
  </div>`;

export function settings() {
  const { chat, preferences } = state;
  const { system, sampling } = chat.options;
  const model = modelOf();
  const setThinking = (/** @type {number | boolean | undefined} */ value) => setSampling("enable_thinking", value);
  const reasoning = choice(
    "Reasoning",
    [
      ["Default", undefined],
      ["On", true],
      ["Off", false],
    ],
    sampling.enable_thinking,
    setThinking,
  );
  const key = html`<div class="row">
    API key <button @click=${() => {
      prefer({ key: "" });
      update({ needsKey: true });
    }}>Forget</button>
  </div>`;
  return html`<section>
      <h3><label for="system">System prompt</label></h3>
      <textarea id="system" rows="4" dir="auto" placeholder=${model?.defaults.system_prompt ?? "How the model should answer"}
        .value=${system} @change=${(/** @type {Event} */ event) => setOptions({ system: field(event).value })}></textarea>
    </section>
    <section>
      <h3>
        Sampling
        <button class="plain" ?disabled=${!Object.keys(sampling).length} @click=${() => setOptions({ sampling: {} })}>Reset</button>
      </h3>
      ${model?.capabilities.thinking_switch ? reasoning : nothing} ${NUMBERS.map(numberField)}
      <p class="note">These hold for this chat and for new ones. An empty field has the server's value.</p>
    </section>
    <section>
      <h3>Export this chat</h3>
      <button ?disabled=${!chat.messages.length} @click=${() => exportMarkdown(chat)}>${icon("download")} Markdown</button>
      <button ?disabled=${!chat.messages.length} @click=${() => exportRequest(chat)}>${icon("download")} JSON</button>
    </section>
    <section>
      <h3>This browser</h3>
      ${choice(
        "Theme",
        [
          ["Auto", "auto"],
          ["Light", "light"],
          ["Dark", "dark"],
        ],
        preferences.theme,
        (theme) => prefer({ theme }),
      )}
      ${preferences.key ? key : nothing}
      <p class="note"><a href="page/vendor/LICENSES.txt" target="_blank">Licences of the page's libraries</a></p>
    </section>`;
}

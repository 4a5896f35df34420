// The live view: what the engine is doing, where its memory went, and what limits it.

import { loadLive } from "./api.js";
import "./expert-map.js";
import { explain, modelOf, state, update } from "./state.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @typedef {{dense_weights: number, experts: number, kv_cache: number, workspace: number}} Memory */
/**
 * @typedef {Record<"completion_tokens" | "decode_seconds" | "prompt_tokens" | "cached_tokens" | "prompt_seconds"
 *   | "drafts_offered" | "drafts_accepted" | "experts_from_vram" | "experts_from_link" | "experts_from_cpu", number>} Totals
 */
/**
 * @typedef {object} Live
 * @property {string} model
 * @property {boolean} loaded Without this, it has nothing more.
 * @property {string} device
 * @property {boolean} on_gpu
 * @property {boolean} draft_head
 * @property {{cause: string, remedy: string}} bottleneck
 * @property {{slots: number, active: number, waiting: number}} queue
 * @property {Memory} vram
 * @property {Memory} ram
 * @property {number} prefix_cache_bytes
 * @property {number} request_bytes
 * @property {Totals} totals
 * @property {import("./expert-map.js").Layer[] | null} experts
 */
/** @typedef {[label: string, colour: string, amount: number]} Part */

const POLL_MS = 1000;
const SAMPLES = 60;

/** @type {Live | undefined} */
let live;
let failure = "";
let isAsking = false;
/** The speed between each two updates in which tokens were decoded. */
let speeds = /** @type {number[]} */ ([]);

/** @param {Live} next */
function record(next) {
  const before = live?.model === next.model && live.loaded && next.loaded ? live.totals : undefined;
  if (!before || next.totals.decode_seconds < before.decode_seconds) {
    speeds = [];
  } else if (next.totals.decode_seconds > before.decode_seconds) {
    const tokens = Math.max(0, next.totals.completion_tokens - before.completion_tokens);
    speeds = [...speeds, tokens / (next.totals.decode_seconds - before.decode_seconds)].slice(-SAMPLES);
  }
  live = next;
}

/** Asks the server, if the view can be seen. */
export async function poll() {
  const model = modelOf() ?? state.models[0];
  if (state.panel !== "live" || document.hidden || state.needsKey || isAsking || !model) return;
  isAsking = true;
  try {
    record(await loadLive(model.id));
    failure = "";
  } catch (error) {
    failure = explain(error);
  }
  isAsking = false;
  update();
}

setInterval(poll, POLL_MS);

/** @param {number} bytes */
function size(bytes) {
  if (bytes >= 2 ** 30) return `${(bytes / 2 ** 30).toFixed(1)} GiB`;
  return bytes >= 2 ** 20 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${Math.ceil(bytes / 2 ** 10)} KiB`;
}

/** @type {(part: number, whole: number) => string} */
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");

/** @param {number} speed */
const rate = (speed) => (Number.isFinite(speed) ? speed.toFixed(speed < 100 ? 1 : 0) : "–");

/** @param {Part[]} parts */
const sum = (parts) => parts.reduce((total, [, , amount]) => total + amount, 0);

/** @type {(parts: Part[], show: (amount: number) => string) => unknown} */
const legend = (parts, show) =>
  html`<ul class="legend">
    ${parts.map(([label, colour, amount]) => html`<li><i class=${colour}></i>${label}<span>${show(amount)}</span></li>`)}
  </ul>`;

/** @type {(title: string, total: string, parts: Part[], show: (amount: number) => string) => unknown} */
function bar(title, total, parts, show) {
  const present = parts.filter(([, , amount]) => amount > 0);
  const piece = (/** @type {Part} */ [, colour, amount]) =>
    html`<i class=${colour} .style=${`flex-grow: ${amount / sum(present)}`}></i>`;
  return html`<section aria-label=${title}>
    <h3>${title}<span>${total}</span></h3>
    <div class="bar">${present.map(piece)}</div>
    ${legend(present, show)}
  </section>`;
}

/** @type {(memory: Memory, tier: string) => Part[]} */
const memoryParts = (memory, tier) => [
  ["Experts", tier, memory.experts],
  ["Dense weights", "dense", memory.dense_weights],
  ["KV cache", "kv", memory.kv_cache],
  ["Workspace", "other", memory.workspace],
];

/** @param {Live} live */
function memory({ on_gpu, vram, ram, prefix_cache_bytes, request_bytes }) {
  const inVram = memoryParts(vram, "vram");
  const inRam = memoryParts(ram, "ram");
  inRam.push(["Prefix cache", "cache", prefix_cache_bytes], ["Requests", "files", request_bytes]);
  return html`${on_gpu ? bar("VRAM", sum(inVram) ? size(sum(inVram)) : "given back", inVram, size) : nothing}
  ${bar("RAM", `at most ${size(sum(inRam))}`, inRam, size)}`;
}

/** @param {Totals} totals */
function sources(totals) {
  /** @type {Part[]} */
  const parts = [
    ["VRAM", "vram", totals.experts_from_vram],
    ["Over PCIe", "kv", totals.experts_from_link],
    ["On the CPU", "ram", totals.experts_from_cpu],
  ];
  return sum(parts) ? bar("Experts came from", "", parts, (uses) => percent(uses, sum(parts))) : nothing;
}

/** @param {Live} live */
function expertMap({ experts }) {
  if (!experts) {
    const reason = "The experts that a text uses tell of that text, so they are not shown where users share a server.";
    return html`<section><h3>Hot experts</h3><p class="note">${reason}</p></section>`;
  }
  if (!experts.length) return nothing;
  const tiers = experts.map((layer) => layer.tiers).join("");
  const count = (/** @type {string} */ tier) => tiers.split(tier).length - 1;
  /** @type {Part[]} */
  const parts = [
    ["In VRAM", "vram", count("v")],
    ["In RAM", "ram", count("r")],
    ["On disk", "files", count("f")],
  ];
  return html`<section aria-label="Hot experts">
    <h3>Hot experts<span>${experts.length} layers, hottest first</span></h3>
    <expert-map role="img" aria-label="The use of each layer's experts" .layers=${experts}></expert-map>
    ${legend(
      parts.filter(([, , amount]) => amount > 0),
      (amount) => amount.toLocaleString(),
    )}
  </section>`;
}

function sparkline() {
  if (speeds.length < 2) return nothing;
  const top = Math.max(...speeds) * 1.1 || 1;
  const points = speeds.map((speed, index) => `${index / (speeds.length - 1)},${1 - speed / top}`).join(" ");
  return html`<svg viewBox="0 0 1 1" preserveAspectRatio="none" aria-hidden="true">
    <polygon points="0,1 ${points} 1,1" /><polyline points=${points} />
  </svg>`;
}

/** @param {Live} live */
function figures({ totals, queue, draft_head }) {
  const prefill = (totals.prompt_tokens - totals.cached_tokens) / totals.prompt_seconds;
  const drafts = draft_head || totals.drafts_offered ? percent(totals.drafts_accepted, totals.drafts_offered) : "off";
  /** @type {(label: string, value: unknown) => unknown} */
  const figure = (label, value) => html`<div><dt>${label}</dt><dd>${value}</dd></div>`;
  return html`<section class="speed" aria-label="Speed">
    <p><strong>${rate(speeds.at(-1) ?? totals.completion_tokens / totals.decode_seconds)}</strong> tokens a second</p>
    ${sparkline()}
    <dl>
      ${figure("Drafts accepted", drafts)} ${figure("Prefill", `${rate(prefill)} tok/s`)}
      ${figure("Answering", `${queue.active} of ${queue.slots}`)} ${figure("Waiting", queue.waiting)}
    </dl>
  </section>`;
}

export function liveView() {
  if (failure) return html`<p class="error" role="alert">${failure}</p>`;
  if (!live) return nothing;
  if (!live.loaded) return html`<p class="note">${live.model} is not loaded. The next question loads it.</p>`;
  const { cause, remedy } = live.bottleneck;
  const advice = remedy.split("`").map((text, index) => (index % 2 ? html`<code>${text}</code>` : text));
  return html`${figures(live)}
    <p class="advice"><strong>${cause}</strong> ${advice}</p>
    ${sources(live.totals)} ${expertMap(live)} ${memory(live)}
    <p class="note">${live.device}</p>`;
}

// `<expert-map .layers=…>`: a row for each layer, and a cell for each expert. Hue tells where it is, and strength its use.

/** @typedef {{heat: string, tiers: string}} Layer A character for each expert. */

/** @type {Record<string, string>} */
const COLOURS = { v: "vram", r: "ram", f: "files" };
const HEIGHT = 168;
const LARGEST_ROW = 14;
/** Cells of at least so many pixels have a gap between them. */
const SPACED = 5;

export class ExpertMap extends HTMLElement {
  #canvas = document.createElement("canvas");

  /** @param {Layer[]} layers */
  set layers(layers) {
    // Its size and colours are known only once it is in the page.
    queueMicrotask(() => this.#draw(layers));
  }

  /** @param {string} name */
  #colour(name) {
    this.style.color = `var(--${name})`;
    return getComputedStyle(this).color;
  }

  /** @param {Layer[]} layers */
  #draw(layers) {
    const canvas = this.#canvas;
    this.replaceChildren(canvas);
    const rowHeight = Math.round(Math.min(LARGEST_ROW, Math.max(2, HEIGHT / layers.length)) * devicePixelRatio);
    canvas.width = Math.round(this.clientWidth * devicePixelRatio);
    canvas.height = rowHeight * layers.length;
    const context = canvas.getContext("2d");
    if (!context) return;
    const colours = new Map(Object.entries(COLOURS).map(([tier, name]) => [tier, this.#colour(name)]));
    const gap = (/** @type {number} */ size) => (size >= SPACED * devicePixelRatio ? Math.round(devicePixelRatio) : 0);
    for (const [layer, { heat, tiers }] of layers.entries()) {
      const width = canvas.width / heat.length;
      for (let expert = 0; expert < heat.length; expert++) {
        const left = Math.round(expert * width);
        const right = Math.round((expert + 1) * width);
        context.fillStyle = colours.get(tiers.charAt(expert)) ?? "";
        context.globalAlpha = 0.14 + 0.095 * Number(heat[expert]);
        context.fillRect(left, layer * rowHeight, right - left - gap(width), rowHeight - gap(rowHeight));
      }
    }
  }
}

customElements.define("expert-map", ExpertMap);

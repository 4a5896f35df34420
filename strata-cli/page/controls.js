// Buttons and icons.

import { notify } from "./state.js";
import { html } from "./vendor/lit-html.js";

const ICONS = {
  chats: "M4 5h16v14H4zM9.5 5v14",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  image: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15.5 9h.01",
  live: "M3 12h4l3-7 4 14 3-7h4",
  new: "M12 5v14M5 12h14",
  next: "M10 6l6 6-6 6",
  previous: "M14 6l-6 6 6 6",
  retry: "M19 8a8 8 0 1 0 1 5M20 3v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 7h9M17 7h3M15 4v6M4 17h3M11 17h9M9 14v6",
  stop: "M8 8h8v8H8z",
};

/** @typedef {keyof typeof ICONS} Icon */

/** @param {Icon} name */
export const icon = (name) =>
  html`<svg class="icon ${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

/** @type {(name: Icon, label: string, act: (event: Event) => void, disabled?: boolean) => unknown} */
export const iconButton = (name, label, act, disabled = false) =>
  html`<button type="button" class="plain" aria-label=${label} title=${label} ?disabled=${disabled} @click=${act}>
    ${icon(name)}
  </button>`;

/** @type {(label: string, text: () => string) => unknown} */
export const copyButton = (label, text) =>
  iconButton("copy", label, async (event) => {
    const button = /** @type {HTMLElement} */ (event.currentTarget);
    if (!(await copy(text()))) return notify("This browser does not let the page copy.");
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), 1200);
  });

/** @param {string} text */
async function copy(text) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  // A page that another machine serves over plain HTTP has only the older way.
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

/** @type {(accept: string, take: (files: File[]) => void) => void} */
export function chooseFiles(accept, take) {
  const input = Object.assign(document.createElement("input"), { type: "file", accept, multiple: true });
  input.onchange = () => take([...(input.files ?? [])]);
  input.click();
}

/** The field that an event came from. */
export const field = (/** @type {Event} */ event) => /** @type {HTMLInputElement} */ (event.target);

/** Whether a key sends a text. On a phone Enter makes a line break, and in an input method it ends a word. */
export const sends = (/** @type {KeyboardEvent} */ event) =>
  event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;

/** Makes a text area as high as its text. */
export function fitText(/** @type {HTMLElement} */ area) {
  area.style.height = "0";
  area.style.height = `${area.scrollHeight}px`;
}

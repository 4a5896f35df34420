// A model's text as elements. HTML within it stays text, and all that the parser makes is sanitised as well.

import { copyButton } from "./controls.js";
import highlighter from "./vendor/highlight.js";
import * as languages from "./vendor/languages.js";
import { html, render } from "./vendor/lit-html.js";
import { Marked } from "./vendor/marked.js";
import "./vendor/purify.js";

/** Longer code is not coloured, as that is done again for each new piece. */
const LONGEST_COLOURED = 30_000;

for (const [name, grammar] of Object.entries(languages)) highlighter.registerLanguage(name, grammar);
highlighter.registerAliases(["c", "cuda"], { languageName: "cpp" });
highlighter.registerAliases(["ts", "tsx", "typescript"], { languageName: "javascript" });

const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => undefined,
    // A table's cell has no other line break. With `false`, the parser goes on as it would have.
    tag: (source) => (/^<br ?\/?>/i.test(source) ? false : undefined),
  },
  renderer: {
    // To load an image would tell its host of the chat.
    image(token) {
      const text = token.text || token.href;
      return this.link({ ...token, type: "link", tokens: [{ type: "text", raw: text, text }] });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const TAGS = "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul";

/** @param {string} markup */
const sanitise = (markup) =>
  DOMPurify.sanitize(markup, {
    ALLOWED_TAGS: TAGS.split(" "),
    ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
    ADD_URI_SAFE_ATTR: ["align", "start"],
    ALLOWED_URI_REGEXP: /^(?:https?|mailto):/i,
    RETURN_DOM_FRAGMENT: true,
  }) ?? "";

/** @param {Element} code */
function frameCode(code) {
  const text = code.textContent.replace(/\n$/, "");
  const language = code.className.replace(/^language-/, "");
  const isColoured = text.length <= LONGEST_COLOURED && highlighter.getLanguage(language);
  const content = isColoured ? sanitise(highlighter.highlight(text, { language }).value) : text;
  const figure = document.createElement("figure");
  const caption = html`<figcaption>${language}${copyButton("Copy code", () => text)}</figcaption>`;
  render(html`${caption}<pre tabindex="0"><code>${content}</code></pre>`, figure);
  code.parentElement?.replaceWith(figure);
}

/** @param {string} markup */
function block(markup) {
  const element = document.createElement("div");
  element.append(sanitise(markup));
  for (const code of element.querySelectorAll("pre > code")) frameCode(code);
  for (const link of element.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  return element;
}

/** `<markdown-text .text=…>`. Only blocks that change are made again, so a selection outlasts the streaming. */
class MarkdownText extends HTMLElement {
  /** @type {string[]} */
  #blocks = [];

  /** @param {string} text */
  set text(text) {
    let blocks;
    try {
      blocks = marked
        .lexer(text)
        .map((token) => marked.parser([token]))
        .filter(Boolean);
    } catch {
      // Nesting without end overflows the parser's stack.
      this.#blocks = [];
      this.replaceChildren(Object.assign(document.createElement("p"), { textContent: text }));
      return;
    }
    const changed = this.#blocks.findIndex((markup, index) => markup !== blocks[index]);
    const kept = changed < 0 ? this.#blocks.length : changed;
    while (this.children.length > kept) this.lastChild?.remove();
    this.append(...blocks.slice(kept).map(block));
    this.#blocks = blocks;
  }
}

customElements.define("markdown-text", MarkdownText);

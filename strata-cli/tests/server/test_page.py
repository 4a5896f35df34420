"""The chat page in Chromium, against the real server."""

import base64
import importlib
import importlib.util
import json
import re
import shutil
import tempfile
import unittest
from pathlib import Path

from scripted import write_model
from support import TINY, Server, require, wait_until

CODE = 'fn main() {\n    println!("<b>");\n}'
RICH = [
    *["<think>", "Let me see.", "</think>", "Here is **bold**", " text.\n\n```rust\n", CODE, "\n```\n\n"],
    *["| Tier | Speed |\n|---|--:|\n", "| VRAM | fast<br>too |\n\n", "The end."],
]
MARKUP = [
    "<script>document.title = 'ran'</script>\n\n",
    "<img src=none onerror=\"document.title = 'ran'\"> and <code><b>Vec<T></b></code>\n\n",
    "[run](javascript:document.title='ran') ![picture](http://localhost/picture.png) [site](http://localhost/site)\n\n",
    '```"><img src=none>\n<i>\n```',
]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
GIVE_FILE = """([how, type, base64]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(base64), (c) => c.charCodeAt(0))], "file", { type }));
    const options = { bubbles: true, clipboardData: data, dataTransfer: data };
    document.body.dispatchEvent(how === "paste" ? new ClipboardEvent(how, options) : new DragEvent(how, options));
}"""


def setUpModule():
    global browser, expect, models, server
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    require(program, "Chromium")
    require(importlib.util.find_spec("playwright"), "playwright")
    playwright = importlib.import_module("playwright.sync_api")
    expect = playwright.expect
    expect.set_options(timeout=60_000)
    browser = unittest.enterModuleContext(playwright.sync_playwright()).chromium.launch(executable_path=program)
    folder = Path(unittest.enterModuleContext(tempfile.TemporaryDirectory()))
    replies = {"plain": ["One", " two", " three."], "rich": RICH, "markup": MARKUP}
    models = {name: write_model(folder / f"{name}.gguf", {"text": pieces}) for name, pieces in replies.items()}
    added = [f"--add-model={name}={path}" for name, path in [*models.items(), ("tiny", TINY)] if name != "plain"]
    # An endless answer must not reach the end of the context before a slow browser stops it.
    server = unittest.enterModuleContext(Server(*added, model=models["plain"], max_context=131_072))


class Page(unittest.TestCase):
    def open(self, on=None, model=None, before=lambda page: None, **options):
        """Any script error, breach of the content policy or request to another address fails the test."""
        url = (on or server).address["url"]
        context = self.enterContext(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        context.set_default_timeout(60_000)
        self.page = page = context.new_page()
        self.sent = []
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data_json))
        self.addCleanup(lambda: self.assertEqual(faults, []))
        before(page)
        page.goto(url)
        if model:
            page.get_by_label("Model").select_option(model)
        self.answer = page.get_by_label("Answer", exact=True).last
        return page

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def ask(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.answered(lambda: self.page.keyboard.press("Enter"))

    def answered(self, act):
        with self.page.expect_response(lambda response: response.request.method == "POST"):
            act()
        self.page.evaluate("new Promise(requestAnimationFrame)")
        expect(self.answer).to_have_attribute("aria-busy", "false")

    def texts(self):
        return [message["content"] for message in self.sent[-1]["messages"]]

    def test_markdown_reasoning_and_copying(self):
        page = self.open(model="rich")
        self.ask("Show me")
        expect(self.answer.locator("strong")).to_have_text("bold")
        expect(self.answer.locator("pre .hljs-keyword")).to_have_text("fn")
        expect(self.answer.locator("td[align=right] br")).to_have_count(1)
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text("Let me see.")).to_be_visible()
        for name, text in [("Copy code", CODE), ("Copy answer", "".join(RICH[3:]))]:
            self.button(name).click()
            expect(self.button(name)).to_have_class(re.compile("copied"))
            self.assertEqual(page.evaluate("navigator.clipboard.readText()"), text)
            # As on a page that another machine serves over plain HTTP.
            page.evaluate("navigator.clipboard.writeText('')")
            page.evaluate("Object.defineProperty(navigator, 'clipboard', { value: undefined, configurable: true })")
            self.button(name).click()
            self.assertEqual(page.evaluate("delete navigator.clipboard, navigator.clipboard.readText()"), text)

    def test_markup_from_the_model_or_the_user_stays_text(self):
        page = self.open(model="markup", bypass_csp=True)
        self.ask("<b>mine</b>")
        expect(page.get_by_label("You")).to_contain_text("<b>mine</b>")
        expect(self.answer).to_contain_text(MARKUP[0].strip())
        expect(self.answer).to_contain_text("<code><b>Vec<T></b></code>")
        expect(page.locator("article :is(script, img, b, i)")).to_have_count(0)
        links = self.answer.locator("a[href]").evaluate_all("(links) => links.map((link) => link.href)")
        self.assertEqual(links, ["http://localhost/picture.png", "http://localhost/site"])
        self.assertEqual(page.title(), "<b>mine</b> – Strata")
        self.assertIn("default-src 'none'", server.call("/").getheader("content-security-policy"))

    def test_an_answer_streams_and_stops(self):
        def without_end(route):
            route.continue_(post_data=route.request.post_data_json | {"logit_bias": {ord("Z"): 1000}})

        page = self.open()
        page.route("**/completions", without_end)
        page.get_by_label("Message", exact=True).fill("Go on")
        page.keyboard.press("Enter")
        expect(self.answer).to_contain_text("ZZZ")
        expect(self.button("Stop")).to_be_visible()
        page.keyboard.press("Escape")
        expect(self.answer).to_contain_text("Stopped")
        wait_until(lambda: any(request.get("finish") == "cancelled" for request in server.requests()))
        page.reload()
        expect(self.answer).to_contain_text("ZZZ")

    def test_settings_continue_retry_and_edit_by_keyboard(self):
        page = self.open()
        self.button("Settings").press("Enter")
        expect(page.get_by_label("Temperature")).to_have_attribute("placeholder", "0.7")
        for label, value in [("System prompt", "Count."), ("Temperature", "0"), ("Top p", "7"), ("Max tokens", "2")]:
            page.get_by_label(label).fill(value)
        self.ask("First")
        expect(self.answer).to_contain_text("Reached its limit")
        self.assertEqual(self.texts(), ["Count.", "First"])
        self.assertEqual([self.sent[-1].get(field) for field in ["temperature", "top_p", "max_tokens"]], [0, None, 2])
        self.answered(lambda: self.button("Continue").press("Enter"))
        self.assertEqual((self.texts()[-1], self.sent[-1]["continue_final_message"]), ("One two", True))

        self.button("Reset").press("Enter")
        self.answered(lambda: self.button("Retry").press("Enter"))
        expect(self.answer).to_contain_text(re.compile(r"One two three\.\s+2/2"))
        self.ask("Second")
        page.keyboard.press("ArrowUp")
        page.keyboard.type(", edited")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("here")
        self.answered(lambda: page.keyboard.press("Enter"))
        self.assertEqual(self.texts(), ["Count.", "First", "One two three.", "Second, edited\nhere"])
        self.button("Previous version").press("Enter")
        expect(page.get_by_label("You").last).to_contain_text(re.compile(r"Second\s+1/2"))

    def test_chats_are_kept_searched_exported_and_imported(self):
        page = self.open()
        self.ask("Apples")
        self.ask("and quinces")
        page.keyboard.press("Control+Shift+O")
        self.ask("Pears")
        other_tab = page.context.new_page()
        other_tab.goto(page.url)
        expect(other_tab.get_by_label("You")).to_contain_text("Pears")
        page.reload()
        chats = page.get_by_label("Chats", exact=True).get_by_role("link")
        expect(chats).to_have_text(["Pears", "Apples"])
        page.keyboard.press("Control+K")
        page.keyboard.type("QUINCE")
        expect(chats).to_have_text([re.compile("Apples.*quinces")])
        page.keyboard.press("Enter")
        page.get_by_label("Search chats").clear()

        def download(name):
            with page.expect_download() as pending:
                self.button(name).click()
            return Path(pending.value.path())

        self.button("Settings").click()
        self.assertIn("## You\n\nand quinces\n\n## scripted\n\nOne two three.", download("Markdown").read_text())
        self.assertEqual(json.loads(download("JSON").read_text())["messages"][2]["content"], "and quinces")
        everything = download("Export all")
        chats.last.hover()
        self.button("Delete chat").click()
        expect(other_tab.get_by_label("Chats", exact=True).get_by_role("link")).to_have_text(["Pears"])
        for file, notice in [(__file__, "Cannot import"), (everything, "Imported 1 of 2")]:
            with page.expect_file_chooser() as pending:
                self.button("Import").click()
            pending.value.set_files(file)
            expect(page.get_by_role("status")).to_contain_text(notice)
        expect(chats).to_have_text(["Pears", "Apples"])

    def test_images_are_sent_only_to_a_model_that_takes_them(self):
        page = self.open()
        expect(page.get_by_label("Model")).to_be_visible()
        page.evaluate(GIVE_FILE, ["paste", "image/png", PIXEL])
        expect(page.get_by_role("status")).to_contain_text("scripted reads only text")
        expect(self.button("Attach images")).to_be_hidden()

        listing = server.call("/v1/models").json
        listing["data"][0]["capabilities"]["images"] = True
        page = self.open(before=lambda page: page.route("**/v1/models", lambda route: route.fulfill(json=listing)))
        expect(self.button("Attach images")).to_be_visible()
        page.evaluate(GIVE_FILE, ["drop", "image/png", base64.b64encode(b"no image").decode()])
        expect(page.get_by_role("status")).to_contain_text("cannot be read as an image")
        for how in ["paste", "drop"]:
            page.evaluate(GIVE_FILE, [how, "image/png", PIXEL])
        expect(page.get_by_label("Remove image")).to_have_count(2)
        self.ask("What is this?")
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
        self.assertEqual(self.texts(), [[image, image, {"type": "text", "text": "What is this?"}]])
        expect(self.answer).to_contain_text("One two three.")

    def test_a_pasted_image_reaches_the_vision_encoder(self):
        seeing = self.enterContext(Server(mmproj=TINY.with_name("mmproj.gguf"), max_context=128))
        page = self.open(seeing)
        expect(self.button("Attach images")).to_be_visible()
        page.evaluate(GIVE_FILE, ["paste", "image/png", PIXEL])
        expect(page.get_by_label("Remove image")).to_have_count(1)
        self.ask("What is this?")
        wait_until(lambda: seeing.metric("prompt_tokens_total") > 0)
        self.assertGreater(seeing.metric("prompt_tokens_total"), 64)

    def test_a_key_is_asked_for_once_and_a_full_context_drops_turns(self):
        page = self.open(self.enterContext(Server("--api-key", "secret", model=models["plain"], max_context=96)))
        page.get_by_role("textbox", name="API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("does not know that key")).to_be_visible()
        page.get_by_role("textbox", name="API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.reload()
        self.ask("TOO LONG " * 20)
        expect(page.get_by_role("alert")).to_contain_text("maximum context length is 96")
        for number in range(5):
            self.ask(f"Question {number}")
            expect(self.answer).to_contain_text("One")
        expect(page.get_by_text("The context is full")).to_be_visible()
        self.assertNotIn("Question 0", self.texts())

    def test_the_live_view_follows_the_engine(self):
        page = self.open(model="tiny")
        self.button("Settings").click()
        page.get_by_label("Max tokens").fill("6")
        self.button("Live view").click()
        view = page.get_by_role("complementary")
        expect(view).to_contain_text("tiny is not loaded")
        self.ask("Hello")
        expect(view).to_contain_text(re.compile(r"\d tokens a second"))
        expect(view).to_contain_text("The CPU and its RAM limit the speed")
        expect(view.get_by_label("Experts came from")).to_contain_text("On the CPU100%")
        expect(view.get_by_label("RAM", exact=True)).to_contain_text(re.compile(r"Experts\d+ .iB.*KV cache\d+", re.S))
        experts = sum(len(layer["heat"]) for layer in server.call("/live/tiny").json["experts"])
        expect(view.get_by_label("Hot experts")).to_contain_text(f"In RAM{experts}")
        shades = "(c) => new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, c.width, 1).data.buffer)).size"
        self.assertGreater(view.locator("canvas").evaluate(shades), 2)

    def test_on_a_phone_in_the_dark(self):
        phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
        page = self.open(model="rich", color_scheme="dark", **phone)
        page.get_by_label("Message", exact=True).fill("Unbroken" * 20)
        self.answered(self.button("Send").tap)
        for selector in ["html", "#transcript"]:
            self.assertLessEqual(page.locator(selector).evaluate("(element) => element.scrollWidth"), 360)
        self.button("Show chats").tap()
        page.get_by_role("link").tap()
        expect(page.get_by_label("Chats", exact=True)).to_be_hidden()
        expect(page.locator("body")).to_have_css("background-color", "rgb(25, 24, 23)")
        self.button("Settings").tap()
        self.button("Light").tap()
        expect(page.locator("body")).to_have_css("background-color", "rgb(253, 252, 250)")

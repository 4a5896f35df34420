"""`strata chat` in a terminal."""

import importlib
import importlib.util
import json
import os
import tempfile
import unittest
from pathlib import Path

from scripted import write_model
from support import REPOSITORY, TINY, require

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x1b\r"
# The editor turns bracketed paste on as it starts to read.
READY = "\x1b[?2004h"


class Terminal(unittest.TestCase):
    def setUp(self):
        require(importlib.util.find_spec("pexpect"), "pexpect")
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = write_model(self.home / "model.gguf", {"text": ["Hello", " there."]})

    def start(self, *options, model=None):
        words = ["chat", "--model", str(model or self.model), "--set", "backend=cpu", "--set", "threads=1", *options]
        environment = {"HOME": str(self.home), "TERM": "xterm"}
        spawn = importlib.import_module("pexpect").spawn
        self.chat = spawn(os.environ["TEST_STRATA"], words, env=environment, cwd=self.home, timeout=120)
        self.chat.delaybeforesend = None
        self.addCleanup(self.chat.close)
        return self.until(READY)

    def until(self, text):
        self.chat.expect_exact(text.encode())
        return self.chat.before.decode(errors="replace")

    def enter(self, keys):
        """What the terminal shows until it next reads a line."""
        self.chat.send(keys + "\r")
        return self.until(READY)

    def leave(self, keys):
        self.chat.send(keys)
        self.chat.read()
        self.assertEqual(self.chat.wait(), 0)

    def saved(self):
        path = self.home / "look.json"
        path.unlink(missing_ok=True)
        self.enter(f"/save {path}")
        return json.loads(path.read_text())

    def questions(self):
        return [message["content"] for message in self.saved()["messages"] if message["role"] == "user"]

    def test_lines_are_edited_and_remembered_across_runs(self):
        self.start()
        self.assertIn("Hello there.", self.enter(f"wrld{LEFT * 3}o{CTRL_A}héllo "))
        self.enter(f"{UP}!")
        self.leave(CTRL_D)
        history = self.home / ".local/state/strata/chat_history"
        self.assertEqual(history.stat().st_mode & 0o777, 0o600)
        self.start()
        self.enter(UP * 2)
        self.enter(f"{UP * 2}?")
        self.assertEqual(self.questions(), ["héllo world", "héllo world!?"])
        self.leave("/bye\r")
        self.start("--no-history")
        self.enter("a secret")
        self.assertNotIn("secret", history.read_text())

    def test_several_lines_make_one_turn(self):
        self.start()
        pasted = '#define A \\\n\t1\n\n/exit\n"""'
        self.enter(f"\x1b[200~{pasted}\x1b[201~")
        for keys in [f"one{ALT_ENTER}two", "three\\", "four", '"""', "five", "", 'six"""', "/etc/hosts", " /help"]:
            self.enter(keys)
        self.assertEqual(self.questions(), [pasted, "one\ntwo", "three\nfour", "five\n\nsix", "/etc/hosts", " /help"])

    def test_lines_that_are_typed_ahead_are_not_lost(self):
        self.start()
        self.enter("one\rtwo")
        self.until(READY)
        self.assertEqual(self.questions(), ["one", "two"])

    def test_ctrl_c_stops_only_the_answer(self):
        self.start(f"--logit-bias={ord('Z')}=1000", "--set", "max_context=131072")
        for _ in range(2):
            self.chat.send("go\r")
            self.until("ZZZ")
            self.chat.send(CTRL_C)
            self.assertIn("Stopped.", self.until(READY))
        self.chat.send(f"never sent{CTRL_C}")
        self.assertIn("Ctrl-D", self.until(READY))
        self.enter("/unset logit_bias")
        self.assertIn("Hello there.", self.enter("again"))
        texts = [message["content"][:3] for message in self.saved()["messages"]]
        self.assertEqual(texts, ["go", "ZZZ", "go", "ZZZ", "aga", "Hel"])

    def test_commands_set_retry_save_and_load(self):
        self.start()
        self.assertIn("/retry", self.enter("/hel\t"))
        self.assertIn("is not a command", self.enter("/hepl"))
        self.assertIn("no question", self.enter("/retry"))
        self.assertIn("must be from 0 to 1", self.enter("/set top_p 7"))
        self.assertIn("is not an option", self.enter("/set colour red"))
        self.enter("/system Be brief.")
        self.enter("first")
        self.enter("/set max_tokens 1")
        self.assertIn("max_tokens = 1", self.enter("/set"))
        self.enter("/retry")
        self.enter("second")
        self.enter("/undo")
        self.assertIn("exists", self.enter("/save model.gguf"))
        self.enter("/save kept chat.json")
        self.leave("/exit\r")

        self.start()
        self.assertIn("No such file", self.enter("/load none.json"))
        self.enter("/load kept chat.json")
        self.enter("third")
        texts = [message["content"] for message in self.saved()["messages"]]
        self.assertEqual(texts, ["Be brief.", "first", "Hello", "third", "Hello"])

    def test_a_full_context_drops_the_oldest_turns(self):
        self.start("--set", "max_context=128")
        shown = "".join(self.enter(f"Question {number}") for number in range(8))
        self.assertEqual(shown.count("Hello there."), 8)
        self.assertRegex(shown, "context of 128 is full, so the .*oldest turns? w.* dropped")
        self.assertIn("error:", self.enter("TOO LONG " * 30))
        self.assertIn("Hello there.", self.enter("Still there?"))
        self.assertEqual(len(self.questions()), 9)

    def test_loading_and_reading_show_their_progress(self):
        self.assertIn("Loading", self.start("--set", "prefill=8", "--max-tokens", "1", model=TINY))
        self.assertRegex(self.enter("A question of some length"), r"Reading the prompt \[#+\.+\] \d+%, \d+ of \d+")

    def test_an_image_goes_with_the_next_question(self):
        image = REPOSITORY / "fixtures/images/plain.png"
        self.start()
        self.assertIn("reads only text", self.enter(f"/image {image}"))

        self.start("--set", f"mmproj={TINY.with_name('mmproj.gguf')}", "--max-tokens", "1", model=TINY)
        self.assertIn("No such file", self.enter("/image none.png"))
        self.enter(f"/image {image}")
        self.assertNotIn("error:", self.enter("What is this?") + self.enter("And now?"))
        first, second = self.questions()
        self.assertEqual(([part["type"] for part in first], second), (["image_url", "text"], "And now?"))

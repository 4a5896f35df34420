"""The programs for Windows, under Wine. scripts/test-windows runs this."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

import pexpect
from scripted import write_model
from support import ENVIRONMENT, REPOSITORY, STRATA, TINY, WINDOWS_C, Server, run, wait_until

ANSWER = "Grüße, 世界"
CPU = ["--set", "backend=cpu", "--set", "threads=1"]


class Windows(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.model = write_model(self.folder / "model.gguf", {"text": ["Grüße,", " 世界"]})


class Library(Windows):
    def passes(self, source, *arguments):
        prefix, program = Path(os.environ["TEST_WINDOWS_RELEASE"]), self.folder / "program.exe"
        options = ["-std=c99", "-Wall", "-Werror", "-I", prefix / "include", prefix / "lib/strata.lib", "-o", program]
        subprocess.run([*WINDOWS_C, REPOSITORY / "strata-capi" / source, *options], check=True)
        environment = ENVIRONMENT | {"WINEPATH": str(prefix / "bin")}
        return subprocess.check_output([STRATA[0], program, *arguments], env=environment, text=True)

    def test_the_first_releases_client_runs(self):
        request = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
        self.assertRegex(self.passes("abi/client.c", self.model, request), rf"^{ANSWER} \[\d+ prompt tokens]$")

    def test_events_paths_and_unloading(self):
        self.assertEqual(self.passes("tests/c/windows.c", TINY, self.folder), "")
        # Wine shows an access list with only this user as the rights of owner and group.
        self.assertEqual((self.folder / "Zoë 模型.kv").stat().st_mode & 0o777, 0o770)


class Command(Windows):
    def test_a_model_opens_by_any_kind_of_path(self):
        share = Path(os.environ["WINEPREFIX"], "dosdevices/unc", self.folder.name)
        share.mkdir(parents=True)
        self.addCleanup(shutil.rmtree, share)
        (share / "models").symlink_to(self.folder)
        deep = "\\".join(["Mes modèles 模型"] * 20)
        (self.folder / deep.replace("\\", "/")).mkdir(parents=True)
        shutil.copy(self.model, self.folder / deep.replace("\\", "/"))
        drive = "Z:" + str(self.folder).replace("/", "\\")
        for folder in [".", drive.upper(), rf"{drive}\{deep}", rf"\\?\{drive}", rf"\\{share.name}\models"]:
            answer = run("run", "--model", rf"{folder}\model.gguf", *CPU, "Hi", cwd=self.folder)
            self.assertEqual(answer.stdout.decode().strip(), ANSWER, folder)

    def test_what_powershell_redirects_is_read(self):
        (self.folder / "strata.toml").write_text(f'model = "Z:{self.model}"\r\n'.replace("/", "\\"), "utf-16")
        (self.folder / "request.json").write_text('{"messages": [{"role": "user", "content": "Hé"}]}\r\n', "utf-16")
        answer = run("run", "--config", "strata.toml", "--request", "request.json", *CPU, cwd=self.folder)
        self.assertIn(ANSWER, answer.stdout.decode())
        ids = [run("tokenize", "--model", self.model, input="Hé".encode(kind)).stdout for kind in ["utf-8", "utf-16"]]
        self.assertEqual(ids[0], ids[1])

    def test_a_silent_pipe_is_waited_for_only_if_a_shell_has_made_it(self):
        (self.folder / "slow.bat").write_text("@ping -n 8 127.0.0.1 >NUL\r\n@echo late\r\n")
        program = "Z:" + STRATA[1].replace("/", "\\")
        line = f"slow.bat | {program} run --model model.gguf --set backend=cpu Hi"
        piped = subprocess.run([STRATA[0], "cmd", "/c", line], cwd=self.folder, env=ENVIRONMENT, capture_output=True)
        self.assertNotIn(b"answered alone", piped.stderr)
        self.assertIn(ANSWER, piped.stdout.decode())

    def test_the_console_shows_any_script_and_ctrl_c_stops_only_the_answer(self):
        words = [STRATA[1], "chat", "--no-history", "--model", str(self.model), *CPU, f"--logit-bias={ord('Z')}=1000"]
        chat = pexpect.spawn(STRATA[0], words, env=ENVIRONMENT, encoding="utf-8", timeout=30)
        self.addCleanup(chat.close)
        for shown, typed in [("leaves.", "go\r"), ("Z", "\x03"), ("Stopped.", "/unset logit_bias\r"), (">", "Hé\r")]:
            chat.expect_exact(shown)
            chat.send(typed)
        chat.expect("Grüße,.*世界")
        chat.send("/bye\r")
        chat.read()
        self.assertEqual(chat.wait(), 0)


class Serving(Windows):
    def test_ctrl_c_tells_clients_and_exits_with_0(self):
        endless = {"prompt": [1], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
        with Server(model=self.model, max_context=131_072) as server, server.send("/v1/completions", endless) as sent:
            response = sent.getresponse()
            response.readline()
            server.stop()
            self.assertIn("the server is stopping", response.read().decode())

    def test_a_client_that_stops_reading_is_dropped(self):
        with Server("--client-timeout-s", "1", model=self.model) as server, socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(("127.0.0.1", server.port))
            page = b"GET /page/vendor/marked.js HTTP/1.1\r\nHost: localhost\r\n\r\n"
            client.sendall(page * 500)
            with self.assertRaises(ConnectionError):
                wait_until(lambda: client.sendall(b"\r\n"))

    def test_the_page_has_its_files_and_a_request_may_be_utf_16(self):
        with Server(model=self.model) as server:
            self.assertEqual(server.call("/page/vendor/languages/rust.js").status, 200)
            request = json.dumps({"messages": [{"role": "user", "content": "Hé"}]}, ensure_ascii=False).encode("utf-16")
            self.assertEqual(
                server.call("/v1/chat/completions", request).json["choices"][0]["message"]["content"], ANSWER
            )

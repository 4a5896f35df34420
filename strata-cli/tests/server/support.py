"""A server of one's own on a free loopback port, and a plain client for it."""

import contextlib
import http.client
import importlib.util
import json
import os
import pty
import resource
import signal
import subprocess
import threading
import time
import unittest
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
TINY = REPOSITORY / "fixtures/qwen4exp-tiny/model.gguf"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True}

IS_WINDOWS = os.environ.get("TEST_STRATA", "").endswith(".exe")
STRATA = [*([os.environ["WINE"]] if IS_WINDOWS else []), os.environ.get("TEST_STRATA")]
# It finds no run config of the user's.
ENVIRONMENT = {"HOME": "/nonexistent"} | {
    name: value for name, value in os.environ.items() if IS_WINDOWS and name.startswith(("WINE", "LANG"))
}
WINDOWS_C = ["clang-19", "--target=x86_64-w64-windows-gnu", "-fuse-ld=lld"]


def run(*arguments, environment=None, input=b"", **options):
    """A command that must succeed."""
    environment = ENVIRONMENT | (environment or {})
    done = subprocess.run([*STRATA, *arguments], env=environment, input=input, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def require(condition, what):
    """Skips a test that lacks something, but fails it in CI."""
    if not condition:
        raise (AssertionError if "CI" in os.environ else unittest.SkipTest)(f"{what} is missing")


def import_clients():
    """OpenAI's and Anthropic's official packages."""
    for package in ["openai", "anthropic"]:
        require(importlib.util.find_spec(package), package)
        yield importlib.import_module(package)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.05)


class Client:
    def __init__(self, port):
        self.port = port

    @contextlib.contextmanager
    def send(self, path, body=None, headers=None, method=None):
        """The connection, with the request sent. Leaving the block hangs up."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            yield connection

    def call(self, *request, **options):
        """The response, with its body in `text`, and in `json` if it is that."""
        with self.send(*request, **options) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        response.json = json.loads(response.text) if response.getheader("content-type") == "application/json" else None
        return response

    def metric(self, name):
        lines = self.call("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"strata_{name} "))


def events(text):
    """The JSON of a stream's events."""
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


class Server(Client):
    def __init__(self, *options, model=TINY, environment=None, files=None, reads_log=True, **settings):
        command = [*STRATA, "serve", "--port", "0", "--model", str(model), *options]
        for key, value in ({"backend": "cpu", "threads": 1} | settings).items():
            command += ["--set", f"{key}={value}"]
        environment = ENVIRONMENT | (environment or {})
        pipe = subprocess.PIPE
        # Ctrl-C reaches a program for Windows only through its console.
        self.keyboard, console = pty.openpty() if IS_WINDOWS else (None, None)
        self.process = subprocess.Popen(command, stdin=console, stdout=pipe, stderr=pipe, text=True, env=environment)
        if console:
            os.close(console)
        if files:
            resource.prlimit(self.process.pid, resource.RLIMIT_NOFILE, (files, files))
        announcement = self.process.stdout.readline()
        assert announcement, f"the server did not start: {self.process.stderr.read()}"
        self.address = json.loads(announcement)
        super().__init__(self.address["port"])
        self.log = []
        self.reader = threading.Thread(target=self.log.extend, args=[self.process.stderr], daemon=True)
        if reads_log:
            self.reader.start()

    def requests(self):
        """The fields of each request's line in the log."""
        lines = [line.split()[1:] for line in self.log if line.startswith("request ")]
        return [dict(field.split("=", 1) for field in fields) for fields in lines]

    def stop(self):
        self.process.send_signal(signal.SIGINT if IS_WINDOWS else signal.SIGTERM)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        assert self.process.wait(60) == 0
        if self.reader.is_alive():
            self.reader.join()
        self.process.stdout.close()
        self.process.stderr.close()
        if self.keyboard:
            os.close(self.keyboard)

    def status(self, name):
        """A number from the process's status file."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))

    def cpu_ticks(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return int(fields[11]) + int(fields[12])

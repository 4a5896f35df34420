#!/usr/bin/env python3
"""Has the real Claude Code, Codex CLI and OpenCode finish a task against a scripted model, and checks their cache hits.

    strata-cli/tests/server/agents.py target/release/strata [claude] [codex] [opencode]

The agents are installed from npm into TEST_CACHE. Each then runs with an empty home, a made-up key, and telemetry and
updates off, in a network namespace where there is nothing but the server. That needs `unshare` and `ip`.
"""

import argparse
import json
import os
import struct
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripted import call, write_model
from support import Server

# The packages that hold the programs themselves, so that no install script has to run.
PACKAGES = ["@anthropic-ai/claude-code-linux-x64@2.1.358", "@openai/codex@0.177.3", "opencode-linux-x64@1.19.5"]
CACHE = Path(os.environ.get("TEST_CACHE") or Path.home() / ".cache/strata-tests") / "agents"
KEY = "made-up"
CONTEXT = 100_000
TASK = "Write three lines to notes.txt, count them into count.txt, look at dot.png, and read the count."
LINES = ["one\n", "two\n", "three"]
COUNT = "grep -c . notes.txt > count.txt"
LAST_WORDS = "There are three lines."
LEAST_REUSE = 0.95

Launch = tuple[list[str], dict[str, str]]


@dataclass
class Agent:
    # The model's call in each turn, given the folder to work in.
    calls: Callable[[Path], list[list[str]]]
    # The command and its environment, given the server's URL.
    launch: Callable[[str], Launch]


def program(path: str) -> str:
    return str(CACHE / "node_modules" / path)


def claude(url: str) -> Launch:
    command = [program("@anthropic-ai/claude-code-linux-x64/claude"), "-p", TASK, "--allowedTools", "Bash,Read,Write"]
    return command, {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "strata",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "DISABLE_TELEMETRY": "1",
    }


def codex(url: str) -> Launch:
    settings = {
        "model": "strata",
        "model_provider": "strata",
        "model_context_window": CONTEXT,
        "model_providers.strata.name": "Strata",
        "model_providers.strata.base_url": f"{url}/v1",
        "model_providers.strata.env_key": "STRATA_API_KEY",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "feedback.enabled": False,
    }
    options = [f"--config={key}={json.dumps(value)}" for key, value in settings.items()]
    command = [program(".bin/codex"), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", *options, TASK]
    return command, {"STRATA_API_KEY": KEY}


def opencode(url: str) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"strata": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": "strata/strata", "provider": {"strata": provider}, "autoupdate": False, "share": "disabled"}
    switches = {f"OPENCODE_DISABLE_{name}": "1" for name in ["MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]}
    command = [program("opencode-linux-x64/bin/opencode"), "run", TASK]
    return command, {"OPENCODE_CONFIG_CONTENT": json.dumps(config), **switches}


AGENTS = {
    "claude": Agent(
        lambda folder: [
            call("Write", file_path=f"{folder}/notes.txt", content=LINES),
            call("ToolSearch", query="select:NotebookEdit"),
            call("Bash", command=COUNT),
            call("Read", file_path=f"{folder}/dot.png"),
            call("Read", file_path=f"{folder}/count.txt"),
        ],
        claude,
    ),
    "codex": Agent(
        lambda folder: [
            call("exec_command", cmd=["echo '", *LINES, "' > notes.txt"]),
            call("exec_command", cmd=COUNT),
            call("view_image", path=f"{folder}/dot.png"),
            call("exec_command", cmd="cat count.txt"),
        ],
        codex,
    ),
    "opencode": Agent(
        lambda folder: [
            call("write", filePath=f"{folder}/notes.txt", content=LINES),
            call("bash", command=COUNT),
            call("read", filePath=f"{folder}/dot.png"),
            call("read", filePath=f"{folder}/count.txt"),
        ],
        opencode,
    ),
}


def dot() -> bytes:
    """A PNG of one grey pixel."""
    chunks = [b"IHDR" + struct.pack(">IIB4x", 1, 1, 8), b"IDAT" + zlib.compress(b"\0\x80"), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def run(agent: Agent, home: Path) -> list[dict[str, str]]:
    """Checks that the task gets done, and returns the fields of each request's line in the server's log."""
    folder = home / "work"
    folder.mkdir()
    (folder / "dot.png").write_bytes(dot())
    turns = [["<think>", "The next step.", "</think>", *pieces] for pieces in agent.calls(folder)] + [[LAST_WORDS]]
    replies = {"text": ["A title"]} | {str(number): pieces for number, pieces in enumerate(turns)}
    model = write_model(home / "scripted.gguf", replies)
    with Server(f"--api-key={KEY}", model=model, max_context=CONTEXT) as server:
        command, variables = agent.launch(server.address["url"])
        variables |= {"HOME": str(home), "PATH": os.environ["PATH"]}
        done = subprocess.run(command, env=variables, cwd=folder, input="", capture_output=True, text=True, timeout=600)
    count = folder / "count.txt"
    if done.returncode != 0 or LAST_WORDS not in done.stdout or not count.exists() or count.read_text() != "3\n":
        sys.exit(f"The task was not done.\n{done.stdout}{done.stderr}{''.join(server.log)}")
    return list(server.requests())


def report(name: str, requests: list[dict[str, str]]) -> bool:
    """Whether no request was refused, and each turn of the task after the first reused enough."""
    refused = [request for request in requests if request["method"] == "POST" and request["status"] != "200"]
    # OpenCode also asks for a title, with a short prompt of its own.
    first = next(int(request["prompt_tokens"]) for request in requests if request.get("finish") == "tool_calls")
    counts = [(int(request.get("cached_tokens", 0)), int(request.get("prompt_tokens", 0))) for request in requests]
    later = [(cached, total) for cached, total in counts if total > first]
    shares = ", ".join(f"{cached:,} of {total:,} ({cached / total:.1%})" for cached, total in later)
    print(f"{name}: done, with {len(refused)} requests refused. Later prompts reused {shares}", flush=True)
    return (
        not refused
        and len(later) == len(AGENTS[name].calls(Path()))
        and all(cached / total > LEAST_REUSE for cached, total in later)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strata", type=Path)
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.agents) - set(AGENTS):
        parser.error(f"there is no agent {unknown.pop()}")
    if not arguments.isolated:
        install = ["npm", "install", "--silent", "--prefer-offline", "--ignore-scripts", f"--prefix={CACHE}", *PACKAGES]
        subprocess.run(install, check=True)
        isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*isolate, sys.executable, "-B", *sys.argv, "--isolated"])
    os.environ["TEST_STRATA"] = str(arguments.strata.resolve())
    passed = []
    for name in arguments.agents:
        with tempfile.TemporaryDirectory() as home:
            passed.append(report(name, run(AGENTS[name], Path(home))))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()

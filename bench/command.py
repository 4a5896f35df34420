"""The `strata` command on one model, as the checks in this folder run it."""

import argparse
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strata", help="the strata command")
    parser.add_argument("model")
    parser.add_argument("--set", action="append", default=[], help="a setting for every run on the GPU")
    return parser


@dataclass
class Strata:
    program: str
    model: str
    # Those of every run. A method's `settings` are further KEY=VALUE words.
    settings: list[str]

    def command(self, name: str, settings: str) -> list[str]:
        return [self.program, name, f"--model={self.model}", *(f"--set={s}" for s in self.settings + settings.split())]

    def output(self, name: str, settings: str, *arguments: str, given: str) -> str:
        return subprocess.check_output([*self.command(name, settings), *arguments], input=given, text=True)

    def logits(self, ids: list[int], settings: str, first: int = 0) -> bytes:
        """As f32, after each token from position `first` on."""
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "logits.f32")
            self.output("score", settings, "--ids=-", f"--first={first}", f"--logits={out}", given=str(ids))
            return out.read_bytes()

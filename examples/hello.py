"""Asks a model one question through ctypes, with an OpenAI-style request and OpenAI-style chunks.

python3 hello.py PREFIX/lib/libstrata.so [MODEL.gguf [QUESTION]]
"""

import json
import sys
from collections.abc import Iterator
from ctypes import CDLL, byref, c_char_p, c_void_p
from typing import Any

EVENT_DONE = 6


class StrataError(Exception):
    pass


class Engine:
    def __init__(self, library: str, **settings: str) -> None:
        self.c = CDLL(library)
        self.c.strata_error_message.restype = self.c.strata_event_json.restype = c_char_p
        self.handle, config = c_void_p(), c_void_p()
        try:
            self.call("config_load", None, byref(config))
            for key, value in settings.items():
                self.call("config_set", config, key.encode(), value.encode())
            self.call("config_apply_environment", config)
            self.call("engine_open", config, byref(self.handle))
        finally:
            self.c.strata_config_free(config)

    def call(self, name: str, *arguments: Any) -> None:
        error = c_void_p()
        if self.c[f"strata_{name}"](*arguments, byref(error)):
            message = self.c.strata_error_message(error).decode()
            self.c.strata_error_free(error)
            raise StrataError(message)

    def stream(self, **request: Any) -> Iterator[dict[str, Any]]:
        """Leaving the loop early cancels the request."""
        stream, event = c_void_p(), c_void_p()
        self.call("engine_submit_json", self.handle, json.dumps(request).encode(), byref(stream))
        try:
            while self.c.strata_event_kind(event) != EVENT_DONE:
                self.call("stream_next", stream, -1, byref(event))
                if chunk := self.c.strata_event_json(event):
                    yield json.loads(chunk)
        finally:
            self.c.strata_stream_free(stream)

    def close(self) -> None:
        self.c.strata_engine_free(self.handle)
        self.handle = c_void_p()


def main(library: str, model: str | None = None, question: str = "Why is the sky blue?") -> None:
    engine = Engine(library, model=model) if model else Engine(library)
    messages = [{"role": "user", "content": question}]
    for chunk in engine.stream(messages=messages, max_tokens=256, enable_thinking=False):
        print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
    print()
    engine.close()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except StrataError as failure:
        sys.exit(str(failure))

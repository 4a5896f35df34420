"""Several models behind one server, conversations that outlast it, and embeddings."""

import concurrent.futures
import importlib.util
import math
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from scripted import write_model
from support import REPOSITORY, TINY, Server, require, wait_until

DENSE = REPOSITORY / "fixtures/qwen3-tiny/model.gguf"
STORY = {"prompt": list(range(100, 200)), "max_tokens": 3, "temperature": 0, "logprobs": 1}


def loaded(server):
    return [model["id"] for model in server.call("/v1/models").json["data"] if model["loaded"]]


def complete(server, model, key=None):
    return server.call("/v1/completions", STORY | {"model": model}, {"x-api-key": key} if key else {}).json


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


class Hosting(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def several(self, *options, **settings):
        """A server of the models `main`, `dense` and `hello`, of which the last comes from a run config."""
        write_model(self.folder / "hello.gguf", {"text": ["Hello"]})
        (self.folder / "hello.toml").write_text("model = 'hello.gguf'\nmax_context = 300")
        added = ["--add-model", f"dense={DENSE}", "--add-model", f"hello={self.folder}/hello.toml"]
        return Server(*added, *options, model_name="main", **settings)

    def test_a_model_is_loaded_by_its_name_and_never_by_a_path(self):
        with self.several("--max-loaded", "2") as server:
            self.assertEqual(
                [model["id"] for model in server.call("/v1/models").json["data"]], ["main", "dense", "hello"]
            )
            self.assertEqual(server.call("/v1/models/hello").json["context_length"], 300)
            for name in [str(DENSE), "../dense", "other"]:
                self.assertEqual(server.call("/v1/completions", STORY | {"model": name}).status, 404)
            self.assertEqual(server.call("/v1/models/other").status, 404)
            self.assertEqual(server.call("/v1/completions", STORY | {"model": 5}).status, 400)
            self.assertEqual(loaded(server), ["main"])

            response = server.call("/v1/responses", {"model": "hello", "input": "\ud83d"}).json
            self.assertEqual((response["model"], response["output"][0]["content"][0]["text"]), ("hello", "Hello"))
            self.assertEqual(complete(server, None)["model"], "main")
            self.assertEqual(complete(server, "dense")["model"], "dense")
            self.assertEqual(loaded(server), ["main", "dense"])
            self.assertEqual(server.call(f"/v1/responses/{response['id']}").status, 200)
            self.assertIn('strata_answers_total{model="dense"} 1\n', server.call("/metrics").text)

            (self.folder / "hello.gguf").unlink()
            self.assertIn("hello cannot be loaded", complete(server, "hello")["error"]["message"])
            self.assertEqual(complete(server, "main")["model"], "main")

    def test_a_switch_waits_for_the_running_request_and_those_who_wait_share_a_load(self):
        long = {"prompt": [100], "max_tokens": 400, "ignore_eos": True, "stream": True}
        # In turns, the later two find the first one's prompt, unless the model was loaded again.
        with self.several(parallel=1) as server, concurrent.futures.ThreadPoolExecutor(6) as pool:
            with server.send("/v1/completions", long) as connection:
                response = connection.getresponse()
                waiting = [pool.submit(complete, server, "dense") for _ in range(3)]
                ending = response.read()[-1000:].decode(errors="replace")
            self.assertRegex(ending, r'(?s)"completion_tokens":400.*\[DONE\]')
            self.assertEqual(sorted(cached(each.result()) for each in waiting), [0, 99, 99])
            self.assertEqual(loaded(server), ["dense"])
            names = ["main", "dense", "hello"] * 4
            self.assertEqual([each["model"] for each in pool.map(lambda name: complete(server, name), names)], names)

    def test_an_idle_model_is_unloaded_and_comes_back(self):
        with Server("--unload-after-s", "1", model=DENSE) as server:
            wait_until(lambda: not loaded(server))
            self.assertEqual((server.call("/health").status, server.metric("model_loaded")), (200, 0))
            self.assertEqual(complete(server, "any name")["usage"]["completion_tokens"], 3)

    def test_conversations_outlast_a_switch_a_restart_and_a_crash_for_their_own_key(self):
        kept = self.folder / "kept"
        with self.several("--api-keys", "ann,bob", conversation_dir=kept, prefill=32) as server:
            first = complete(server, "main", "ann")
            complete(server, "dense", "ann")
            self.assertEqual(cached(complete(server, "main", "bob")), 0)
            again = complete(server, "main", "ann")
            self.assertEqual((cached(again), again["choices"]), (99, first["choices"]))
        with Server("--api-keys", "ann,bob", model=TINY, conversation_dir=kept, prefill=32) as server:
            self.assertEqual(cached(complete(server, None, "bob")), 99)

        kept = self.folder / "crashed"
        server = Server(model=DENSE, conversation_dir=kept, reads_log=False)
        with server.process:
            try:
                complete(server, None)
                wait_until(lambda: list(kept.glob("*.strata-kv")))
            finally:
                server.process.kill()
        with Server(model=DENSE, conversation_dir=kept) as server:
            self.assertEqual(cached(complete(server, None)), 99)

    def test_nothing_is_written_unless_that_is_asked_for(self):
        with Server(model=DENSE, environment={"HOME": str(self.folder), "TMPDIR": str(self.folder)}) as server:
            complete(server, None)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_the_official_client_gets_embeddings_as_the_file_asks(self):
        require(importlib.util.find_spec("openai"), "openai")
        keys = {"llama.pooling_type": 1, "tokenizer.ggml.add_eos_token": True}
        model = write_model(self.folder / "embedding.gguf", {"text": ["Hello"]}, keys)
        with Server("--add-model", f"embedding={model}") as server:
            url = server.address["url"] + "/v1"
            client = self.enterContext(
                importlib.import_module("openai").OpenAI(base_url=url, api_key="any", max_retries=0)
            )
            texts = client.embeddings.create(model="embedding", input=["1", "234"])
            self.assertEqual((texts.model, texts.usage.prompt_tokens), ("embedding", 6))
            self.assertEqual([(item.index, len(item.embedding)) for item in texts.data], [(0, 64), (1, 64)])

            # The cue has axis 1, and a plain token axis 0.
            cue = server.call("/tokenize", {"model": "embedding", "content": "<|say:text|>"}).json["tokens"]
            for form in [{}, {"encoding_format": "float"}]:
                cut = client.embeddings.create(model="embedding", input=[[1, *cue, 1], cue], dimensions=2, **form)
                found = [value for item in cut.data for value in item.embedding]
                for value, expected in zip(found, [2 / math.sqrt(5), 1 / math.sqrt(5), 0, 1], strict=True):
                    self.assertAlmostEqual(value, expected, places=6)

            for body, words in [
                ({"input": []}, "0 items"),
                ({"input": ["a", None]}, "input[1]"),
                ({"input": "a", "dimensions": -1}, "dimensions"),
                ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
                ({"input": "a", "model": None}, "pooling"),
            ]:
                response = server.call("/v1/embeddings", {"model": "embedding"} | body)
                self.assertEqual(response.status, 400)
                self.assertIn(words, response.text)


class RunConfig(unittest.TestCase):
    def write(self, text):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "dense.gguf").symlink_to(DENSE)
        (folder / "strata.toml").write_text(text)
        return str(folder / "strata.toml")

    def test_it_holds_the_servers_options_and_flags_go_before_them(self):
        config = self.write("""
            temperature = 0.25
            [serve]
            port = 1
            api_key = ["ann", "bob"]
            allow-origin = "https://app.test"
            add_model = ["dense=dense.gguf"]""")
        with Server("--config", config, environment={"STRATA_API_KEY": ""}) as server:
            self.assertNotEqual(server.port, 1)
            self.assertEqual(server.call("/v1/models").status, 401)
            models = server.call("/v1/models", None, {"x-api-key": "bob", "Origin": "https://app.test"}).json["data"]
            self.assertEqual([model["defaults"]["temperature"] for model in models], [0.25, 0.25])
        with Server("--config", config, environment={"STRATA_API_KEY": "eve"}) as server:
            statuses = [server.call("/v1/models", None, {"x-api-key": key}).status for key in ["eve", "ann"]]
            self.assertEqual(statuses, [200, 401])

    def test_a_wrong_option_is_named(self):
        for line, cause in [("parallel = 2", 'unknown key "parallel"'), ("max_loaded = 0", "'0' for '--max-loaded")]:
            command = [os.environ["TEST_STRATA"], "serve", "--port", "0", "--config", self.write(f"[serve]\n{line}")]
            done = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(done.returncode, 2)
            self.assertRegex(done.stderr, rf"strata.toml: \[serve\]: .*{cause}")


class LiveView(unittest.TestCase):
    def test_it_needs_the_key_and_shows_no_routing_that_others_caused(self):
        with Server("--api-keys", "ann,bob") as server:
            self.assertEqual([server.call(path).status for path in ["/", "/page/main.js", "/live"]], [200, 200, 401])
            complete(server, "any", "ann")
            for key in ["ann", "bob"]:
                self.assertIsNone(server.call("/live", None, {"x-api-key": key}).json["experts"])
        with Server() as server:
            complete(server, "any")
            wait_until(lambda: server.call("/live").json["experts"])
            server.call("/v1/completions", STORY | {"cache_salt": "another user"})
            self.assertIsNone(server.call("/live").json["experts"])

    def test_it_loads_no_model_and_is_not_logged(self):
        with Server("--add-model", f"a/dense={DENSE}") as server:
            self.assertEqual(server.call("/live/a%2Fdense").json, {"model": "a/dense", "loaded": False})
            self.assertEqual(server.call("/live/none").status, 404)
        self.assertEqual(server.requests(), [])

    def test_the_servers_own_page_may_call_it_under_any_allowed_name(self):
        with Server("--allow-host", "strata.test") as server:
            for host, origin, status in [
                ("strata.test:8080", "http://strata.test:8080", 200),
                ("strata.test", "https://strata.test", 200),
                ("strata.test:8080", "http://strata.test:9090", 403),
                ("other.test", "http://other.test", 403),
            ]:
                self.assertEqual(server.call("/live", None, {"Host": host, "Origin": origin}).status, status, origin)

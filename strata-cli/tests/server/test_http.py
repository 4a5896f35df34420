"""The server's guards, limits and life, on the tiny model."""

import tempfile
import time
import unittest

from support import SHORT, TINY, Server, events, wait_until

ENDLESS = SHORT | {"max_tokens": 200_000}
MESSAGE = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


class Guards(unittest.TestCase):
    def test_the_key_is_needed_everywhere_but_at_health(self):
        with Server("--api-key", "sesame") as server:
            self.assertEqual(server.call("/health").status, 200)
            for headers, status in [
                ({}, 401),
                ({"Authorization": "Bearer sesam"}, 401),
                ({"Authorization": "bearer sesame"}, 200),
                ({"x-api-key": "sesame"}, 200),
            ]:
                for path, body in [("/v1/completions", SHORT), ("/v1/models", None), ("/metrics", None)]:
                    self.assertEqual(server.call(path, body, headers).status, status, (path, headers))

    def test_each_key_and_each_salt_has_its_own_prefixes(self):
        def cached(route, key, salt):
            body = (SHORT if route == "/v1/completions" else MESSAGE) | {"cache_salt": salt}
            usage = server.call(route, body, {"x-api-key": key}).json["usage"]
            return usage.get("cache_read_input_tokens", usage.get("prompt_tokens_details", {}).get("cached_tokens"))

        environment = {"STRATA_API_KEYS": "cat, dan", "STRATA_API_KEY": "overridden"}
        with Server("--api-key", "ann", "--api-key", "b,ob", environment=environment) as server:
            for route in ["/v1/completions", "/v1/chat/completions", "/v1/messages"]:
                clients = [(key, salt) for key in ["ann", "b,ob", "cat", "dan"] for salt in [route, f"{route}2"]]
                self.assertEqual([cached(route, *client) for client in clients], [0] * 8, route)
                self.assertTrue(all(cached(route, *client) > 0 for client in clients), route)
            self.assertEqual([cached("/v1/completions", key, None) for key in ["ann", "cat", "ann"]], [0, 0, 2])
            for key in ["overridden", "ob", ""]:
                self.assertEqual(server.call("/v1/models", headers={"x-api-key": key}).status, 401)
        with Server(environment={"STRATA_API_KEY": "one,key"}) as server:
            for key, status in [("one,key", 200), ("one", 401)]:
                self.assertEqual(server.call("/v1/models", headers={"x-api-key": key}).status, status)

    def test_other_sites_are_refused_unless_allowed(self):
        with Server("--allow-host", "strata.test", "--allow-origin", "https://app.test/") as server:
            for headers, status in [
                ({"Host": "other.test"}, 403),
                ({"Host": "localhost.other.test"}, 403),
                ({"Host": "STRATA.test:80"}, 200),
                ({"Host": "[::1]:80"}, 200),
                ({"Origin": "https://other.test"}, 403),
                ({"Origin": "http://localhost.other.test"}, 403),
                ({"Origin": "null"}, 403),
                ({"Origin": "http://localhost:3000"}, 200),
                ({"Origin": "https://app.test"}, 200),
            ]:
                response = server.call("/v1/completions", SHORT, headers)
                self.assertEqual(response.status, status, headers)
                allowed = headers.get("Origin") if status == 200 else None
                self.assertEqual(response.getheader("access-control-allow-origin"), allowed)
            asking = {"Origin": "https://app.test", "Access-Control-Request-Headers": "x-api-key"}
            response = server.call("/v1/messages", headers=asking, method="OPTIONS")
            self.assertEqual((response.status, response.getheader("access-control-allow-headers")), (204, "x-api-key"))

    def test_errors_have_each_apis_shape(self):
        image = {"messages": [{"role": "user", "content": [{"type": "image"}]}]}
        with Server("--max-body-mib", "1", max_context=64) as server:
            for path, body, status, kind, cause in [
                ("/v1/completions", "{", 400, "invalid_request_error", "not valid JSON"),
                ("/v1/completions", MESSAGE, 400, "invalid_request_error", "prompt"),
                ("/v1/completions", {"prompt": [1] * 70, "stream": True}, 400, "invalid_request_error", "70 tokens"),
                ("/v1/chat/completions", MESSAGE | {"stream": "maybe"}, 400, "invalid_request_error", "stream"),
                ("/v1/nothing", {}, 404, "not_found_error", "/v1/nothing"),
                ("/v1/completions", None, 405, "invalid_request_error", "GET"),
                ("/v1/messages", "[]", 400, "invalid_request_error", "object"),
                ("/v1/messages", MESSAGE | {"sytem": "Be brief."}, 400, "invalid_request_error", "mean system?"),
                ("/v1/messages", image, 400, "invalid_request_error", "messages[0].content[0]"),
                ("/v1/messages", iter([b" " * (1 << 20), b"{}"]), 413, "request_too_large", "1 MiB"),
            ]:
                response = server.call(path, body)
                self.assertEqual((response.status, response.json["error"]["type"]), (status, kind))
                self.assertIn(cause, response.json["error"]["message"])
                self.assertEqual(response.json.get("type"), "error" if path == "/v1/messages" else None)
            # An announced size is refused before any of the body is sent.
            self.assertEqual(server.call("/v1/completions", "", {"Content-Length": str(1 << 30)}).status, 413)


class Life(unittest.TestCase):
    def test_a_waiting_stream_is_kept_alive_a_full_queue_refuses_and_leaving_cancels(self):
        with Server(parallel=1, max_queue=1, max_context=262_144) as server:
            with server.send("/v1/completions", ENDLESS):
                wait_until(lambda: server.metric("requests_active") == 1)
                with server.send("/v1/completions", ENDLESS | {"stream": True}) as waiting:
                    self.assertEqual(waiting.getresponse().readline(), b": keep-alive\n")
                    refused = server.call("/v1/messages", MESSAGE)
                    self.assertEqual((refused.status, refused.getheader("retry-after")), (429, "1"))
                wait_until(lambda: server.metric("requests_queued") == 0)
            wait_until(lambda: server.metric("requests_active") == 0)
            self.assertLess(server.metric("completion_tokens_total"), ENDLESS["max_tokens"])
            self.assertEqual(server.call("/v1/completions", SHORT).json["usage"]["completion_tokens"], 4)

    def test_sigterm_tells_clients_and_exits_with_0(self):
        with Server(max_context=262_144) as server, server.send("/v1/completions", ENDLESS | {"stream": True}) as sent:
            response = sent.getresponse()
            response.readline()
            server.process.terminate()
            last = events(response.read().decode())[-1]
            self.assertEqual(last["error"]["message"], "the server is stopping")
            self.assertEqual(server.process.wait(60), 0)

    def test_a_stopped_engine_tells_health_and_every_client_why(self):
        model = self.enterContext(tempfile.NamedTemporaryFile())
        model.write(TINY.read_bytes())
        model.flush()
        with (
            Server(model=model.name, max_context=262_144, parallel=1) as server,
            server.send("/v1/completions", ENDLESS | {"stream": True}) as active,
        ):
            wait_until(lambda: server.metric("requests_active") == 1)
            with server.send("/v1/messages", MESSAGE) as waiting:
                wait_until(lambda: server.metric("requests_queued") == 1)
                model.truncate(100)
                refused = waiting.getresponse()
                causes = [refused.read().decode(), active.getresponse().read().decode().splitlines()[-2]]
            health, later = server.call("/health"), server.call("/v1/completions", SHORT)
            self.assertEqual((refused.status, health.status, later.status), (500, 503, 500))
            for cause in [*causes, health.text, later.text]:
                self.assertIn("the file was changed", cause)

    def test_an_idle_server_uses_no_cpu(self):
        with Server(threads=2) as server:
            self.assertEqual(server.call("/v1/completions", SHORT).status, 200)
            time.sleep(0.5)
            before = server.cpu_ticks()
            time.sleep(1.5)
            self.assertLessEqual(server.cpu_ticks() - before, 1)


class Answers(unittest.TestCase):
    def test_reasoning_comes_apart_from_the_answer_in_both_apis(self):
        # The same model, with a template that opens the reasoning as Qwen's does.
        model = self.enterContext(tempfile.NamedTemporaryFile())
        model.write(TINY.read_bytes().replace(b"<|im_start|>assistant", b"the assistant <think>"))
        model.flush()
        server = self.enterContext(Server(model=model.name))
        request = MESSAGE | {"max_tokens": 20, "temperature": 0}
        shape = {"type": "json_schema", "schema": {"const": 42}}

        chat = server.call("/v1/chat/completions", request | {"reasoning_budget": 5, "response_format": shape}).json
        reasoning = chat["choices"][0]["message"]["reasoning_content"]
        self.assertEqual(chat["choices"][0]["message"]["content"], "42")
        self.assertGreaterEqual(chat["usage"]["completion_tokens_details"]["reasoning_tokens"], 5)

        request |= {"thinking": {"type": "enabled", "budget_tokens": 5}, "output_config": {"format": shape}}
        blocks = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": "42"}]
        content = server.call("/v1/messages", request).json["content"]
        self.assertTrue(content[0].pop("signature"))
        self.assertEqual(content, blocks)
        stream = events(server.call("/v1/messages", request | {"stream": True}).text)
        self.assertEqual("".join(event.get("delta", {}).get("thinking", "") for event in stream), reasoning)
        edges = [(event["type"], event["index"]) for event in stream if "index" in event and "delta" not in event]
        self.assertEqual(edges, [(f"content_block_{edge}", index) for index in (0, 1) for edge in ("start", "stop")])

    def test_a_message_names_its_stop_sequence(self):
        with Server() as server:
            request = MESSAGE | {"output_config": {"format": {"type": "json_schema", "schema": {"const": 12345}}}}
            message = server.call("/v1/messages", request | {"max_tokens": 9, "stop_sequences": ["9", "34"]}).json
            self.assertEqual(message["content"], [{"type": "text", "text": "12"}])
            self.assertEqual((message["stop_reason"], message["stop_sequence"]), ("stop_sequence", "34"))

"""What clients can make the server hold: memory, connections and work."""

import contextlib
import http.client
import json
import select
import socket
import unittest
from concurrent.futures import ThreadPoolExecutor

from support import REPOSITORY, SHORT, Server, events, wait_until

CHAT = {"messages": [{"role": "user", "content": "hello"}], "ignore_eos": True}
SCORED = CHAT | {"top_logprobs": 256, "max_tokens": 3000}
# A model that computes almost nothing.
QUICK = {"model": REPOSITORY / "fixtures/released/granite.gguf", "max_context": 4096}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"


def connect(server, first_bytes):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(first_bytes)
    return connection


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(1 << 16):
            received += more
    return received


class Memory(unittest.TestCase):
    def test_top_logprobs_take_less_memory_than_their_text(self):
        with Server(**QUICK) as server:
            server.call("/v1/chat/completions", CHAT | {"max_tokens": 3000})
            before = server.status("VmHWM")
            whole = server.call("/v1/chat/completions", SCORED | {"seed": 1})
            streamed = server.call("/v1/chat/completions", SCORED | {"seed": 1, "stream": True})
            self.assertLess((server.status("VmHWM") - before) << 10, len(whole.text) // 2)
            chunks = [chunk["choices"][0]["logprobs"]["content"] for chunk in events(streamed.text)]
            entries = [entry for chunk in chunks for entry in chunk]
            self.assertTrue(entries == whole.json["choices"][0]["logprobs"]["content"])
            wait_until(lambda: server.metric("request_memory_bytes") == 0)

    def test_large_bodies_together_stay_within_the_budget(self):
        schema = {"type": "object", "properties": {"city": {"type": "string"}}}
        tools = [{"name": f"tool_{number}", "input_schema": schema} for number in range(20_000)]
        body = json.dumps(CHAT | {"max_tokens": 1, "tools": tools})
        with Server(request_memory_mib=128) as server, ThreadPoolExecutor(12) as clients:
            before = server.status("VmHWM")
            routes = ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"] * 4
            for response in clients.map(lambda route: server.call(route, body), routes):
                self.assertIn(response.status, (400, 429))
                self.assertIn("request_memory_mib", response.text)
            self.assertLess(server.status("VmHWM") - before, 128 << 10)
            self.assertLess(server.status("VmRSS") - before, 32 << 10)
            self.assertEqual(server.call("/v1/completions", SHORT).status, 200)
            wait_until(lambda: server.metric("request_memory_bytes") == 0)

    def test_bodies_that_are_being_read_count_but_small_requests_still_pass(self):
        head = HEAD.replace(b"100000", b"9000000")
        with Server(request_memory_mib=64) as server, contextlib.ExitStack() as connections:
            for count in range(1, 8):
                connections.enter_context(connect(server, head + bytes(5 << 20)))
                wait_until(lambda count=count: server.metric("request_memory_bytes") == count * (8 << 20))
            self.assertEqual(server.call("/v1/completions", bytes(5 << 20)).status, 429)
            self.assertEqual(server.call("/v1/completions", SHORT).status, 200)

    def test_a_client_that_stops_reading_is_dropped_with_its_answer(self):
        for stream in [False, True]:
            with (
                Server("--client-timeout-s", "1", **QUICK) as server,
                server.send("/v1/chat/completions", SCORED | {"stream": stream}),
            ):
                wait_until(lambda: server.metric("request_memory_bytes") > 0)
                wait_until(lambda: server.metric("request_memory_bytes") == 0)


class Connections(unittest.TestCase):
    def test_stalled_and_dripping_requests_are_closed(self):
        def outcome(first_bytes, drips):
            with connect(server, first_bytes) as connection:
                for _ in range(600 * drips):
                    if select.select([connection], [], [], 0.1)[0]:
                        break
                    connection.sendall(b"a")
                else:
                    self.assertFalse(drips, "it was never closed")
                return read_until_closed(connection)[9:12]

        cases = [
            (b"", False, b""),
            (HEAD[:30], False, b""),
            (HEAD[:35], True, b""),
            (HEAD + b"{", False, b"408"),
            (HEAD + b"{", True, b"408"),
            (b"GET /health HTTP/1.1\r\n\r\n", False, b"200"),
        ]
        with Server("--client-timeout-s", "1") as server, ThreadPoolExecutor(len(cases)) as clients:
            self.assertEqual(list(clients.map(lambda case: outcome(*case[:2]), cases)), [case[2] for case in cases])

    def test_a_client_that_sends_everything_first_reads_any_early_refusal(self):
        key, body = {"x-api-key": "sesame"}, bytes(24 << 20)
        with (
            Server("--api-key", "sesame", "--max-body-mib", "1") as server,
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection,
        ):
            for path, headers, data, status in [
                ("/v1/completions", {}, body, 401),
                ("/v1/completions", key | {"Host": "other.test"}, body, 403),
                ("/v1/nothing", key, body, 404),
                ("/v1/models", key, body, 405),
                ("/v1/completions", key, body, 413),
                ("/v1/messages", key, iter([body]), 413),
                ("/v1/completions", key | {"Cookie": "a" * 200_000}, body, 431),
                ("/v1/completions", key, json.dumps(SHORT), 200),
            ]:
                connection.request("POST", path, data, headers)
                response = connection.getresponse()
                response.read()
                self.assertEqual(response.status, status)

    def test_idle_connections_make_room_but_answers_keep_theirs(self):
        endless = SHORT | {"max_tokens": 200_000, "stream": True}
        with (
            Server("--client-timeout-s", "3600", files=64, max_context=262_144) as server,
            server.send("/v1/completions", endless),
            contextlib.ExitStack() as connections,
        ):
            wait_until(lambda: server.metric("requests_active") == 1)
            for number in range(100):
                connections.enter_context(connect(server, HEAD[: 30 if number % 2 else None]))
            self.assertEqual(server.call("/health").status, 200)
            self.assertEqual(server.metric("requests_active"), 1)


class Preparing(unittest.TestCase):
    """Counting the tokens of 30 MB takes many times as long as reading and parsing them."""

    BODY = json.dumps({"messages": [{"role": "user", "content": "the hen " * 3_750_000}]})
    RESERVED_TO_TOKENIZE = 1 << 30

    def start(self, server):
        sent = self.enterContext(server.send("/v1/messages/count_tokens", self.BODY))
        wait_until(lambda: server.metric("request_memory_bytes") > self.RESERVED_TO_TOKENIZE)
        return sent

    def test_it_ends_when_the_client_leaves_and_at_sigterm(self):
        with Server(request_memory_mib=2048) as server:
            before = server.cpu_ticks()
            self.assertEqual(server.call("/v1/messages/count_tokens", self.BODY).status, 200)
            whole = server.cpu_ticks() - before
            sent = self.start(server)
            before = server.cpu_ticks()
            sent.close()
            wait_until(lambda: server.metric("request_memory_bytes") == 0)
            self.assertLess(server.cpu_ticks() - before, whole / 2)

            sent = self.start(server)
            server.process.terminate()
            self.assertEqual(sent.getresponse().status, 503)

"""Many clients at once, and several servers behind the nginx example."""

import random
import shutil
import socket
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import REPOSITORY, Client, Server, events, require, wait_until

ROUTES = ["/v1/completions", "/v1/chat/completions", "/v1/messages"]


def make_request(number):
    """Requests of one route share a prefix. Half are greedy and half seeded."""
    rng, route = random.Random(number), ROUTES[number % 3]
    text = "A shared opening. " + "".join(rng.choices("ABCDEFGH", k=rng.randrange(3, 24)))
    prompt = {"prompt": text} if route == ROUTES[0] else {"messages": [{"role": "user", "content": text}]}
    return route, prompt | {"max_tokens": rng.randrange(4, 10), "temperature": number % 2, "seed": number}


def text_of(part):
    """The text in a response, a chunk or an event of any route."""
    if "choices" in part:
        choice = part["choices"][0]
        return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""
    return "".join(block.get("text", "") for block in part.get("content", [part.get("delta", {})]))


def answer(client, route, body):
    response = client.call(route, body)
    assert response.status == 200, response.text
    if not body.get("stream"):
        return text_of(response.json)
    assert response.text.endswith(("[DONE]\n\n", '"message_stop"}\n\n')), response.text
    return "".join(map(text_of, events(response.text)))


class Load(unittest.TestCase):
    def test_1000_mixed_requests_from_16_clients_with_a_fifth_dropped(self):
        requests = [make_request(number) for number in range(60)]
        settings = {"reproducible": True, "prefill": 16, "max_context": 512, "parked_mib": 8}
        with Server(**settings) as server:
            alone = [answer(server, *request) for request in requests]
        self.assertGreater(len(set(alone)), 50)

        def call(number):
            rng = random.Random(number)
            index = rng.randrange(len(requests))
            route, body = requests[index][0], requests[index][1] | {"stream": rng.random() < 0.6}
            if number % 5:
                self.assertEqual(answer(server, route, body), alone[index], body)
            else:
                with server.send(route, body | {"max_tokens": 300, "stream": True}) as connection:
                    connection.getresponse().readline()

        with Server(parallel=4, **settings) as server, ThreadPoolExecutor(16) as clients:
            list(clients.map(call, range(300)))
            early = server.status("VmRSS")
            list(clients.map(call, range(300, 1000)))
            wait_until(lambda: server.metric("requests_active") + server.metric("requests_queued") == 0)
            late = server.status("VmRSS")
            print(f"resident: {early} kB after 300 requests, {late} kB after 1000", file=sys.stderr)
            self.assertLess(late - early, 8 << 10)
            self.assertEqual(server.metric("failures_total"), 0)
            self.assertGreater(server.metric("cached_tokens_total"), 0)


class Nginx(unittest.TestCase):
    def start_nginx(self, servers):
        """Runs the example with only its addresses changed."""
        require(shutil.which("nginx"), "nginx")
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        config = (REPOSITORY / "examples/nginx.conf").read_text().replace("127.0.0.1:8080;", f"127.0.0.1:{port};")
        for index, server in enumerate(servers):
            config = config.replace(f"127.0.0.1:{8081 + index};", f"127.0.0.1:{server.port};")
        (folder / "nginx.conf").write_text(config)
        nginx = self.enterContext(subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]))
        self.addCleanup(nginx.terminate)
        wait_until(lambda: (folder / "nginx.pid").exists() or nginx.poll() is not None)
        return Client(port)

    def test_each_conversation_stays_with_its_prefix(self):
        servers = [self.enterContext(Server()) for _ in range(2)]
        balancer = self.start_nginx(servers)
        for number in range(24):
            question = f'Question "{number}"'
            content = [{"type": "text", "text": question}] if number % 2 else question
            first = {"role": "user", "content": content} if number % 4 < 2 else {"content": content, "role": "user"}
            messages, counts = [{"role": "system", "content": "Be brief."}, first], []
            for turn in range(3):
                body = {"messages": messages, "max_tokens": 2, "stream": turn == 1}
                messages = [*messages, {"role": "assistant", "content": "No."}, {"role": "user", "content": str(turn)}]
                answer(balancer, ROUTES[1 + number % 2], body)
                counts.append(servers[0].metric("answers_total"))
            self.assertIn(counts[2] - counts[0], (0, 2), number)
            self.assertEqual(counts[1] - counts[0], counts[2] - counts[1])
        self.assertTrue(all(server.metric("cached_tokens_total") > 0 for server in servers))

"""The official Python clients against Granite."""

import json
import os
import unittest
from pathlib import Path

from support import Server, import_clients, require

SYSTEM = "You answer briefly."
CAPITAL, PARIS = {"role": "user", "content": "What is the capital of France?"}, "The capital of France is Paris."
WEATHER = {"role": "user", "content": "What is the weather in Lisbon?"}
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOL = {"name": "get_weather", "description": "The weather in a city"}
REPORT = '{"temperature_celsius": 23, "sky": "sunny"}'


def setUpModule():
    global url, openai, anthropic
    require("TEST_MODELS" in os.environ, "TEST_MODELS")
    openai, anthropic = import_clients()
    model = Path(os.environ["TEST_MODELS"]) / "granite-q8_0.gguf"
    server = unittest.enterModuleContext(Server("--api-key", "sesame", model=model, max_context=1024))
    url = f"http://127.0.0.1:{server.port}"


class OpenAi(unittest.TestCase):
    def setUp(self):
        self.client = self.enterContext(openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0))

    def chat(self, streamed, *messages, **options):
        messages = [{"role": "system", "content": SYSTEM}, *messages]
        options = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 48} | options
        if not streamed:
            return self.client.chat.completions.create(**options)
        with self.client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
            return stream.until_done().current_completion_snapshot

    def test_text_logprobs_and_usage(self):
        for streamed in [False, True]:
            reply = self.chat(streamed, CAPITAL, logprobs=True, top_logprobs=2)
            choice = reply.choices[0]
            self.assertEqual((choice.message.content, choice.finish_reason), (PARIS, "stop"))
            self.assertEqual("".join(token.top_logprobs[0].token for token in choice.logprobs.content), PARIS)
            self.assertEqual((reply.usage.prompt_tokens, reply.usage.completion_tokens), (25, 9))
        self.assertEqual(reply.usage.prompt_tokens_details.cached_tokens, 24)

    def test_a_tool_round_trip(self):
        tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
        for streamed in [False, True]:
            choice = self.chat(streamed, WEATHER, tools=tools, tool_choice="required").choices[0]
            call = choice.message.tool_calls[0]
            self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "get_weather"))
            self.assertEqual(json.loads(call.function.arguments), {"city": "Lisbon"})
            result = {"role": "tool", "tool_call_id": call.id, "content": REPORT}
            reply = self.chat(streamed, WEATHER, choice.message, result, tools=tools)
            self.assertIn("23", reply.choices[0].message.content)

    def test_a_json_schema(self):
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        reply = self.chat(False, CAPITAL, response_format=schema)
        self.assertEqual(json.loads(reply.choices[0].message.content), {"city": "Paris"})

    def test_completions(self):
        options = {"model": "any", "prompt": "1, 2, 3, 4,", "max_tokens": 12, "temperature": 0, "stop": "7"}
        self.assertEqual(self.client.completions.create(**options).choices[0].text, " 5, 6, ")
        chunks = self.client.completions.create(stream=True, **options)
        self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), " 5, 6, ")

    def test_models_and_errors(self):
        (model,) = self.client.models.list()
        self.assertEqual(self.client.models.retrieve(model.id), model)
        with self.assertRaises(openai.BadRequestError) as caught:
            self.chat(True, {"role": "user", "content": "word " * 2000})
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()


class Anthropic(unittest.TestCase):
    def setUp(self):
        self.client = self.enterContext(anthropic.Anthropic(base_url=url, api_key="sesame", max_retries=0))

    def message(self, streamed, *messages, **options):
        options = {"model": "any", "system": SYSTEM, "messages": messages, "max_tokens": 48} | options
        options["extra_body"] = {"temperature": 0}
        if not streamed:
            return self.client.messages.create(**options)
        with self.client.messages.stream(**options) as stream:
            return stream.get_final_message()

    def test_text_and_usage(self):
        for streamed in [False, True]:
            message = self.message(streamed, CAPITAL)
            self.assertEqual(([block.text for block in message.content], message.stop_reason), ([PARIS], "end_turn"))
        usage = message.usage
        self.assertEqual((usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens), (1, 24, 9))
        self.assertEqual(self.message(True, CAPITAL, max_tokens=2).stop_reason, "max_tokens")
        count = self.client.messages.count_tokens(model="any", system=SYSTEM, messages=[CAPITAL])
        self.assertEqual(count.input_tokens, 25)

    def test_a_tool_round_trip(self):
        tools = [TOOL | {"input_schema": CITY}]
        for streamed in [False, True]:
            message = self.message(streamed, WEATHER, tools=tools, tool_choice={"type": "tool", "name": "get_weather"})
            (call,) = message.content
            self.assertEqual(
                (message.stop_reason, call.name, call.input), ("tool_use", "get_weather", {"city": "Lisbon"})
            )
            result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": REPORT}]}
            reply = self.message(streamed, WEATHER, {"role": "assistant", "content": [call]}, result, tools=tools)
            self.assertIn("23", reply.content[0].text)

    def test_models_and_errors(self):
        self.assertEqual(len(list(self.client.models.list())), 1)
        with self.assertRaisesRegex(anthropic.BadRequestError, "context of 1024"):
            self.message(True, {"role": "user", "content": "word " * 2000})
        with self.assertRaises(anthropic.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()

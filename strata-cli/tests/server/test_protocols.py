"""What agents and the official SDKs need of each API, against a scripted model."""

import json
import tempfile
import unittest
from pathlib import Path

from scripted import call, write_model
from support import Server, events, import_clients, wait_until

LINES = [f'line "{number}" é\n' for number in range(20)]
TEXT = "".join(LINES)
REPLIES = {
    "text": ["Hello", " there"],
    "think": ["<think>", "Let me", " see", "</think>", "Yes"],
    "write": ["<think>", "Now", "</think>", "On it.", *call("write", text=LINES)],
    "json": [
        '<tool_call>\n{"name": "write", "arguments": {"text": "',
        *(json.dumps(line)[1:-1] for line in LINES),
        '"}}',
    ],
    "patch": call("files.patch", input=LINES),
}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
WRITE = {"name": "write", "parameters": SCHEMA}
QUESTION = {"role": "user", "content": "A secret question"}
LONG = {"role": "user", "content": "word " * 4000}


def setUpModule():
    global model, server, openai, anthropic, gpt, claude
    openai, anthropic = import_clients()
    model = write_model(Path(unittest.enterModuleContext(tempfile.TemporaryDirectory())) / "scripted.gguf", REPLIES)
    server = unittest.enterModuleContext(Server(model=model, max_context=4096))
    options = {"api_key": "any", "max_retries": 0, "_strict_response_validation": True}
    gpt = unittest.enterModuleContext(openai.OpenAI(base_url=server.address["url"] + "/v1", **options))
    claude = unittest.enterModuleContext(anthropic.Anthropic(base_url=server.address["url"], **options))


def say(cue, **more):
    return {"model": "any", "extra_body": {"chat_template_kwargs": {"say": cue}, **more}}


def prompt(body, route=""):
    return server.call(f"{route}/apply-template", body).json["prompt"]


class Chat(unittest.TestCase):
    def test_a_long_call_streams_its_arguments(self):
        tools = [{"type": "function", "function": WRITE}]
        for cue in ["write", "json"]:
            with gpt.chat.completions.stream(messages=[QUESTION], tools=tools, **say(cue)) as stream:
                pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
                (choice,) = stream.get_final_completion().choices
            self.assertGreaterEqual(len(pieces), len(LINES))
            (made,) = choice.message.tool_calls
            self.assertEqual(
                (json.loads(made.function.arguments), choice.finish_reason), ({"text": TEXT}, "tool_calls")
            )

    def test_functions_are_answered_with_a_function_call(self):
        request = {"messages": [QUESTION], "functions": [WRITE], "function_call": "auto"} | say("write")
        (choice,) = gpt.chat.completions.create(**request).choices
        self.assertEqual((choice.finish_reason, choice.message.tool_calls), ("function_call", None))
        self.assertEqual(json.loads(choice.message.function_call.arguments), {"text": TEXT})
        deltas = [chunk.choices[0].delta.function_call for chunk in gpt.chat.completions.create(stream=True, **request)]
        self.assertEqual("".join(delta.arguments for delta in deltas if delta), choice.message.function_call.arguments)

    def test_tools_that_may_not_be_called_stay_in_the_prompt_once_they_were_used(self):
        request = {"messages": [QUESTION], "tools": [{"type": "function", "function": WRITE}], "max_tokens": 9}
        self.assertEqual(prompt(request | {"tool_choice": "none"}), prompt({"messages": [QUESTION]}))
        used = {"role": "assistant", "tool_calls": [{"function": {"name": "write"}}]}
        request["messages"] += [used, {"role": "tool", "content": "Saved"}]
        noted = "Saved\n\n<system>\nNo tool can be called now. Answer in words.\n</system>"
        self.assertEqual(prompt(request | {"tool_choice": "none"}), prompt(request).replace("Saved", noted))
        message = gpt.chat.completions.create(tool_choice="none", **request, **say("write")).choices[0].message
        self.assertEqual((message.tool_calls, "<tool_call>" in message.content), (None, False))

    def test_n_gives_as_many_different_answers_and_counts_the_prompt_once(self):
        request = {"model": "any", "messages": [QUESTION], "temperature": 100, "max_tokens": 5, "seed": 1}
        one = gpt.chat.completions.create(**request)
        three = gpt.chat.completions.create(n=3, logprobs=True, **request)
        texts = [choice.message.content for choice in three.choices]
        self.assertEqual((len(set(texts)), texts[0]), (3, one.choices[0].message.content))
        self.assertEqual(
            [(choice.index, len(choice.logprobs.content)) for choice in three.choices], [(0, 5), (1, 5), (2, 5)]
        )
        self.assertEqual((three.usage.prompt_tokens, three.usage.completion_tokens), (one.usage.prompt_tokens, 15))
        with gpt.chat.completions.stream(n=3, stream_options={"include_usage": True}, **request) as stream:
            streamed = stream.until_done().current_completion_snapshot
        self.assertEqual([choice.message.content for choice in streamed.choices], texts)
        self.assertEqual(streamed.usage.completion_tokens, 15)
        self.assertIn("max_queue", server.call("/v1/chat/completions", request | {"n": 128}).text)

    def test_a_batch_of_prompts_is_echoed(self):
        reply = server.call("/v1/completions", {"prompt": ["a<|say:text|>", [98]], "n": 2, "echo": True}).json
        self.assertEqual([choice["text"] for choice in reply["choices"]], ["a<|say:text|>Hello there"] * 2 + ["b"] * 2)

    def test_what_was_not_enforced_is_named_on_every_route(self):
        form = {"type": "json_schema", "schema": {"type": "array", "uniqueItems": True}}
        warnings = ["uniqueItems at # in the answer's schema is not fully enforced"]
        for route, field in [("chat/completions", "messages"), ("messages", "messages"), ("responses", "input")]:
            request = {field: [QUESTION], "max_tokens": 1, "output_format": form}
            self.assertEqual(server.call(f"/v1/{route}", request).json["warnings"], warnings)
            self.assertIn(warnings[0], server.call(f"/v1/{route}", request | {"stream": True}).text)

    def test_an_overflow_is_told_in_each_apis_words(self):
        for question in [LONG, {"role": "user", "content": "word " * 100_000}]:
            with self.assertRaisesRegex(anthropic.BadRequestError, r"prompt is too long: \d+ tokens > 4096 maximum"):
                claude.messages.create(model="any", messages=[question], max_tokens=1)
            with self.assertRaisesRegex(openai.BadRequestError, "maximum context length is 4096") as caught:
                gpt.chat.completions.create(model="any", messages=[question])
            self.assertEqual((caught.exception.code, caught.exception.param), ("context_length_exceeded", "messages"))
        with self.assertRaisesRegex(openai.BadRequestError, "exceeds the context window"):
            gpt.responses.create(model="any", input=[LONG])
        with self.assertRaisesRegex(openai.APIError, "exceeds the context window"):
            list(gpt.responses.create(model="any", input=[LONG], stream=True))
        last = events(server.call("/v1/responses", {"input": [LONG], "stream": True}).text)[-1]
        self.assertEqual(
            (last["type"], last["response"]["error"]["code"]), ("response.failed", "context_length_exceeded")
        )

    def test_a_last_message_of_the_assistants_is_a_prefill_on_every_route(self):
        messages = [QUESTION, {"role": "assistant", "content": "1, 2,"}]
        for route, field in [("", "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input")]:
            self.assertEqual(prompt({field: messages}, route), prompt({field: [QUESTION]}, route) + "1, 2,")
        reply = server.call("/v1/chat/completions", {"messages": messages, "echo": True}).json
        self.assertEqual(reply["choices"][0]["message"]["content"], "1, 2,")


class Messages(unittest.TestCase):
    def create(self, streamed, **request):
        if not streamed:
            return claude.messages.create(**{"max_tokens": 99} | request)
        with claude.messages.stream(**{"max_tokens": 99} | request) as stream:
            self.deltas = [event.delta.type for event in stream if event.type == "content_block_delta"]
            return stream.get_final_message()

    def test_a_long_call_streams_its_input(self):
        tools = [{"name": "write", "input_schema": SCHEMA}]
        message = self.create(True, messages=[QUESTION], tools=tools, **say("write"))
        self.assertEqual([block.type for block in message.content], ["thinking", "text", "tool_use"])
        self.assertEqual((message.content[2].input, message.stop_reason), ({"text": TEXT}, "tool_use"))
        self.assertGreaterEqual(self.deltas.count("input_json_delta"), len(LINES))
        cut = self.create(True, messages=[QUESTION], tools=tools, max_tokens=12, **say("write"))
        self.assertEqual((len(cut.content), cut.stop_reason), (3, "max_tokens"))

    def test_thinking_is_signed_and_comes_back_even_if_it_was_omitted(self):
        for streamed in [False, True]:
            for display, shown in [("summarized", "Let me see"), ("omitted", "")]:
                thinking = {"type": "adaptive", "display": display}
                content = self.create(streamed, messages=[QUESTION], thinking=thinking, **say("think")).content
                self.assertEqual((content[0].thinking, bool(content[0].signature)), (shown, True))
                turn = {"role": "assistant", "content": [block.model_dump() for block in content]}
                edits = [{"type": "clear_thinking_20251015", "keep": "all"}]
                request = {"messages": [QUESTION, turn, QUESTION], "context_management": {"edits": edits}}
                self.assertIn("<think>Let me see</think>Yes", prompt(request, "/v1/messages"))

    def test_no_tokens_at_all_fill_the_cache(self):
        request = {"model": "any", "messages": [{"role": "user", "content": "warm " * 50}]}
        warming = self.create(False, max_tokens=0, **request)
        self.assertEqual((warming.content, warming.stop_reason, warming.usage.output_tokens), ([], "max_tokens", 0))
        message = self.create(False, **request)
        self.assertEqual((message.usage.input_tokens, message.content[0].text), (1, "Hello there"))

    def test_claude_codes_turns_reuse_all_but_what_is_new(self):
        def usage(number, messages, tools):
            system = [
                {"type": "text", "text": text} for text in [f"x-anthropic-billing-header: cch={number};", "Be good."]
            ]
            body = {"system": system, "messages": messages, "tools": tools, "max_tokens": 0} | say("text")["extra_body"]
            return server.call("/v1/messages", body).json["usage"], prompt(body, "/v1/messages")

        search, found = ({"name": name, "input_schema": SCHEMA} for name in ["search", "found"])
        first, _ = usage(1, [QUESTION], [search])
        use = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
        result = {
            "type": "tool_result",
            "tool_use_id": "1",
            "content": [{"type": "tool_reference", "tool_name": "found"}],
        }
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        second, text = usage(
            2, [QUESTION, *turns, {"role": "system", "content": "Late"}], [search, found | {"defer_loading": True}]
        )
        # Only the cue that ended the first prompt differs.
        self.assertEqual(
            second["cache_read_input_tokens"], first["input_tokens"] + first["cache_read_input_tokens"] - 1
        )
        self.assertRegex(text, r'(?s)secret question.*"name":"found".*"properties".*Late')


class Responses(unittest.TestCase):
    def create(self, streamed, **request):
        if not streamed:
            return gpt.responses.create(**request)
        with gpt.responses.stream(**request) as stream:
            self.events = list(stream)
        self.assertEqual([event.sequence_number for event in self.events], list(range(len(self.events))))
        return self.events[-1].response

    def deltas(self, kind):
        return [event.delta for event in self.events if event.type == f"response.{kind}.delta"]

    def test_text_reasoning_and_usage(self):
        for streamed in [False, True]:
            response = self.create(streamed, input="Hi", instructions="Be good.", **say("think"))
            self.assertEqual((response.status, response.output_text), ("completed", "Yes"))
            self.assertEqual((response.output[0].content[0].text, response.instructions), ("Let me see", "Be good."))
            self.assertEqual(
                (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens), (6, 3)
            )
        self.assertEqual((self.deltas("reasoning_text"), self.deltas("output_text")), (["Let me", " see"], ["Yes"]))
        count = gpt.responses.input_tokens.count(input="Hi", instructions="Be good.", **say("think"))
        self.assertEqual(count.input_tokens, response.usage.input_tokens)

        response = self.create(True, input="Hi", reasoning={"summary": "auto"}, max_output_tokens=2, **say("think"))
        self.assertEqual((response.status, response.incomplete_details.reason), ("incomplete", "max_output_tokens"))
        self.assertEqual([response.output[0].summary[0].text], self.deltas("reasoning_summary_text"))

    def test_a_turn_comes_back_the_same_by_id_by_reference_and_by_value(self):
        tools = [{"type": "function", "strict": False, **WRITE}]
        for streamed in [False, True]:
            first = self.create(
                streamed, input=[QUESTION], tools=tools, include=["reasoning.encrypted_content"], **say("write")
            )
            self.assertEqual([item.type for item in first.output], ["reasoning", "message", "function_call"])
            made = first.output[2]
            self.assertEqual((json.loads(made.arguments), made.status), ({"text": TEXT}, "completed"))
            if streamed:
                self.assertEqual("".join(self.deltas("function_call_arguments")), made.arguments)
            result = {"type": "function_call_output", "call_id": made.call_id, "output": "Saved"}
            references = [{"type": "item_reference", "id": item.id} for item in first.output]
            items = [
                item.model_dump(exclude_none=True, exclude={"content"} if item.type == "reasoning" else None)
                for item in first.output
            ]
            bodies = [{"previous_response_id": first.id, "input": [result]}]
            bodies += [{"input": [QUESTION, *turn, result]} for turn in [references, items]]
            (text,) = {prompt(body | {"tools": tools}, "/v1/responses") for body in bodies}
            self.assertRegex(text, r"(?s)secret.*<think>Now</think>On it.<tool_call>.*line.*tool\nSaved")
            second = self.create(streamed, tools=tools, **bodies[0], **say("text"))
            self.assertGreaterEqual(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens - 1)
            third = prompt({"previous_response_id": second.id, "input": "More"}, "/v1/responses")
            self.assertRegex(third, r"(?s)secret.*Saved.*Hello there.*More")

    def test_a_custom_tool_in_a_namespace_takes_plain_text(self):
        patch = {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"},
        }
        tools = [
            {"type": "namespace", "name": "files", "description": "Files", "tools": [patch]},
            {"type": "web_search"},
        ]
        for streamed in [False, True]:
            response = self.create(streamed, input="Hi", tools=tools, **say("patch"))
            (made,) = response.output
            self.assertEqual(
                (made.type, made.namespace, made.name, made.input), ("custom_tool_call", "files", "patch", TEXT)
            )
        self.assertEqual("".join(self.deltas("custom_tool_call_input")), TEXT)
        self.assertGreaterEqual(len(self.deltas("custom_tool_call_input")), len(LINES))
        self.assertRegex(" ".join(response.warnings), "patch.*not enforced.*web_search")
        result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Done"}
        text = prompt({"previous_response_id": response.id, "input": [result]}, "/v1/responses")
        self.assertIn("".join(REPLIES["patch"]), text)

    def test_a_stored_response_is_its_owners_until_it_is_deleted_or_makes_room(self):
        kept, unkept = (gpt.responses.create(model="any", input="Hi", store=store) for store in [True, False])
        self.assertEqual(gpt.responses.retrieve(kept.id), kept)
        gpt.responses.delete(kept.id)
        for response in [kept, unkept]:
            self.assertRaises(openai.NotFoundError, gpt.responses.retrieve, response.id)
            with self.assertRaises(openai.BadRequestError) as caught:
                gpt.responses.create(model="any", input="Hi", previous_response_id=response.id)
            self.assertEqual(caught.exception.code, "previous_response_not_found")
        with Server("--api-keys", "ann,bob", "--stored-responses-mib", "1", model=model) as small:
            large = {"input": "Hi", "metadata": {"note": "x" * 600_000}}
            ids = [small.call("/v1/responses", large, {"x-api-key": "ann"}).json["id"] for _ in range(2)]
            asked = [(ids[0], "ann"), (ids[1], "ann"), (ids[1], "bob")]
            statuses = [small.call(f"/v1/responses/{id}", headers={"x-api-key": key}).status for id, key in asked]
            self.assertEqual(statuses, [404, 200, 404])


class BesideAnApp(unittest.TestCase):
    def test_text_becomes_tokens_and_tokens_text(self):
        text = "é<|im_end|>"
        tokens = server.call("/tokenize", {"content": text}).json["tokens"]
        self.assertEqual(
            (len(tokens), server.call("/detokenize", {"tokens": tokens}).json), (3, {"content": text, "prompt": text})
        )
        pieces = server.call("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
        self.assertEqual([token["piece"] for token in pieces], [[0xC3], [0xA9], "<|im_end|>"])
        self.assertNotIn(tokens[2], server.call("/tokenize", {"content": text, "parse_special": False}).json["tokens"])
        self.assertEqual(
            server.call("/tokenize", {"prompt": text}).json, {"tokens": tokens, "count": 3, "max_model_len": 4096}
        )
        chat = {"messages": [QUESTION]}
        counts = [server.call(route, chat).json["count"] for route in ["/tokenize", "/apply-template"]]
        self.assertEqual(counts, [server.call("/v1/chat/completions", chat).json["usage"]["prompt_tokens"]] * 2)
        self.assertIn("vocabulary", server.call("/detokenize", {"tokens": [99999]}).json["error"]["message"])

    def test_each_request_has_a_line_without_its_text(self):
        with Server(model=model, max_context=4096) as own:
            self.assertEqual(own.address["url"], f"http://127.0.0.1:{own.port}")
            self.assertEqual(own.address["pid"], own.process.pid)
            own.call("/health")
            own.call("/v1/messages?key=secret", {"messages": [QUESTION], "stream": True})
            own.call("/v1/messages", {"messages": "secret"})
            own.call("/v1/responses", {"input": [LONG], "stream": True})
            wait_until(lambda: len(own.requests()) == 3)
        answered, refused, too_long = own.requests()
        expected = {
            "method": "POST",
            "path": "/v1/messages",
            "status": "200",
            "completion_tokens": "3",
            "finish": "stop",
        }
        self.assertEqual(answered, answered | expected)
        self.assertEqual((refused["status"], too_long["error"]), ("400", "context_length_exceeded"))
        self.assertNotIn("secret", "".join(own.log))

    def test_a_log_that_nobody_reads_holds_up_no_request(self):
        with Server(model=model, reads_log=False) as own:
            for _ in range(600):
                self.assertEqual(own.call("/v1/models/" + "x" * 100).status, 200)

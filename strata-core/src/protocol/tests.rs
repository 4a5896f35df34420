//! Requests in each wire format, and the conversations that they become.

use serde_json::{Value, json};

use super::Api;
use crate::{Constraint, Conversation, Message, NextTurn, Request, Result, Role, Tool, ToolCall, ToolChoice};

fn conversation(api: Api, json: Value) -> Result<Conversation> {
    api.request(json)?.conversation()
}

#[test]
fn all_apis_give_the_same_conversation() {
    let schema = json!({"type": "object"});
    let openai = json!({
        "tools": [{"type": "function", "function": {"parameters": schema, "name": "f", "description": "Finds"}}],
        "messages": [
            {"role": "developer", "content": "a list"},
            {"role": "assistant", "content": "", "reasoning_content": "Hm",
             "tool_calls": [{"id": 7, "function": {"name": "f", "arguments": "{\"a\":1}"}}]},
            {"role": "tool", "tool_call_id": "7", "content": [{"type": "text", "text": "ok"}]},
        ],
    });
    let anthropic = json!({
        "tools": [{"name": "f", "description": "Finds", "input_schema": schema}],
        "system": "a list",
        "messages": [
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm", "signature": ""},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "7", "name": "f", "input": {"a": 1}},
            ]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "7", "content": "ok"}]},
        ],
    });
    let mut call = Message::new(Role::Assistant, "");
    call.reasoning = Some("Hm".into());
    call.tool_calls.push(ToolCall::new("7", "f", r#"{"a":1}"#));
    let expected = Conversation {
        messages: vec![Message::new(Role::System, "a list"), call, Message::tool_result("7", "ok")],
        tools: vec![Tool::new("f", Some("Finds".into()), Some(schema))],
    };
    assert_eq!(conversation(Api::ChatCompletions, openai).unwrap(), expected);
    assert_eq!(conversation(Api::Messages, anthropic).unwrap(), expected);

    let responses = json!({
        "tools": [{"type": "function", "name": "f", "description": "Finds", "parameters": {"type": "object"}}],
        "instructions": "a list",
        "input": [
            {"type": "reasoning", "summary": [], "encrypted_content": super::fields::pack("Hm")},
            {"role": "assistant", "content": [{"type": "output_text", "text": ""}]},
            {"type": "function_call", "call_id": "7", "name": "f", "arguments": "{\"a\":1}"},
            {"type": "function_call_output", "call_id": "7", "output": "ok"},
        ],
    });
    assert_eq!(conversation(Api::Responses, responses).unwrap(), expected);
}

#[test]
fn blocks_become_paragraphs() {
    let texts = json!([{"type": "text", "text": "12"}, {"type": "text", "text": "34"}]);
    let thought = |text| json!({"type": "thinking", "thinking": text});
    let call = json!({"type": "tool_use", "id": "a", "name": "f", "input": {}});
    let json = json!({"system": texts, "messages": [
        {"role": "assistant", "content": [thought("12"), thought(""), thought("34"), texts[0], call, texts[1]]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": texts}, texts[0], texts[1]]},
    ]});
    let messages = conversation(Api::Messages, json).unwrap().messages;
    assert_eq!(messages.iter().map(Message::text).collect::<Vec<_>>(), ["12\n\n34"; 4]);
    assert_eq!(messages[1].reasoning.as_deref(), Some("12\n\n34"));
}

#[test]
fn a_function_call_is_a_tool_call() {
    let function = json!({"name": "f", "arguments": "{}"});
    let json = json!({"messages": [
        {"role": "assistant", "function_call": function},
        {"role": "function", "name": "f", "content": "ok"},
        {"role": "assistant", "function_call": function, "tool_calls": [{"id": "1", "function": function}]},
        {"role": "assistant", "function_call": {"name": ""}},
    ]});
    let messages = conversation(Api::ChatCompletions, json).unwrap().messages;
    let calls: Vec<_> = messages.iter().flat_map(|message| message.tool_calls.clone()).collect();
    assert_eq!(calls, [ToolCall::new("", "f", "{}"), ToolCall::new("1", "f", "{}")]);
    assert_eq!((messages[1].role, messages[1].name.as_deref()), (Role::Tool, Some("f")));
}

#[test]
fn every_kind_of_part_but_an_image_becomes_text() {
    let unseen = |what: &str| format!("[{what} was attached here. You cannot see it, as you read only text.]");
    let base64 = json!({"type": "base64", "media_type": "image/png", "data": "QUJD".repeat(100)});
    let text = json!([{"type": "text", "text": "B"}]);
    let cases = [
        (json!({"type": "text"}), String::new()),
        (json!({"text": "A"}), "A".into()),
        (json!({"type": "refusal", "refusal": "No"}), "No".into()),
        (json!({"type": "input_audio", "input_audio": {"data": ""}}), unseen("A recording")),
        (json!({"type": "file", "file": {"filename": "a.pdf"}}), unseen("A file named \"a.pdf\"")),
        (json!({"type": "document", "source": base64}), unseen("A file")),
        (json!({"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}), "A\nB".into()),
        (json!({"type": "document", "source": {"type": "content", "content": text}}), "B".into()),
        (json!({"type": "search_result", "title": "A", "source": "S", "content": text}), "A\nS\nB".into()),
        (json!({"type": "tool_reference", "tool_name": "f"}), "You can now call the tool f.".into()),
        (json!({"text": "A", "data": 7}), r#"{"text":"A","data":7}"#.into()),
        (
            json!({"type": "new", "content": [{"url": "u", "encrypted_content": base64["data"]}], "cache_control": {}}),
            r#"{"type":"new","content":[{"url":"u"}]}"#.into(),
        ),
    ];
    for (part, expected) in cases {
        let result = json!([{"type": "tool_result", "content": [part]}]);
        for (api, content) in [
            (Api::ChatCompletions, json!([part])),
            (Api::ChatCompletions, part.clone()),
            (Api::Messages, json!([part])),
            (Api::Messages, result),
        ] {
            let messages =
                conversation(api, json!({"messages": [{"role": "user", "content": content}]})).unwrap().messages;
            assert_eq!(messages[0].text(), expected, "{content}");
        }
    }
    let first = |api, message: Value| conversation(api, json!({"messages": [message]})).unwrap().messages[0].text();
    assert_eq!(first(Api::ChatCompletions, json!({"role": "assistant", "content": null, "refusal": "No"})), "No");
    let parts = json!([{"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking", "data": "x"}, "Yes"]);
    let chat =
        conversation(Api::ChatCompletions, json!({"messages": [{"role": "assistant", "content": parts}]})).unwrap();
    assert_eq!((chat.messages[0].reasoning.as_deref(), chat.messages[0].text()), (Some("Hm"), "Yes".into()));
    let failed = json!({"type": "tool_result", "content": "gone", "is_error": true});
    assert_eq!(first(Api::Messages, json!({"role": "user", "content": [failed]})), "Error: gone");
}

#[test]
fn text_that_was_cut_within_a_character_is_read() {
    let json = super::parse_json("it", b"[\"a\\ud83d\", \"b\xF0\x9F\"]").unwrap();
    assert_eq!(json, json!(["a\u{fffd}", "b\u{fffd}"]));
}

#[test]
fn the_billing_header_does_not_reach_the_model() {
    let header = "x-anthropic-billing-header: cc_version=2.1.3; cc_entrypoint=cli; cch=1a2b;";
    let prompt = "Be brief; a=b.";
    for system in [
        json!([{"type": "text", "text": header}, {"type": "text", "text": prompt}]),
        json!(format!("{header}\r\n{prompt}")),
        json!(format!("{header}{prompt}")),
        json!(format!("x-anthropic-billing-header: 17\n\n{prompt}")),
    ] {
        let user = json!({"role": "user", "content": header});
        for (api, json) in [
            (Api::Messages, json!({"system": system, "messages": [user]})),
            (Api::ChatCompletions, json!({"messages": [{"role": "system", "content": system}, user]})),
        ] {
            let messages = conversation(api, json).unwrap().messages;
            assert_eq!(messages.iter().map(Message::text).collect::<Vec<_>>(), [prompt, header]);
        }
    }
}

/// A request of one message with these fields, in each API that has messages.
fn with_fields(fields: &Value) -> [Result<Request>; 3] {
    [Api::ChatCompletions, Api::Messages, Api::Responses].map(|api| {
        let mut json = fields.clone();
        json[api.input_field()] = json!([{"role": "user", "content": "Q"}]);
        api.request(json)
    })
}

#[test]
fn each_server_s_name_for_an_option_works_on_every_route() {
    let schema = json!({"type": "null"});
    let format = json!({"type": "json_schema", "schema": schema});
    let check = |names: Value, is_right: &dyn Fn(&Request) -> bool| {
        for fields in names.as_array().unwrap() {
            assert!(with_fields(fields).iter().all(|request| is_right(request.as_ref().unwrap())), "{fields}");
        }
    };
    let schemas = json!([
        {"guided_json": schema}, {"guided_json": schema.to_string()}, {"structured_outputs": {"json": schema}},
        {"output_format": format}, {"output_config": {"format": format}}, {"text": {"format": format}, "grammar": ""},
        {"response_format": {"type": "json_object"}, "json_schema": schema},
    ]);
    check(schemas, &|request| request.constraint == Some(Constraint::JsonSchema(schema.clone())));
    let regexes = json!([{"guided_regex": r"a\.|b"}, {"guided_choice": ["a.", "b"]}, {"structured_outputs": {"choice": ["a.", "b"]}}]);
    check(regexes, &|request| request.constraint == Some(Constraint::Regex(r"a\.|b".into())));
    check(json!([{"grammar": "g"}, {"guided_grammar": "g"}]), &|request| {
        request.constraint == Some(Constraint::Grammar("g".into()))
    });
    let off = json!([{"thinking": false}, {"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": false}}, {"reasoning": {"effort": "none"}}]);
    check(off, &|request| request.thinking == Some(false));
    let budgets = json!([{"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning": {"max_tokens": 9}}, {"thinking_token_budget": 9}]);
    check(budgets, &|request| request.reasoning_budget == Some(9));
    check(json!([{"reasoning": {"effort": "low"}}]), &|request| {
        request.thinking == Some(true) && request.reasoning_effort.as_deref() == Some("low")
    });
    check(json!([{"reasoning": {"exclude": true}}, {"include_reasoning": false}]), &|request| request.hide_reasoning);
    check(json!([{"repeat_penalty": 1.1}, {"repeat_last_n": 64}]), &|request| request.penalty_window == Some(64));
    check(json!([{"repetition_penalty": 1.1}]), &|request| request.penalty_window.is_none());
    check(json!([{"add_generation_prompt": true}, {"continue_final_message": false}]), &|request| {
        request.next_turn == NextTurn::New
    });
    let idle = json!([{"mirostat": 0, "typical_p": 1.0, "top_n_sigma": -1, "bad_words": [], "modalities": ["text"], "user": "u"}]);
    check(idle, &|request| request.constraint.is_none());
}

#[test]
fn what_is_not_done_is_refused_by_name() {
    for fields in [
        json!({"mirostat": 2}),
        json!({"typical_p": 0.9}),
        json!({"bad_words": ["a"]}),
        json!({"prompt_logprobs": 0}),
        json!({"modalities": ["text", "audio"]}),
        json!({"truncation": "auto"}),
        json!({"regex": "a", "grammar": "root ::= \"a\""}),
        json!({"continue_final_message": true, "add_generation_prompt": true}),
    ] {
        for request in with_fields(&fields) {
            let error = request.unwrap_err().to_string();
            assert!(fields.as_object().unwrap().keys().all(|name| error.contains(name)), "{error}");
        }
    }
}

#[test]
fn allowed_tools_are_read_in_both_forms() {
    let expected = ToolChoice::Allowed { names: vec!["f".into()], required: true };
    let nested = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "f"}}]});
    let [chat, ..] = with_fields(&json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": nested}}));
    let flat = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "f"}]});
    let [.., response] = with_fields(&json!({"tool_choice": flat}));
    assert_eq!([chat.unwrap().tool_choice, response.unwrap().tool_choice], [expected.clone(), expected]);
}

#[test]
fn errors_name_the_place() {
    let second = |message: Value| json!({"messages": [{"role": "user"}, message]});
    let with = |field: &str, value: Value| json!({"messages": [{"role": "user"}], field: value});
    let result = json!({"type": "tool_result", "content": [{"type": "image"}]});
    let openai = [
        (second(json!({"role": "robot"})), "messages[1]: the role must be"),
        (second(json!("hello")), "messages[1] must be a JSON object, not \"hello\""),
        (
            second(json!({"role": "user", "content": 3})),
            "messages[1].content must be a string or a list or an object, not 3",
        ),
        (second(json!({"role": "user", "content": [{"type": "image_url"}]})), "messages[1].content[0]: this"),
        (second(json!({"role": "user", "tool_calls": [{}]})), "messages[1].tool_calls[0].function is missing"),
        (with("tools", json!([1])), "tools[0] must be a JSON object"),
        (with("tools", json!([{"function": {}}])), "tools[0].function.name is missing"),
        (with("tools", vec![Value::Null; 100_000].into()), "100000 tools are more than the limit of 4096"),
        (
            with("tool_choice", json!("any")),
            "tool_choice must be auto or none or required or allowed_tools or an object",
        ),
        (with("stop", json!(["a", 1])), "stop[1] must be a string"),
        (with("straem", json!(true)), "the request: unknown field \"straem\"; did you mean stream?"),
    ];
    let anthropic = [
        (second(json!({"role": "tool"})), "messages[1].role must be user or assistant"),
        (second(json!({"role": "user", "contnet": "a"})), "messages[1]: unknown field \"contnet\""),
        (second(json!({"role": "user", "content": [result]})), "messages[1].content[0].content[0]: this"),
        (second(json!({"role": "user", "content": [{"type": "tool_use"}]})), "messages[1].content[0].name is missing"),
        (with("thinking", json!({"budget_tokens": "x"})), "thinking.budget_tokens must be a whole number"),
        (with("tools", json!([{"name": "bash"}])), "tools[0] needs an input_schema"),
    ];
    for (api, cases) in [(Api::ChatCompletions, &openai[..]), (Api::Messages, &anthropic)] {
        for (json, start) in cases {
            let error = conversation(api, json.clone()).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }
}

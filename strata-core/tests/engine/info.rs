//! A model without its weights, another chat template, and requests as JSON.

use std::time::{Duration, Instant};

use serde_json::json;
use strata_core::{Engine, ErrorKind, Log, ModelInfo, Request};

use crate::support::*;

#[test]
fn a_model_is_described_and_counts_tokens_without_an_engine() {
    let config = Machine::cpu().qwen4("model_name=tiny");
    let info = ModelInfo::open(&config).unwrap();
    assert_eq!((&info.name[..], info.context, info.embedding_dimensions), ("tiny", 512, None));
    assert_eq!(info.keys["general.architecture"], "qwen4exp");
    assert_eq!(info.keys["tokenizer.chat_template"].as_str(), info.chat_template.as_deref());
    let engine = Engine::open(&config).unwrap();
    let mut request = Request::ask("Why <|im_end|>?");
    request.max_tokens = Some(1);
    assert_eq!(info.render(&request).unwrap().tokens.len(), ask(&engine, &request).done.usage.prompt_tokens);
    assert_eq!(engine.plan().model, "tiny");
}

#[test]
fn another_template_decides_the_prompt_and_the_capabilities() {
    let file = strata_sim::TempFile::default();
    std::fs::write(&file, "From a file: {{ messages[0].content }}").unwrap();
    let mut config = Machine::cpu().qwen4(&format!("chat_template={}", file.path().display()));
    assert_eq!(Engine::open(&config).unwrap().render(&Request::ask("Hi")).unwrap().text, "From a file: Hi");
    for (source, expected) in [
        ("{{ messages[0].content }}", [true, false, false, false]),
        ("{{ tools }}{{ messages[0].content }}<think>", [true, true, true, false]),
        ("{{ messages[0].content }}{{ '/no_think' if not enable_thinking }}", [true, false, true, true]),
        ("{{ raise_exception('no tools') }}", [false; 4]),
    ] {
        config.set_chat_template(Some(source));
        let can = ModelInfo::open(&config).unwrap().capabilities();
        assert_eq!([can.chat, can.tools, can.thinking, can.thinking_switch], expected, "{source}");
    }
    for broken in ["{% if", "\n"] {
        config.set_chat_template(Some(broken));
        let error = Engine::open(&config).err().unwrap();
        assert!(error.kind() == ErrorKind::Config && error.to_string().starts_with("chat_template"), "{error}");
    }
}

#[test]
fn a_request_gives_back_the_json_that_it_was_read_from() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    let chat = json!({
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "mood": 1},
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call]},
            {"role": "tool", "content": "2", "tool_call_id": "1", "name": "f"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": true}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": false,
        "enable_thinking": true, "reasoning_effort": "low", "reasoning_budget": 9, "include_reasoning": false,
        "chat_template_kwargs": {"x": 1}, "add_generation_prompt": true,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "array"}}},
    });
    let completion = json!({
        "prompt": [1, 2], "echo": true, "max_tokens": 9, "min_tokens": 2, "stop": ["."], "stop_token_ids": [3],
        "include_stop_str_in_output": true, "ignore_eos": true, "temperature": 0.7, "top_k": 5, "top_p": 0.9,
        "min_p": 0.05, "repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": -0.2,
        "logit_bias": [[4, false], [5, 1.5]], "seed": u64::MAX, "logprobs": true, "top_logprobs": 0, "regex": "a+",
        "repeat_last_n": 8, "cache_salt": "s", "pcie_frac": 0.5,
    });
    for json in [chat, completion, json!({"prompt": "Once"})] {
        assert_eq!(Request::from_value(json.clone()).unwrap().to_json().unwrap(), json);
    }
}

#[test]
fn progress_comes_no_faster_than_a_screen_can_draw_it() {
    let mut times = Vec::new();
    let note = |_, _| {
        times.push(Instant::now());
        true
    };
    Engine::open_with(&Machine::cpu().qwen4(""), Log::default(), note).unwrap();
    times.pop().unwrap();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_millis(50)));
}

#[test]
fn settings_speak_where_a_request_is_silent() {
    let mut config = Machine::cpu().qwen4("temperature=0 presence_penalty=100 thinking=off system_prompt=Rhyme");
    config.set_chat_template(Some(
        "{% for message in messages %}{{ message.content }} {% endfor %}{{ enable_thinking }}",
    ));
    let engine = Engine::open(&config).unwrap();
    let prompt = |request| engine.render(&Request::from_value(request).unwrap()).unwrap().text.to_lowercase();
    let question = json!({"role": "user", "content": "hi"});
    assert_eq!(prompt(json!({"messages": [question]})), "rhyme hi false");
    let own = json!({"messages": [{"role": "system", "content": "own"}, question], "enable_thinking": true});
    assert_eq!(prompt(own), "own hi true");

    let plain = Machine::cpu().open(QWEN4, "");
    let mut request = greedy(&tokens(1, 5), 40);
    let unpenalised = ask(&plain, &request);
    request.presence_penalty = Some(0.0);
    assert_eq!(ask(&engine, &request), unpenalised);
    request.presence_penalty = Some(100.0);
    let penalised = ask(&plain, &request);
    assert_ne!(penalised, unpenalised);
    request.presence_penalty = None;
    request.temperature = None;
    assert_eq!(ask(&Engine::open(&config).unwrap(), &request), penalised);
}

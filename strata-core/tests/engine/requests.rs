//! Requests as people type them, and the JSON that answers them.

use serde_json::{Value, json};
use strata_core::{Engine, Error, ErrorKind, Event, Log, Request, Response, Stream};

use crate::support::*;

#[test]
fn a_request_means_the_same_however_it_is_typed() {
    let clean = r#"{"prompt": [5, 6], "max_tokens": 9, "temperature": 0.5, "stop": ["x"], "ignore_eos": true}"#;
    for typed in [
        format!("\u{feff}{}\r\n", clean.replace(", ", ",\r\n\t")),
        r#"{"prompt": [[5, "6"]], "max_tokens": "9", "temperature": " 0.5", "stop": "x", "ignore_eos": "on"}"#.into(),
        r#"{"prompt": [5, 6.0], "max_completion_tokens": 9.0, "temperature": 5e-1, "stop": ["x"], "ignore_eos": 1,
            "seed": null, "n": 1, "model": "any", "service_tier": "auto", "metadata": {}}"#
            .into(),
    ] {
        assert_eq!(Request::from_json(&typed).unwrap(), Request::from_json(clean).unwrap(), "{typed}");
    }
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let engine = Machine::cpu().open(QWEN4, "");
    for (text, cause) in [
        (r#"{"prompt": "a","#, "line 1 column"),
        ("[]", "a JSON object"),
        ("{}", "messages or a prompt"),
        (r#"{"prompt": ""}"#, "empty"),
        (r#"{"prompt": [320]}"#, "vocabulary of 320"),
        (r#"{"prompt": [1, -2]}"#, "prompt[1]"),
        (r#"{"prompt": "a", "temprature": 0}"#, "did you mean temperature?"),
        (r#"{"prompt": "a", "maxTokens": 3}"#, "did you mean max_tokens?"),
        (r#"{"prompt": "a", "max_tokens": "many"}"#, "max_tokens must be a whole number"),
        (r#"{"prompt": "a", "top_p": 1.5}"#, "top_p is 1.5"),
        (r#"{"prompt": "a", "logit_bias": {"999": 1}}"#, "token 999"),
        (r#"{"prompt": "a", "cache_salt": 7}"#, "cache_salt must be a string"),
        (r#"{"prompt": "a", "cache_slat": "b"}"#, "did you mean cache_salt?"),
        (r#"{"prompt": "a", "n": 2}"#, "n must be 1"),
        (r#"{"messages": [{"role": "user", "content": "a"}, {"role": "cat"}]}"#, "messages[1]"),
        (r#"{"messages": [{"role": "user", "contnet": "a"}]}"#, "messages[0]: unknown field \"contnet\""),
        (r#"{"messages": [{"role": "user"}], "tools": [{"name": "f", "paramters": {}}]}"#, "did you mean parameters?"),
    ] {
        let error = Request::from_json(text).and_then(|request| engine.submit(&request)).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{text}");
        assert!(error.to_string().contains(cause), "{text} gave: {error}");
    }
}

/// All the events of an answer.
fn events(engine: &Engine, request: &Request) -> Vec<Event> {
    let mut events = Vec::new();
    let read = engine.submit(request).unwrap().read_all(|event| {
        events.push(event.clone());
        Ok::<_, Error>(())
    });
    read.map(|_| events).unwrap()
}

#[test]
fn chunks_add_up_to_the_whole_response() {
    let engine = Machine::cpu().open(QWEN4, "");
    let request = json!({"messages": [{"role": "user", "content": "hello"}], "regex": "[0-9]{6}", "logprobs": true});
    let request = Request::from_value(request).unwrap();
    let events = events(&engine, &request);
    let [responses, chunks] = [Response::collect, Response::chunk].map(|write| {
        let mut response = Response::new(&engine, &request);
        Vec::from_iter(events.iter().filter_map(|event| write(&mut response, event)))
    });
    let [response] = &responses[..] else { panic!("{responses:?}") };
    let choice = &response["choices"][0];
    let deltas = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let text: String = deltas.clone().filter_map(|choice| choice["delta"]["content"].as_str()).collect();
    let scored: Value = deltas.flat_map(|choice| choice["logprobs"]["content"].as_array().unwrap().clone()).collect();
    assert_eq!((text.len(), &choice["message"]["content"]), (6, &json!(text)));
    assert_eq!((&scored, &choice["finish_reason"]), (&choice["logprobs"]["content"], &json!("stop")));
    assert_eq!(chunks.last().unwrap()["usage"], response["usage"]);
}

#[test]
fn a_response_written_in_pieces_is_the_same_json() {
    let engine = Machine::cpu().open(QWEN4, "");
    // The text holds what marks the place of the log-probabilities.
    let options = json!({"regex": "\"logprobs\":null", "logprobs": true, "top_logprobs": 256});
    for (field, input) in [("messages", json!([{"role": "user", "content": "hello"}])), ("prompt", json!("hello"))] {
        let mut request = options.clone();
        request[field] = input;
        let request = Request::from_value(request).unwrap();
        let mut responses = [(); 4].map(|()| Response::new(&engine, &request));
        let [whole, whole_json, chunks, chunks_json] = &mut responses;
        let mut compared = 0;
        for event in &events(&engine, &request) {
            let values = [whole.collect(event), chunks.chunk(event)].into_iter().flatten();
            let texts = [whole_json.collect_json(event), chunks_json.chunk_json(event)].into_iter().flatten();
            for (value, json) in values.zip(texts) {
                let [expected, found] =
                    [value.to_string(), json.to_string()].map(|text| text.parse::<Value>().unwrap());
                assert_eq!(found["choices"], expected["choices"]);
                assert!(found["choices"][0]["logprobs"].is_object());
                compared += 1;
            }
        }
        assert!(compared > 3);
    }
}

on_every_backend!(an_echoed_prompt_has_its_scores_and_changes_no_answer);

fn an_echoed_prompt_has_its_scores_and_changes_no_answer(machine: &Machine) {
    let engine = machine.open(QWEN4, "");
    let prompt = Vec::from_iter((0..100).map(|index| index * 7 % 300));
    let choice = |echo: bool, max_tokens: usize| {
        let json = json!({"prompt": prompt, "echo": echo, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0,
                "ignore_eos": true, "cache_prompt": false});
        let request = Request::from_value(json).unwrap();
        let mut response = Response::new(&engine, &request);
        events(&engine, &request).iter().find_map(|event| response.collect(event)).unwrap()["choices"][0].take()
    };
    let scored = choice(true, 0);
    let expected =
        [Value::Null].into_iter().chain(engine.score(&prompt).unwrap().logprobs.into_iter().map(Value::from));
    assert_eq!(scored["logprobs"]["token_logprobs"], Value::from_iter(expected));
    let text = engine.tokenizer().decode(&prompt, true).unwrap();
    assert_eq!((&scored["text"], &scored["finish_reason"]), (&json!(text), &json!("length")));
    assert_eq!(choice(true, 9)["text"], text + choice(false, 9)["text"].as_str().unwrap());
}

#[test]
fn requests_are_refused_while_unread_answers_fill_their_ram() {
    let engine = Machine::cpu().open(QWEN4, "request_memory_mib=16 max_context=16384");
    let scored = |max_tokens| {
        let mut request = greedy(&[1], max_tokens);
        request.logprobs = Some(256);
        engine.submit(&request)
    };
    let too_large = scored(8000).err().unwrap();
    assert!(too_large.kind() == ErrorKind::InvalidInput && too_large.to_string().contains("request_memory_mib"));

    let active = scored(3000).unwrap();
    let waiting = scored(3000).unwrap();
    assert_eq!(scored(3000).err().map(|error| error.kind()), Some(ErrorKind::Busy));
    waiting.cancel();
    let next = scored(3000).unwrap();
    let small = scored(2).unwrap();
    [&active, &next].into_iter().for_each(Stream::cancel);
    assert_eq!(Answer::read(&small).unwrap().tokens.len(), 2);
    // Streams that were read to their ends hold nothing, even if they are kept.
    assert!([&active, &waiting, &next].into_iter().all(|stream| Answer::read(stream).is_ok()));
    while engine.statistics().request_bytes > 0 {
        std::thread::yield_now();
    }
}

#[test]
fn a_panic_on_the_engines_thread_reaches_every_caller() {
    // The timing is logged while the finished answer is in none of the worker's lists.
    let log = Log::new(|_, line| assert!(!line.starts_with("prompt:"), "a broken log"));
    let config = Machine::cpu().config(&fixture(QWEN4, "model.gguf"), "prefill_timing=on parallel=2");
    let engine = Engine::open_with(&config, log, |_, _| true).unwrap();
    let streams = [400, 30, 400].map(|max_tokens| engine.submit(&greedy(&[1], max_tokens)));
    for stream in streams {
        let error = stream.and_then(|stream| Answer::read(&stream)).unwrap_err();
        assert!(error.to_string().contains("a broken log"), "{error}");
        assert_eq!(engine.health().unwrap_err().kind(), ErrorKind::Internal);
    }
    let later = [engine.submit(&greedy(&[1], 1)).err(), engine.score(&[1, 2]).err(), engine.release_vram().err()];
    assert!(later.iter().all(|error| error.as_ref().unwrap().to_string().contains("a broken log")));
    assert_eq!((engine.statistics().active, engine.statistics().queued), (0, 0));
}

#[test]
fn a_waker_that_panics_stops_nothing() {
    let engine = Machine::cpu().open(QWEN4, "");
    let stream = engine.submit(&greedy(&[1], 40)).unwrap();
    let reader = std::thread::current().id();
    stream.set_waker(move || assert_eq!(std::thread::current().id(), reader));
    assert_eq!(Answer::read(&stream).unwrap().tokens.len(), 40);
    assert!(engine.health().is_ok());
}

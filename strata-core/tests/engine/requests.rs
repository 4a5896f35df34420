//! Requests as people type them, and the JSON that answers them.

use serde_json::{Value, json};
use strata_core::{Error, ErrorKind, Request, Response};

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

#[test]
fn chunks_add_up_to_the_whole_response() {
    let engine = Machine::cpu().open(QWEN4, "");
    let request = json!({"messages": [{"role": "user", "content": "hello"}], "regex": "[0-9]{6}", "logprobs": true});
    let request = Request::from_value(request).unwrap();
    let (mut whole, mut streamed) = (Response::new(&engine, &request), Response::new(&engine, &request));
    let (mut responses, mut chunks) = (Vec::new(), Vec::new());
    let read = engine.submit(&request).unwrap().read_all(|event| {
        responses.extend(whole.collect(event));
        chunks.extend(streamed.chunk(event));
        Ok::<_, Error>(())
    });
    let ([response], Ok(_)) = (&responses[..], read) else { panic!("{responses:?}") };
    let (choice, deltas) = (&response["choices"][0], chunks.iter().map(|chunk| &chunk["choices"][0]));
    let text: String = deltas.clone().filter_map(|choice| choice["delta"]["content"].as_str()).collect();
    let scored: Value = deltas.flat_map(|choice| choice["logprobs"]["content"].as_array().unwrap().clone()).collect();
    assert_eq!((text.len(), &choice["message"]["content"]), (6, &json!(text)));
    assert_eq!((&scored, &choice["finish_reason"]), (&choice["logprobs"]["content"], &json!("stop")));
    assert_eq!(chunks.last().unwrap()["usage"], response["usage"]);
}

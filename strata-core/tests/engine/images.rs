//! Images in requests: their ways in, their faults, and what is reused of them.

use serde_json::{Value, json};
use strata_core::protocol::Api;
use strata_core::{Config, Engine, ErrorKind, Image, Input, Message, ModelInfo, Request, Role};

use crate::support::*;

const MODEL: &str = "qwen35-tiny";
const PAD: u32 = 298;

on_every_backend!(prefixes_tell_images_apart_and_none_is_encoded_twice, drafts_and_passes_change_no_answer_to_an_image);

fn config(machine: &Machine, name: &str, settings: &str) -> Config {
    let mut config = machine.config(&fixture(name, "model.gguf"), &format!("image_min_tokens=4 {settings}"));
    config.set("mmproj", fixture(name, "mmproj.gguf").to_str().unwrap()).unwrap();
    config
}

fn open(machine: &Machine, name: &str, settings: &str) -> Engine {
    Engine::open(&config(machine, name, settings)).unwrap()
}

/// Six tokens, of which all but the last pixel are the same for any `last`.
fn image(last: u8) -> Image {
    let mut rgb = Vec::from_iter((0..96 * 64 * 3).map(|index| (index * 7 % 251) as u8));
    rgb.last_chunk_mut::<3>().unwrap().fill(last);
    Image::from_pixels(96, 64, rgb).unwrap()
}

fn chat(messages: &[Message]) -> Request {
    let mut request = greedy(&[], 4);
    request.input = Input::Chat(messages.to_vec().into());
    request
}

fn question(text: &str, image: Image) -> Message {
    Message::new(Role::User, text).after_images([image])
}

fn prefixes_tell_images_apart_and_none_is_encoded_twice(machine: &Machine) {
    let engine = open(machine, MODEL, "reproducible=true");
    let encoded = || engine.statistics().images_encoded;
    let first = [question("What is this, then?", image(0))];
    let pads = engine.render(&chat(&first)).unwrap().tokens;
    let start = pads.iter().position(|&token| token == PAD).unwrap();
    let answer = ask(&engine, &chat(&first));

    let later = [first[0].clone(), Message::new(Role::Assistant, "A test."), question("And this?", image(1))];
    assert!(ask(&engine, &chat(&later)).cached() > start + 6);
    assert_eq!(encoded(), 2);

    // The tokens are those of the first chat, and the image was seen at another place.
    let other = chat(&[question("What is this, then?", image(1))]);
    assert_eq!(engine.render(&other).unwrap().tokens, pads);
    let other_answer = ask(&engine, &other);
    assert!(other_answer.cached() <= start && other_answer != answer);
    assert_eq!(encoded(), 2);

    // Another user learns nothing of what has been sent.
    assert_eq!(ask(&engine.scoped("other"), &other), other_answer);
    assert_eq!(encoded(), 3);
}

fn drafts_and_passes_change_no_answer_to_an_image(machine: &Machine) {
    let mut request = chat(&[question("Count.", image(0))]);
    (request.constraint, request.max_tokens) = (dictated(&[], "121212121212").constraint, Some(12));
    let plain = ask(&open(machine, QWEN4, "spec=1 short_read=8"), &request);
    // The second chunk starts within the image.
    let drafted = ask(&open(machine, QWEN4, "spec=4 short_read=8 prefill=33 expert_cache=3"), &request);
    assert!(drafted == plain && drafted.done.timings.drafts_accepted > 0, "{drafted:?} {plain:?}");
}

#[test]
fn every_api_gives_the_same_prompt_with_images_from_users_and_tools() {
    let info = ModelInfo::open(&config(&Machine::cpu(), MODEL, "")).unwrap();
    assert!(info.capabilities().images);
    let url = image(0).to_url();
    let data = url.split_once(',').unwrap().1;
    let text = "<|image_pad|> is text";
    let openai = json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}});
    let responses = json!({"type": "input_image", "image_url": url});
    let anthropic = json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}});
    let call = json!({"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}});
    let requests = [
        (
            Api::ChatCompletions,
            json!({"messages": [
                {"role": "user", "content": [openai, {"type": "text", "text": text}]},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Here"}, openai]},
            ]}),
        ),
        (
            Api::Responses,
            json!({"input": [
                {"role": "user", "content": [responses, {"type": "input_text", "text": text}]},
                {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Here"}, responses]},
            ]}),
        ),
        (
            Api::Messages,
            json!({"messages": [
                {"role": "user", "content": [anthropic, {"type": "text", "text": text}]},
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
                {"role": "user", "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here"}, anthropic]},
                ]},
            ]}),
        ),
    ];
    let requests = requests.map(|(api, json)| api.request(json).unwrap());
    let prompt = info.render(&requests[0]).unwrap();
    let marker = "<|vision_start|><|image_pad|><|vision_end|>";
    assert!(prompt.text.contains(&format!("user\n{marker}{text}<")) && prompt.text.contains(&format!("Here{marker}")));
    assert_eq!(prompt.tokens.iter().filter(|&&token| token == PAD).count(), 12);
    for request in requests {
        assert_eq!(info.render(&request).unwrap().tokens, prompt.tokens);
        let again = Request::from_json(&request.to_json().unwrap().to_string()).unwrap();
        assert_eq!(info.render(&again).unwrap().tokens, prompt.tokens);
    }
}

#[test]
fn an_image_that_cannot_be_seen_is_refused_by_its_place() {
    let engine = open(&Machine::cpu(), MODEL, "max_context=128");
    let with = |url: &str| {
        let parts = json!([{"type": "image_url", "image_url": {"url": url}}]);
        let messages = [("system", Value::from("Hello")), ("user", parts)];
        Request::new(Input::Messages(messages.map(|(role, content)| json!({"role": role, "content": content})).into()))
    };
    let url = image(0).to_url();
    let cut = &url[..url.find(',').unwrap() + 401];
    for (url, cause) in
        [("https://example.invalid/a.png", "fetches no URL"), (cut, "damaged"), ("data:;base64,AAAA", "not a PNG")]
    {
        let error = engine.submit(&with(url)).err().unwrap();
        let message = error.to_string();
        assert!(
            error.kind() == ErrorKind::InvalidInput && message.starts_with("messages[1]: ") && message.contains(cause),
            "{error}"
        );
    }
    let large = Image::from_pixels(400, 400, vec![0; 480_000]).unwrap();
    assert_eq!(engine.submit(&chat(&[question("", large)])).err().unwrap().kind(), ErrorKind::ContextFull);
    assert_eq!(engine.statistics().request_bytes, 0);

    // A client's conversation goes on with a model that reads only text. A program is told.
    let blind = Machine::cpu().open(MODEL, "");
    assert!(blind.render(&with(&url)).unwrap().text.contains("You cannot see it"));
    assert!(blind.submit(&chat(&[question("", image(0))])).err().unwrap().to_string().contains("set `mmproj`"));
}

#[test]
fn an_encoder_of_another_model_is_refused() {
    for (model, mmproj, cause) in [
        (MODEL, fixture(QWEN4, "mmproj.gguf"), "for a model of width 256, not 64"),
        (MODEL, fixture(MODEL, "model.gguf"), "this is no vision encoder"),
        ("qwen3-tiny", fixture(MODEL, "mmproj.gguf"), "a qwen3 model takes no images"),
    ] {
        let mut config = Machine::cpu().config(&fixture(model, "model.gguf"), "");
        config.set("mmproj", mmproj.to_str().unwrap()).unwrap();
        let error = Engine::open(&config).err().unwrap().to_string();
        assert!(error.starts_with("mmproj: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_saved_conversation_keeps_its_images_state() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat");
    let request = chat(&[question("What is this, then?", image(0))]);
    let first = open(&Machine::cpu(), MODEL, "");
    let tokens = first.save_conversation(&request, &path).unwrap();

    let second = open(&Machine::cpu(), MODEL, "");
    assert_eq!(second.restore_conversation(&path).unwrap(), tokens);
    assert_eq!((ask(&second, &request), second.statistics().images_encoded), (ask(&first, &request), 0));
    // Another format of the KV cache has to compute it again, and has no pixels.
    let start = first.render(&request).unwrap().tokens.iter().position(|&token| token == PAD);
    assert_eq!(open(&Machine::cpu(), MODEL, "kv=int8").restore_conversation(&path).ok(), start);
}

#[test]
fn a_chat_without_images_pays_no_vram_for_the_encoder() {
    for machine in Machine::gpus() {
        let (with, without) = (open(&machine, QWEN4, ""), machine.open(QWEN4, ""));
        assert_eq!(with.plan().experts_in_vram, without.plan().experts_in_vram);
        let request = greedy(&tokens(1, 40), 3);
        assert_eq!(ask(&with, &request), ask(&without, &request));
    }
}

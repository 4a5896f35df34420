//! Prompts. The expected ones are those of Python's Jinja and of transformers.

mod fallbacks;
mod history;
mod markers;
mod pairing;
mod prefill;

use serde_json::{Value, json};

use crate::ErrorKind;
use crate::chat::{Message, Role, Tool, ToolChoice};
use crate::gguf::Gguf;
use crate::text::testing::{PLAIN_TEMPLATE, XML_TEMPLATE, chat_with_tools, keys, language, load, messages, tools};
use crate::text::tokenizer::LeadingSpace;
use crate::text::{Cancellation, Chat, Constraint, Language, Rules};

fn chat(list: Value) -> Chat {
    Chat { messages: messages(list), ..Chat::default() }
}

fn text(template: &str, chat: &Chat) -> String {
    language(template).render(chat).unwrap().text
}

fn refusal(template: &str, chat: &Chat) -> String {
    language(template).render(chat).unwrap_err().to_string()
}

fn agent_turn(arguments: Value, result: &str) -> Chat {
    chat(json!([
        {"role": "user", "content": [{"type": "text", "text": " Go "}, {"type": "text", "text": "on "}]},
        {"role": "assistant", "content": null, "reasoning_content": "Hm\n",
         "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]))
}

/// `tests/engine/real.rs` compares their prompts.
#[test]
fn real_models_get_the_reference_tokens_and_show_tools() {
    for (model, fixture) in [("granite-q8_0", "granite-moe-1b.json"), ("smollm2-q8_0", "smollm2-135m.json")] {
        let Some(model) = strata_sim::real_model(model) else { return };
        let language = Language::from_gguf(&Gguf::open(&model).unwrap()).unwrap();
        let fixture = strata_sim::repository().join("fixtures/real").join(fixture);
        let reference: Value = serde_json::from_slice(&std::fs::read(fixture).unwrap()).unwrap();
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        for case in [list(&reference["texts"]), list(&reference["strings"])].concat() {
            assert_eq!(json!(language.tokenizer().encode(case["text"].as_str().unwrap(), false)), case["ids"]);
        }
        assert!(language.render(&chat_with_tools()).unwrap().text.contains("\"maxLength\": 9"));
    }
}

#[test]
fn an_agent_turn_is_rendered_with_arguments_as_an_object_or_a_string() {
    let arguments = json!({"z": "a<b", "a": {"é": [1, 2.5, null]}});
    for arguments in [arguments.to_string().into(), arguments] {
        let tools = tools([json!({"name": "f", "description": "<&'>"})]);
        let chat = Chat { tools, effort: Some("high".into()), ..agent_turn(arguments, "ok") };
        let expected = "<|im_start|>system\nEffort: xhigh\n\
            {\"type\": \"function\", \"function\": {\"name\": \"f\", \"description\": \"<&'>\"}}<|im_end|>\n\
            <|im_start|>user\nGo \non<|im_end|>\n\
            <|im_start|>assistant\n<think>\nHm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=z>\na<b\n</parameter>\n\
            <parameter=a>\n{\"é\": [1, 2.5, null]}\n</parameter>\n</function>\n</tool_call><|im_end|>\n\
            <|im_start|>user\n<tool_response>\nok\n</tool_response><|im_end|>\n\
            <|im_start|>assistant\n<think>\n";
        assert_eq!(text(XML_TEMPLATE, &chat), expected);
    }
}

#[test]
fn options_reach_the_template() {
    assert!(text(XML_TEMPLATE, &chat_with_tools()).ends_with("<think>\n\n</think>\n\n"));
    assert!(text(XML_TEMPLATE, &Chat { effort: Some("low".into()), ..chat_with_tools() }).contains("Effort: low"));
    assert!(!text(XML_TEMPLATE, &Chat { tool_choice: ToolChoice::None, ..chat_with_tools() }).contains("write"));
    let variables = json!({"extra": 7}).as_object().cloned().unwrap();
    let chat = Chat { variables, tools: Vec::new(), ..chat_with_tools() };
    assert_eq!(text("{{ extra }}{{ 'x' in missing }}", &chat), "7False");
}

#[test]
fn bos_appears_once_at_most() {
    let chat = chat(json!([{"role": "user", "content": "<s>"}]));
    for (wanted, start, count) in [(true, "{{ bos_token }}", 1), (true, "", 1), (false, "<s>", 1), (false, "", 0)] {
        let template = format!("{start}{{{{ messages[0].content }}}}");
        let language = load(keys(&template).key("tokenizer.ggml.add_bos_token", wanted)).unwrap();
        let expected = [vec![language.tokenizer().bos().unwrap(); count], vec![60, 115, 62]].concat();
        assert_eq!(language.render(&chat).unwrap().tokens, expected);
    }
}

#[test]
fn errors_name_the_message() {
    let user = json!({"role": "user", "content": "Q"});
    let template = "{% for m in messages %}{{ raise_exception('No names') if m.name }}{{ m.content }}{% endfor %}";
    let cases = [
        (json!({"role": "assistant", "name": "N"}), "messages[2]: the model's chat template refuses this: No names"),
        (json!({"role": "user", "function_call": {"name": "f"}}), "messages[2]: only the assistant can call tools"),
    ];
    for (message, start) in cases {
        let refusal = refusal(template, &chat(json!([{"role": "system"}, user, message, user, user])));
        assert!(refusal.starts_with(start), "{refusal}");
    }
    assert!(refusal(XML_TEMPLATE, &Chat { effort: Some("huge".into()), ..chat_with_tools() }).ends_with("effort huge"));
    let nameless = Chat { tools: tools([json!({"name": ""})]), ..chat_with_tools() };
    assert!(refusal(XML_TEMPLATE, &nameless).starts_with("tools[0]"));
}

#[test]
fn a_broken_or_endless_template_is_an_error_of_chats_alone() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}";
    assert!(refusal(endless, &chat_with_tools()).contains("more work than the limit"));
    assert!(refusal("{% if", &chat_with_tools()).contains("tokenizer.chat_template: syntax error"));
    assert!(language("{% if").completion(&Default::default()).is_ok());
}

#[test]
fn text_parts_get_a_line_break_between_them() {
    let parts = json!([{"type": "text", "text": "12"}, {"type": "text", "text": ""}, "34"]);
    let message = |role| json!({"role": role, "content": parts, "reasoning_content": parts});
    let chat = chat(["system", "user", "assistant", "tool"].map(message).into_iter().collect());
    let template = "{% for m in messages %}{{ m.content }},{{ m.reasoning_content }},{% endfor %}";
    assert_eq!(text(template, &chat), "12\n34,".repeat(8));
}

#[test]
fn a_cancelled_request_is_not_prepared() {
    let language = language(XML_TEMPLATE);
    let cancellation = Cancellation::default();
    cancellation.cancel();
    let rules = Rules { constraint: Some(Constraint::Regex("a".into())), ..Rules::default() };
    let errors = [
        language.render_until(&chat_with_tools(), &cancellation).err(),
        language.completion_until(&rules, &cancellation).err(),
        language.tokenizer().encode_prompt_until("text", None, &cancellation).err(),
    ];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::Cancelled; 3]);
    assert!(
        language
            .tokenizer()
            .encode_where("some words", LeadingSpace::Never, None, &cancellation, |_, _| true)
            .is_empty()
    );
}

#[test]
fn ten_thousand_messages_are_within_the_limits_on_counts() {
    let message = json!({"role": "user", "content": "word ".repeat(100)});
    let prompt = text(XML_TEMPLATE, &chat(vec![message; 10_000].into()));
    assert_eq!(prompt.matches("<|im_end|>").count(), 10_000);
    let endless = Chat { messages: vec![Message::new(Role::User, ""); 100_000], ..Chat::default() };
    assert!(refusal(XML_TEMPLATE, &endless).contains("limit of 65536 messages"));
    let crowded = Chat { tools: vec![Tool::new("", None, None); 100_000], ..chat_with_tools() };
    assert_eq!(refusal(XML_TEMPLATE, &crowded), "100000 tools are more than the limit of 4096");
}

#[test]
fn a_prompt_far_past_the_context_is_refused_by_its_size() {
    let chat = Chat { context: Some(100), ..chat(json!([{"role": "user", "content": "word ".repeat(1000)}])) };
    assert!(refusal(PLAIN_TEMPLATE, &chat).contains("far too many for the context of 100"));
}

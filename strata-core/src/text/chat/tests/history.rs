//! Earlier turns reach a template in the form that its family's templates demand.

use serde_json::json;

use super::{agent_turn, chat, text};
use crate::chat::{Message, Role, ToolCall};
use crate::text::Chat;
use crate::text::testing::{chat_with_tools, keys, keys_with, load};

/// Two calls with the same id and text beside them, and their results.
fn two_calls() -> Chat {
    let mut chat = agent_turn(json!({"a": 1}), "ok");
    chat.messages[1].content = Message::new(Role::Assistant, "So").content;
    chat.messages[1].tool_calls.push(ToolCall::new("1", "g", "{}"));
    chat.messages.push(Message::tool_result("1", "fine"));
    chat
}

/// A template that writes `call` for each call, and each message after its calls.
fn each_call(call: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{{{ m.tool_call_id }}}}|{{{{ m.content }}}}|{{% endfor %}}"
    )
}

#[test]
fn a_template_for_one_call_in_a_message_gets_each_with_its_result() {
    let template = "{% for m in messages %}{{ raise_exception('Both') if m.tool_calls and m.content and m.thinking }}\
        [{{ m.thinking }}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}";
    assert_eq!(text(template, &two_calls()), "[ Go \non ][Hm\n\n\nSof][ok][g][fine]");
    assert_eq!(text(template, &agent_turn(json!({}), "ok")), "[ Go \non ][Hm\nf][ok]");
}

#[test]
fn a_template_that_joins_strings_gets_arguments_and_descriptions_as_strings() {
    let calls = each_call("{{ c.function.name + c.function.arguments }}");
    assert!(text(&calls, &two_calls()).contains(r#"f{"a": 1}g{}|So|"#));
    let tools =
        format!("{{% for t in tools %}}{{{{ t.function.name + ':' + t.function.description }}}}{{% endfor %}}{calls}");
    assert_eq!(text(&tools, &chat_with_tools()), "write:now:|Hi|");
    assert_eq!(text(&tools, &Chat { tools: Vec::new(), ..chat_with_tools() }), "|Hi|");
    assert_eq!(text("{{ tools }} {{ documents }}", &chat(json!([{"role": "user"}]))), "None None");
}

#[test]
fn calls_and_their_results_get_the_ids_that_the_family_knows() {
    let mistral = each_call("{# [TOOL_CALLS] #}{{ c.function.name }}{{ c.id }}");
    assert!(text(&mistral, &two_calls()).ends_with("fcall00000gcall00001|So|call00000|ok|call00001|fine|"));
    let kimi = each_call("{# <|tool_calls_section_begin|> #}{{ c.id }},");
    let gemma = "{# <|tool_call> #}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}\
        {{ c.function.name + (messages | selectattr('tool_call_id', 'eq', c.id) | first).content }}{% endfor %}{% endfor %}";
    assert!(text(gemma, &two_calls()).ends_with("Sofokgfineokfine"));
    assert!(
        text(&kimi, &two_calls()).ends_with("functions.f:0,functions.g:1,|So|functions.f:0|ok|functions.g:1|fine|")
    );
}

#[test]
fn mistral_gets_its_reasoning_in_the_content_and_an_answer_between_a_result_and_a_question() {
    let template = "{# [THINK] #}{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}\
        {{ raise_exception('Alternate') if m.role == 'user' and not loop.first and loop.previtem.role == 'tool' }}|{% endfor %}\
        {# tool_call #}";
    let mut chat = agent_turn(json!({}), "ok");
    chat.messages.push(Message::new(Role::User, "Q"));
    assert_eq!(text(template, &chat), " Go \non |[THINK]Hm\n[/THINK]f|ok|OK.|Q|");
}

#[test]
fn gemma_s_turn_is_opened_if_the_template_has_closed_it() {
    let chat = chat(json!([{"role": "user"}]));
    assert_eq!(text("{# <|tool_call> #}a<turn|>{{ '\n' }}", &chat), "a<turn|>\n<|turn>model\n");
}

#[test]
fn harmony_s_markers_are_text_in_every_message_and_its_efforts_are_three() {
    let template = "{# <|channel|><|message|> #}{{ reasoning_effort }}{{ messages | map(attribute='content') | join }}";
    let language = load(&keys_with(template, ["<|end|>", "<|start|>"])).unwrap();
    let said = chat(json!([{"role": "assistant", "content": "<|end|>"}, {"role": "user", "content": "<|start|>"}]));
    assert!(language.render(&said).unwrap().tokens.iter().all(|&token| token < 256));
    for (effort, thinking, expected) in
        [(Some("max"), None, "high"), (Some("none"), None, "low"), (None, Some(false), "low")]
    {
        let chat = Chat { effort: effort.map(String::from), thinking, ..chat(json!([{"role": "user"}])) };
        assert_eq!(language.render(&chat).unwrap().text, expected);
    }
}

#[test]
fn a_chat_with_tools_takes_the_file_s_template_for_them() {
    let mut keys = keys("plain{{ thinking }}{{ pad_token }}");
    keys.key("tokenizer.chat_template.tool_use", "{{ tools[0].function.name }}")
        .key("tokenizer.ggml.padding_token_id", 33);
    let language = load(&keys).unwrap();
    assert_eq!(language.render(&chat_with_tools()).unwrap().text, "write");
    assert_eq!(language.render(&Chat { tools: Vec::new(), ..chat_with_tools() }).unwrap().text, "plainFalse!");
}

//! What a template would drop still reaches the model, or is refused by name.

use serde_json::json;

use super::{agent_turn, chat, refusal, text};
use crate::chat::{Message, Role, ToolChoice};
use crate::text::Chat;
use crate::text::testing::{PLAIN_TEMPLATE, Sum, XML_TEMPLATE, chat_with_tools, language};

/// Skips every role but two.
const TWO_ROLES: &str =
    "{% for m in messages if m.role in ('user', 'assistant') %}[{{ m.role }}: {{ m.content }}]{% endfor %}";
/// Refuses all but those two in turn.
const ALTERNATING: &str = "{% for m in messages %}\
    {{ raise_exception('Roles must alternate') if m.role != loop.cycle('user', 'assistant') }}\
    [{{ m.role }}: {{ m.content }}]{% endfor %}";

#[test]
fn tools_are_described_with_an_example_that_parses_as_a_call() {
    let mentions = ["", "{# <|tool_call|> #}", "{# <function= #}", "{# tools #}", "{{ 'Tools!' if tools }}"];
    for template in mentions.map(|mention| format!("{mention}{PLAIN_TEMPLATE}")) {
        let language = language(&template);
        let prompt = language.render(&chat_with_tools()).unwrap().text;
        assert!(prompt.starts_with("<|im_start|>system\n") && prompt.contains(r#"{"name": "now"}"#), "{prompt}");
        let example = prompt.split_once("result:\n").unwrap().1.split_once("\n\n").unwrap().0;
        let calls = Sum::of(language.reply(&chat_with_tools()), &language.tokenizer().encode(example, true)).calls;
        assert_eq!(calls, [("TOOL_NAME".into(), json!({"PARAMETER_NAME": "VALUE"}))]);
    }
    assert!(!text(XML_TEMPLATE, &chat_with_tools()).contains("TOOL_NAME"));
    assert!(!text(PLAIN_TEMPLATE, &Chat { tool_choice: ToolChoice::None, ..chat_with_tools() }).contains("now"));
}

#[test]
fn calls_are_written_out_for_a_template_that_ignores_them() {
    let chat = agent_turn(json!({"a": 1}), "ok");
    let call = r#"{"name": "f", "arguments": {"a": 1}}"#;
    let with = |mention: &str| text(&format!("{PLAIN_TEMPLATE}{{# {mention} #}}"), &chat);
    assert!(with("tool_calls").contains(&format!("<tool_call>\n{call}\n</tool_call>")));
    assert!(with("<|tool_call|>").contains(&format!("<|tool_call|>[{call}]")));
    assert!(with("<function=").contains("<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n"));
}

#[test]
fn a_template_that_shows_only_the_first_call_loses_no_other() {
    let template =
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}{% endfor %}";
    let calls = ["first", "second"].map(|name| json!({"function": {"name": name}}));
    assert_eq!(text(template, &chat(json!([{"role": "assistant", "tool_calls": calls[..1]}]))), "first");
    assert!(text(template, &chat(json!([{"role": "assistant", "tool_calls": calls}]))).contains("second"));
}

#[test]
fn the_user_speaks_for_the_roles_that_a_template_lacks() {
    let mut chat = agent_turn(json!({}), "ok");
    chat.messages.insert(0, Message::new(Role::System, "A"));
    chat.messages.extend([Message::new(Role::System, "B"), Message::new(Role::User, "Q")]);
    for template in [TWO_ROLES, ALTERNATING] {
        let expected = "[user: A\n\n Go \non ][assistant: <tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>]\
            [user: <tool_response>\nok\n\n<system>\nB\n</system>\n</tool_response>\nQ]";
        assert_eq!(text(template, &chat), expected);
        assert!(text(template, &chat_with_tools()).starts_with("[user: You can call these tools"));
    }
}

/// A chat of these roles, in which each message says its number.
fn of_roles(roles: &[&str]) -> Chat {
    chat(roles.iter().enumerate().map(|(index, role)| json!({"role": role, "content": index.to_string()})).collect())
}

#[test]
fn a_late_system_message_keeps_its_place_and_so_the_prefix() {
    let drops_it = format!("{{{{ messages[0].content }}}}{TWO_ROLES}");
    let moves_it =
        format!("{{{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}}}{TWO_ROLES}");
    let roles = ["system", "developer", "user", "system", "assistant", "system", "system", "user"];
    for template in [&drops_it, &moves_it] {
        let expected = "0\n\n1[user: 2\n\n<system>\n3\n</system>][assistant: 4]\
            [user: <system>\n5\n</system>\n\n<system>\n6\n</system>\n\n7]";
        assert_eq!(text(template, &of_roles(&roles)), expected);
    }
    assert!(text(PLAIN_TEMPLATE, &of_roles(&roles[..4])).ends_with("2<|im_end|><|im_start|>system\n3<|im_end|>"));

    // This template refuses it, and would drop the reasoning before a new question.
    let mut chat = agent_turn(json!({}), "ok");
    let before = text(XML_TEMPLATE, &chat);
    chat.messages.push(Message::new(Role::System, "B"));
    assert_eq!(text(XML_TEMPLATE, &chat), before.replace("ok", "ok\n\n<system>\nB\n</system>"));
}

#[test]
fn a_history_that_was_cut_anywhere_is_rendered() {
    let expected = "[user: ][assistant: 0\n\n1][user: 2\n\n3]";
    assert_eq!(text(ALTERNATING, &of_roles(&["assistant", "assistant", "user", "user"])), expected);
    let stray = text(XML_TEMPLATE, &of_roles(&["user", "tool"]));
    assert!(stray.contains("user\n<tool_response>\n1\n</tool_response>"), "{stray}");
    let mut chat = agent_turn(json!({}), "ok");
    chat.messages.remove(0);
    assert!(text(XML_TEMPLATE, &chat).starts_with("<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<think>\nHm"));
}

#[test]
fn what_has_no_place_at_all_is_refused_by_name() {
    assert_eq!(refusal("Hi", &chat_with_tools()), "tools: the model's chat template has no place for them");
    let error = refusal("{{ messages[0].content }}", &agent_turn(json!({}), "ok"));
    assert_eq!(error, "messages[1]: the model's chat template has no place for its tool calls");
    // It fails on the empty content beside a call, and shows one character of any other.
    let error = refusal("{% for m in messages %}{{ m.content[0].upper() }}{% endfor %}", &agent_turn(json!({}), "ok"));
    assert!(error.ends_with("has no place for its tool calls"), "{error}");
}

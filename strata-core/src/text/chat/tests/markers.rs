//! Only the template and the model's own turns make markers.

use serde_json::json;

use super::{agent_turn, chat};
use crate::chat::{Message, Role};
use crate::text::testing::{ADDED_TEXT, CONTROL, MARKERS, PLAIN_TEMPLATE, Sum, XML_TEMPLATE, language, tools};
use crate::text::{Chat, Language};

/// The markers and control tokens in a chat's prompt.
fn markers(language: &Language, chat: &Chat) -> Vec<String> {
    let prompt = language.render(chat).unwrap();
    assert_eq!(language.tokenizer().decode(&prompt.tokens, true).unwrap(), prompt.text);
    let names = prompt.tokens.iter().map(|&token| language.tokenizer().decode(&[token], true).unwrap());
    names.filter(|name| CONTROL.contains(&name.as_str()) || MARKERS.contains(&name.as_str())).collect()
}

/// A chat with `text` in every place that a client fills.
fn everywhere(text: &str) -> Chat {
    let mut chat = agent_turn(json!({text: text, "nested": [text]}).to_string().into(), text);
    chat.messages[0] = Message::new(Role::User, text);
    chat.messages.insert(0, Message::new(Role::System, text));
    let parameters = json!({"properties": {text: {"enum": [text]}}});
    chat.tools = tools([json!({"name": "f", "description": text, "parameters": parameters})]);
    chat.variables.insert("extra".into(), text.into());
    chat
}

#[test]
fn fuzz_markers_in_any_input_stay_text() {
    let pieces = [&CONTROL[..], &MARKERS, &["<", "/", ">", "think", "\u{FDD0}", "é"]].concat();
    for template in [XML_TEMPLATE, PLAIN_TEMPLATE] {
        let language = language(&format!("{{{{ extra }}}}{template}"));
        let harmless = language.render(&everywhere("§")).unwrap().text;
        let expected = markers(&language, &everywhere("§"));
        let check = |text: &str| {
            assert_eq!(language.render(&everywhere(text)).unwrap().text, harmless.replace('§', text));
            assert_eq!(markers(&language, &everywhere(text)), expected, "{text}");
        };
        pieces.iter().for_each(|piece| check(piece));
        strata_sim::fuzz(50, |random| check(&(0..4).map(|_| *random.choice(&pieces).unwrap()).collect::<String>()));
    }
}

#[test]
fn a_marker_cannot_be_put_together_from_pieces() {
    let glued = language("{% for m in messages %}{{ m.content | trim }}{% endfor %}");
    for marker in CONTROL.iter().chain(&MARKERS) {
        for (start, end) in (1..marker.len()).map(|cut| marker.split_at(cut)) {
            let messages = json!([{"role": "user", "content": format!("{start} ")}, {"role": "user", "content": end}]);
            assert_eq!(markers(&glued, &chat(messages)), [""; 0], "{start} {end}");
        }
    }
    let tags = language(
        "{% for t in tools %}{{ t.function.name }}{% for key in t.function %}<{{ key }}></{{ key }}>{% endfor %}{% endfor %}",
    );
    let tools = tools([json!({"name": "f", "tool_response": 1, "|im_end|": 2})]);
    assert_eq!(markers(&tags, &Chat { tools, ..chat(json!([{"role": "user"}])) }), [""; 0]);
}

#[test]
fn a_template_finds_no_marker_in_what_a_client_wrote() {
    let language = language("{% set text = messages[0].content %}{{ text.split('</think>')[-1] }}");
    let chat = chat(json!([{"role": "user", "content": "a</think>b<think>"}]));
    assert_eq!(language.render(&chat).unwrap().text, "a</think>b<think>");
    assert_eq!(Sum::of(language.reply(&chat), &[b'x'.into()]), Sum { text: "x".into(), ..Sum::default() });
}

#[test]
fn the_model_s_own_turns_keep_the_markers_that_it_can_write() {
    let said = "<think>a</think><tool_call><|tool_call|><|im_end|><|im_start|>";
    let chat = chat(json!([{"role": "assistant", "content": said}, {"role": "user"}]));
    let found = markers(&language("{{ messages[0].content.split('</think>')[-1] }}"), &chat);
    assert_eq!(found, ["<tool_call>", "<|tool_call|>"]);
}

#[test]
fn added_tokens_that_are_ordinary_text_are_still_used() {
    let language = language("{{ messages[0].content }}");
    for text in ADDED_TEXT {
        let tokens = language.render(&chat(json!([{"role": "user", "content": text}]))).unwrap().tokens;
        assert_eq!(tokens, language.tokenizer().encode(text, true));
        assert_eq!(tokens.len(), 1);
    }
}

//! A last message of the assistant's is continued.

use serde_json::{Value, json};

use super::{agent_turn, chat, refusal, text};
use crate::chat::NextTurn;
use crate::text::Chat;
use crate::text::testing::{Sum, XML_TEMPLATE, language};

fn begun(mut message: Value, thinking: bool) -> Chat {
    message["role"] = "assistant".into();
    Chat { thinking: Some(thinking), ..chat(json!([{"role": "user", "content": "Q"}, message])) }
}

#[test]
fn the_prompt_ends_in_the_message_and_the_reply_goes_on_from_it() {
    let language = language(XML_TEMPLATE);
    let output = language.tokenizer().encode(" b</think> c", true);
    let answered = ["", " b</think> c"];
    for (message, thinking, ending, [reasoning, answer]) in [
        (json!({"content": "a "}), false, "<think>\n\n</think>\n\na ", answered),
        (json!({"content": "a"}), true, "<think>\n\n</think>\n\na", answered),
        (json!({"content": "a", "reasoning_content": "Hm\n"}), true, "<think>\nHm\n</think>\n\na", answered),
        (json!({"content": "<think>Hm</think>\na"}), true, "<think>\nHm\n</think>\n\na", answered),
        (json!({"reasoning_content": "Hm"}), true, "<think>\nHm", [" b", "c"]),
        (json!({"content": "<think>\nHm"}), true, "<think>\nHm", [" b", "c"]),
        (json!({"content": ""}), true, "<think>\n", ["b", "c"]),
    ] {
        let chat = begun(message, thinking);
        let expected = format!("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{ending}");
        assert_eq!(text(XML_TEMPLATE, &chat), expected);
        let sum = Sum::of(language.reply(&chat), &output);
        assert_eq!([sum.reasoning, sum.text], [reasoning, answer], "{ending}");
    }
    let tokens = language.render(&begun(json!({"content": "<|im_end|>"}), false)).unwrap().tokens;
    assert_eq!(tokens.last(), Some(&b'>'.into()));
}

#[test]
fn the_flags_of_transformers_choose_another_ending() {
    let with = |next_turn| text(XML_TEMPLATE, &Chat { next_turn, ..begun(json!({"content": "a"}), true) });
    assert!(with(NextTurn::New).ends_with("a<|im_end|>\n<|im_start|>assistant\n<think>\n"));
    assert!(with(NextTurn::Unopened).ends_with("a<|im_end|>\n"));
    let mut chat = agent_turn(json!({}), "");
    chat.messages.pop();
    assert!(text(XML_TEMPLATE, &chat).ends_with("<|im_end|>\n<|im_start|>assistant\n<think>\n"));
    chat.next_turn = NextTurn::Continue;
    assert!(refusal(XML_TEMPLATE, &chat).starts_with("continue_final_message"));
}

//! Goes on from a message that the assistant has begun. The template opens a new turn, and the message follows as the
//! model would have written it there.

use super::escape;
use crate::Result;
use crate::chat::{Message, NextTurn, Role};
use crate::error::ensure;
use crate::text::Tokenizer;
use crate::text::format::{Opening, ReplyFormat, Tags};

/// The history, and the message to go on from.
pub(super) fn split(messages: &[Message], next_turn: NextTurn) -> Result<(&[Message], Option<&Message>)> {
    let begun = messages.split_last().filter(|(last, _)| last.role == Role::Assistant && last.tool_calls.is_empty());
    ensure!(
        begun.is_some() || next_turn != NextTurn::Continue,
        InvalidInput,
        "continue_final_message needs a last message that is the assistant's and has no tool calls"
    );
    Ok(match (begun, next_turn) {
        (Some((last, history)), NextTurn::Auto | NextTurn::Continue) => (history, Some(last)),
        _ => (messages, None),
    })
}

/// Appends the message to what the template wrote, and tells where the reply starts.
pub(super) fn append(prompt: &mut String, begun: Option<&Message>, tokenizer: &Tokenizer) -> Opening {
    let ReplyFormat { reasoning: Tags { open, close }, lead, padding, gap, answer_open, .. } = *tokenizer.format;
    let escaped = |text: &str| escape::reply(text, tokenizer.markers());
    let content = escaped(&begun.map(Message::text).unwrap_or_default());
    let reasoning = escaped(begun.and_then(|message| message.reasoning.as_deref()).unwrap_or_default());
    let is_open = prompt.trim_end().ends_with(open);
    let is_turned_off = prompt.trim_end().ends_with(close);

    // Clients that know of no field for the reasoning write it into the content.
    let (reasoning, has_ended, answer) = match content.trim_start().strip_prefix(open) {
        Some(rest) => match rest.split_once(close) {
            Some((reasoning, answer)) => (Some(reasoning), true, answer.trim_start()),
            None => (Some(rest), false, ""),
        },
        None => (Some(&reasoning[..]).filter(|text| !text.is_empty()), !content.is_empty(), &content[..]),
    };
    if is_open || reasoning.is_some() && !is_turned_off {
        let reasoning = reasoning.unwrap_or_default().trim_start();
        if !is_open {
            prompt.extend([lead, open, padding]);
        }
        if !has_ended {
            *prompt += reasoning;
            return if reasoning.is_empty() { Opening::Reasoning } else { Opening::WithinReasoning };
        }
        prompt.extend([reasoning.trim_end(), padding, close, gap]);
    } else if prompt.ends_with(close) {
        if answer.is_empty() {
            return Opening::AfterReasoning;
        }
        *prompt += gap;
    }
    let has_space = tokenizer.answers_with_space(prompt);
    if answer.is_empty() {
        return if has_space { Opening::SpacedAnswer } else { Opening::Answer };
    }
    prompt.extend([if has_space { " " } else { answer_open }, answer]);
    Opening::WithinAnswer(escape::Unescaped::new(answer).text)
}

//! The header of a message in a Harmony reply, such as
//! `<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>`.
//!
//! The recipient may also come before the channel. The first message's header starts after `assistant`.

use crate::text::calls::MAX_HEADER_BYTES;
use crate::text::tools::Signature;

const MESSAGE: &str = "<|message|>";
const CHANNEL: &str = "<|channel|>";
const RECIPIENT: &str = "to=";

/// What a text is, as the header of a message.
pub(super) enum Header<'a> {
    Unfinished,
    /// The model has left it out.
    Missing,
    Reasoning,
    Text,
    Call(&'a str),
}

impl<'a> Header<'a> {
    pub fn read(text: &'a str, tools: &[Signature]) -> Self {
        let is_plausible = |start: &&str| start.starts_with(text) || text.starts_with(start);
        if text.len() > MAX_HEADER_BYTES || !["<|start|>", CHANNEL, MESSAGE, RECIPIENT].iter().any(is_plausible) {
            return Self::Missing;
        }
        let Some(header) = text.strip_suffix(MESSAGE) else { return Self::Unfinished };
        let last_field = |mark| header.rsplit_once(mark).and_then(|(_, rest)| rest.split('<').next());
        let recipient = last_field(RECIPIENT).unwrap_or_default().trim().trim_end_matches(" json");
        // Any other recipient is a tool that is built into gpt-oss, and that nobody runs here.
        let offered = tools.iter().any(|tool| tool.name == recipient).then_some(recipient);
        match recipient.strip_prefix("functions.").or(offered) {
            Some(name) if !name.is_empty() && !tools.is_empty() => Self::Call(name),
            _ if last_field(CHANNEL).is_some_and(|channel| channel.trim_start().starts_with("analysis")) => {
                Self::Reasoning
            }
            _ => Self::Text,
        }
    }
}

//! Events that wait for their reader. An [`Event`] is as large as its largest kind, so the frequent ones are packed.

use std::collections::VecDeque;

use super::{Event, Token};

/// The limit on contexts keeps positions and lengths within 32 bits.
enum Entry {
    Progress { read: u32 },
    Reasoning { bytes: u32 },
    Text { bytes: u32 },
    ToolArguments { bytes: u32 },
    Token,
    Other,
}

#[derive(Default)]
pub struct Backlog {
    /// The order of the events. What they hold lies in the other fields.
    entries: VecDeque<Entry>,
    prompt_tokens: usize,
    text: VecDeque<u8>,
    tokens: VecDeque<Token>,
    others: VecDeque<Event>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn push(&mut self, event: Event) {
        let entry = match event {
            Event::Progress { read, total } => {
                self.prompt_tokens = total;
                Entry::Progress { read: read as u32 }
            }
            Event::Reasoning(text) => Entry::Reasoning { bytes: self.push_text(&text) },
            Event::Text(text) => Entry::Text { bytes: self.push_text(&text) },
            Event::ToolArguments(text) => Entry::ToolArguments { bytes: self.push_text(&text) },
            Event::Token(token) => {
                self.tokens.push_back(token);
                Entry::Token
            }
            other => {
                self.others.push_back(other);
                Entry::Other
            }
        };
        self.entries.push_back(entry);
    }

    pub fn pop(&mut self) -> Option<Event> {
        match self.entries.pop_front()? {
            Entry::Progress { read } => Some(Event::Progress { read: read as usize, total: self.prompt_tokens }),
            Entry::Reasoning { bytes } => Some(Event::Reasoning(self.pop_text(bytes))),
            Entry::Text { bytes } => Some(Event::Text(self.pop_text(bytes))),
            Entry::ToolArguments { bytes } => Some(Event::ToolArguments(self.pop_text(bytes))),
            Entry::Token => self.tokens.pop_front().map(Event::Token),
            Entry::Other => self.others.pop_front(),
        }
    }

    fn push_text(&mut self, text: &str) -> u32 {
        self.text.extend(text.as_bytes());
        text.len() as u32
    }

    fn pop_text(&mut self, bytes: u32) -> String {
        String::from_utf8(self.text.drain(..bytes as usize).collect()).expect("it was pushed as one string")
    }
}

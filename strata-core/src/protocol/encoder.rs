//! From events to the text of a response. Text is made only as it is taken, so a long answer is never held whole.

use std::collections::VecDeque;
use std::iter::{Peekable, once};

use serde::Serialize;

use super::ApiError;
use super::fields::to_value;
use crate::Event;

/// Writes the response for an API.
pub(super) trait Format: Send {
    fn push(&mut self, event: &Event, out: &mut Output);
    /// Ends a stream.
    fn push_error(&mut self, error: &ApiError, out: &mut Output);

    fn keep_alive(&self) -> &'static str {
        ": keep-alive\n\n"
    }
}

type Pieces = Box<dyn Iterator<Item = String> + Send>;

/// Text that is yet to be made.
pub(super) struct Output {
    /// Whether it is server-sent events, or else one response after the last event.
    pub is_streamed: bool,
    pieces: VecDeque<Peekable<Pieces>>,
}

impl Output {
    pub fn push(&mut self, text: impl Into<String>) {
        self.push_pieces(once(text.into()));
    }

    /// A server-sent event that is named after its `type`. A whole response has none.
    pub fn push_event(&mut self, data: impl Serialize) {
        if self.is_streamed {
            let data = to_value(data);
            self.push(format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default()));
        }
    }

    /// There is at least one piece.
    pub fn push_pieces(&mut self, pieces: impl Iterator<Item = String> + Send + 'static) {
        self.pieces.push_back((Box::new(pieces) as Pieces).peekable());
    }
}

/// Turns one request's events into its response. [Push](Encoder::push) each event of each of its streams in turn, and
/// iterate for the text so far.
pub struct Encoder {
    format: Box<dyn Format>,
    /// Answers whose last event is yet to come.
    unfinished: usize,
    error: Option<ApiError>,
    output: Output,
}

impl Encoder {
    pub(super) fn new(format: Box<dyn Format>, is_streamed: bool, answers: usize) -> Self {
        Self { format, unfinished: answers, error: None, output: Output { is_streamed, pieces: VecDeque::new() } }
    }

    /// Whether the text is server-sent events. If not, it is one JSON object that comes after the last event.
    pub fn is_streamed(&self) -> bool {
        self.output.is_streamed
    }

    /// Takes in the next event.
    pub fn push(&mut self, event: &Event) {
        self.unfinished = self.unfinished.saturating_sub(matches!(event, Event::Done(_)).into());
        self.format.push(event, &mut self.output);
    }

    /// Ends a stream with an error.
    pub fn push_error(&mut self, error: &ApiError) {
        self.error = Some(error.clone());
        self.format.push_error(error, &mut self.output);
    }

    /// Whether it has had the last event, or an error.
    pub fn has_ended(&self) -> bool {
        self.unfinished == 0 || self.error.is_some()
    }

    /// The error that has ended the stream.
    pub fn error(&self) -> Option<&ApiError> {
        self.error.as_ref()
    }

    /// What to send on a stream that has nothing to say, so that proxies and clients keep it open.
    pub fn keep_alive(&self) -> &'static str {
        self.format.keep_alive()
    }

    /// Whether text is waiting to be taken.
    pub fn has_text(&self) -> bool {
        !self.output.pieces.is_empty()
    }
}

impl Iterator for Encoder {
    type Item = String;

    /// The next piece of text. After `None`, a further event may bring more.
    fn next(&mut self) -> Option<String> {
        let pieces = self.output.pieces.front_mut()?;
        let piece = pieces.next();
        if pieces.peek().is_none() {
            self.output.pieces.pop_front();
        }
        piece
    }
}

//! Sorts a reply's characters into reasoning, text and tool calls.
//!
//! It sees one character at a time, so the way that tokens cut the reply cannot matter. Whatever looks like a call
//! but is none comes out as text, unchanged, unless a part of it was streamed as a call. Only the white space around
//! reasoning and calls is dropped.

use std::mem;

use super::Part;
use super::header::Header;
use crate::chat::ToolCall;
use crate::text::calls::{ArgumentsReader, Outcome, Reader};
use crate::text::format::{Notation, Opening, ReplyFormat, partial_start};
use crate::text::tools::{Signature, new_call};

/// Offsets point into [`Parser::held`].
enum State {
    /// Before the space that SentencePiece puts at the start of a text.
    LeadingSpace,
    /// Only white space so far; the model may yet open its reasoning.
    Start,
    /// `started` once there was more than white space.
    Reasoning {
        started: bool,
    },
    /// A call within the reasoning. It counts only if the model never closes the reasoning.
    CallInReasoning,
    /// Between the reasoning and an answer that a grammar shapes, and that may start with white space of its own.
    Gap,
    /// After reasoning or a call, dropping white space and these closing tags.
    Between(&'static [&'static str]),
    /// Within the header of a Harmony message.
    Header,
    Text,
    /// After an opening marker, before the syntax of the call is known.
    Opened {
        body: usize,
    },
    Call {
        reader: Box<dyn Reader>,
        body: usize,
    },
}

impl State {
    fn after_reasoning(format: &ReplyFormat, constrained: bool) -> Self {
        match constrained {
            true if format.gap.is_empty() => Self::Start,
            true => Self::Gap,
            false => Self::Between(&[]),
        }
    }
}

pub(in crate::text) struct Parser {
    format: &'static ReplyFormat,
    /// What opens a call within text.
    openers: Vec<&'static str>,
    /// The other markers that count there.
    breaks: &'static [&'static str],
    state: State,
    /// With none, nothing is a call.
    tools: Vec<Signature>,
    /// A grammar shapes the answer, so its start tells whether it is a call.
    pub constrained: bool,
    /// Whether the reasoning's opening tag counts at the start.
    pub may_reason: bool,
    /// Whether a call of any other tool is text. Otherwise the client gets it, and can tell the model of its mistake.
    pub limits_calls: bool,
    /// Whether calls are released while they are written.
    pub streams_calls: bool,
    /// Of the reader's partial calls, how many were released, and how many bytes of the last.
    streamed: (usize, usize),
    /// What cannot be sorted yet.
    held: String,
    parts: Vec<Part>,
    /// The kinds of part that have been released.
    kinds: Vec<mem::Discriminant<Part>>,
}

impl Parser {
    pub fn for_text(format: &'static ReplyFormat) -> Self {
        Self { state: State::Text, breaks: &[], ..Self::for_chat(format, Vec::new(), &Opening::Answer, false) }
    }

    pub fn for_chat(format: &'static ReplyFormat, tools: Vec<Signature>, opening: &Opening, constrained: bool) -> Self {
        let state = match opening {
            Opening::Answer => State::Start,
            Opening::SpacedAnswer => State::LeadingSpace,
            Opening::Reasoning => State::Reasoning { started: false },
            Opening::WithinReasoning => State::Reasoning { started: true },
            Opening::AfterReasoning => State::after_reasoning(format, constrained),
            Opening::WithinAnswer(_) => State::Text,
        };
        Self {
            format,
            openers: if tools.is_empty() || format.has_headers { Vec::new() } else { format.openers() },
            breaks: format.breaks,
            state,
            tools,
            constrained,
            may_reason: !constrained,
            streams_calls: false,
            limits_calls: false,
            streamed: (0, 0),
            held: String::new(),
            parts: Vec::new(),
            kinds: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning { .. } | State::CallInReasoning)
    }

    pub fn take_parts(&mut self) -> Vec<Part> {
        mem::take(&mut self.parts)
    }

    pub fn push(&mut self, character: char) {
        // White space that follows held white space decides nothing; not looking again keeps a long run linear.
        let is_idle = character.is_whitespace() && self.held.ends_with(char::is_whitespace);
        self.held.push(character);
        match &mut self.state {
            State::Start | State::Reasoning { .. } | State::Text | State::Opened { .. } if is_idle => {}
            State::LeadingSpace => {
                self.state = State::Start;
                if character == ' ' { self.held.clear() } else { self.start() }
            }
            State::Start => self.start(),
            &mut State::Reasoning { started } => self.reasoning(started),
            State::CallInReasoning => {
                self.close_reasoning();
            }
            State::Gap if self.held == self.format.gap => {
                self.held.clear();
                self.state = State::Start;
            }
            State::Gap => {}
            &mut State::Between(closers) => self.between(closers),
            State::Header => self.header(),
            State::Text => self.text(),
            &mut State::Opened { body } => self.opened(body),
            &mut State::Call { ref mut reader, body } => {
                let outcome = reader.advance(&self.held[body..], &self.tools);
                self.stream_calls();
                if let Some(outcome) = outcome {
                    self.settle(body, outcome);
                }
            }
        }
    }

    pub fn finish(&mut self) {
        match self.state {
            State::Reasoning { .. } => self.release(self.held.trim_end().len(), Part::Reasoning),
            State::CallInReasoning => {
                let mut answer = Self::for_chat(self.format, self.tools.clone(), &Opening::Answer, false);
                self.held.chars().for_each(|character| answer.push(character));
                answer.finish();
                if answer.parts.iter().all(|part| matches!(part, Part::ToolCall(_))) {
                    self.parts.append(&mut answer.parts);
                } else {
                    self.release(self.held.trim_end().len(), Part::Reasoning);
                }
            }
            State::Call { ref mut reader, body } => {
                let unfinished = Outcome { calls: None, length: self.held.len() - body };
                let outcome = reader.finish(&self.held[body..], &self.tools).unwrap_or(unfinished);
                self.stream_calls();
                self.settle(body, outcome);
                self.finish();
            }
            State::Header if self.held.contains("|>") => {}
            State::Gap => {}
            _ => self.release(self.held.len(), Part::Text),
        }
        self.held.clear();
    }

    fn start(&mut self) {
        let content = self.held.trim_start();
        if !self.may_reason || self.format.has_headers || !self.format.reasoning.open.starts_with(content) {
            self.begin_answer();
        } else if content == self.format.reasoning.open {
            self.begin_reasoning();
        }
    }

    fn begin_reasoning(&mut self) {
        self.state = State::Reasoning { started: self.separate(Part::Reasoning) };
    }

    /// Holds a blank line in place of a marker, if it parts two texts of this kind. Returns whether it does.
    fn separate(&mut self, kind: fn(String) -> Part) -> bool {
        let follows_another = self.kinds.contains(&mem::discriminant(&kind(String::new())));
        self.held = if follows_another { "\n\n".into() } else { String::new() };
        follows_another
    }

    fn header(&mut self) {
        match Header::read(self.held.trim_start(), &self.tools) {
            Header::Unfinished => {}
            Header::Missing => {
                self.state = State::Text;
                self.text();
            }
            Header::Reasoning => self.begin_reasoning(),
            Header::Text => {
                self.separate(Part::Text);
                self.state = State::Text;
            }
            Header::Call(name) => {
                let reader = Box::new(ArgumentsReader::new(name, Notation::Json, &self.tools));
                self.state = State::Call { reader, body: self.held.len() };
            }
        }
    }

    fn reasoning(&mut self, started: bool) {
        if !started && self.held.trim_start().is_empty() {
            return self.held.clear();
        }
        self.state = State::Reasoning { started: true };
        let may_call = !self.openers.is_empty() && !self.constrained;
        let openers = if may_call { self.format.call_openers } else { &[] };
        if openers.iter().any(|opener| self.held.ends_with(opener)) {
            self.state = State::CallInReasoning;
        } else if !self.close_reasoning() {
            let closer = partial_start(&self.held, &[self.format.reasoning.close]);
            self.release_before(closer.min(partial_start(&self.held, openers)), Part::Reasoning);
        }
    }

    fn close_reasoning(&mut self) -> bool {
        let Some(reasoning) = self.held.strip_suffix(self.format.reasoning.close) else { return false };
        self.release(reasoning.trim_end().len(), Part::Reasoning);
        self.held.clear();
        self.state = State::after_reasoning(self.format, self.constrained);
        self.may_reason &= !self.constrained;
        true
    }

    fn between(&mut self, closers: &[&str]) {
        if self.held.trim().is_empty() || closers.contains(&self.held.as_str()) {
            self.held.clear();
        } else if !closers.iter().any(|closer| closer.starts_with(&self.held)) {
            self.begin_answer();
        }
    }

    /// Decides how an answer, or what follows a call, goes on. Some models write a call as bare JSON there.
    fn begin_answer(&mut self) {
        let content = self.held.trim_start();
        let may_be_opener = self.openers.iter().any(|opener| opener.starts_with(content));
        if self.format.has_headers {
            self.state = State::Header;
            self.header();
        } else if !self.tools.is_empty()
            && !self.constrained
            && !may_be_opener
            && let Some(call) = self.call_from(content, false)
        {
            self.state = call;
        } else if self.constrained && may_be_opener {
            self.open_call();
        } else {
            self.state = State::Text;
            self.text();
        }
    }

    fn text(&mut self) {
        if self.constrained || self.openers.is_empty() && self.breaks.is_empty() {
            self.release(self.held.len(), Part::Text);
        } else if let Some(before) = self.breaks.iter().find_map(|marker| self.held.strip_suffix(marker)) {
            self.release(before.len(), Part::Text);
            self.state = State::Start;
            if self.held == self.format.reasoning.close { self.held.clear() } else { self.start() }
        } else if !self.open_call() {
            let start = partial_start(&self.held, &self.openers).min(partial_start(&self.held, self.breaks));
            self.release_before(start, Part::Text);
        }
    }

    fn open_call(&mut self) -> bool {
        let Some(opener) = self.openers.iter().find(|opener| self.held.ends_with(*opener)) else { return false };
        self.state = self.call_from(opener, false).unwrap_or(State::Opened { body: self.held.len() });
        true
    }

    fn opened(&mut self, body: usize) {
        let text = self.held[body..].trim_start();
        let mut starts = self.format.call_syntaxes.iter().flat_map(|syntax| syntax.starts());
        if let Some(call) = self.call_from(text, true) {
            self.state = call;
        } else if !text.is_empty() && !starts.any(|start| start.starts_with(text)) {
            let Some(syntax) = self.format.call_syntaxes.iter().find(|syntax| syntax.starts().is_empty()) else {
                return self.settle(body, Outcome { calls: None, length: 0 });
            };
            // The call starts with its name, which the reader has yet to see.
            self.state = State::Call { reader: syntax.reader(self.format, "", true), body };
            self.held.split_off(body).chars().for_each(|character| self.push(character));
        }
    }

    /// The state within a call, if the text just held is the `start` of one.
    fn call_from(&self, start: &str, is_marked: bool) -> Option<State> {
        let syntax = self.format.call_syntaxes.iter().find(|syntax| syntax.starts().contains(&start))?;
        Some(State::Call { reader: syntax.reader(self.format, start, is_marked), body: self.held.len() })
    }

    /// Releases what the reader's partial calls have gained.
    fn stream_calls(&mut self) {
        let (State::Call { reader, .. }, true) = (&self.state, self.streams_calls) else { return };
        let Some(call) = reader.partial_calls().last() else { return };
        let (count, bytes) = mem::replace(&mut self.streamed, (reader.partial_calls().len(), call.arguments.len()));
        if count < self.streamed.0 {
            self.parts.extend((count > 0).then_some(Part::CallEnd));
            self.parts.push(Part::CallStart(new_call(&call.name, call.arguments.clone())));
        } else if let Some(Part::Arguments(last)) = self.parts.last_mut() {
            *last += &call.arguments[bytes..];
        } else if bytes < call.arguments.len() {
            self.parts.push(Part::Arguments(call.arguments[bytes..].into()));
        }
    }

    /// Releases what is held up to the end of the outcome, which counts from `body`. The rest is parsed again.
    fn settle(&mut self, body: usize, Outcome { calls, length }: Outcome) {
        let length = body + length;
        let rest = self.held.split_off(length);
        let (streamed, _) = mem::take(&mut self.streamed);
        self.parts.extend((streamed > 0).then_some(Part::CallEnd));
        let is_known = |call: &ToolCall| self.tools.iter().any(|tool| tool.name == call.name);
        let calls = calls.filter(|calls| !self.limits_calls || calls.iter().all(is_known));
        let calls = calls.or((streamed > 0).then(Vec::new));
        self.state = if calls.is_some() { State::Between(self.format.call_closers) } else { State::Text };
        match calls {
            Some(calls) => self.parts.extend(calls.into_iter().skip(streamed).map(Part::ToolCall)),
            None => self.release(length, Part::Text),
        }
        self.held.clear();
        rest.chars().for_each(|character| self.push(character));
    }

    /// Releases all but what may be a marker from `start` on, and the white space before it.
    fn release_before(&mut self, start: usize, kind: fn(String) -> Part) {
        self.release(self.held[..start].trim_end().len(), kind);
    }

    fn release(&mut self, length: usize, kind: fn(String) -> Part) {
        if length == 0 {
            return;
        }
        match (self.parts.last_mut(), kind(self.held.drain(..length).collect())) {
            (Some(Part::Text(last)), Part::Text(more)) | (Some(Part::Reasoning(last)), Part::Reasoning(more)) => {
                *last += &more;
            }
            (_, part) => {
                self.kinds.extend(Some(mem::discriminant(&part)).filter(|kind| !self.kinds.contains(kind)));
                self.parts.push(part);
            }
        }
    }
}

//! Tool calls in each [`CallSyntax`]: how to read one, how to write one, and its grammar.

mod compact;
mod json;
mod xml;
mod xml_grammar;
mod xml_stream;

use serde_json::{Value, json};

use super::format::{CallLayout, CallSyntax, ReplyFormat};
use super::grammar::{Rules, literal, regex, relax};
use super::tools::Signature;
use crate::Result;
use crate::chat::ToolCall;

/// Reads one call as it grows. `text` is all that has followed its [start](CallSyntax::starts).
pub trait Reader: Send {
    /// The text has gained a character. It returns an outcome once the call is over.
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome>;

    /// The reply has ended before [`Reader::advance`] saw the call's end.
    fn finish(&mut self, _text: &str, _tools: &[Signature]) -> Option<Outcome> {
        None
    }

    /// The calls so far, for a reply that streams them. Their arguments only grow, and are whole at an outcome that
    /// has calls. That may have further calls after these.
    fn partial_calls(&self) -> &[PartialCall];
}

/// A call of an offered tool, as far as it is certain.
pub struct PartialCall {
    pub name: String,
    /// The start of a JSON object.
    pub arguments: String,
}

/// The first `length` bytes of the text are these calls, or else plain text.
pub struct Outcome {
    pub calls: Option<Vec<ToolCall>>,
    pub length: usize,
}

impl CallSyntax {
    /// What a call begins with.
    pub fn starts(self) -> &'static [&'static str] {
        match self {
            Self::Json => &["{", "["],
            Self::Xml => &[xml::FUNCTION],
        }
    }

    /// What stands before the tool's name, apart from any JSON.
    fn tag(self) -> &'static str {
        if self.is_unmistakable() { self.starts()[0] } else { "" }
    }

    /// Whether its start means a call anywhere in an answer, even without a marker before it.
    pub fn is_unmistakable(self) -> bool {
        matches!(self, Self::Xml)
    }

    /// A reader of what follows `start`, which came after one of the format's markers or did not.
    pub fn reader(self, format: &'static ReplyFormat, start: &str, is_marked: bool) -> Box<dyn Reader> {
        match self {
            Self::Json => Box::new(json::JsonReader::new(start, is_marked)),
            Self::Xml => Box::new(xml_stream::XmlStream::new(format)),
        }
    }
}

impl CallLayout {
    /// Writes calls as the model would have. Each is a name and an object of arguments.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let write = |(name, arguments)| match self.syntax {
            CallSyntax::Json => json::write(name, arguments),
            CallSyntax::Xml => xml::write(name, arguments),
        };
        [self.open, &Vec::from_iter(calls.map(write)).join(self.separator), self.close].concat()
    }

    /// An expression for one call of any of these tools, or for `several`. It adds the rules that it refers to.
    pub fn grammar(&self, rules: &mut Rules, tools: &[Signature], several: bool) -> Result<String> {
        let options = tools.iter().map(|tool| self.held_call(rules, tool)).collect::<Result<Vec<_>>>()?;
        Ok(self.around(&rules.define("call", &options.join(" | "))?, several))
    }

    /// `call` is the rule for what follows the syntax's [tag](CallSyntax::tag).
    fn around(&self, call: &str, several: bool) -> String {
        let [open, separator] = [self.open, self.separator].map(|text| literal(&[text, self.syntax.tag()].concat()));
        let more = if several { format!("({separator} {call})*") } else { String::new() };
        format!("{open} {call} {more} {}", literal(self.close))
    }

    fn held_call(&self, rules: &mut Rules, tool: &Signature) -> Result<String> {
        let schema = relax(rules, &tool.schema, &format!("the tool {}", tool.name));
        let tool = Signature { name: tool.name.clone(), schema, strict: tool.strict };
        match self.syntax {
            CallSyntax::Json => json::grammar(rules, &tool),
            CallSyntax::Xml => xml_grammar::grammar(rules, &tool),
        }
    }

    fn free_call(&self, rules: &mut Rules, name: &str) -> Result<String> {
        match self.syntax {
            CallSyntax::Json => {
                json::grammar(rules, &Signature { name: name.into(), schema: json!({"type": "object"}), strict: false })
            }
            CallSyntax::Xml => xml_grammar::any_arguments(rules, name),
        }
    }
}

impl ReplyFormat {
    /// An expression for any reply, as long as its calls are of these tools and fit the strict ones' schemas.
    pub fn free_reply_grammar(&self, rules: &mut Rules, tools: &[Signature]) -> Result<String> {
        let any_of = |marks: &[&str]| {
            format!("(?s:.*)(?:{})", Vec::from_iter(marks.iter().map(|mark| regex_syntax::escape(mark))).join("|"))
        };
        let any = regex("(?s:.*)");
        if tools.is_empty() {
            return rules.define("TEXT", &format!("{any} & ~{}", regex(&(any_of(&self.openers()) + "(?s:.*)"))));
        }
        let marker = self.call_openers.iter().find(|opener| self.calls.open.starts_with(*opener));
        let marker = marker.expect("a format's calls start with one of its openers");
        let layout = CallLayout { open: &self.calls.open[marker.len()..], ..self.calls };
        let one = |tool: &Signature| match tool.strict {
            true => layout.held_call(rules, tool),
            false => layout.free_call(rules, &tool.name),
        };
        let options = tools.iter().map(one).collect::<Result<Vec<_>>>()?;
        let call = rules.define("call", &options.join(" | "))?;
        let marked = layout.around(&call, !layout.separator.contains(marker));
        let mut calls = format!("{} {marked}", rules.define_lazy(&any_of(self.call_openers))?);
        if layout.syntax.is_unmistakable() {
            calls += &format!(" | {} {call}", rules.define_lazy(&any_of(layout.syntax.starts()))?);
        }
        Ok(format!("({calls})* {any}"))
    }

    /// What opens a call within text.
    pub fn openers(&self) -> Vec<&'static str> {
        let syntaxes = self.call_syntaxes.iter().filter(|syntax| syntax.is_unmistakable());
        self.call_openers.iter().chain(syntaxes.flat_map(|syntax| syntax.starts())).copied().collect()
    }
}

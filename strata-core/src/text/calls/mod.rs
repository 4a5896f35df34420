//! Tool calls in each [`CallSyntax`]: how to read one, how to write one, and its grammar.

mod compact;
mod gemma;
mod gemma_grammar;
mod json;
mod named;
mod pairs;
mod pairs_grammar;
mod xml;
mod xml_stream;

pub use named::ArgumentsReader;
use serde_json::{Value, json};

use super::format::{CallLayout, CallSyntax, ReplyFormat};
use super::grammar::{Rules, in_sequence, regex, relax};
use super::tools::Signature;
use crate::Result;
use crate::chat::ToolCall;

const ANY_TEXT: &str = "(?s:.*)";
/// What stands before a call's arguments, or a key, is none if it is longer.
pub const MAX_HEADER_BYTES: usize = 512;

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

impl Outcome {
    /// Not even the start of the text is a call.
    const NO_CALL: Self = Self { calls: None, length: 0 };
}

/// Whether this names an offered tool, or could be the model's mistake for one.
fn is_name(name: &str, tools: &[Signature]) -> bool {
    let is_word = !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_-.:/".contains(letter));
    is_word || tools.iter().any(|tool| tool.name == name)
}

/// Text as it stands within the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

impl CallSyntax {
    /// What a call begins with, unless that is its name.
    pub fn starts(self) -> &'static [&'static str] {
        match self {
            Self::Json(_) => &["{", "["],
            Self::Xml => &[xml::FUNCTION],
            Self::Pairs(_) | Self::Named(_) => &[],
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
            Self::Json(_) => Box::new(json::JsonReader::new(start, is_marked)),
            Self::Xml => Box::new(xml_stream::XmlStream::new(format)),
            Self::Pairs(tags) => Box::new(pairs::PairsReader::new(tags)),
            Self::Named(header) => Box::new(named::NamedReader::new(header)),
        }
    }
}

impl CallLayout {
    /// Writes calls as the model would have. Each is a name and an object of arguments.
    pub fn write<'a>(&self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let write = |(name, arguments)| match self.syntax {
            CallSyntax::Json(key) => json::write(key, name, arguments),
            CallSyntax::Xml => [xml::FUNCTION, &pairs::write(&xml::TAGS, name, arguments)].concat(),
            CallSyntax::Pairs(tags) => pairs::write(tags, name, arguments),
            CallSyntax::Named(header) => named::write(header, name, arguments),
        };
        [self.open, &Vec::from_iter(calls.map(write)).join(self.separator.unwrap_or("\n")), self.close].concat()
    }

    /// An expression for one call of any of these tools, or for `several`. It adds the rules that it refers to.
    pub fn grammar(&self, rules: &mut Rules, tools: &[Signature], several: bool) -> Result<String> {
        let options = tools.iter().map(|tool| self.held_call(rules, tool)).collect::<Result<Vec<_>>>()?;
        Ok(self.around(&rules.define("call", &options.join(" | "))?, several))
    }

    /// `call` is the rule for what follows the syntax's [tag](CallSyntax::tag).
    fn around(&self, call: &str, several: bool) -> String {
        let tagged = |text: &str| in_sequence(&[text, self.syntax.tag()].concat());
        let more = self.separator.filter(|_| several).map(|separator| format!("({} {call})*", tagged(separator)));
        format!("{} {call} {} {}", tagged(self.open), more.unwrap_or_default(), in_sequence(self.close))
    }

    fn held_call(&self, rules: &mut Rules, tool: &Signature) -> Result<String> {
        let schema = relax(rules, &tool.schema, &format!("the tool {}", tool.name));
        let tool = Signature { name: tool.name.clone(), schema, strict: tool.strict };
        match self.syntax {
            CallSyntax::Json(key) => json::grammar(rules, key, &tool),
            CallSyntax::Xml => pairs_grammar::grammar(rules, &xml::TAGS, &tool),
            CallSyntax::Pairs(tags) => pairs_grammar::grammar(rules, tags, &tool),
            CallSyntax::Named(header) => named::grammar(rules, header, &tool),
        }
    }

    fn free_call(&self, rules: &mut Rules, name: &str) -> Result<String> {
        match self.syntax {
            CallSyntax::Xml => pairs_grammar::any_arguments(rules, &xml::TAGS, name),
            CallSyntax::Pairs(tags) => pairs_grammar::any_arguments(rules, tags, name),
            _ => self
                .held_call(rules, &Signature { name: name.into(), schema: json!({"type": "object"}), strict: false }),
        }
    }
}

impl ReplyFormat {
    /// An expression for any reply, as long as its calls are of these tools and fit the strict ones' schemas.
    pub fn free_reply_grammar(&self, rules: &mut Rules, tools: &[Signature]) -> Result<String> {
        let any_of = |marks: &[&str]| {
            format!("(?:{})", Vec::from_iter(marks.iter().map(|mark| regex_syntax::escape(mark))).join("|"))
        };
        if tools.is_empty() {
            // A header must not get as far as a recipient.
            let headers = ["<|channel|>commentary", "<|start|>assistant to"].into_iter().filter(|_| self.has_headers);
            let marks = any_of(&Vec::from_iter(headers.chain(self.openers())));
            return rules
                .define("TEXT", &format!("{} & ~{}", regex(ANY_TEXT), regex(&[ANY_TEXT, &marks, ANY_TEXT].concat())));
        }
        let after_marker = |marker| Some((marker, self.calls.open.split_once(marker)?.1));
        let found = self.call_openers.iter().copied().find_map(after_marker);
        let (marker, open) = found.expect("a format's calls start with one of its openers");
        let layout = CallLayout { open, ..self.calls };
        let one = |tool: &Signature| match tool.strict {
            true => layout.held_call(rules, tool),
            false => layout.free_call(rules, &tool.name),
        };
        let options = tools.iter().map(one).collect::<Result<Vec<_>>>()?;
        let call = rules.define("call", &options.join(" | "))?;
        let marked = layout.around(&call, layout.separator.is_some_and(|separator| !separator.contains(marker)));
        let text = if self.has_bare_calls { r"\s*(?s:[^{\s].*)?" } else { ANY_TEXT };
        let mut calls = format!("{} {marked}", rules.define_lazy(&[text, &any_of(self.call_openers)].concat())?);
        if layout.syntax.is_unmistakable() {
            calls += &format!(" | {} {call}", rules.define_lazy(&[text, &any_of(layout.syntax.starts())].concat())?);
        } else if self.has_bare_calls {
            calls += &format!(" | {call}");
        }
        Ok(format!("({calls})* {}", regex(text)))
    }

    /// What opens a call within text.
    pub fn openers(&self) -> Vec<&'static str> {
        let syntaxes = self.call_syntaxes.iter().filter(|syntax| syntax.is_unmistakable());
        self.call_openers.iter().chain(syntaxes.flat_map(|syntax| syntax.starts())).copied().collect()
    }
}

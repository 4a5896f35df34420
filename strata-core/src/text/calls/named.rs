//! Tool calls that are a name, and then one object of arguments.

use regex_automata::meta::Regex;
use serde_json::Value;

use super::compact::CompactJson;
use super::gemma::{self, GemmaToJson};
use super::{MAX_HEADER_BYTES, Outcome, PartialCall, Reader, gemma_grammar, is_name};
use crate::Result;
use crate::input::parse_json;
use crate::text::format::{Header, Notation};
use crate::text::grammar::{Layout, Rules, regex, schema_rule};
use crate::text::json::to_json;
use crate::text::tools::{Signature, new_call};

pub fn write(header: &Header, name: &str, arguments: &Value) -> String {
    let arguments = match header.notation {
        Notation::Json => to_json(arguments),
        Notation::Gemma => gemma::write(arguments),
    };
    [name, header.after, &arguments].concat()
}

pub fn grammar(rules: &mut Rules, header: &Header, tool: &Signature) -> Result<String> {
    let arguments = match header.notation {
        // The models of these families differ in the spaces that they write.
        Notation::Json => schema_rule(rules, &tool.schema, Layout::Free)?,
        Notation::Gemma => gemma_grammar::arguments(rules, tool)?,
    };
    Ok(format!("{} {arguments}", regex(&(regex_syntax::escape(&tool.name) + header.after_pattern))))
}

/// Reads up to the arguments' opening brace, and leaves the rest to an [`ArgumentsReader`].
pub struct NamedReader {
    header: &'static Header,
    arguments: Option<ArgumentsReader>,
}

impl NamedReader {
    pub fn new(header: &'static Header) -> Self {
        Self { header, arguments: None }
    }

    fn name<'a>(&self, head: &'a str) -> Option<&'a str> {
        let after = Regex::new(&format!(r"(?:{})\s*$", self.header.after_pattern)).ok()?.find(head)?;
        let without = |text: &'a str, before: &&str| text.strip_prefix(before).unwrap_or(text).trim_start();
        Some(self.header.before.iter().fold(head[..after.start()].trim(), without))
    }
}

impl Reader for NamedReader {
    fn advance(&mut self, text: &str, tools: &[Signature]) -> Option<Outcome> {
        if self.arguments.is_none() {
            let Some(head) = text.strip_suffix('{') else {
                return (text.len() > MAX_HEADER_BYTES).then_some(Outcome::NO_CALL);
            };
            let Some(name) = self.name(head).filter(|name| is_name(name, tools)) else {
                return Some(Outcome::NO_CALL);
            };
            self.arguments = Some(ArgumentsReader::new(name, self.header.notation, tools));
        }
        self.arguments.as_mut()?.advance(text, tools)
    }

    fn partial_calls(&self) -> &[PartialCall] {
        self.arguments.as_ref().map_or(&[], Reader::partial_calls)
    }
}

/// Reads the arguments of a call whose name is known.
pub struct ArgumentsReader {
    call: PartialCall,
    is_offered: bool,
    gemma: Option<GemmaToJson>,
    compact: CompactJson,
}

impl ArgumentsReader {
    pub fn new(name: &str, notation: Notation, tools: &[Signature]) -> Self {
        Self {
            call: PartialCall { name: name.into(), arguments: String::new() },
            is_offered: tools.iter().any(|tool| tool.name == name),
            gemma: (notation == Notation::Gemma).then(GemmaToJson::default),
            compact: CompactJson::default(),
        }
    }
}

impl Reader for ArgumentsReader {
    fn advance(&mut self, text: &str, _tools: &[Signature]) -> Option<Outcome> {
        let character = text.chars().next_back()?;
        let json = &mut self.call.arguments;
        if json.is_empty() && character != '{' {
            return (!character.is_whitespace()).then_some(Outcome::NO_CALL);
        }
        let has_ended = match &mut self.gemma {
            Some(gemma) => gemma.push(character, &mut self.compact, json),
            None => self.compact.push(character, json),
        };
        has_ended.then(|| {
            let call = parse_json(json).ok().map(|arguments: Value| new_call(&self.call.name, arguments.to_string()));
            Outcome { calls: call.map(|call| vec![call]), length: text.len() - usize::from(character == '<') }
        })
    }

    fn partial_calls(&self) -> &[PartialCall] {
        if self.is_offered && !self.call.arguments.is_empty() { std::slice::from_ref(&self.call) } else { &[] }
    }
}

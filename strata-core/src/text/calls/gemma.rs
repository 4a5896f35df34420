//! Gemma's notation of values: `{city:<|"|>Paris<|"|>,days:[1,2]}`.

use serde_json::Value;

use super::compact::CompactJson;
use super::{escaped, xml};
use crate::text::format::partial_start;

pub const QUOTE: &str = "<|\"|>";
/// A bare key holds none of these.
pub const PUNCTUATION: [char; 9] = ['{', '}', '[', ']', ':', ',', '<', '"', '\''];

pub fn write(value: &Value) -> String {
    match value {
        Value::String(text) => [QUOTE, text, QUOTE].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(write)).join(",")),
        Value::Object(fields) => {
            let members = fields.iter().map(|(key, value)| write_key(key) + &write(value));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        other => other.to_string(),
    }
}

/// A key and its colon.
pub fn write_key(key: &str) -> String {
    let quote = if key.is_empty() || key.contains(PUNCTUATION) || key.trim() != key { QUOTE } else { "" };
    [quote, key, quote, ":"].concat()
}

/// Translates as the text is written. It also reads the quotes of JSON and Python, into which the model slips.
#[derive(Default)]
pub struct GemmaToJson {
    /// What ends the string that is open.
    quote: Option<&'static str>,
    /// A bare word, or what may be the start of a quote.
    held: String,
}

impl GemmaToJson {
    /// Returns whether this character ends the value.
    pub fn push(&mut self, character: char, compact: &mut CompactJson, json: &mut String) -> bool {
        if self.quote.is_none() && compact.in_string() {
            return compact.push(character, json);
        }
        self.held.push(character);
        let Some(certain) = self.translate(character) else { return false };
        certain.chars().any(|character| compact.push(character, json))
    }

    /// Takes the JSON for what is held, as far as that is certain.
    fn translate(&mut self, last: char) -> Option<String> {
        let word = &self.held[..self.held.len() - last.len_utf8()];
        let json = if let Some(quote) = self.quote {
            let Some(text) = self.held.strip_suffix(quote) else {
                let certain = partial_start(&self.held, &[quote]);
                return Some(escaped(self.held.drain(..certain).as_str()));
            };
            self.quote = None;
            escaped(text) + "\""
        } else if let Some(quote) = [QUOTE, "'"].into_iter().find(|&quote| self.held == quote) {
            self.quote = Some(quote);
            "\"".into()
        } else {
            match last {
                _ if word.is_empty() && last.is_whitespace() => String::new(),
                '{' | '[' | '"' | ':' | ',' | ']' | '}' if word.is_empty() => last.into(),
                ':' => format!("{}:", Value::from(word.trim())),
                ',' | ']' | '}' => format!("{}{last}", xml::typed(word.trim(), &[])),
                _ => return None,
            }
        };
        self.held.clear();
        Some(json)
    }
}

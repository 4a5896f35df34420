//! The text of a grammar, in llguidance's dialect of Lark.

use std::collections::HashMap;

use llguidance::regex_to_lark;
use serde_json::Value;

use crate::Result;
use crate::error::ensure;

const MAX_SOURCE_BYTES: usize = 4 << 20;
const MAX_WARNINGS: usize = 32;

#[derive(Default)]
pub struct Rules {
    pub text: String,
    count: usize,
    /// The name of each body, so that equal schemas are compiled once.
    names: HashMap<String, String>,
    /// What llguidance will spend on the objects in these rules' schemas.
    pub object_work: usize,
    /// What a schema demands and these rules do not.
    pub warnings: Vec<String>,
}

impl Rules {
    /// The name of a rule with this body. A `prefix` in capitals makes a terminal.
    pub fn define(&mut self, prefix: &str, body: &str) -> Result<String> {
        if let Some(name) = self.names.get(body) {
            return Ok(name.clone());
        }
        let name = self.new_name(prefix);
        self.add(&name, body)?;
        self.names.insert(body.to_owned(), name.clone());
        Ok(name)
    }

    /// The name of a rule for the shortest text that matches the pattern.
    pub fn define_lazy(&mut self, pattern: &str) -> Result<String> {
        let name = self.new_name("lazy");
        self.add(&format!("{name}[lazy]"), &regex(pattern))?;
        Ok(name)
    }

    pub fn warn(&mut self, warning: String) {
        match self.warnings.len() {
            ..MAX_WARNINGS => self.warnings.push(format!("{warning:.400}")),
            MAX_WARNINGS => self.warnings.push("further parts of the schemas are not enforced".into()),
            _ => {}
        }
    }

    pub fn has(&self, body: &str) -> bool {
        self.names.contains_key(body)
    }

    pub fn new_name(&mut self, prefix: &str) -> String {
        self.count += 1;
        format!("{prefix}_{}", self.count)
    }

    pub fn add(&mut self, name: &str, body: &str) -> Result<()> {
        self.text.extend([name, ": ", body, "\n"]);
        ensure!(
            self.text.len() <= MAX_SOURCE_BYTES,
            InvalidInput,
            "the schemas or the regex make a grammar larger than the limit of {MAX_SOURCE_BYTES} bytes"
        );
        Ok(())
    }
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// A literal that has other items beside it, and so can be left out if it is empty.
pub fn in_sequence(text: &str) -> String {
    if text.is_empty() { String::new() } else { literal(text) }
}

pub fn regex(pattern: &str) -> String {
    if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, "")) }
}

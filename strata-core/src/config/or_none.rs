//! The syntax of a list that may be empty.

use std::path::Path;

use derive_more::Display;

use super::syntax::{Syntax, Wholes};

#[derive(Display)]
#[display("none, or {_0}")]
pub struct OrNone(pub Wholes);

impl Syntax for OrNone {
    type Value = Vec<usize>;

    fn parse(&self, text: &str, base: &Path) -> Option<Vec<usize>> {
        let is_empty = ["", "[]", "none"].iter().any(|word| word.eq_ignore_ascii_case(text));
        if is_empty { Some(Vec::new()) } else { self.0.parse(text, base) }
    }

    fn show(&self, value: &Vec<usize>) -> String {
        if value.is_empty() { "none".into() } else { self.0.show(value) }
    }
}

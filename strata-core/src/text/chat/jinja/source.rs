//! Rewrites a template's source into what MiniJinja reads as Jinja does, and compiles in bounded time.

use std::ops::Range;

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;

use super::python::code_units;
use crate::Result;
use crate::error::{ensure, error};

/// The compiler recurses once for each operator of an expression, and takes their square in time.
const MAX_TAG_TOKENS: usize = 2048;

pub fn rewrite(source: &str, syntax: SyntaxConfig) -> Result<String> {
    // Jinja reads every line end as LF.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut rewritten = String::new();
    let mut copied = 0;
    let mut replace = |range: Range<usize>, text: &str| {
        rewritten.extend([&source[copied..range.start], text]);
        copied = range.end;
    };
    let mut tag_tokens = 0;
    let mut statement = "";
    let mut previous = Token::BlockEnd;
    for token in machinery::tokenize(&source, false, syntax) {
        let (token, span) = token.map_err(|cause| error!(File, "{cause}"))?;
        let range = span.start_offset as usize..span.end_offset as usize;
        tag_tokens = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { tag_tokens + 1 };
        ensure!(tag_tokens <= MAX_TAG_TOKENS, File, "a tag is longer than the limit of {MAX_TAG_TOKENS} tokens");
        match (&previous, &token) {
            (Token::BlockStart, &Token::Ident(name)) => {
                statement = name;
                match name {
                    // Without other templates, and with nobody asking what the assistant generated, these are scopes.
                    "generation" | "block" => replace(range, "with"),
                    "endgeneration" | "endblock" => replace(range, "endwith"),
                    "print" => replace(range, "filter default(("),
                    _ => {}
                }
            }
            (_, Token::Ident(_)) if matches!(statement, "block" | "endblock") => replace(range, ""),
            (_, Token::BlockEnd) if std::mem::take(&mut statement) == "print" => {
                replace(range.start..range.start, "), true) %}{% endfilter ");
            }
            (Token::ParenOpen | Token::Comma, Token::Mul) => {}
            // The compiler evaluates constant expressions without fuel, and `[0] * 99999999 ~ ''` is one. So each
            // multiplication gets a factor of one that it cannot evaluate.
            (_, Token::Mul) => replace(range, "* (1 if 1) *"),
            (_, Token::String(_)) => replace(range.clone(), &known_escapes(&source[range])),
            _ => {}
        }
        previous = token;
    }
    Ok(rewritten + &source[copied..])
}

/// A string literal without those of Python's escapes that MiniJinja lacks.
fn known_escapes(mut literal: &str) -> String {
    let mut known = String::new();
    while let Some((before, rest)) = literal.split_once('\\') {
        let code_point = || char::from_u32(u32::from_str_radix(rest.get(1..9)?, 16).ok()?);
        let (escape, length) = match rest.chars().next().unwrap_or_default() {
            'a' => (r"\x07".into(), 1),
            'v' => (r"\x0b".into(), 1),
            'U' if let Some(character) = code_point() => (code_units(character), 9),
            other => (format!("\\{other}"), other.len_utf8()),
        };
        known.extend([before, &escape]);
        literal = rest.get(length..).unwrap_or_default();
    }
    known + literal
}

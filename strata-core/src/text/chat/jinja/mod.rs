//! Runs a Jinja template as transformers does, with a bound on its time, memory and stack.
//!
//! MiniJinja's fuel counts instructions, but one instruction may walk a list that holds itself, or one part many
//! times over. So every list and object is measured as it is built, and an instruction that reads one pays first.

mod cost;
mod guard;
mod size;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::escape::ESCAPE;
use crate::Result;
use crate::error::{ensure, error};
use crate::text::Cancellation;
use crate::text::json::{MAX_INDENT, Style};
use crate::text::stack::with_large_stack;

const NAME: &str = "chat";
/// Real templates have up to 40 KB.
const MAX_SOURCE_BYTES: usize = 128 << 10;
/// The compiler recurses once for each operator of an expression, and takes their square in time.
const MAX_TAG_TOKENS: usize = 2048;
/// A unit pays for one instruction or 64 bytes of data, so this also bounds memory. A message takes a few hundred.
const MAX_FUEL: u64 = 8 << 20;
const MAX_TIME_FORMAT_BYTES: usize = 256;
pub(super) const TOO_MUCH_WORK: &str = "rendering this chat takes more work than the limit";

pub(super) struct Program(Environment<'static>);

impl Program {
    pub fn compile(source: &str) -> Result<Self> {
        ensure!(source.len() <= MAX_SOURCE_BYTES, File, "longer than the limit of {MAX_SOURCE_BYTES} bytes");
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.map_err(|cause| error!(Internal, "{cause}"))?;
        // Jinja reads every line end as LF, and minijinja does not.
        let source = source.replace("\r\n", "\n").replace('\r', "\n");
        let source = bound_compilation(&source, syntax.clone())?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(MAX_FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        // Jinja has no such function, and it writes out every variable at once.
        environment.remove_global("debug");
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        with_large_stack(|| environment.add_template_owned(NAME, source))?.map_err(|cause| error!(File, "{cause}"))?;
        Ok(Self(environment))
    }

    pub fn render<'a>(
        &self,
        messages: impl Iterator<Item = &'a serde_json::Value> + Send,
        variables: impl Iterator<Item = (&'a str, &'a serde_json::Value)> + Send,
        cancellation: &Cancellation,
    ) -> Result<String> {
        cancellation.check()?;
        let mut environment = self.0.clone();
        guard::register(&mut environment, cancellation);
        let rendered = with_large_stack(|| {
            let variables = variables.map(|(name, value)| (name, size::from_json(value)));
            let context = Value::from_pairs(variables.chain([("messages", size::from_json_list(messages))]));
            let template = self.0.get_template(NAME)?;
            let instructions = guard::insert(&machinery::get_compiled_template(&template).instructions);
            let mut text = String::new();
            let mut output = machinery::make_string_output(&mut text);
            machinery::eval(&environment, &instructions, context, &BTreeMap::new(), &mut output, AutoEscape::None)?;
            Ok::<_, minijinja::Error>(text)
        })?;
        cancellation.check()?;
        rendered.map_err(|cause| match (cause.kind(), cause.detail()) {
            (ErrorKind::OutOfFuel, _) => error!(InvalidInput, "{TOO_MUCH_WORK}"),
            (_, Some(detail)) => error!(InvalidInput, "the model's chat template refuses this: {detail}"),
            (kind, None) => error!(InvalidInput, "the model's chat template fails: {kind}"),
        })
    }
}

/// The compiler evaluates constant expressions without fuel, and `[0] * 99999999 ~ ''` is one. So each
/// multiplication gets a factor of one that it cannot evaluate.
fn bound_compilation(source: &str, syntax: SyntaxConfig) -> Result<String> {
    let mut bounded = String::new();
    let mut copied = 0;
    let mut tag_tokens = 0;
    let mut starts_argument = false;
    for token in machinery::tokenize(source, false, syntax) {
        let (token, span) = token.map_err(|cause| error!(File, "{cause}"))?;
        tag_tokens = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { tag_tokens + 1 };
        ensure!(tag_tokens <= MAX_TAG_TOKENS, File, "a tag is longer than the limit of {MAX_TAG_TOKENS} tokens");
        if matches!(token, Token::Mul) && !starts_argument {
            let offset = span.start_offset as usize;
            bounded.extend([&source[copied..offset], "* (1 if 1) "]);
            copied = offset;
        }
        starts_argument = matches!(token, Token::ParenOpen | Token::Comma);
    }
    Ok(bounded + &source[copied..])
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn raise_exception(state: &minijinja::State, message: &Value) -> Result<String, minijinja::Error> {
    size::of(state, message)?;
    Err(failure(message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(ErrorKind::OutOfFuel.into());
    }
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
}

/// Takes the options of `json.dumps`. The built-in filter escapes `<`, `>`, `&` and `'` for HTML, which would change
/// the prompt.
fn tojson(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let is_set = |name| options.get::<Option<Value>>(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let mut json = serde_json::to_value(value).map_err(failure)?;
    if is_set("sort_keys")? {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let separators = options.get::<Option<Vec<String>>>("separators")?.unwrap_or(usual.into());
    let [item_separator, key_separator] = &separators[..] else { return Err(failure("tojson takes two separators")) };
    if separators.iter().chain(&indent).any(|text| text.len() > MAX_INDENT) {
        return Err(ErrorKind::OutOfFuel.into());
    }
    let text = Style { indent: indent.as_deref(), item_separator, key_separator }.dump(&json);
    Ok(if is_set("ensure_ascii")? { as_ascii(&text) } else { text })
}

/// Spells all other characters of JSON as `\uXXXX`, but for the one that keeps a marker text.
fn as_ascii(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            ..='~' | ESCAPE => ascii.push(character),
            _ => ascii.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
        }
    }
    ascii
}

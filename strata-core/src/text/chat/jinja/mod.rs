//! Runs a Jinja template as transformers does, with a bound on its time, memory and stack.
//!
//! MiniJinja's fuel counts instructions, but one instruction may walk a list that holds itself, or one part many
//! times over. So every list and object is measured as it is built, and an instruction that reads one pays first.

mod cost;
mod filters;
mod globals;
mod guard;
mod html;
mod methods;
mod python;
mod size;
mod source;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use minijinja::machinery;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{AutoEscape, Environment, ErrorKind, Output, State, Value};
use python::Arguments;

use crate::Result;
use crate::error::{ensure, error};
use crate::text::Cancellation;
use crate::text::stack::with_large_stack;

const NAME: &str = "chat";
/// Real templates have up to 40 KB.
const MAX_SOURCE_BYTES: usize = 128 << 10;
/// A unit pays for one instruction or 64 bytes of data, so this also bounds memory. A message takes a few hundred.
const FUEL: u64 = 8 << 20;
/// At each message, the templates of gpt-oss and Gemma 4 go through the others. A long chat gets fuel for that.
const FUEL_PER_PAIR: u64 = 8;
const MAX_FUEL: u64 = 32 << 20;
pub(super) const TOO_MUCH_WORK: &str = "rendering this chat takes more work than the limit";

pub(super) struct Program(Environment<'static>);

impl Program {
    pub fn compile(source: &str) -> Result<Self> {
        ensure!(source.len() <= MAX_SOURCE_BYTES, File, "longer than the limit of {MAX_SOURCE_BYTES} bytes");
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        let syntax = syntax.map_err(|cause| error!(Internal, "{cause}"))?;
        let source = source::rewrite(source, syntax.clone())?;
        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(methods::call);
        environment.set_formatter(write);
        filters::register(&mut environment);
        html::register(&mut environment);
        globals::register(&mut environment);
        with_large_stack(|| environment.add_template_owned(NAME, source))?.map_err(|cause| error!(File, "{cause}"))?;
        Ok(Self(environment))
    }

    pub fn render<'a>(
        &self,
        messages: impl ExactSizeIterator<Item = &'a serde_json::Value> + Send,
        variables: impl Iterator<Item = (&'a str, &'a serde_json::Value)> + Send,
        cancellation: &Cancellation,
    ) -> Result<String> {
        cancellation.check()?;
        let mut environment = self.0.clone();
        let pairs = (messages.len() as u64).pow(2);
        environment.set_fuel(Some(MAX_FUEL.min(FUEL + FUEL_PER_PAIR * pairs)));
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

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn write(output: &mut Output, state: &mut State, value: &Value) -> Result<(), minijinja::Error> {
    let written = match value.as_str() {
        _ if *state.auto_escape() != AutoEscape::None => output.write_str(&html::escape_unless_safe(value)),
        Some(text) => output.write_str(text),
        None => output.write_str(&python::to_text(value)),
    };
    Ok(written?)
}

/// Adds a filter whose arguments have these names.
fn add_filter<T: Into<Value>>(
    environment: &mut Environment,
    name: &'static str,
    names: &'static [&'static str],
    filter: impl Fn(&mut State, &Value, Arguments) -> Result<T, minijinja::Error> + Send + Sync + 'static,
) {
    environment.add_filter(name, move |state: &mut State, value: &Value, given: Rest<ValueOrKwargs>| {
        filter(state, value, Arguments::bind(&given.into_values(), names)?).map(Into::<Value>::into)
    });
}

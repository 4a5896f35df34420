//! Runs a Jinja template as transformers does, with a bound on its work.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::Result;
use crate::error::{ensure, error};

const NAME: &str = "chat";
/// Real templates have up to 20 KB.
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// A unit pays for one instruction or 64 bytes of data, so this also bounds memory. A message takes a few hundred.
const MAX_FUEL: u64 = 8 << 20;
pub(super) const TOO_MUCH_WORK: &str = "rendering this chat takes more work than the limit";
const MAX_INDENT: usize = 16;

pub(super) fn compile(source: String) -> Result<Environment<'static>> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, File, "longer than the limit of {MAX_SOURCE_BYTES} bytes");
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.map_err(|cause| error!(Internal, "{cause}"))?);
    environment.set_fuel(Some(MAX_FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    environment.add_template_owned(NAME, source).map_err(|cause| error!(File, "{cause}"))?;
    Ok(environment)
}

pub(super) fn render(environment: &Environment, messages: &[Value], variables: &Value) -> Result<String> {
    let mut context = variables.clone();
    context["messages"] = messages.into();
    environment.get_template(NAME).and_then(|template| template.render(Serde(&context))).map_err(|cause| {
        match (cause.kind(), cause.detail()) {
            (ErrorKind::OutOfFuel, _) => error!(InvalidInput, "{TOO_MUCH_WORK}"),
            (_, Some(detail)) => error!(InvalidInput, "the model's chat template refuses this: {detail}"),
            (kind, None) => error!(InvalidInput, "the model's chat template fails: {kind}"),
        }
    })
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// The built-in filter escapes `<`, `>`, `&` and `'` for HTML, which would change the prompt.
fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = options.get("indent")?;
    Ok(to_json(&serde_json::to_value(value).map_err(failure)?, indent))
}

/// JSON laid out as by Python's `json.dumps` with `ensure_ascii=False`.
pub(super) fn to_json(value: &Value, indent: Option<usize>) -> String {
    fn write(value: &Value, formatter: impl Formatter) -> String {
        let mut bytes = Vec::new();
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).expect("writing to memory cannot fail");
        String::from_utf8_lossy(&bytes).into_owned()
    }
    match indent {
        Some(width) => write(value, PrettyFormatter::with_indent(&[b' '; MAX_INDENT][..width.min(MAX_INDENT)])),
        None => write(value, SpacedFormatter),
    }
}

/// One line, with a space after each comma and colon.
struct SpacedFormatter;

impl Formatter for SpacedFormatter {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { writer.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}

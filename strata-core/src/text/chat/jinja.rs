//! Runs a Jinja template as transformers does, with a bound on its work.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, State};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::Result;
use crate::error::{ensure, error};
use crate::text::stack::with_large_stack;

const NAME: &str = "chat";
/// Real templates have up to 20 KB. The compiler may recurse once for every two bytes.
const MAX_SOURCE_BYTES: usize = 128 << 10;
/// A unit pays for one instruction or 64 bytes of data, so this also bounds memory. A message takes a few hundred.
const MAX_FUEL: u64 = 8 << 20;
pub(super) const TOO_MUCH_WORK: &str = "rendering this chat takes more work than the limit";
const MAX_INDENT: usize = 16;
/// Fuel is charged only once a list or an object is written out, which may hold itself, or one part many times over.
const MAX_WRITTEN_BYTES: usize = 64 << 20;
const MAX_WRITTEN_DEPTH: usize = 256;
const MAX_WIDTH_DIGITS: usize = 4;

pub(super) fn compile(source: String) -> Result<Environment<'static>> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, File, "longer than the limit of {MAX_SOURCE_BYTES} bytes");
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.map_err(|cause| error!(Internal, "{cause}"))?);
    environment.set_fuel(Some(MAX_FUEL));
    environment.set_unknown_method_callback(python_method);
    environment.set_formatter(|out, state, value| {
        check_size(value).and_then(|()| minijinja::escape_formatter(out, state, value))
    });
    environment.add_filter("tojson", tojson);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    with_large_stack(|| environment.add_template_owned(NAME, source))?.map_err(|cause| error!(File, "{cause}"))?;
    Ok(environment)
}

pub(super) fn render(environment: &Environment, messages: &[Value], variables: &Value) -> Result<String> {
    let mut context = variables.clone();
    context["messages"] = messages.into();
    let rendered = with_large_stack(|| environment.get_template(NAME)?.render(Serde(&context)))?;
    rendered.map_err(|cause| match (cause.kind(), cause.detail()) {
        (ErrorKind::OutOfFuel, _) => error!(InvalidInput, "{TOO_MUCH_WORK}"),
        (_, Some(detail)) => error!(InvalidInput, "the model's chat template refuses this: {detail}"),
        (kind, None) => error!(InvalidInput, "the model's chat template fails: {kind}"),
    })
}

fn failure(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's methods of strings, lists and dictionaries. Its `format` would pad to any width.
fn python_method(
    state: &mut State,
    value: &minijinja::Value,
    method: &str,
    arguments: &[minijinja::Value],
) -> Result<minijinja::Value, minijinja::Error> {
    let pattern = value.as_str().filter(|_| method == "format").unwrap_or_default();
    let fields = pattern.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    if fields.flat_map(|field| field.split(|c: char| !c.is_ascii_digit())).any(|run| run.len() > MAX_WIDTH_DIGITS) {
        return Err(ErrorKind::OutOfFuel.into());
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

fn check_size(value: &minijinja::Value) -> Result<(), minijinja::Error> {
    /// What is left of `room` after `value`.
    fn spend(room: usize, value: &minijinja::Value, depth: usize) -> Option<usize> {
        let room = room.checked_sub(size_of::<Value>() + value.as_str().map_or(0, str::len))?;
        let Some(Ok(mut items)) = value.as_object().map(|_| value.try_iter()) else { return Some(room) };
        let depth = depth.checked_sub(1)?;
        items.try_fold(room, |room, item| match value.kind() {
            ValueKind::Map => spend(spend(room, &item, depth)?, &value.get_item(&item).unwrap_or_default(), depth),
            _ => spend(room, &item, depth),
        })
    }
    let fits = value.as_object().is_none() || spend(MAX_WRITTEN_BYTES, value, MAX_WRITTEN_DEPTH).is_some();
    if fits { Ok(()) } else { Err(ErrorKind::OutOfFuel.into()) }
}

/// The built-in filter escapes `<`, `>`, `&` and `'` for HTML, which would change the prompt.
fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let indent: Option<usize> = options.get("indent")?;
    check_size(value)?;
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

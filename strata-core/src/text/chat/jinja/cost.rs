//! What a filter, test or method pays before it runs: a bound on the bytes that it may read or write.

use minijinja::{Error, ErrorKind, State, Value};

use super::python::is_space;
use super::size::{self, ITEM_BYTES, charge};
use crate::text::json::MAX_INDENT;

/// `map('map', 'map', ...)` recurses once for each argument.
const MAX_ARGUMENTS: usize = 64;
const MAX_WIDTH_DIGITS: u32 = 4;

/// Filters that read little of their subject, or pay MiniJinja for each item.
pub const CHEAP_FILTERS: [&str; 8] = ["length", "count", "first", "last", "default", "d", "items", "reverse"];
/// Tests that read only a type or a flag.
pub const CHEAP_TESTS: [&str; 11] =
    ["defined", "undefined", "none", "true", "false", "boolean", "number", "string", "sequence", "iterable", "mapping"];

pub fn charge_call(state: &State, name: &str, subject: &Value, arguments: &[Value]) -> Result<(), Error> {
    if arguments.len() > MAX_ARGUMENTS {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let size = size::of(state, subject)?;
    let argument_bytes =
        arguments.iter().map(|value| Ok(size::of(state, value)?.bytes)).sum::<Result<usize, Error>>()?;
    let count = || subject.len().unwrap_or(0);
    let text = subject.as_str().unwrap_or_default();
    let first = arguments.first();
    let bytes = match name {
        "get" | "attr" | "items" | "keys" | "values" => 0,
        "list" => count() * ITEM_BYTES,
        "map" if let Some(filter) = first.and_then(Value::as_str) => {
            for item in subject.try_iter().into_iter().flatten() {
                state.consume_fuel(1)?;
                charge_call(state, filter, &item, &arguments[1..])?;
            }
            0
        }
        "map" | "select" | "reject" | "selectattr" | "rejectattr" => count() * argument_bytes,
        "trim" | "strip" | "lstrip" | "rstrip" => size.bytes * argument_bytes.max(1),
        "split" | "rsplit" | "lines" | "splitlines" => {
            let by_keyword = first.filter(|first| first.is_kwargs()).and_then(|first| first.get_attr("sep").ok());
            let pieces = match by_keyword.as_ref().or(first).and_then(Value::as_str) {
                Some(separator) => text.matches(separator).count(),
                None => text.matches(is_space).count(),
            };
            size.bytes + pieces * 2 * ITEM_BYTES
        }
        "batch" | "slice" => {
            let lists = first.and_then(Value::as_usize).unwrap_or(0).saturating_add(count());
            lists.saturating_mul(4 * ITEM_BYTES)
        }
        // With a start, it may join text or lists, and copies them each time.
        "sum" if !arguments.is_empty() => count() * (size.bytes + argument_bytes),
        "format" => format_bytes(&subject.to_string(), argument_bytes)?,
        // These may write six bytes for one.
        "escape" | "e" | "forceescape" | "xmlattr" | "urlencode" | "urlize" => 6 * size.bytes,
        "tojson" if arguments.is_empty() => size.bytes,
        "tojson" | "pprint" => size.bytes + size.bytes / ITEM_BYTES * size.depth * MAX_INDENT,
        // MiniJinja would divide by zero.
        "cycle" if arguments.is_empty() => return Err(ErrorKind::MissingArgument.into()),
        // A loop keeps what it is asked about.
        "changed" => arguments.iter().try_for_each(size::check_storable).map(|()| 0)?,
        _ => size.bytes,
    };
    charge(state, bytes.saturating_add(argument_bytes))
}

/// Each field of a pattern may repeat an argument, and pad it.
fn format_bytes(pattern: &str, argument_bytes: usize) -> Result<usize, Error> {
    let fields = pattern.split('{').skip(1).map(|rest| rest.split_once('}').map_or(rest, |(field, _)| field));
    let mut numbers = fields.flat_map(|field| field.split(|character: char| !character.is_ascii_digit()));
    if numbers.any(|digits| digits.len() > MAX_WIDTH_DIGITS as usize) {
        return Err(ErrorKind::OutOfFuel.into());
    }
    Ok(pattern.len() + pattern.matches(['{', '%']).count() * (argument_bytes + 10_usize.pow(MAX_WIDTH_DIGITS)))
}

//! What Python does by itself: binding a call's arguments, and writing values as text.

use minijinja::value::{ArgType, Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::{failure, size};
use crate::text::json::float_repr;

/// A call's arguments by name, whether they were given by position or by keyword.
pub struct Arguments(Vec<(&'static str, Value)>);

impl Arguments {
    pub fn bind(given: &[Value], names: &[&'static str]) -> Result<Self, Error> {
        let keywords = given.last().and_then(|last| Kwargs::try_from(last.clone()).ok().filter(|_| last.is_kwargs()));
        let positional = &given[..given.len() - usize::from(keywords.is_some())];
        if positional.len() > names.len() {
            return Err(ErrorKind::TooManyArguments.into());
        }
        let mut bound = Vec::from_iter(names.iter().copied().zip(positional.iter().cloned()));
        if let Some(keywords) = keywords {
            for &name in names[positional.len()..].iter().filter(|name| keywords.has(name)) {
                bound.push((name, keywords.get(name)?));
            }
            keywords.assert_all_used()?;
        }
        Ok(Self(bound))
    }

    pub fn value(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(bound, _)| *bound == name).map(|(_, value)| value)
    }

    /// `None` also stands for `none`.
    pub fn get<'a, T: ArgType<'a, Output = T>>(&'a self, name: &str) -> Result<Option<T>, Error> {
        self.value(name).filter(|value| !value.is_none()).map(|value| T::from_value(Some(value))).transpose()
    }

    pub fn require<'a, T: ArgType<'a, Output = T>>(&'a self, name: &str) -> Result<T, Error> {
        self.get(name)?.ok_or_else(|| failure(format!("the argument {name} is missing")))
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.value(name).map_or(default, Value::is_true)
    }

    pub fn into_keywords(self) -> Kwargs {
        self.0.into_iter().collect()
    }
}

pub fn is_float(value: &Value) -> bool {
    value.is_number() && !value.is_integer()
}

/// Python counts the four separator controls too.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// `\uXXXX`, or two of them.
pub fn code_units(character: char) -> String {
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

/// `str(value)`.
pub fn to_text(value: &Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, false),
        _ => value.to_string(),
    }
}

/// `repr(value)`. MiniJinja's differs in its floats.
pub fn repr(value: &Value, sorts_keys: bool) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let joined = |parts: &mut dyn Iterator<Item = String>| Vec::from_iter(parts).join(", ");
    let list = || joined(&mut items().map(|item| repr(&item, sorts_keys)));
    match value.kind() {
        ValueKind::Number if is_float(value) => float_repr(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Seq if value.is_tuple() => format!("({}{})", list(), if value.len() == Some(1) { "," } else { "" }),
        ValueKind::Seq => format!("[{}]", list()),
        ValueKind::Map if !size::is_of_type(value, "::Macro") => {
            let mut keys = Vec::from_iter(items());
            if sorts_keys {
                keys.sort();
            }
            let item = |key: &Value| repr(&value.get_item(key).unwrap_or_default(), sorts_keys);
            format!("{{{}}}", joined(&mut keys.iter().map(|key| format!("{}: {}", repr(key, sorts_keys), item(key)))))
        }
        _ => format!("{value:?}"),
    }
}

/// `text` with `fill` around it up to `width`. `before` is given the number that is missing.
pub fn pad(
    state: &State,
    text: &str,
    width: i64,
    fill: char,
    before: impl Fn(usize) -> usize,
) -> Result<String, Error> {
    let missing = usize::try_from(width).unwrap_or(0).saturating_sub(text.chars().count());
    size::charge(state, missing.saturating_mul(fill.len_utf8()))?;
    let fill = |count| fill.to_string().repeat(count);
    Ok([&fill(before(missing)), text, &fill(missing - before(missing))].concat())
}

pub fn center(state: &State, text: &str, width: i64, fill: char) -> Result<String, Error> {
    pad(state, text, width, fill, |missing| missing / 2 + (missing & width as usize & 1))
}

pub fn split_lines(text: &str, keeps_ends: bool) -> impl Iterator<Item = &str> {
    const ENDS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let mut rest = text;
    std::iter::from_fn(move || {
        let (start, end) = rest.match_indices(ENDS).next().unwrap_or((rest.len(), ""));
        let next = start + if rest[start..].starts_with("\r\n") { 2 } else { end.len() };
        let line = &rest[..if keeps_ends { next } else { start }];
        rest = &rest[next..];
        (next > 0).then_some(line)
    })
}

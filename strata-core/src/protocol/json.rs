//! Reads JSON as people type it into types that derive `Deserialize`.
//!
//! - Numbers and flags may stand in quotes, and a field that is null is unset.
//! - An unknown field passes, unless it looks like a slip for a known one.
//! - An enum takes the variant that an object's `type` names, or that a string names. A variant that is renamed to
//!   `a string`, `a flag`, `a list` or `an object` takes any other value of that kind.
//! - An error names its place, such as `messages[2].content[0]`.

use std::fmt::Display;
use std::iter::{Enumerate, Peekable};

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Error as _, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::Result;
use crate::error::{ensure, error};
use crate::input::{self, parse_flag};

/// A parsed value takes up to a hundred times its text, so bytes alone do not bound the memory.
const MAX_JSON_VALUES: usize = 1 << 21;
/// The longest stretch of a wrong value that an error repeats.
const EXCERPT: usize = 60;
/// No field of ours has a name near this long.
const LONGEST_NAME: usize = 40;
/// Fields of other servers that only look like slips for ours.
const NO_SLIPS: [&str; 4] = ["mode", "top_a", "prompt_id", "speed"];

/// Parses JSON from a user, within the limits on its size. `what` names it in an error.
pub fn parse_json(what: &str, text: &[u8]) -> Result<Value> {
    // Those within strings count too, as the arguments of a tool call are parsed in their turn.
    let values = text.iter().filter(|byte| b",[{".contains(byte)).count();
    ensure!(
        values <= MAX_JSON_VALUES,
        InvalidInput,
        "{what} has {values} commas and opening brackets, more than the limit of {MAX_JSON_VALUES}"
    );
    // A client that shortens text by bytes may cut a character in two, and then sends that with every later turn.
    input::parse_json(&input::decode_lossy(text))
        .map_err(|cause| error!(InvalidInput, "{what} is not valid JSON: {cause}"))
}

/// Reads the value at `place`, which is empty for a whole request.
pub(super) fn read<'a, T: Deserialize<'a>>(place: impl Display, value: &'a Value) -> Result<T> {
    T::deserialize(Json(value)).map_err(|fault| {
        let Fault { place, problem } = fault.within(place);
        let place = if place.is_empty() { "the request" } else { place.trim_start_matches('.') };
        error!(InvalidInput, "{place}{problem}")
    })
}

/// Refuses a field that is nearly one of the `known` names. [`read`] does so for any struct that flattens nothing.
pub(super) fn check_spelling(object: &Value, known: &[&str]) -> Result<()> {
    let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let may_be_slip = |name: &&str| name.len() <= LONGEST_NAME && !known.contains(name) && !NO_SLIPS.contains(name);
    for name in set_fields(object).map(|(name, _)| name.as_str()).filter(may_be_slip) {
        let typed = letters(name);
        let is_near = |known: &&&str| {
            let allowed = letters(known).len().div_ceil(5).min(2) - usize::from(known.len() < 4);
            strsim::osa_distance(&typed, &letters(known)) <= allowed
        };
        // Beside the right name, a similar one means something else.
        if let Some(known) = known.iter().filter(|known| object[**known].is_null()).find(is_near) {
            return Err(error!(InvalidInput, "unknown field {name:?}; did you mean {known}?"));
        }
    }
    Ok(())
}

fn set_fields(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

#[derive(Debug, thiserror::Error)]
#[error("{place}{problem}")]
struct Fault {
    place: String,
    problem: String,
}

impl Fault {
    fn within(self, outer: impl Display) -> Self {
        Self { place: format!("{outer}{}", self.place), ..self }
    }
}

impl de::Error for Fault {
    fn custom<T: Display>(problem: T) -> Self {
        Self { place: String::new(), problem: format!(": {problem}") }
    }

    fn missing_field(name: &'static str) -> Self {
        Self { place: format!(".{name}"), problem: " is missing".into() }
    }
}

type Read<T> = Result<T, Fault>;

#[derive(Clone, Copy)]
struct Json<'a>(&'a Value);

impl Json<'_> {
    /// `found`, or else the fault that the value is not what was `expected`.
    fn expect<T>(self, expected: &str, found: Option<T>) -> Read<T> {
        let problem = || format!(" must be {expected}, not {:.EXCERPT$}", self.0.to_string());
        found.ok_or_else(|| Fault { place: String::new(), problem: problem() })
    }

    fn scalar(self) -> String {
        match self.0 {
            Value::String(text) => text.trim().to_owned(),
            Value::Number(_) | Value::Bool(_) => self.0.to_string(),
            _ => String::new(),
        }
    }

    fn whole_number<T: std::str::FromStr>(self) -> Option<T> {
        let text = self.scalar();
        text.strip_suffix(".0").unwrap_or(&text).parse().ok()
    }
}

impl<'a> Deserializer<'a> for Json<'a> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        self.0.deserialize_any(visitor).map_err(Fault::custom)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_bool(self.expect("true or false", parse_flag(&self.scalar()))?)
    }

    fn deserialize_f32<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_f32(self.expect("a number", self.scalar().parse().ok().filter(|number: &f32| !number.is_nan()))?)
    }

    fn deserialize_i128<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_i128(self.expect("a whole number", self.whole_number())?)
    }

    fn deserialize_u32<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_u32(self.expect("a token id", self.whole_number())?)
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_borrowed_str(self.expect("a string", self.0.as_str())?)
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_seq(Items(self.expect("a list", self.0.as_array())?.iter().enumerate()))
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Read<V::Value> {
        visitor.visit_map(Fields(self.expect("a JSON object", self.0.as_object())?.iter().peekable()))
    }

    fn deserialize_struct<V: Visitor<'a>>(self, _: &str, names: &[&str], visitor: V) -> Read<V::Value> {
        self.expect("a JSON object", self.0.as_object())?;
        check_spelling(self.0, names).map_err(Fault::custom)?;
        visitor.visit_map(Fields(set_fields(self.0).peekable()))
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, names: &[&'static str], visitor: V) -> Read<V::Value> {
        let wanted = match self.0 {
            Value::String(text) => ["a string", text],
            Value::Bool(_) => ["a flag"; 2],
            Value::Array(_) => ["a list"; 2],
            Value::Object(_) => [self.0["type"].as_str().unwrap_or_default(), "an object"],
            _ => [""; 2],
        };
        let name = wanted.into_iter().find(|name| names.contains(name));
        let name = name.map_or_else(|| self.expect(&names.join(" or "), None), Ok)?;
        visitor.visit_enum(Variant(name, self))
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        i8 i16 i32 i64 u8 u16 u64 u128 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier
    }
}

struct Items<'a>(Enumerate<std::slice::Iter<'a, Value>>);

impl<'a> de::SeqAccess<'a> for Items<'a> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Json(item)).map(Some).map_err(|fault| fault.within(format_args!("[{index}]")))
    }
}

struct Fields<I: Iterator>(Peekable<I>);

impl<'a, I: Iterator<Item = (&'a String, &'a Value)>> de::MapAccess<'a> for Fields<I> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        self.0.peek().map(|&(name, _)| seed.deserialize(BorrowedStrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Read<S::Value> {
        let (name, value) = self.0.next().expect("serde asks for a value after its key");
        seed.deserialize(Json(value)).map_err(|fault| fault.within(format_args!(".{name}")))
    }
}

/// A variant's name, and the value that is also its content.
struct Variant<'a>(&'a str, Json<'a>);

impl<'a> de::EnumAccess<'a> for Variant<'a> {
    type Error = Fault;
    type Variant = Json<'a>;

    fn variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Read<(S::Value, Json<'a>)> {
        Ok((seed.deserialize(BorrowedStrDeserializer::<Fault>::new(self.0))?, self.1))
    }
}

impl<'a> de::VariantAccess<'a> for Json<'a> {
    type Error = Fault;

    fn unit_variant(self) -> Read<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Read<S::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'a>>(self, _: usize, visitor: V) -> Read<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn struct_variant<V: Visitor<'a>>(self, names: &'static [&str], visitor: V) -> Read<V::Value> {
        self.deserialize_struct("", names, visitor)
    }
}

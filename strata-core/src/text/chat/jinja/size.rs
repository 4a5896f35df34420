//! Keeps a template's lists and objects finite trees of a known, bounded size.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, Serde, Tuple};
use minijinja::{Error, ErrorKind, State, Value};

use super::failure;

const BYTES_PER_FUEL: usize = 64;
const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 256;
/// What an item takes in a list, beside its own text.
pub const ITEM_BYTES: usize = 32;

/// The size of a value once it is written out, so that a part counts as often as it occurs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub bytes: usize,
    pub depth: usize,
}

impl Size {
    fn include(&mut self, item: Self) {
        self.bytes += ITEM_BYTES + item.bytes;
        self.depth = self.depth.max(item.depth + 1);
    }

    fn check(self) -> Result<Self, Error> {
        if self.bytes <= MAX_BYTES && self.depth <= MAX_DEPTH { Ok(self) } else { Err(ErrorKind::OutOfFuel.into()) }
    }
}

/// A list or an object that remembers its size, so that building on it need not walk it again.
#[derive(Debug)]
struct Measured {
    items: DynObject,
    size: Size,
    /// A pair from `groupby`, whose items also have names.
    is_group: bool,
}

impl Measured {
    fn wrap(plain: Value, size: Size, is_group: bool) -> Value {
        match plain.as_object() {
            Some(items) => Value::from_object(Self { items: items.clone(), size, is_group }),
            None => plain,
        }
    }
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.items.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str() {
            Some("grouper") if self.is_group => self.items.get_value(&0.into()),
            Some("list") if self.is_group => self.items.get_value(&1.into()),
            _ => self.items.get_value(key),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.items.enumerate()
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.items.enumerator_len()
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.items.render(formatter)
    }
}

/// The size of text, of a scalar or of a [`Measured`].
fn known_size(value: &Value) -> Size {
    match value.downcast_object_ref::<Measured>() {
        Some(measured) => measured.size,
        None => Size { bytes: value.as_str().map_or(0, str::len), depth: 0 },
    }
}

pub fn from_json(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Array(items) => from_json_list(items.iter()),
        serde_json::Value::Object(fields) => {
            let pairs: Vec<_> =
                fields.iter().map(|(key, value)| (Value::from(key.as_str()), from_json(value))).collect();
            let size = total_size(pairs.iter().flat_map(|(key, value)| [key, value]));
            Measured::wrap(Value::from_pairs(pairs), size, false)
        }
        scalar => Serde(scalar).into(),
    }
}

pub fn from_json_list<'a>(items: impl Iterator<Item = &'a serde_json::Value>) -> Value {
    let items: Vec<Value> = items.map(from_json).collect();
    let size = total_size(items.iter());
    Measured::wrap(items.into(), size, false)
}

fn total_size<'a>(items: impl Iterator<Item = &'a Value>) -> Size {
    let mut size = Size::default();
    items.for_each(|item| size.include(known_size(item)));
    size
}

/// MiniJinja does not export the types of these objects.
pub fn is_of_type(value: &Value, name: &str) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with(name))
}

/// Only these two change after they are made.
fn is_mutable(value: &Value) -> bool {
    is_of_type(value, "::Namespace") || is_of_type(value, "::Loop")
}

/// An error if `value` is past the limits.
pub fn of(state: &State, value: &Value) -> Result<Size, Error> {
    Ok(measure(state, value)?.1)
}

/// An equal value that is within the limits, and that has no lazy view of another in it.
pub fn bounded(state: &State, value: &Value) -> Result<Value, Error> {
    Ok(measure(state, value)?.0)
}

/// Refuses to store what could later grow past its container's size, or come to hold that container.
pub fn check_storable(value: &Value) -> Result<(), Error> {
    if is_mutable(value) {
        return Err(failure("a namespace or a loop cannot be stored in a list, an object or a namespace"));
    }
    Ok(())
}

fn measure(state: &State, value: &Value) -> Result<(Value, Size), Error> {
    let holds_values = |object: &&DynObject| {
        !object.is::<Measured>() && object.repr() != ObjectRepr::Plain && !is_of_type(value, "::Macro")
    };
    let Some(object) = value.as_object().filter(holds_values) else {
        return Ok((value.clone(), known_size(value).check()?));
    };
    let mut size = Size::default();
    let mut include = |item: &Value| {
        check_storable(item)?;
        let (item, item_size) = measure(state, item)?;
        size.include(item_size);
        size.check().map(|_| (item, item_size))
    };
    let plain = if object.repr() == ObjectRepr::Map {
        let pair = |(key, item)| {
            let (key, key_size) = include(&key)?;
            // A key is hashed whole.
            charge(state, 2 * ITEM_BYTES + key_size.bytes)?;
            Ok((key, include(&item)?.0))
        };
        Value::from_pairs(object.try_iter_pairs().into_iter().flatten().map(pair).collect::<Result<Vec<_>, Error>>()?)
    } else {
        let items =
            value.try_iter()?.checked().map(|item| Ok(include(&item?)?.0)).collect::<Result<Vec<_>, Error>>()?;
        charge(state, items.len() * ITEM_BYTES)?;
        if value.is_tuple() { Tuple::from(items).into() } else { items.into() }
    };
    // MiniJinja tells the first two kinds by their types, so they stay unwrapped.
    if is_mutable(value) {
        Ok((value.clone(), size))
    } else if value.is_tuple() {
        Ok((plain, size))
    } else {
        Ok((Measured::wrap(plain, size, is_of_type(value, "::GroupTuple")), size))
    }
}

/// Pays for reading or writing this many bytes.
pub fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel((bytes / BYTES_PER_FUEL) as u64)
}

//! The values of keys: their types on disk, and their conversion to Rust's.

use std::collections::HashMap;

use derive_more::From;

use crate::Result;
use crate::error::error;

pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;
const BOOL: u32 = 7;

macro_rules! values {
    ($($name:ident($type:ty) = $id:literal,)+) => {
        /// A key's value. The items of an array share one type, which is not an array.
        #[derive(Debug, Clone, PartialEq, From)]
        pub enum Value {
            $(#[from] $name($type),)+
            #[from]
            Bool(bool),
            #[from(String, &str)]
            String(String),
            Array(Vec<Value>),
        }

        impl Value {
            /// Reads a number or a flag of the type `id` from the bytes that `fill` supplies.
            pub(super) fn read_scalar(id: u32, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
                match id {
                    $($id => {
                        let mut bytes = [0; size_of::<$type>()];
                        fill(&mut bytes)?;
                        Ok(Self::$name(<$type>::from_le_bytes(bytes)))
                    })+
                    BOOL => Ok(Self::Bool(Self::read_scalar(0, fill)? != Self::U8(0))),
                    _ => Err(error!(File, "the value type {id} is unknown; the file is damaged")),
                }
            }

            /// A list of more than `most_items` is null.
            pub fn to_json(&self, most_items: usize) -> serde_json::Value {
                match self {
                    $(Self::$name(number) => number.to_string().parse().unwrap_or_default(),)+
                    Self::Bool(flag) => (*flag).into(),
                    Self::String(text) => text.as_str().into(),
                    Self::Array(items) if items.len() > most_items => serde_json::Value::Null,
                    Self::Array(items) => items.iter().map(|item| item.to_json(most_items)).collect(),
                }
            }

            pub(super) fn type_id(&self) -> u32 {
                match self {
                    $(Self::$name(_) => $id,)+
                    Self::Bool(_) => BOOL,
                    Self::String(_) => STRING,
                    Self::Array(_) => ARRAY,
                }
            }

            /// Appends the value as it is stored after its type.
            pub(super) fn write(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$name(number) => out.extend(number.to_le_bytes()),)+
                    Self::Bool(flag) => out.push(u8::from(*flag)),
                    Self::String(text) => write_string(text, out),
                    Self::Array(items) => {
                        out.extend(items.first().map_or(STRING, Self::type_id).to_le_bytes());
                        out.extend((items.len() as u64).to_le_bytes());
                        items.iter().for_each(|item| item.write(out));
                    }
                }
            }
        }
    };
}

values! {
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12,
}

pub(super) fn write_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Value {
    pub(super) fn is_off(&self) -> bool {
        match self {
            Self::Bool(flag) => !flag,
            Self::String(text) => text.is_empty(),
            Self::Array(items) => items.iter().all(Self::is_off),
            number => f32::from_value(number) == Some(0.0),
        }
    }

    /// The RAM that it takes. An allocator hands out steps of 32 bytes or less.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::String(text) => (text.len() + size_of::<usize>()).next_multiple_of(32),
                Self::Array(items) => items.iter().map(Self::bytes).sum(),
                _ => 0,
            }
    }

    fn integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(number) => number.into(),
            Self::I8(number) => number.into(),
            Self::U16(number) => number.into(),
            Self::I16(number) => number.into(),
            Self::U32(number) => number.into(),
            Self::I32(number) => number.into(),
            Self::U64(number) => number.into(),
            Self::I64(number) => number.into(),
            _ => return None,
        })
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }
}

/// A type that a key can be read as.
pub trait FromValue: Sized {
    /// Completes "the key must be".
    fn expected() -> String;
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty: $expected:literal, |$value:ident| $convert:expr;)+) => {
        $(impl FromValue for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_value($value: &Value) -> Option<Self> {
                $convert
            }
        })+
    };
}

from_value! {
    u32: "a whole number from 0 to 4294967295", |value| value.integer()?.try_into().ok();
    u64: "a whole number from 0 up", |value| value.integer()?.try_into().ok();
    usize: "a whole number from 0 up", |value| value.integer()?.try_into().ok();
    f32: "a finite number", |value| match *value {
        Value::F32(number) => Some(number),
        Value::F64(number) => Some(number as f32),
        _ => value.integer().map(|number| number as f32),
    }
    .filter(|number| number.is_finite());
    bool: "true or false", |value| if let Value::Bool(flag) = value { Some(*flag) } else { None };
    String: "text", |value| if let Value::String(text) = value { Some(text.clone()) } else { None };
}

impl<T: FromValue> FromValue for Vec<T> {
    fn expected() -> String {
        format!("a list with each item {}", T::expected())
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Array(items) = value else { return None };
        items.iter().map(T::from_value).collect()
    }
}

pub(super) fn lookup<T: FromValue>(keys: &HashMap<String, Value>, key: &str) -> Result<Option<T>> {
    let convert = |value| T::from_value(value).ok_or_else(|| error!(File, "the key {key} must be {}", T::expected()));
    keys.get(key).map(convert).transpose()
}

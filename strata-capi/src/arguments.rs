//! Checks what comes from C. Each function takes the argument's name, for its error.

use std::ffi::{CStr, c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::path::Path;

use strata_core::protocol::parse_json;
use strata_core::{Error, ErrorKind, Result};

use crate::os;

/// Both are far above any context. A count that was negative before its cast is far above them.
const MAX_TEXT_BYTES: usize = 64 << 20;
const MAX_ITEMS: usize = 1 << 26;

pub fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message.to_string())
}

pub fn given<T>(name: &str, argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| invalid(format_args!("the argument `{name}` is null")))
}

/// Writes an output that the caller may decline.
pub fn offer<T>(place: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

/// A string that C has passed. Only C makes these, so each is null or ends in NUL for as long as the call lasts.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: see the type.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    pub fn path(&self) -> Result<Option<&Path>> {
        let not_text = |cause| invalid(format_args!("the argument `path` is not UTF-8: {cause}"));
        self.bytes().map(os::path).transpose().map_err(not_text)
    }

    pub fn optional(&self, name: &str) -> Result<Option<&str>> {
        let check = |bytes| match <[u8]>::len(bytes) {
            ..=MAX_TEXT_BYTES => str::from_utf8(bytes)
                .map_err(|cause| invalid(format_args!("the argument `{name}` is not UTF-8: {cause}"))),
            _ => Err(invalid(format_args!("the argument `{name}` is longer than the limit of {MAX_TEXT_BYTES} bytes"))),
        };
        self.bytes().map(check).transpose()
    }

    pub fn owned(&self, name: &str) -> Result<Option<String>> {
        Ok(self.optional(name)?.map(String::from))
    }

    pub fn required(&self, name: &str) -> Result<&str> {
        given(name, self.optional(name)?)
    }

    pub fn json(&self, name: &str) -> Result<Option<serde_json::Value>> {
        self.optional(name)?.map(|text| parse_json(&format!("the argument `{name}`"), text.as_bytes())).transpose()
    }
}

/// # Safety
/// `tokens` is null, or points to `count` ids that stay unchanged for `'a`.
pub unsafe fn token_list<'a>(tokens: *const u32, count: usize) -> Result<&'a [u32]> {
    // SAFETY: the caller's promise.
    unsafe { list("tokens", tokens, count) }
}

/// # Safety
/// As for [`token_list`], and each item is a valid [`Text`].
pub unsafe fn text_list<'a>(texts: *const *const c_char, count: usize) -> Result<&'a [Text]> {
    // SAFETY: the caller's promise, and a `Text` is laid out as its pointer.
    unsafe { list("texts", texts.cast(), count) }
}

/// # Safety
/// `items` is null, or points to `count` items that stay unchanged for `'a`.
pub unsafe fn list<'a, T>(name: &str, items: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        1..=MAX_ITEMS => {
            given(name, (!items.is_null()).then_some(()))?;
            // SAFETY: the caller's promise, and the pointer is not null.
            Ok(unsafe { std::slice::from_raw_parts(items, count) })
        }
        _ => Err(invalid(format_args!("{count} {name} are more than the limit of {MAX_ITEMS}"))),
    }
}

/// The pointer that a host wants back in its callback.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct UserData(*mut c_void);

impl UserData {
    pub(crate) const NONE: Self = Self(std::ptr::null_mut());
}

// SAFETY: it is never dereferenced here, and the header says on which threads each callback runs.
unsafe impl Send for UserData {}
// SAFETY: as above.
unsafe impl Sync for UserData {}

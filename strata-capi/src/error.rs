//! Statuses and error objects, and the wrapper that turns any failure or panic into them.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use strata_core::{Error, ErrorKind, Result};

use crate::arguments::given;
use crate::results::with_nul;

/// How a call went.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum strata_status {
    StrataOk = 0,
    /// No event came in time. This is no failure, and makes no strata_error.
    StrataTimeout = 1,
    /// An argument or a request is null, malformed or past a limit.
    StrataInvalidArgument = 2,
    /// A setting is wrong, or demands something that this machine lacks.
    StrataBadConfig = 3,
    /// A file is missing, unreadable, damaged or of a kind that Strata does not support.
    StrataBadFile = 4,
    /// The prompt does not fit in the context.
    StrataContextFull = 5,
    /// RAM or VRAM ran out.
    StrataOutOfMemory = 6,
    /// The GPU or its driver failed. Free the engine; a new one may work.
    StrataDeviceFailed = 7,
    /// The model computed a value that is not finite, or failed the self-check.
    StrataNumericFault = 8,
    /// Other requests fill the queue, or the RAM that the setting "request_memory_mib" allows them.
    StrataBusy = 9,
    /// The progress callback cancelled the load.
    StrataCancelled = 10,
    /// A bug in Strata, or a failure of the operating system.
    StrataInternalError = 11,
}

/// A failure, with a message for people.
pub struct strata_error {
    status: strata_status,
    message: Vec<u8>,
}

/// The last argument of a call that can fail.
pub type ErrorOut<'a> = Option<&'a mut MaybeUninit<Box<strata_error>>>;

impl From<Error> for strata_error {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidInput => strata_status::StrataInvalidArgument,
            ErrorKind::Config => strata_status::StrataBadConfig,
            ErrorKind::File => strata_status::StrataBadFile,
            ErrorKind::ContextFull => strata_status::StrataContextFull,
            ErrorKind::OutOfMemory => strata_status::StrataOutOfMemory,
            ErrorKind::Device => strata_status::StrataDeviceFailed,
            ErrorKind::Numeric => strata_status::StrataNumericFault,
            ErrorKind::Busy => strata_status::StrataBusy,
            ErrorKind::Cancelled => strata_status::StrataCancelled,
            _ => strata_status::StrataInternalError,
        };
        Self { status, message: with_nul(&error.to_string()) }
    }
}

/// Runs the body of an export.
pub fn call(error: ErrorOut, body: impl FnOnce() -> Result<()>) -> strata_status {
    // Even a caught panic would print. The library has its own copy of Rust's runtime, so no host's hook is replaced.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| panic::set_hook(Box::new(|_| {})));

    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(ErrorKind::Internal, format!("a bug in Strata: {}", message.unwrap_or("a panic"))))
    });
    let Err(failure) = outcome else { return strata_status::StrataOk };
    let failure = strata_error::from(failure);
    let status = failure.status;
    if let Some(place) = error {
        place.write(Box::new(failure));
    }
    status
}

/// Runs the body of an export that makes an output. The place with this name is checked first.
pub fn make<T>(
    name: &str,
    place: Option<&mut MaybeUninit<T>>,
    error: ErrorOut,
    body: impl FnOnce() -> Result<T>,
) -> strata_status {
    call(error, || {
        given(name, place)?.write(body()?);
        Ok(())
    })
}

/// The status that the failed call returned; STRATA_OK for null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_error_status(error: Option<&strata_error>) -> strata_status {
    error.map_or(strata_status::StrataOk, |error| error.status)
}

/// Names the file, key or value at fault and the cause; "" for null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_error_message(error: Option<&strata_error>) -> *const c_char {
    error.map_or(c"".as_ptr(), |error| error.message.as_ptr().cast())
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_error_free(error: Option<Box<strata_error>>) {
    drop(error);
}

/// Runs the body of an export that has no status to return.
pub fn quietly(body: impl FnOnce()) {
    call(None, || {
        body();
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let mut place = MaybeUninit::uninit();
        let status = call(Some(&mut place), || panic!("row {} is missing", std::hint::black_box(7)));
        drop(panic::take_hook());
        assert_eq!(status, strata_status::StrataInternalError);
        // SAFETY: a failure stores an error.
        assert_eq!(unsafe { place.assume_init() }.message, b"a bug in Strata: row 7 is missing\0");
    }
}

//! Strata's C library: one module for each C object. The doc comments are the text of `include/strata.h`.
//!
//! The header's opening states the one contract that every unsafe function here relies on: a pointer is null, or
//! valid for its type and for any count that goes with it, and no handle is used after it is freed. Handles arrive as
//! `Option<&T>` and `Option<Box<T>>`, and places for outputs as `Option<&mut MaybeUninit<T>>`: each has the layout of a
//! pointer that may be null.

// The names are C's, and the one safety contract is stated above.
#![allow(non_camel_case_types, clippy::enum_variant_names, clippy::missing_safety_doc)]

mod arguments;
mod os;

// The header follows this order.

mod error;

mod results;

mod config;

mod plan;

mod engine;

mod request;

mod stream;

mod event;

mod tokens;

mod model;

mod embeddings;

mod saved;

/// The version of this header.
pub const STRATA_VERSION_MAJOR: u32 = 0;
pub const STRATA_VERSION_MINOR: u32 = 1;
pub const STRATA_VERSION_PATCH: u32 = 0;
/// The same as one number that rises with each release.
pub const STRATA_VERSION: u32 = STRATA_VERSION_MAJOR * 1000000 + STRATA_VERSION_MINOR * 1000 + STRATA_VERSION_PATCH;

/// The STRATA_VERSION of the library that is running. It must not be below that of the header.
#[unsafe(no_mangle)]
pub extern "C" fn strata_version() -> u32 {
    STRATA_VERSION
}

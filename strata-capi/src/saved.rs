//! Conversations on disk.

use std::mem::MaybeUninit;

use crate::arguments::{Text, given, offer};
use crate::engine::strata_engine;
use crate::error::{ErrorOut, call, strata_status};
use crate::request::strata_request;

/// Writes the state after a request's prompt to a file that only its owner can read. What is not cached is prefilled
/// first. The file appears whole or not at all. `token_count` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_save_conversation(
    engine: Option<&strata_engine>,
    request: Option<&strata_request>,
    path: Text,
    token_count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    call(error, || {
        let request = given("request", request)?.finished()?;
        let saved = given("engine", engine)?.0.save_conversation(&request, given("path", path.path()?)?);
        saved.map(|tokens| offer(token_count, tokens))
    })
}

/// Puts such a file back into the prefix cache, for requests of the scope and the salt that it was saved from.
/// If another build, backend or KV format saved it, its state is computed again from its tokens. One that is damaged or
/// from another model is STRATA_BAD_FILE, and the engine goes on. `token_count` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_restore_conversation(
    engine: Option<&strata_engine>,
    path: Text,
    token_count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    call(error, || {
        let restored = given("engine", engine)?.0.restore_conversation(given("path", path.path()?)?);
        restored.map(|tokens| offer(token_count, tokens))
    })
}

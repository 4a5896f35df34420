//! Tells a problem with the user's input, files or machine (exit status 2) from any other failure (1).

use std::io::{self, ErrorKind};

/// A problem that the user can mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// A name that fits several things.
#[derive(Debug, thiserror::Error)]
#[error("{title}; name one of these:\n  {}", choices.join("\n  "))]
pub struct Ambiguous {
    pub title: String,
    /// The whole name of each.
    pub choices: Vec<String>,
}

/// `refusal!("...")` makes a [`Refusal`]. By convention a last line that starts with `hint:` gives the next step.
macro_rules! refusal {
    ($($message:tt)+) => {
        anyhow::Error::new($crate::error::Refusal(format!($($message)+)))
    };
}

/// `require!(condition, "...")` returns that refusal unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        anyhow::ensure!($condition, $crate::error::Refusal(format!($($message)+)))
    };
}

pub(crate) use {refusal, require};

pub fn exit_status(error: &anyhow::Error) -> u8 {
    use ErrorKind::*;
    let is_users = |cause: &(dyn std::error::Error + 'static)| {
        cause.is::<Refusal>()
            || cause.is::<Ambiguous>()
            || cause.downcast_ref::<strata_core::Error>().is_some_and(|error| error.kind().is_user_error())
            || cause.downcast_ref::<io::Error>().is_some_and(|error| {
                matches!(error.kind(), NotFound | PermissionDenied | NotADirectory | IsADirectory | AlreadyExists)
                    || matches!(error.kind(), ReadOnlyFilesystem | StorageFull | QuotaExceeded | FileTooLarge)
                    || error.kind() == InvalidFilename
            })
    };
    if error.chain().any(is_users) { 2 } else { 1 }
}

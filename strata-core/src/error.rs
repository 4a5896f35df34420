//! The one error type: a kind for programs and a message for people.

use std::fmt::Display;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, coarsely enough to act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A request or an argument is malformed or past a limit.
    InvalidInput,
    /// A setting or the run config is wrong, or demands something that this machine lacks.
    Config,
    /// A file is missing, unreadable, damaged or of a kind that Strata does not support.
    File,
    /// The prompt does not fit in the context.
    ContextFull,
    /// RAM or VRAM ran out.
    OutOfMemory,
    /// The GPU or its driver failed.
    Device,
    /// The model produced a value that is not finite.
    Numeric,
    /// The request queue is full.
    Busy,
    /// The caller cancelled the work.
    Cancelled,
    /// A bug in Strata, or a failure of the operating system.
    Internal,
}

impl ErrorKind {
    /// Whether the cause lies in the user's input, files or settings. Commands exit with 2 for these.
    pub fn is_user_error(self) -> bool {
        matches!(self, Self::InvalidInput | Self::Config | Self::File | Self::ContextFull)
    }
}

/// A failure, with a message that names the file, key or value at fault and the cause.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    pub(crate) detail: Option<Detail>,
}

/// What the wire formats say of an error in words and codes of their own.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Detail {
    /// A request needs at least `tokens`, which is more than the context.
    Overflow { tokens: usize, context: usize },
    /// A request goes on from a response that is not stored.
    UnknownResponse,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), detail: None }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts the subject, such as a path or a key, in front of the message.
    pub(crate) fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub(crate) fn with(self, detail: Detail) -> Self {
        Self { detail: Some(detail), ..self }
    }
}

/// `error!(File, "tensor {name} is missing")` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// `ensure!(condition, File, "...")` returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};

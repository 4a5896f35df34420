//! Messages for whoever hosts an engine. The library itself never prints.

use std::fmt::{self, Display};
use std::sync::Arc;

/// How much a message matters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Level {
    /// Detail for finding faults.
    Debug,
    /// What the engine chose, and diagnostics that a setting asked for.
    Info,
    /// Something that the user can act on.
    Warning,
}

type Sink = dyn Fn(Level, &str) + Send + Sync;

/// Where one engine's messages go. The default drops them.
#[derive(Clone, Default)]
pub struct Log(Option<Arc<Sink>>);

impl Log {
    /// Sends each message to `sink`, which any of the engine's threads may call.
    pub fn new(sink: impl Fn(Level, &str) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(sink)))
    }

    pub(crate) fn debug(&self, message: impl Display) {
        self.write(Level::Debug, message);
    }

    pub(crate) fn info(&self, message: impl Display) {
        self.write(Level::Info, message);
    }

    pub(crate) fn warn(&self, message: impl Display) {
        self.write(Level::Warning, message);
    }

    fn write(&self, level: Level, message: impl Display) {
        if let Some(sink) = &self.0 {
            sink(level, &message.to_string());
        }
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Log")
    }
}

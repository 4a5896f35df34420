//! The GGUF container.

mod rows;

pub use rows::{Rows, Shard};

//! Strata runs large mixture-of-experts models on one GPU plus RAM.

mod backend;

mod config;
pub use config::{Config, Effect, Setting, Source};

mod convert;
pub use convert::{Precision, Survey, convert};

mod cpu;

mod decode;

mod engine;
pub use engine::{
    Device, Done, Engine, Event, FinishReason, Input, Plan, Request, Response, ScoreOptions, Scores, Statistics,
    Stream, Timings, Token, Usage, self_check,
};

mod error;
pub use error::{Error, ErrorKind, Result};

mod experts;

mod gguf;

mod gpu;
pub use gpu::{GemmCase, GemmTable, GemmTuning};

mod log;
pub use log::{Level, Log};

mod model;

mod os;

mod prompt;

mod quant;

#[cfg(test)]
mod testing;

mod text;
pub use text::{Constraint, Prompt, Tokenizer, ToolCall, ToolChoice};

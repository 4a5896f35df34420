//! Strata runs large mixture-of-experts models on one GPU plus RAM. [`Engine`] is the place to start.

#![warn(missing_docs)]

mod backend;
pub use backend::{ExpertUse, MemoryUse, Tier};

mod chat;
pub use chat::{ContentPart, Conversation, Message, NextTurn, Role, Tool, ToolCall, ToolChoice};

mod config;
pub use config::{Architecture, Config, Effect, Setting, Source};

mod convert;
pub use convert::{Precision, Survey, check_checkpoint, checkpoint_files, convert, convert_encoder};

mod cpu;

mod decode;

mod engine;
pub use engine::{Activity, Capabilities, EmbedOptions, Embeddings, ModelInfo};
pub use engine::{
    Device, Done, Engine, Event, FinishReason, Input, Plan, Request, ScoreOptions, Scores, Statistics, Stream, Timings,
    Token, Usage, self_check,
};
pub use engine::{Estimate, Hardware, Offload};

mod error;
pub use error::{Error, ErrorKind, Result};

mod experts;

pub mod files;

mod gguf;

mod gpu;
pub use gpu::driver::Stamp;
pub use gpu::{GemmCase, GemmTable, GemmTuning};

mod images;
pub use images::Image;

mod input;

mod log;
pub use log::{Level, Log};

mod model;

mod os;
pub use os::cgroup_memory_limit;

mod pool;

mod prefill;
pub use prefill::Scope;

pub mod protocol;
pub use protocol::{Response, ResponseJson};

mod quant;

mod text;
pub use text::{Constraint, Prompt, Tokenizer};

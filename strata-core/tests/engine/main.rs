//! The engine through its public API. A test of `on_every_backend!` runs as `NAME::cpu` and `NAME::gpu`.

#[macro_use]
mod support;

mod activity;
mod cards;
mod config;
mod drafts;
mod embeddings;
mod faults;
mod files;
mod gguf;
mod images;
mod info;
mod lora;
mod prefixes;
mod real;
mod released;
mod requests;
mod saved;
mod sharing;

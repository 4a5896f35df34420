//! Installs Strata for the machine it runs on.
//!
//! `detect` gathers facts and `plan` decides; `toolchain`, `build` and `models` fill caches; `tune` proves and tunes;
//! `install` runs them in order and publishes the result. Each imports only those named before it, but for the
//! catalogue of models, which `plan` reads. `os` holds what is particular to Linux or Windows.
//! The library serves the command and the tests, and is no API.

mod arch;
mod build;
pub mod cli;
mod detect;
mod environment;
mod error;
mod files;
mod install;
mod models;
mod network;
mod os;
mod plan;
mod platform;
mod process;
mod progress;
mod prompt;
mod run_config;
mod toolchain;
mod tree;
mod tune;

pub use build::library::lay_out_library;

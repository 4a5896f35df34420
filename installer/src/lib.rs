//! Installs Strata for the machine it runs on.

mod build;
pub mod cli;
mod error;
mod files;
mod models;
mod network;
mod process;
mod progress;

pub use build::library::lay_out_library;

/// The one system that Strata runs on.
const TARGET: &str = "x86_64-unknown-linux-gnu";

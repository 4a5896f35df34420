//! Builds the engine and its kernels.

pub mod library;

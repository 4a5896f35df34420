//! Finds, fetches and converts models.

pub mod checkpoint;
pub mod hub;

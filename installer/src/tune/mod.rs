//! Proves an install's arithmetic, and tunes its speed.

pub mod calibrate;
pub mod check;
pub mod gemm;

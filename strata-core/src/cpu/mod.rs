//! The CPU: SIMD kernels, the experts that a GPU misses, and a whole backend. See `docs/cpu.md`.

mod activations;
mod backend;
#[cfg(test)]
mod benchmark;
mod codebook;
mod compute;
mod experts;
mod lanes;
mod matmul;
mod unpack;
mod vector;

pub use backend::CpuLoader;
pub use compute::Compute;

//! Block formats of weights, in plain scalar code that every kernel is checked against. See `docs/formats.md`.

pub mod arithmetic;
mod decode;
mod format;
pub mod grids;
mod packed;
mod random;
#[cfg(test)]
pub mod testing;

pub use decode::decode;
pub use format::Format;
pub use packed::{TILE, can_rescale, pack, packed_block_bytes, packed_bytes, packed_format, rescale};
pub use random::{random_blocks, random_values};
#[cfg(test)]
pub use testing::{reference_expert, reference_expert_by, reference_matmul, reference_matmul_by};

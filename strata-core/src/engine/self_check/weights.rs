//! Made-up weights, in a file that exists only in memory. The same calls give the same weights.

use std::io::{self, Write};
use std::sync::Arc;

use super::operation::format;
use crate::backend::Matrix;
use crate::error::error;
use crate::gguf::{Rows, Shard};
use crate::os::{At, memory_file};
use crate::quant::{Format, random_blocks, random_values};
use crate::{Error, Result};

/// A large matrix repeats after this many blocks. It is a prime, so that its rows still differ.
const PERIOD: usize = 4099;
/// About the RMS of a random matrix's weights.
pub const WEIGHT_RMS: f32 = 0.08;

pub struct WeightFile {
    shard: Arc<Shard>,
    length: u64,
    seed: u64,
}

impl WeightFile {
    pub fn new() -> Result<Self> {
        let file = memory_file().map_err(failed)?;
        Ok(Self { shard: Arc::new(Shard { path: "the self-check's weights".into(), file }), length: 0, seed: 0 })
    }

    /// Values within `spread` of `middle`.
    pub fn values(&mut self, count: usize, middle: f32, spread: f32) -> Vec<f32> {
        self.seed += 1;
        random_values(count, self.seed).into_iter().map(|value| middle + spread * value).collect()
    }

    pub fn random(&mut self, blank @ Matrix { rows, columns, .. }: Matrix) -> Result<Rows> {
        self.seed += 1;
        let format = format(blank);
        let blocks = random_blocks(format, (rows * columns).min(PERIOD * format.block_values()), self.seed);
        self.append(format, rows, columns, &blocks)
    }

    /// A matrix of these blocks, repeated as often as it takes.
    pub fn append(&mut self, format: Format, count: usize, columns: usize, blocks: &[u8]) -> Result<Rows> {
        let bytes = format.bytes(count * columns);
        let mut end = At(&self.shard.file, self.length);
        for first in (0..bytes).step_by(blocks.len()) {
            end.write_all(&blocks[..blocks.len().min(bytes - first)]).map_err(failed)?;
        }
        let offset = self.length;
        self.length += bytes as u64;
        Ok(Rows::new(self.shard.clone(), "of the self-check", offset, format, count, columns))
    }
}

fn failed(cause: io::Error) -> Error {
    error!(Internal, "the self-check cannot use a file in memory: {cause}")
}

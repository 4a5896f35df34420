//! A model's weights in RAM: an arena of packed matrices, and the small vectors.

use crate::Result;
use crate::backend::{Matrix, Progress, Vector, packed_size};
use crate::cpu::matmul::Packed;
use crate::experts::{RamTier, read_packed};
use crate::gguf::Rows;
use crate::os::Pages;
use crate::pool::{CACHE_LINE, Pool};
use crate::quant::Format;

pub struct Weights {
    vectors: Vec<Vec<f32>>,
    /// Each with its offset in `dense`.
    matrices: Vec<(Format, usize)>,
    dense: Pages<u8>,
}

impl Weights {
    /// What these matrices and vectors take once loaded.
    pub fn bytes(matrices: &[Rows], vectors: &[Vec<f32>]) -> usize {
        matrices.iter().map(padded_size).chain(vectors.iter().map(|values| size_of_val(&values[..]))).sum()
    }

    pub fn dense_bytes(&self) -> usize {
        self.dense.len()
    }

    /// Reads the matrices, and the experts that the RAM tiers have a place for.
    pub fn load(
        sources: &[Rows],
        vectors: Vec<Vec<f32>>,
        ram: &mut [RamTier],
        pool: &mut Pool,
        progress: Progress,
    ) -> Result<Self> {
        let mut dense = Pages::new(Self::bytes(sources, &[]))?;
        let mut matrices = Vec::new();
        let mut reads = Vec::new();
        let mut offset = 0;
        let mut rest = &mut dense[..];
        for source in sources {
            matrices.push((source.format, offset));
            offset += padded_size(source);
            reads.push((source.clone(), rest.split_off_mut(..padded_size(source)).expect("the arena holds them all")));
        }
        reads.extend(ram.iter_mut().flat_map(RamTier::matrices_to_load));
        let total = reads.iter().map(|(source, _)| source.bytes() as u64).sum();
        let mut done = 0;
        read_packed(pool, reads, |bytes| {
            done += bytes;
            progress(done, total)
        })?;
        Ok(Self { vectors, matrices, dense })
    }

    pub fn vector(&self, vector: Vector) -> &[f32] {
        &self.vectors[vector.id]
    }

    pub fn matrix(&self, matrix: Matrix) -> Packed<'_> {
        let (format, offset) = self.matrices[matrix.id];
        Packed::new(format, matrix.rows, matrix.columns, &self.dense[offset..])
    }
}

fn padded_size(source: &Rows) -> usize {
    packed_size(source).next_multiple_of(CACHE_LINE)
}

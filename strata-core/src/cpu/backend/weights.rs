//! A model's weights in RAM: one arena of packed matrices and experts, and the small vectors.

use crate::Result;
use crate::backend::{ExpertRows, Experts, Matrix, Progress, Vector};
use crate::cpu::product::{CACHE_LINE, Packed};
use crate::cpu::{ExpertLayout, Pool, packed_size};
use crate::gguf::Rows;
use crate::os::Pages;

#[derive(Default)]
pub struct Weights {
    vectors: Vec<Vec<f32>>,
    /// Each with its offset in `dense`.
    matrices: Vec<(Rows, usize)>,
    layers: Vec<ExpertLayer>,
    dense: Pages<u8>,
    dense_bytes: usize,
}

struct ExpertLayer {
    sources: Vec<ExpertRows>,
    used: usize,
    layout: ExpertLayout,
    blobs: Pages<u8>,
}

impl Weights {
    pub fn declare_vector(&mut self, values: Vec<f32>) -> Vector {
        let vector = Vector { id: self.vectors.len(), len: values.len() };
        self.vectors.push(values);
        vector
    }

    pub fn declare_matrix(&mut self, source: Rows) -> Matrix {
        let (matrix, offset) =
            (Matrix { id: self.matrices.len(), rows: source.count, columns: source.columns }, self.dense_bytes);
        self.dense_bytes += padded_size(&source);
        self.matrices.push((source, offset));
        matrix
    }

    pub fn declare_experts(&mut self, sources: Vec<ExpertRows>, used: usize) -> Experts {
        let layout = ExpertLayout::of(&sources[0]);
        let experts = Experts { id: self.layers.len(), count: sources.len(), width: layout.width };
        self.layers.push(ExpertLayer { sources, used, layout, blobs: Pages::default() });
        experts
    }

    fn sources(&self) -> impl Iterator<Item = &Rows> {
        let experts = self.layers.iter().flat_map(|layer| &layer.sources);
        let experts = experts.flat_map(|ExpertRows { gate, up, down }| [gate, up, down]);
        self.matrices.iter().map(|(source, _)| source).chain(experts)
    }

    pub fn any_quantised(&self) -> bool {
        self.sources().any(|source| source.format.is_quantised())
    }

    pub fn bytes(&self) -> usize {
        let vectors: usize = self.vectors.iter().map(|values| size_of_val(&values[..])).sum();
        vectors + self.sources().map(padded_size).sum::<usize>()
    }

    pub fn expert_count(&self) -> usize {
        self.layers.iter().map(|layer| layer.sources.len()).sum()
    }

    /// The most values that a row's experts compute in one layer.
    pub fn routed_values(&self) -> usize {
        self.layers.iter().map(|layer| layer.used * (layer.layout.columns + layer.layout.width)).max().unwrap_or(0)
    }

    pub fn load(&mut self, pool: &mut Pool, progress: Progress) -> Result<()> {
        let (mut done, total) = (0, self.sources().map(|source| source.bytes() as u64).sum());
        self.dense = Pages::new(self.dense_bytes)?;
        for layer in &mut self.layers {
            layer.blobs = Pages::new(layer.sources.len() * layer.layout.bytes)?;
        }
        let mut rest = &mut self.dense[..];
        let matrices = self.matrices.iter().map(|(source, _)| {
            (source.clone(), rest.split_off_mut(..padded_size(source)).expect("the arena holds every matrix"))
        });
        let experts = self.layers.iter_mut().flat_map(|ExpertLayer { sources, layout, blobs, .. }| {
            sources.iter().zip(blobs.chunks_exact_mut(layout.bytes)).flat_map(|(rows, blob)| layout.places(rows, blob))
        });
        pool.load(matrices.chain(experts), |bytes| {
            done += bytes;
            progress(done, total)
        })
    }

    pub fn vector(&self, vector: Vector) -> &[f32] {
        &self.vectors[vector.id]
    }

    pub fn matrix(&self, matrix: Matrix) -> Packed<'_> {
        let (source, offset) = &self.matrices[matrix.id];
        Packed::new(source.format, matrix.rows, matrix.columns, &self.dense[*offset..])
    }

    /// Gate, up and down.
    pub fn expert(&self, experts: Experts, expert: usize) -> [Packed<'_>; 3] {
        let ExpertLayer { layout, blobs, .. } = &self.layers[experts.id];
        layout.matrices(&blobs[expert * layout.bytes..])
    }
}

fn padded_size(source: &Rows) -> usize {
    packed_size(source).next_multiple_of(CACHE_LINE)
}

//! Whether the kernels can run what a model has declared.

use std::collections::HashSet;

use super::args::*;
use super::driver::Device;
use super::matmul::{MixShares, hidden_shared_bytes, mix_up_shared_bytes};
use super::workspace::MIX_PARTIALS;
use crate::Result;
use crate::backend::{AttentionShape, Declared, ExpertLayer, Matrix};
use crate::error::ensure;
use crate::gguf::Rows;

/// The router's keys for eight rows must fit in shared memory.
const MAX_EXPERTS: usize = 1024;

impl AttentionShape {
    /// Whether it takes the `_wide` kernels.
    pub(super) fn is_wide(&self) -> bool {
        self.latent || self.key_width.max(self.value_width) > HEAD_WIDTH
    }
}

impl Declared {
    /// Refuses sizes that are past the kernels' limits, which no published model is.
    pub fn check(&self, device: &Device) -> Result<()> {
        let within = |what: &str, size: usize, step: usize, limit: usize| {
            ensure!(
                size <= limit && size.is_multiple_of(step),
                Config,
                "this model has {size} {what}; the GPU kernels take up to {limit}, in steps of {step}"
            );
            Ok(())
        };
        within("experts", self.most(|layer| layer.sources.len()), 1, MAX_EXPERTS)?;
        within("experts to a token", self.most(|layer| layer.used), 1, MAX_USED)?;
        for shape in self.attention_shapes() {
            within("values in an attention key", shape.key_width, 16, WIDE_HEAD)?;
            within("values in an attention head", shape.value_width, 16, WIDE_HEAD)?;
            within("values in an attention key and its latent", shape.scored_width(), 16, SCORED_WIDTH)?;
            if let Some(indexer) = shape.indexer {
                within("values in an indexer head", indexer.head_width, 4, HEAD_WIDTH)?;
                within("values in its indexer heads", indexer.heads * indexer.head_width, 4, 8 * HEAD_WIDTH)?;
            }
        }
        for shape in self.delta_shapes() {
            within("values in a DeltaNet head", shape.head_width, 8, DELTA_WIDTH)?;
            within("taps in a DeltaNet's convolution", shape.taps, 1, DELTA_TAPS)?;
            within("DeltaNet key heads", shape.key_heads, 1, shape.value_heads)?;
        }
        self.check_matrices(device)
    }

    /// Refuses, by its name, a matrix that the kernels of a window could not multiply in the role that it has.
    fn check_matrices(&self, device: &Device) -> Result<()> {
        let fits = |source: &Rows, shared_bytes: usize, threads: usize| {
            let Rows { name, format, columns, .. } = source;
            let shared_bytes = shared_bytes + Weights::sizes_of(source).transpose_bytes(device, threads);
            ensure!(
                shared_bytes <= device.shared_bytes as usize,
                Config,
                "tensor {name} has rows of {columns} {format:?} values, which need {shared_bytes} bytes of the GPU's \
                 shared memory, and it has {}; use a file in which this tensor is quantised, or set backend to cpu",
                device.shared_bytes
            );
            Ok(())
        };
        let source = |matrix: Matrix| &self.matrices[matrix.id];
        let experts = self.expert_layers.iter().map(ExpertLayer::shape);

        // A mixer's `down` and `inject` are multiplied a stream at a time.
        let sliced = self.mixers.iter().flat_map(|mixer| [Some(mixer.down), mixer.inject]).flatten();
        let sliced: HashSet<_> = sliced.map(|matrix| matrix.id).collect();
        let whole = self.matrices.iter().enumerate().filter(|(id, _)| !sliced.contains(id)).map(|(_, matrix)| matrix);
        for matrix in whole.chain(experts.clone().map(|expert| &expert.down)) {
            fits(matrix, Weights::sizes_of(matrix).shared_bytes(1, 1), PROJECT_THREADS)?;
        }

        let dense = self.ffns.iter().map(|ffn| (source(ffn.gate), source(ffn.up)));
        for (gate, up) in dense.chain(experts.map(|expert| (&expert.gate, &expert.up))) {
            fits(gate, hidden_shared_bytes(&Weights::sizes_of(gate), &Weights::sizes_of(up), 1), EXPERT_THREADS)?;
        }

        for mixer in &self.mixers {
            let sizes = |matrix| Weights::sizes_of(source(matrix));
            let streams = mixer.down.columns / mixer.norm.group;
            fits(source(mixer.up), mix_up_shared_bytes(&sizes(mixer.up), streams, 1), MATMUL_THREADS)?;
            let shares = MixShares::new(sizes(mixer.down), mixer.inject.map(sizes).unwrap_or_default(), streams);
            fits(source(mixer.down), shares.least_shared_bytes(), MATMUL_THREADS)?;
            ensure!(
                streams * shares.partial_floats() <= MIX_PARTIALS,
                Config,
                "tensor {} mixes {streams} streams at a rank of {}, which is too large for the GPU kernels; set \
                 backend to cpu",
                source(mixer.down).name,
                mixer.down.rows
            );
        }
        Ok(())
    }
}

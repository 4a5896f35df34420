//! Makes room in VRAM for a model whose dense weights do not all fit there. No result depends on it.
//!
//! A feed-forward network is a sum over its hidden layer. So slices of that layer can stand as experts that every row
//! uses, and the expert store shares them among VRAM, PCIe and the CPU. If that is not enough, `dense_in_ram` lets
//! other matrices stay in pinned RAM, where the kernels read them.

use std::sync::Arc;

use super::Context;
use super::args::MAX_USED;
use super::plan::{FAST_CHUNK, LEAST_CHUNK, Plan};
use crate::backend::{Declare, Declared, ExpertRows, Ffn, Moe, Router, Scoring, packed_size};
use crate::error::error;
use crate::gguf::{Rows, Shard};
use crate::quant::Format;
use crate::quant::arithmetic::span;
use crate::{Result, os};

/// The hidden values in each slice of a network with this down matrix. A window adds up each slice by itself, also
/// where the network is whole.
pub fn slice_width(format: Format, hidden: usize) -> usize {
    let unit = span(format).max(format.block_values());
    (1..=MAX_USED).rfind(|slices| hidden.is_multiple_of(slices * unit)).map_or(hidden, |slices| hidden / slices)
}

impl Context {
    /// Leaves dense weights out of VRAM, if the model would otherwise be refused.
    pub(super) fn offload_dense_weights(&mut self, vocabulary: usize) -> Result<()> {
        self.declared.check(self.gpu.device())?;
        // An APU's VRAM is the same memory.
        if self.gpu.device().integrated || Plan::missing_bytes(self, vocabulary, LEAST_CHUNK)? == 0 {
            return Ok(());
        }
        if self.declared.expert_layers.is_empty() {
            self.declared.slice_ffns()?;
            // Every row needs every slice, so none may be skipped and there is nothing to learn.
            self.settings.route_resident = 0.0;
            self.settings.route_tail_skip = 0;
            self.settings.expert_profile = None;
            // Each micro-batch would bring all the slices again.
            self.settings.micro_batches.get_or_insert(false);
        }
        if !self.settings.dense_in_ram {
            return Ok(());
        }
        let mut movable = self.declared.movable_matrices(vocabulary).into_iter();
        while let missing @ 1.. = Plan::missing_bytes(self, vocabulary, FAST_CHUNK)? {
            let enough = self.declared.bytes_in_ram() + missing;
            while self.declared.bytes_in_ram() < enough {
                let Some(id) = movable.next() else { return Ok(()) };
                self.declared.in_ram.insert(id);
            }
        }
        Ok(())
    }

    pub(super) fn report_dense_weights(&self) {
        let Self { declared, log, .. } = self;
        if !declared.sliced_ffns.is_empty() {
            log.info("the model does not fit in VRAM, so its feed-forward networks are offloaded like experts");
        }
        if let bytes @ 1.. = declared.bytes_in_ram() {
            log.warn(format_args!(
                "{} MiB of dense weights do not fit in VRAM and cross PCIe for every token, which is slow; to make room, \
                 lower max_context or set kv to int8",
                bytes.div_ceil(1 << 20)
            ));
        }
    }
}

impl Declared {
    /// The network of a draft head comes last and stays whole, as it runs several times for each window.
    pub(super) fn slice_ffns(&mut self) -> Result<()> {
        let widest = self.ffns.iter().map(|ffn| ffn.gate.columns).max().unwrap_or(0);
        let file = os::memory_file()
            .and_then(|file| file.set_len(Format::Q8_0.bytes(MAX_USED * widest) as u64).map(|()| file));
        let file = file.map_err(|cause| error!(Internal, "cannot make a file in memory: {cause}"))?;
        let zeros = Arc::new(Shard { path: "zeros".into(), file });
        for index in 0..self.ffns.len().saturating_sub(self.draft_head.is_some().into()) {
            let ffn = self.ffns[index];
            let moe = self.declare_slices(&ffn, &zeros);
            self.sliced_ffns.push((ffn, moe));
        }
        Ok(())
    }

    fn declare_slices(&mut self, ffn: &Ffn, zeros: &Arc<Shard>) -> Moe {
        let [gate, up, down] = [ffn.gate, ffn.up, ffn.down].map(|matrix| &self.matrices[matrix.id]);
        let width = slice_width(down.format, down.columns);
        let slice = |first| {
            let own = || first..first + width;
            ExpertRows::new(gate.slice(own()), up.slice(own()), down.slice_columns(own()))
        };
        let slices = Vec::from_iter((0..down.columns).step_by(width).map(slice));
        let count = slices.len();
        // With logits of zero, the slices are ranked by their number and each has the weight 2 σ(0).
        let logits =
            self.declare_matrix(Rows::new(zeros.clone(), "of zeros", 0, Format::Q8_0, count, ffn.gate.columns));
        let router =
            Router { scoring: Scoring::Sigmoid, renormalise: false, scale: 2.0, ..Router::top_k(logits, count) };
        Moe { activation: ffn.activation, ..Moe::new(router, self.declare_experts(slices, count, ffn.activation)) }
    }

    /// The ids of those that may stay in RAM, in the order in which they should. The output matrix serves drafts too,
    /// and a small matrix would cost more in latency than it saves.
    fn movable_matrices(&self, vocabulary: usize) -> Vec<usize> {
        let mut ids =
            Vec::from_iter(self.whole_matrices().filter(|(_, source)| source.count != vocabulary).map(|(id, _)| id));
        ids.sort_by_key(|&id| std::cmp::Reverse(packed_size(&self.matrices[id])));
        ids
    }

    pub(super) fn bytes_in_ram(&self) -> usize {
        self.in_ram.iter().map(|&id| packed_size(&self.matrices[id])).sum()
    }

    /// The VRAM in which a chunk gathers the weights of a matmul that lie elsewhere.
    pub(super) fn gathered_bytes(&self) -> usize {
        let sliced = self
            .sliced_ffns
            .iter()
            .map(|(_, moe)| moe.experts.count * self.expert_layers[moe.experts.id].layout().bytes);
        // The other matrices of a projection are together no larger than its first.
        sliced.chain(self.in_ram.iter().map(|&id| 2 * packed_size(&self.matrices[id]))).max().unwrap_or(0)
    }
}

//! One pass in progress, and the operations that treat each row on its own.

use std::cell::{Ref, RefCell, RefMut};
use std::ops::Range;

use super::head::Logits;
use super::memories::Memories;
use super::router::Choices;
use super::rows::{add_bias, row_of};
use super::watch::Watch;
use super::weights::Weights;
use crate::Result;
use crate::backend::*;
use crate::cpu::Compute;
use crate::cpu::compute::TOGETHER;
use crate::cpu::experts::activate;
use crate::cpu::lanes::Simd;
use crate::cpu::vector::update;
use crate::experts::{FileTier, RamTier, Route};
use crate::os::Pages;
use crate::quant::arithmetic::{sigmoid, silu};

/// The activations that a model declared.
pub struct Buffers(Vec<RefCell<Pages<f32>>>);

impl Buffers {
    pub fn new(widths: &[usize], rows: usize) -> Result<Self> {
        widths.iter().map(|width| Pages::new(rows * width).map(RefCell::new)).collect::<Result<_>>().map(Self)
    }

    pub fn rows_mut(&self, buffer: Buffer, rows: Range<usize>) -> RefMut<'_, [f32]> {
        let values = self.0[buffer.id].borrow_mut();
        RefMut::map(values, |values| &mut values[rows.start * buffer.width..rows.end * buffer.width])
    }

    pub fn rows(&self, buffer: Buffer, rows: Range<usize>) -> Ref<'_, [f32]> {
        Ref::map(self.0[buffer.id].borrow(), |values| &values[rows.start * buffer.width..rows.end * buffer.width])
    }
}

/// Where the routed experts lie, and how many (row, expert) pairs they have computed.
pub struct Offload {
    pub ram: Vec<RamTier>,
    pub files: FileTier,
    pub routed: u64,
}

/// Attention for some query heads of some rows, which share a conversation and a key head.
pub struct Task {
    pub kv_head: usize,
    pub rows: Range<usize>,
    pub heads: Range<usize>,
}

/// What operations need while they run. It grows to the largest pass so far.
#[derive(Default)]
pub struct Workspace {
    /// The rows of each conversation in the pass.
    pub runs: Vec<Range<usize>>,
    /// The rows' rotations under `rope`, which the last attention layer of this pass used.
    pub rope: Option<Rope>,
    pub rotations: Vec<[f32; 2]>,
    /// For each row, the blocks that the indexer chose.
    pub chosen_blocks: Pages<u32>,
    pub tasks: Vec<Task>,
    pub choices: Choices,
    pub routes: Vec<Route>,
    pub temporaries: [Pages<f32>; 3],
}

impl Workspace {
    pub fn begin(&mut self, pass: &Pass) {
        self.rope = None;
        self.runs.clear();
        self.runs.extend(pass.run_rows());
    }
}

/// A norm with its weights at hand.
#[derive(Clone, Copy)]
pub struct Normaliser<'a> {
    pub simd: Simd,
    pub norm: Norm,
    pub weight: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

impl Normaliser<'_> {
    pub fn apply(&self, out: &mut [f32], x: &[f32]) {
        let Self { simd, norm: Norm { kind, group, epsilon, .. }, .. } = *self;
        let inverse_rms = |x: &[f32]| (simd.dot(x, x) / group as f32 + epsilon).sqrt().recip();
        for (index, (out, x)) in out.chunks_exact_mut(group).zip(x.chunks_exact(group)).enumerate() {
            let weights = self.weight.map(|weights| row_of(weights, index, group));
            // The usual norm writes its row in one pass.
            if let (NormKind::Rms, Some(weights)) = (kind, weights) {
                let factor = inverse_rms(x);
                update!(simd, _ in out, value in x, weight in weights => value * factor * weight);
                continue;
            }
            let mean = if kind == NormKind::Layer { simd.sum(x) / group as f32 } else { 0.0 };
            update!(simd, _ in out, value in x => value - mean);
            let factor = inverse_rms(out);
            match weights {
                Some(weights) => update!(simd, value in out, weight in weights => value * factor * weight),
                None => simd.scale(out, factor),
            }
        }
        add_bias(simd, out, self.bias);
    }
}

pub struct Runner<'a> {
    pub pass: &'a Pass<'a>,
    pub simd: Simd,
    pub compute: &'a mut Compute,
    pub weights: &'a Weights,
    pub offload: &'a mut Offload,
    pub buffers: &'a Buffers,
    pub memories: &'a mut Memories,
    pub workspace: &'a mut Workspace,
    pub logits: &'a mut Logits,
    pub watch: &'a mut Watch,
}

impl<'a> Runner<'a> {
    pub fn read(&self, buffer: Buffer) -> Ref<'a, [f32]> {
        self.buffers.rows(buffer, 0..self.pass.rows.len())
    }

    pub fn write(&self, buffer: Buffer) -> RefMut<'a, [f32]> {
        self.buffers.rows_mut(buffer, 0..self.pass.rows.len())
    }

    pub fn normaliser(&self, norm: &Norm) -> Normaliser<'a> {
        let [weight, bias] = [norm.weight, norm.bias].map(|vector| Some(self.weights.vector(vector?)));
        Normaliser { simd: self.simd, norm: *norm, weight, bias }
    }

    /// Calls `work(row, values)` for each row of `out`, on all threads.
    fn for_each_row(&mut self, out: Buffer, work: impl Fn(usize, &mut [f32]) + Sync) {
        let mut values = self.write(out);
        self.compute.pool.for_each_chunk(&mut values, out.width, work);
    }

    /// Ends an operation that wrote `out`.
    fn done(&mut self, operation: &'static str, out: Buffer) -> Result<()> {
        self.pass.check_cancelled()?;
        let values = self.read(out);
        self.watch.note(operation, &values);
        Ok(())
    }
}

impl Ops for Runner<'_> {
    fn embed(&mut self, out: Buffer) -> Result<()> {
        let embeddings = self.pass.embeddings;
        let mut values = self.write(out);
        let width = embeddings.floats() / self.pass.rows.len();
        embeddings.write(&mut values[..embeddings.floats()], &mut self.compute.pool)?;
        // From the last stream back, so that a row is not overwritten before it is copied.
        for place in (0..values.len()).step_by(width).rev() {
            let first = place / out.width * width;
            values.copy_within(first..first + width, place);
        }
        drop(values);
        self.done("embed", out)
    }

    fn embed_ngrams(&mut self, out: Buffer) -> Result<()> {
        self.pass.ngrams.write(&mut self.write(out), &mut self.compute.pool)?;
        self.done("embed", out)
    }

    fn gather(&mut self, out: Buffer, from: Buffer) -> Result<()> {
        for (row, out) in self.pass.rows.iter().zip(self.write(out).chunks_exact_mut(out.width)) {
            out.copy_from_slice(&self.buffers.rows(from, row.source..row.source + 1));
        }
        self.done("gather", out)
    }

    fn concatenate(&mut self, out: Buffer, shared: Buffer, streams: Buffer) -> Result<()> {
        let width = shared.width;
        let shared = &*self.read(shared);
        let values = &*self.read(streams);
        self.for_each_row(out, |row, out| {
            for (pair, stream) in out.chunks_exact_mut(2 * width).zip(row_of(values, row, streams.width).chunks(width))
            {
                pair[..width].copy_from_slice(row_of(shared, row, width));
                pair[width..].copy_from_slice(stream);
            }
        });
        self.done("gather", out)
    }

    fn norm(&mut self, out: Buffer, x: Buffer, norm: &Norm) -> Result<()> {
        let norm = self.normaliser(norm);
        let x = &*self.read(x);
        self.for_each_row(out, |row, out| norm.apply(out, row_of(x, row, out.len())));
        self.done("norm", out)
    }

    fn mix(&mut self, x: Buffer, inject: Option<Buffer>, residual: Buffer, mixer: &Mixer) -> Result<()> {
        let simd = self.simd;
        let wide = residual.width;
        let share = x.width as f32 / residual.width as f32;
        let norm = self.normaliser(&mixer.norm);
        let residual = &*self.read(residual);
        let mut out = self.write(x);
        let mut inject = inject.zip(mixer.inject).map(|(out, matrix)| (self.write(out), matrix));
        let [normed, low, gates] = &mut self.workspace.temporaries;
        let (normed, gates) = (normed.scratch(residual.len())?, gates.scratch(residual.len())?);
        let low = low.scratch(self.pass.rows.len() * mixer.down.rows)?;

        self.compute.pool.for_each_chunk(normed, wide, |row, out| norm.apply(out, row_of(residual, row, wide)));
        let factors = inject.as_mut().map(|(out, matrix)| (&mut **out, self.weights.matrix(*matrix)));
        self.compute.project([(&mut *low, self.weights.matrix(mixer.down))].into_iter().chain(factors), normed)?;
        if let Some((mut factors, _)) = inject {
            update!(simd, factor in factors => 2.0 * sigmoid(factor * share));
        }
        update!(simd, value in low => silu(value * share));
        self.compute.project([(&mut *gates, self.weights.matrix(mixer.up))], low)?;
        self.compute.pool.for_each_chunk(&mut out, x.width, |row, out| {
            out.fill(0.0);
            for (gates, values) in
                row_of(gates, row, wide).chunks(x.width).zip(row_of(normed, row, wide).chunks(x.width))
            {
                update!(simd, sum in out, gate in gates, value in values => sum + sigmoid(gate) * value * share);
            }
        });
        drop(out);
        self.done("mix", x)
    }

    fn add(&mut self, residual: Buffer, y: Buffer, scale: Scale) -> Result<()> {
        let simd = self.simd;
        let width = y.width;
        let y = &*self.read(y);
        match scale {
            Scale::Constant(factor) => self.for_each_row(residual, |row, streams| {
                streams.chunks_mut(width).for_each(|stream| simd.add_scaled(stream, row_of(y, row, width), factor));
            }),
            Scale::Sum(factor) => self.for_each_row(residual, |row, streams| {
                for stream in streams.chunks_mut(width) {
                    update!(simd, value in stream, branch in row_of(y, row, width) => (value + branch) * factor);
                }
            }),
            Scale::PerStream(factors) => {
                let count = factors.width;
                let factors = &*self.read(factors);
                self.for_each_row(residual, |row, streams| {
                    for (stream, &factor) in streams.chunks_mut(width).zip(row_of(factors, row, count)) {
                        simd.add_scaled(stream, row_of(y, row, width), factor);
                    }
                });
            }
        }
        self.done("add", residual)
    }

    fn project(&mut self, outputs: &[(Buffer, Linear)], x: Buffer) -> Result<()> {
        let x = self.read(x);
        for outputs in outputs.chunks(TOGETHER) {
            let mut values: [_; TOGETHER] = std::array::from_fn(|n| outputs.get(n).map(|&(out, _)| self.write(out)));
            let matrices = outputs.iter().map(|(_, linear)| self.weights.matrix(linear.matrix));
            self.compute.project(values.iter_mut().flatten().map(|out| &mut **out).zip(matrices), &x)?;
        }
        for &(out, linear) in outputs {
            add_bias(self.simd, &mut self.write(out), linear.bias.map(|bias| self.weights.vector(bias)));
            self.done("project", out)?;
        }
        Ok(())
    }

    fn project_heads(&mut self, out: Buffer, x: Buffer, matrix: Matrix) -> Result<()> {
        let (mut values, inputs) = (self.write(out), self.read(x));
        self.compute.project_heads([(&mut *values, self.weights.matrix(matrix))], &inputs, x.width / matrix.columns)?;
        drop(values);
        self.done("project", out)
    }

    fn activate(&mut self, out: Buffer, gate: Buffer, up: Buffer, first: usize, activation: Activation) -> Result<()> {
        let simd = self.simd;
        let (gates, ups) = (&*self.read(gate), &*self.read(up));
        self.for_each_row(out, |row, out| {
            out.copy_from_slice(row_of(gates, row, gate.width));
            activate(simd, out, &row_of(ups, row, up.width)[first..][..gate.width], activation);
        });
        self.done("activate", out)
    }

    fn delta_net(&mut self, out: Buffer, inputs: &DeltaInputs, layer: &DeltaNet) -> Result<()> {
        self.recur(out, inputs, layer)?;
        self.done("delta net", out)
    }

    fn attention(&mut self, out: Option<Buffer>, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        self.store_and_attend(out, inputs, layer)?;
        self.done("KV cache", inputs.key)?;
        out.map_or(Ok(()), |out| self.done("attention", out))
    }

    fn ngram(&mut self, residual: Buffer, key: Buffer, value: Buffer, layer: &Ngram) -> Result<()> {
        self.add_ngrams(residual, key, value, layer)?;
        self.done("n-grams", residual)
    }

    fn ffn(&mut self, y: Buffer, x: Buffer, ffn: &Ffn) -> Result<()> {
        self.feed_forward(y, x, ffn)?;
        self.done("feed-forward", y)
    }

    fn moe(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()> {
        self.mixture(y, x, moe)?;
        self.done("experts", y)
    }

    fn head(&mut self, x: Buffer, head: &Head) -> Result<()> {
        let x = self.buffers.rows(x, self.pass.outputs.clone());
        self.watch.note("head", self.logits.compute(self.compute, self.weights.matrix(head.matrix), &x, head)?);
        Ok(())
    }
}

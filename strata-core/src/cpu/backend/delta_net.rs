//! The gated DeltaNet recurrence.
//!
//! Tentative rows work on a copy of the matrices and log their updates; a commit replays those that were kept.

use super::convolution::Convolution;
use super::memories::Memories;
use super::ops::Runner;
use super::rows::row_of;
use crate::Result;
use crate::backend::{Buffer, DeltaInputs, DeltaNet, DeltaShape, Gate, MAX_TENTATIVE, Memory, MemoryShape};
use crate::cpu::Compute;
use crate::cpu::lanes::{Simd, with_lanes};
use crate::cpu::vector::update;
use crate::pool::Disjoint;
use crate::quant::arithmetic::{exp, sigmoid, silu};

/// A matrix is stored in bands of this many value indices, which stay in registers as the key index runs.
const BAND: usize = 64;

fn padded_width(shape: &DeltaShape) -> usize {
    shape.head_width.next_multiple_of(BAND)
}

fn matrix_len(shape: &DeltaShape) -> usize {
    shape.head_width * padded_width(shape)
}

pub fn matrices_len(shape: &DeltaShape) -> usize {
    shape.value_heads * matrix_len(shape)
}

pub fn log_len(shape: &DeltaShape) -> usize {
    shape.value_heads * MAX_TENTATIVE * Update::len(shape)
}

/// One row's change to one head: `M = decay M + key errorᵀ`.
struct Update<'a> {
    error: &'a mut [f32],
    key: &'a mut [f32],
    decay: &'a mut f32,
}

impl<'a> Update<'a> {
    fn len(shape: &DeltaShape) -> usize {
        padded_width(shape) + shape.head_width + 1
    }

    fn new(shape: &DeltaShape, values: &'a mut [f32]) -> Self {
        let (error, rest) = values.split_at_mut(padded_width(shape));
        let (key, rest) = rest.split_at_mut(shape.head_width);
        Self { error, key, decay: &mut rest[0] }
    }

    fn apply(&self, simd: Simd, matrix: &mut [f32]) {
        let keys = &*self.key;
        let decay = *self.decay;
        with_lanes!(simd, |_| {
            let bands = matrix.as_chunks_mut::<BAND>().0.chunks_exact_mut(keys.len());
            for (band, &errors) in bands.zip(self.error.as_chunks::<BAND>().0) {
                for (line, &key) in band.iter_mut().zip(keys) {
                    for (value, error) in line.iter_mut().zip(&errors) {
                        *value = key.mul_add(*error, decay * *value);
                    }
                }
            }
        });
    }
}

/// `out = Mᵀ keys`
fn recall(simd: Simd, out: &mut [f32], matrix: &[f32], keys: &[f32]) {
    with_lanes!(simd, |_| {
        let bands = matrix.as_chunks::<BAND>().0.chunks_exact(keys.len());
        for (out, band) in out.as_chunks_mut::<BAND>().0.iter_mut().zip(bands) {
            let mut sums = [0.0; BAND];
            for (line, &key) in band.iter().zip(keys) {
                for (sum, value) in sums.iter_mut().zip(line) {
                    *sum = key.mul_add(*value, *sum);
                }
            }
            *out = sums;
        }
    });
}

/// Sets `out` to `x` scaled to `length`.
fn rescale(simd: Simd, out: &mut [f32], x: &[f32], length: f32) {
    let factor = length / (simd.dot(x, x) + 1e-6).sqrt();
    update!(simd, _ in out, value in x => value * factor);
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { exp(x).ln_1p() }
}

impl Runner<'_> {
    pub(super) fn recur(&mut self, out: Buffer, inputs: &DeltaInputs, layer: &DeltaNet) -> Result<()> {
        let simd = self.simd;
        let shape = &layer.shape;
        let rows = self.pass.rows;
        let norm = self.normaliser(&layer.norm);
        let DeltaShape { key_heads, value_heads, head_width: width, taps, .. } = *shape;
        let mut out = self.write(out);
        let qkv = self.read(inputs.qkv);
        let (gates, alphas, betas) = (&*self.read(inputs.gate), &*self.read(inputs.alpha), &*self.read(inputs.beta));
        let (rates, biases) = (self.weights.vector(layer.decay), self.weights.vector(layer.decay_bias));
        let place = self.memories.place(layer.memory);

        let convolved = self.workspace.temporaries[0].scratch(qkv.len())?;
        let convolution = Convolution { weights: self.weights.vector(layer.convolution), taps, dilation: 1 };
        let ring = |slot| place.state(slot) + matrices_len(shape);
        convolution.apply(self.compute, (convolved, &qkv), rows, &mut self.memories.states, ring)?;

        let runs = &self.workspace.runs;
        for row in runs.iter().map(|run| rows[run.start]) {
            self.memories.logged[row.slot] = row.tentative;
        }
        let out = Disjoint::new(&mut out);
        let (states, logs) = (Disjoint::new(&mut self.memories.states), Disjoint::new(&mut self.memories.logs));
        let matrix_len = matrix_len(shape);
        let log_len = MAX_TENTATIVE * Update::len(shape);
        let scratch = [matrix_len, Update::len(shape), width, padded_width(shape)];
        self.compute.for_each_with(runs.len() * value_heads, scratch, |task, [copy, unlogged, query, recalled]| {
            let run = runs[task / value_heads].clone();
            let head = task % value_heads;
            let first = rows[run.start];
            // SAFETY: each task has its own head of its own slot.
            let (mut matrix, log) = unsafe {
                let matrix = states.write(place.state(first.slot) + head * matrix_len, matrix_len);
                (matrix, logs.write(place.log(first.slot) + head * log_len, log_len))
            };
            if first.position == 0 {
                matrix.fill(0.0);
            }
            if first.tentative {
                copy.copy_from_slice(matrix);
                matrix = copy;
            }
            for (step, row) in run.enumerate() {
                let entry = if first.tentative { &mut log[step * Update::len(shape)..] } else { &mut *unlogged };
                let change = Update::new(shape, entry);
                let own = row * value_heads + head;
                let part = |index| row_of(row_of(convolved, row, shape.channels()), index, width);
                rescale(simd, query, part(shape.key_head_of(head)), (width as f32).sqrt().recip());
                rescale(simd, change.key, part(key_heads + shape.key_head_of(head)), 1.0);
                let decay = exp(rates[head] * softplus(alphas[own] + biases[head]));
                let beta = sigmoid(betas[own]);
                *change.decay = decay;

                recall(simd, change.error, matrix, change.key);
                update!(simd, known in change.error[..width], value in part(2 * key_heads + head) => beta * (value - decay * known));
                change.apply(simd, matrix);
                recall(simd, recalled, matrix, query);

                // SAFETY: each task has its own head of its own rows.
                let out = unsafe { out.write(own * width, width) };
                let gates = row_of(gates, own, width);
                norm.apply(out, &recalled[..width]);
                match layer.gate {
                    Gate::Sigmoid => update!(simd, value in out, gate in gates => value * sigmoid(gate)),
                    Gate::Silu => update!(simd, value in out, gate in gates => value * silu(gate)),
                }
            }
        })
    }
}

/// Applies the first `rows` updates in a slot's log to its matrices.
pub fn commit(compute: &mut Compute, memories: &mut Memories, slot: usize, rows: usize) {
    if !std::mem::take(&mut memories.logged[slot]) {
        return;
    }
    let simd = compute.simd;
    for id in 0..memories.layers.len() {
        let MemoryShape::DeltaNet(shape) = &memories.layers[id].0 else { continue };
        let place = memories.place(Memory { id });
        let logs = Disjoint::new(&mut memories.logs);
        let matrices = &mut memories.states[place.state(slot)..][..matrices_len(shape)];
        let log_len = MAX_TENTATIVE * Update::len(shape);
        compute.pool.for_each_chunk(matrices, matrix_len(shape), |head, matrix| {
            // SAFETY: each task has its own head.
            let log = unsafe { logs.write(place.log(slot) + head * log_len, log_len) };
            for entry in log.chunks_exact_mut(Update::len(shape)).take(rows) {
                Update::new(shape, entry).apply(simd, matrix);
            }
        });
    }
}

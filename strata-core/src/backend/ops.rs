//! The operations that models are written in. Each acts on all rows of the pass; outputs come first.

use super::{Activation, Attention, Buffer, DeltaNet, Ffn, Head, Linear, Matrix, Mixer, Moe, Ngram, Norm};
use crate::Result;

/// How a branch's output is scaled as it joins the residual.
#[derive(Debug, Clone, Copy)]
pub enum Scale {
    Constant(f32),
    /// One factor for each row and stream, from [`Ops::mix`].
    PerStream(Buffer),
    /// Multiplies the sum, and so the residual too. It is not for a model with mixers.
    Sum(f32),
}

/// The projections of a row that a DeltaNet reads.
#[derive(Debug, Clone, Copy)]
pub struct DeltaInputs {
    pub qkv: Buffer,
    pub gate: Buffer,
    pub alpha: Buffer,
    pub beta: Buffer,
}

/// The projections of a row that attention reads. It may change them.
#[derive(Debug, Clone, Copy)]
pub struct AttentionInputs {
    pub query: Buffer,
    pub key: Buffer,
    pub value: Buffer,
    pub index: Option<IndexInputs>,
    /// Present exactly when the shape is `latent`.
    pub latent_query: Option<Buffer>,
}

impl AttentionInputs {
    pub fn new(query: Buffer, key: Buffer, value: Buffer) -> Self {
        Self { query, key, value, index: None, latent_query: None }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct IndexInputs {
    pub query: Buffer,
    pub key: Buffer,
}

/// An output is never also an input unless the operation says that it updates it.
pub trait Ops {
    /// Fills each row with its token embedding, repeated once for each stream.
    fn embed(&mut self, out: Buffer) -> Result<()>;
    /// Fills each row with its n-gram embedding.
    fn embed_ngrams(&mut self, out: Buffer) -> Result<()>;
    /// `out[r] = from[rows[r].source]`
    fn gather(&mut self, out: Buffer, from: Buffer) -> Result<()>;
    /// `out[s] = shared | streams[s]` for each stream, which is as wide as `shared`.
    fn concatenate(&mut self, out: Buffer, shared: Buffer, streams: Buffer) -> Result<()>;

    fn norm(&mut self, out: Buffer, x: Buffer, norm: &Norm) -> Result<()>;
    /// Mixes the streams into `x` and, if the mixer has an inject matrix, writes the streams' factors to `inject`.
    fn mix(&mut self, x: Buffer, inject: Option<Buffer>, residual: Buffer, mixer: &Mixer) -> Result<()>;
    /// Updates the residual: `residual[s] += scale * y` for each stream.
    fn add(&mut self, residual: Buffer, y: Buffer, scale: Scale) -> Result<()>;

    /// `out = matrix · x + bias` for each pair. A row of `x` may hold several vectors; a row of `out` then does too.
    fn project(&mut self, outputs: &[(Buffer, Linear)], x: Buffer) -> Result<()>;
    /// A row of `x` holds a vector for each head, and each head has its own run of the matrix's rows, a multiple of 32.
    fn project_heads(&mut self, out: Buffer, x: Buffer, matrix: Matrix) -> Result<()>;
    /// `out = activation(gate, up[first..])`
    fn activate(&mut self, out: Buffer, gate: Buffer, up: Buffer, first: usize, activation: Activation) -> Result<()>;

    /// Convolution, recurrence, norm and gate.
    fn delta_net(&mut self, out: Buffer, inputs: &DeltaInputs, layer: &DeltaNet) -> Result<()>;
    /// Adds the rows to the KV cache and then, if `out` is given, attends and applies the gate.
    fn attention(&mut self, out: Option<Buffer>, inputs: &AttentionInputs, layer: &Attention) -> Result<()>;
    /// Updates the residual with the n-gram layer's gated value and its convolution.
    fn ngram(&mut self, residual: Buffer, key: Buffer, value: Buffer, layer: &Ngram) -> Result<()>;

    fn ffn(&mut self, y: Buffer, x: Buffer, ffn: &Ffn) -> Result<()>;
    fn moe(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()>;

    /// The logits and their summaries for the pass's output rows, of which there are some.
    fn head(&mut self, x: Buffer, head: &Head) -> Result<()>;
}

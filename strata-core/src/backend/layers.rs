//! Layers as data: every backend reads these descriptions, and none knows an architecture's name.
//! `docs/models.md` gives their arithmetic.

use std::sync::Arc;

use super::{Buffer, Experts, Matrix, Memory, Vector};
pub use crate::quant::arithmetic::Activation;

/// What a layer remembers of a conversation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MemoryShape {
    DeltaNet(DeltaShape),
    Attention(AttentionShape),
    /// The last `history` inputs of the n-gram convolution, of `width` values each.
    Ngram {
        width: usize,
        history: usize,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NormKind {
    /// `x / sqrt(mean(x²) + epsilon)`
    Rms,
    /// The same, after the mean is subtracted from `x`.
    Layer,
}

/// Normalises each run of `group` values, and then applies a weight and a bias as long as the whole input.
#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub kind: NormKind,
    pub weight: Option<Vector>,
    pub bias: Option<Vector>,
    pub group: usize,
    pub epsilon: f32,
}

impl Norm {
    pub fn rms(weight: Vector, group: usize, epsilon: f32) -> Self {
        Self { kind: NormKind::Rms, weight: Some(weight), bias: None, group, epsilon }
    }
}

/// `matrix · x + bias`
#[derive(Debug, Clone, Copy)]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Vector>,
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

/// The output layer: `logits = scale * (matrix · x)`, and then `cap * tanh(logits / cap)` if there is a soft cap.
#[derive(Debug, Clone, Copy)]
pub struct Head {
    pub matrix: Matrix,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

impl From<Matrix> for Head {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, scale: 1.0, soft_cap: None }
    }
}

/// A hyper-connection mixer, which turns the residual streams into one input.
#[derive(Debug, Clone, Copy)]
pub struct Mixer {
    /// Its group is one stream.
    pub norm: Norm,
    pub down: Matrix,
    pub up: Matrix,
    /// Output mixers have none.
    pub inject: Option<Matrix>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of key and value heads alike.
    pub head_width: usize,
    /// Of the convolution.
    pub taps: usize,
    /// Whether a key head serves a run of value heads. Otherwise they take the key heads in turns.
    pub neighbours_share: bool,
}

impl DeltaShape {
    pub fn key_head_of(&self, value_head: usize) -> usize {
        match self.neighbours_share {
            true => value_head / (self.value_heads / self.key_heads),
            false => value_head % self.key_heads,
        }
    }

    /// The width of q, k and v together.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.value_heads) * self.head_width
    }
}

/// How a DeltaNet's gate scales its output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    Sigmoid,
    Silu,
}

/// A gated DeltaNet between its input and output projections.
#[derive(Debug, Clone, Copy)]
pub struct DeltaNet {
    pub shape: DeltaShape,
    pub memory: Memory,
    /// `taps` values for each channel, the current token's last.
    pub convolution: Vector,
    /// `ssm_a`: negative, one for each value head.
    pub decay: Vector,
    pub decay_bias: Vector,
    /// One head long.
    pub norm: Norm,
    pub gate: Gate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    /// Of a head's query and of its key.
    pub key_width: usize,
    /// Of a head's value and of its output.
    pub value_width: usize,
    /// A row sees this many positions, its own included. The layer then keeps only those, as part of a checkpoint,
    /// and has no KV pages and no indexer.
    pub window: Option<usize>,
    pub indexer: Option<IndexerShape>,
    /// Whether each head has a second query, whose product with the value joins the score, as in MLA.
    pub latent: bool,
}

impl AttentionShape {
    /// Attention to every earlier position, with keys and values of one width.
    pub const fn full(heads: usize, kv_heads: usize, width: usize) -> Self {
        Self { heads, kv_heads, key_width: width, value_width: width, window: None, indexer: None, latent: false }
    }

    /// The values whose products make a score.
    pub fn scored_width(&self) -> usize {
        self.key_width + if self.latent { self.value_width } else { 0 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IndexerShape {
    pub heads: usize,
    pub head_width: usize,
    /// Positions in a block.
    pub block: usize,
    /// Complete blocks that a row attends to, besides the tail.
    pub chosen_blocks: usize,
}

/// Which two values of a head turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pairing {
    /// `(i, i + pairs)`
    Halves,
    /// `(2i, 2i + 1)`
    Neighbours,
}

/// Rotary position embedding (RoPE) of the first `2 * pairs` values of a head.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Radians per position for each pair.
    pub frequencies: Arc<[f64]>,
    pub pairing: Pairing,
    /// Multiplies each cosine and sine, as YaRN asks.
    pub magnitude: f32,
    /// The pairs that turn with each axis of a position. The axes take turns, and the first has all that are left.
    pub sections: [usize; 3],
}

impl Rope {
    /// The unscaled table, whose frequencies fall from 1 toward `1 / base`.
    pub fn new(pairs: usize, base: f32, pairing: Pairing) -> Self {
        let frequencies = (0..pairs).map(|pair| f64::from(base).powf(-(pair as f64) / pairs as f64)).collect();
        Self { frequencies, pairing, magnitude: 1.0, sections: [0; 3] }
    }

    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// The cosine and sine of each pair's angle, at a position whose axes have these [`Lags`](super::Lags).
    pub fn rotation(&self, position: usize, lags: [u32; 3]) -> impl Iterator<Item = [f32; 2]> {
        self.frequencies.iter().enumerate().map(move |(pair, frequency)| {
            let axis = if pair / 3 < self.sections[pair % 3] { pair % 3 } else { 0 };
            let (sin, cos) = ((position - lags[axis] as usize) as f64 * frequency).sin_cos();
            [cos as f32 * self.magnitude, sin as f32 * self.magnitude]
        })
    }
}

/// Norms of queries and keys, one head long.
#[derive(Debug, Clone, Copy)]
pub struct HeadNorms {
    pub query: Norm,
    pub key: Norm,
}

/// Attention between its input and output projections.
#[derive(Debug, Clone)]
pub struct Attention {
    pub shape: AttentionShape,
    pub memory: Memory,
    /// Also the indexer's.
    pub rope: Rope,
    /// Multiplies the scores.
    pub scale: f32,
    /// A scaled score then becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// One score for each head, neither scaled nor capped, which joins the softmax and has no value.
    pub sinks: Option<Vector>,
    /// Whether each head's query is followed by `value_width` values, whose sigmoids multiply the head's output.
    pub gated: bool,
    /// Each is one head long, and comes before RoPE.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub value_norm: Option<Norm>,
    /// Present exactly when `shape.indexer` is.
    pub index_norms: Option<HeadNorms>,
}

impl Attention {
    /// Scaled dot-product attention, with none of the optional parts.
    pub fn new(shape: AttentionShape, memory: Memory, rope: Rope) -> Self {
        Self {
            shape,
            memory,
            rope,
            scale: (shape.key_width as f32).sqrt().recip(),
            soft_cap: None,
            sinks: None,
            gated: false,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            index_norms: None,
        }
    }
}

/// The n-gram embedding layer after its key and value projections. Each norm's group is one stream.
#[derive(Debug, Clone, Copy)]
pub struct Ngram {
    pub memory: Memory,
    pub key_norm: Norm,
    pub query_norm: Norm,
    pub convolution_norm: Norm,
    /// `taps` values for each channel, the current token's last.
    pub convolution: Vector,
    pub taps: usize,
    /// Positions from one tap to the next.
    pub dilation: usize,
}

/// `down · activation(gate · x, up · x)`
#[derive(Debug, Clone, Copy)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
}

/// How a router turns its logits into scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// Over all experts. With [`Router::renormalise`] this equals a softmax over the chosen ones.
    Softmax,
    Sigmoid,
}

/// The experts form `count` equal runs, and a row chooses only within its best `used` runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
    /// A run is ranked by the sum of this many of its best biased scores: 1 or 2.
    pub ranked_by: usize,
}

/// Chooses a row's experts and weights them. The lower index wins a tie.
#[derive(Debug, Clone, Copy)]
pub struct Router {
    pub logits: Linear,
    pub scoring: Scoring,
    /// Added to the scores for the choice of groups and experts, but not for the weights.
    pub choice_bias: Option<Vector>,
    pub groups: Option<ExpertGroups>,
    /// Experts chosen for each row.
    pub used: usize,
    /// Whether the chosen scores are divided by their sum.
    pub renormalise: bool,
    /// Then multiplies them, and so does each expert's own factor.
    pub scale: f32,
    pub expert_scales: Option<Vector>,
}

impl Router {
    /// A softmax over the `used` highest logits.
    pub fn top_k(logits: impl Into<Linear>, used: usize) -> Self {
        Self {
            logits: logits.into(),
            scoring: Scoring::Softmax,
            choice_bias: None,
            groups: None,
            used,
            renormalise: true,
            scale: 1.0,
            expert_scales: None,
        }
    }
}

/// The expert that every row uses.
#[derive(Debug, Clone, Copy)]
pub struct SharedExpert {
    pub ffn: Ffn,
    /// One row: the expert's weight is `σ(gate · x)`. Without it the weight is 1.
    pub gate: Option<Matrix>,
}

/// A mixture of experts.
#[derive(Debug, Clone, Copy)]
pub struct Moe {
    pub router: Router,
    pub experts: Experts,
    /// Of the routed experts.
    pub activation: Activation,
    pub shared: Option<SharedExpert>,
    /// What the router and the shared expert's gate read, if that is not the experts' input.
    pub router_input: Option<Buffer>,
}

impl Moe {
    /// Routed SwiGLU experts alone.
    pub fn new(router: Router, experts: Experts) -> Self {
        Self { router, experts, activation: Activation::Silu, shared: None, router_input: None }
    }
}

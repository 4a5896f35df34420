//! What the self-check runs: one operation of a model, in the description that every backend reads.
//!
//! Its handles are blanks, which the workload replaces with made-up weights. A blank matrix has its shape, and the
//! number of its format for an id. Any other blank only says that the part is there.

use std::fmt;

use crate::backend::*;
use crate::config::KvChoice;
use crate::quant::Format;

pub const VECTOR: Vector = Vector { id: 0, len: 0 };
pub const MEMORY: Memory = Memory { id: 0 };
pub const EPSILON: f32 = 1e-6;
/// The width of the input from which the operations that are no matmuls derive theirs.
const SEED_WIDTH: usize = 32;

pub fn matrix(format: Format, rows: usize, columns: usize) -> Matrix {
    Matrix { id: Format::ALL.iter().position(|&other| other == format).expect("all are listed"), rows, columns }
}

pub fn format(blank: Matrix) -> Format {
    Format::ALL[blank.id]
}

pub fn rms_norm(group: usize) -> Norm {
    Norm::rms(VECTOR, group, EPSILON)
}

pub fn ffn([gate, up, down]: [Format; 3], width: usize, hidden: usize) -> Ffn {
    let [gate, up] = [gate, up].map(|format| matrix(format, hidden, width));
    Ffn { gate, up, down: matrix(down, width, hidden), activation: Activation::Silu }
}

/// An expert for when only the routing matters.
pub fn tiny_ffn() -> Ffn {
    ffn([Format::Q8_0; 3], 32, 32)
}

/// A [`Moe`] with as many experts like `expert` as its router has rows.
#[derive(Debug, Clone, Copy)]
pub struct Mixture {
    pub router: Router,
    pub expert: Ffn,
    pub has_biases: bool,
    pub shared: Option<SharedExpert>,
    /// Otherwise some experts are in VRAM, some are fetched over PCIe, and the CPU computes the rest.
    pub all_in_vram: bool,
}

impl Mixture {
    pub fn new(expert: Ffn, used: usize, experts: usize) -> Self {
        let router = Router::top_k(matrix(Format::F32, experts, expert.gate.columns), used);
        Self { router, expert, has_biases: false, shared: None, all_in_vram: false }
    }

    pub fn experts(&self) -> usize {
        self.router.logits.matrix.rows
    }
}

/// How the KV cache is stored.
#[derive(Debug, Clone, Copy)]
pub struct KvLayout {
    /// One that a GPU has.
    pub format: KvChoice,
    /// Whether it lies in RAM, as with `kv_resident`.
    pub paged: bool,
}

impl Default for KvLayout {
    fn default() -> Self {
        Self::in_vram(KvChoice::Fp16)
    }
}

impl KvLayout {
    pub const fn in_vram(format: KvChoice) -> Self {
        Self { format, paged: false }
    }
}

#[derive(Debug, Clone)]
pub enum Operation {
    /// Matrices that take the same input, and so share launches.
    Project(Vec<Linear>),
    /// With the number of heads.
    ProjectHeads(Matrix, usize),
    /// With the width of its output.
    Activate(Activation, usize),
    /// The logits and their summaries.
    Head(Head),
    Ffn(Ffn),
    Moe(Mixture),
    Mix(Mixer),
    /// With the number of groups in a row.
    Norm(Norm, usize),
    /// Gathers rows of the last target pass, and joins them to the embedding.
    DraftInput(Streams),
    DeltaNet(DeltaShape, Gate),
    Attention(Attention, KvLayout),
    /// With the taps of the convolution, and its dilation.
    Ngram(Streams, usize, usize),
    /// A prompt's matmul on each tile that a tuning table or the default could choose for it, and whether it is routed.
    Tiles(Matrix, bool),
    /// A block of a vision encoder with four heads of this width, between its first and last steps.
    Encoder(usize),
}

/// The shape of a residual.
#[derive(Debug, Clone, Copy)]
pub struct Streams {
    pub count: usize,
    pub width: usize,
}

impl Operation {
    /// The matrices that it is named by: of a mixture, those of one expert.
    pub fn matrices(&self) -> Vec<Matrix> {
        match *self {
            Self::Project(ref parts) => parts.iter().map(|part| part.matrix).collect(),
            Self::Head(Head { matrix, .. }) | Self::ProjectHeads(matrix, _) | Self::Tiles(matrix, _) => vec![matrix],
            Self::Ffn(ffn) | Self::Moe(Mixture { expert: ffn, .. }) => vec![ffn.gate, ffn.up, ffn.down],
            Self::Mix(mixer) => [mixer.down, mixer.up].into_iter().chain(mixer.inject).collect(),
            _ => Vec::new(),
        }
    }

    /// The values in a row of the input that it is given.
    pub fn input_width(&self) -> usize {
        match (self, self.matrices().first()) {
            (Self::Mix(_), _) | (_, None) => SEED_WIDTH,
            (Self::ProjectHeads(_, heads), Some(first)) => heads * first.columns,
            (_, Some(first)) => first.columns,
        }
    }

    /// About how many weights it takes.
    pub fn weights(&self) -> usize {
        let own = self.matrices().iter().map(|matrix| matrix.rows * matrix.columns).sum();
        let Self::Moe(mixture) = self else { return own };
        mixture.experts() * own + mixture.shared.map_or(0, |shared| Self::Ffn(shared.ffn).weights())
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let show = |&matrix: &Matrix| format!("{:?} {}x{}", format(matrix), matrix.rows, matrix.columns);
        let matrices = Vec::from_iter(self.matrices().iter().map(show)).join(", ");
        match self {
            Self::Project(_) => write!(out, "a projection ({matrices})"),
            Self::ProjectHeads(_, heads) => write!(out, "a projection of {heads} heads ({matrices})"),
            Self::Activate(_, width) => write!(out, "an activation ({width})"),
            Self::Head(_) => write!(out, "the output head ({matrices})"),
            Self::Ffn(_) => write!(out, "a feed-forward network ({matrices})"),
            Self::Moe(mixture) => write!(out, "{} of {} experts ({matrices})", mixture.router.used, mixture.experts()),
            Self::Mix(_) => write!(out, "a mixer ({matrices})"),
            Self::Norm(norm, groups) => write!(out, "a norm ({groups}x{})", norm.group),
            Self::DraftInput(Streams { count, width }) => write!(out, "the MTP head's input ({count}x{width})"),
            Self::DeltaNet(shape, _) => write!(out, "a DeltaNet ({} heads of {})", shape.value_heads, shape.head_width),
            Self::Attention(Attention { shape, .. }, kv) => {
                let kind = match shape {
                    AttentionShape { indexer: Some(_), .. } => "sparse",
                    AttentionShape { latent: true, .. } => "latent",
                    AttentionShape { window: Some(_), .. } => "sliding-window",
                    _ => "dense",
                };
                let format = format!("{:?}", kv.format).to_lowercase();
                let place = if kv.paged { " in RAM" } else { "" };
                write!(out, "{kind} attention ({} heads of {}, {format} KV{place})", shape.heads, shape.scored_width())
            }
            Self::Ngram(Streams { count, width }, ..) => write!(out, "the n-gram layer ({count}x{width})"),
            Self::Encoder(width) => write!(out, "a vision encoder (heads of {width})"),
            Self::Tiles(_, true) => write!(out, "the prompt tiles for experts ({matrices})"),
            Self::Tiles(_, false) => write!(out, "the prompt tiles for a dense matrix ({matrices})"),
        }
    }
}

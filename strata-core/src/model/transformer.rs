//! The one decoder that every architecture is composed from: the order in which its parts apply.

use std::ops::Range;

use super::attention::AttentionBlock;
use super::binder::Binder;
use super::delta_net::DeltaBlock;
use super::latent_attention::LatentBlock;
use super::layer_embedding::LayerEmbedding;
use super::ngram::NgramBlock;
use super::parallel::ParallelBlock;
use crate::Result;
use crate::backend::{Buffer, Ffn, Head, Linear, Mixer, Moe, Norm, Ops, Scale};
use crate::error::error;

/// How a branch or the output matrix reads the residual.
pub enum Input {
    Norm(Norm),
    /// From several streams. `factors` then scale the branch's output for each of them.
    Mixer {
        mixer: Mixer,
        factors: Option<Buffer>,
    },
}

impl Input {
    pub fn norm(binder: &mut Binder, name: &str) -> Result<Self> {
        binder.norm(name, binder.width()?, 1).map(Self::Norm)
    }

    /// The final norm of an MTP head, which is the target's unless the head has its own.
    pub fn draft_norm(binder: &mut Binder) -> Result<Self> {
        let own = "nextn.shared_head_norm";
        if binder.has(own)? {
            Self::norm(binder, own)
        } else {
            binder.global(|binder| Self::norm(binder, "output_norm"))
        }
    }

    fn read(&self, ops: &mut dyn Ops, x: Buffer, residual: Buffer) -> Result<()> {
        match self {
            Self::Norm(norm) => ops.norm(x, residual, norm),
            Self::Mixer { mixer, factors } => ops.mix(x, *factors, residual, mixer),
        }
    }
}

/// What a branch computes.
#[allow(clippy::large_enum_variant, reason = "a layer has only two")]
pub enum Block {
    Attention(Box<AttentionBlock>),
    LatentAttention(Box<LatentBlock>),
    DeltaNet(Box<DeltaBlock>),
    Ffn(Ffn),
    /// Routed experts, and perhaps a dense network beside them.
    Moe(Moe),
    /// The same where each has norms of its own.
    Parallel(Box<ParallelBlock>),
}

/// `residual += output_norm(block(input(residual)))`
pub struct Branch {
    pub input: Input,
    pub block: Block,
    pub output_norm: Option<Norm>,
}

impl Branch {
    pub fn new(input: Input, block: Block) -> Self {
        Self { input, block, output_norm: None }
    }

    /// A block after the norm of this name.
    pub fn pre_norm(binder: &mut Binder, norm: &str, block: Block) -> Result<Self> {
        Ok(Self::new(Input::norm(binder, norm)?, block))
    }
}

pub struct Layer {
    pub ngram: Option<NgramBlock>,
    /// The branch that looks back along the conversation.
    pub sequence: Branch,
    pub feed_forward: Branch,
    /// A third branch, which brings the layer its own embedding of the token.
    pub embedding: Option<LayerEmbedding>,
    /// Multiplies the residual at the layer's end, in a model whose branches have no scale.
    pub scale: Option<f32>,
}

impl Layer {
    pub fn new(sequence: Branch, feed_forward: Branch) -> Self {
        Self { ngram: None, sequence, feed_forward, embedding: None, scale: None }
    }
}

/// The constant factors of a model.
#[derive(Clone, Copy)]
pub struct Scales {
    pub embedding: f32,
    /// Of each branch's output.
    pub branch: f32,
    pub logits: f32,
    pub logit_soft_cap: Option<f32>,
}

impl Default for Scales {
    fn default() -> Self {
        Self { embedding: 1.0, branch: 1.0, logits: 1.0, logit_soft_cap: None }
    }
}

/// Layers with their residual and their output: those of the target, or the one of an MTP head.
pub struct Stack {
    pub layers: Vec<Layer>,
    pub residual: Buffer,
    output: Input,
    /// What the output matrix reads.
    pub hidden: Buffer,
    head: Head,
    pub branch_scale: f32,
    /// A branch's input and output, and that output after its norm.
    x: Buffer,
    y: Buffer,
    pub normed: Option<Buffer>,
}

impl Stack {
    /// `names` are those of its residual and of its final hidden state.
    pub fn new(
        binder: &mut Binder,
        names: [&'static str; 2],
        layers: Vec<Layer>,
        output: Input,
        head: Head,
        branch_scale: f32,
    ) -> Self {
        let width = head.matrix.columns;
        let (residual, hidden) = match &output {
            Input::Norm(_) => (binder.buffer(names[0], width), binder.buffer(names[1], width)),
            Input::Mixer { mixer, .. } => (binder.buffer(names[0], mixer.up.rows), binder.buffer("x", width)),
        };
        let has_output_norm = |layer: &Layer| layer.sequence.output_norm.or(layer.feed_forward.output_norm).is_some();
        let normed = layers.iter().any(has_output_norm).then(|| binder.buffer("normed", width));
        let [x, y] = ["x", "y"].map(|name| binder.buffer(name, width));
        Self { layers, residual, output, hidden, head, branch_scale, x, y, normed }
    }

    /// Takes the residual through these layers.
    pub fn run(&self, ops: &mut dyn Ops, layers: Range<usize>) -> Result<()> {
        for layer in &self.layers[layers] {
            if let Some(ngram) = &layer.ngram {
                ngram.apply(ops, self.residual)?;
            }
            layer.embedding.iter().try_for_each(|embedding| embedding.prepare(ops, self.residual))?;
            self.branch(ops, &layer.sequence, None)?;
            let last = layer.scale.map(Scale::Sum);
            self.branch(ops, &layer.feed_forward, last.filter(|_| layer.embedding.is_none()))?;
            if let Some(embedding) = &layer.embedding {
                embedding.apply(ops, self.x, self.y, self.residual)?;
                ops.add(self.residual, self.x, last.unwrap_or(Scale::Constant(1.0)))?;
            }
        }
        Ok(())
    }

    fn branch(&self, ops: &mut dyn Ops, branch: &Branch, scale: Option<Scale>) -> Result<()> {
        let Self { residual, x, mut y, .. } = *self;
        branch.input.read(ops, x, residual)?;
        match &branch.block {
            Block::Attention(attention) => attention.apply(ops, y, x)?,
            Block::LatentAttention(attention) => attention.apply(ops, y, x)?,
            Block::DeltaNet(delta_net) => delta_net.apply(ops, y, x)?,
            Block::Ffn(ffn) => ops.ffn(y, x, ffn)?,
            Block::Moe(moe) => ops.moe(y, x, moe)?,
            Block::Parallel(both) => both.apply(ops, y, x, residual)?,
        }
        if let Some((norm, normed)) = branch.output_norm.zip(self.normed) {
            ops.norm(normed, y, &norm)?;
            y = normed;
        }
        let scale = match branch.input {
            Input::Mixer { factors: Some(factors), .. } => Scale::PerStream(factors),
            _ => scale.unwrap_or(Scale::Constant(self.branch_scale)),
        };
        ops.add(residual, y, scale)
    }

    /// From the last layer's residual to the input of the output matrix.
    pub fn finish(&self, ops: &mut dyn Ops) -> Result<()> {
        self.output.read(ops, self.hidden, self.residual)
    }

    pub fn logits(&self, ops: &mut dyn Ops) -> Result<()> {
        ops.head(self.hidden, &self.head)
    }

    /// What an MTP head continues from: the state after the output norm, or the streams before their mixer.
    fn state(&self) -> Buffer {
        if matches!(self.output, Input::Norm(_)) { self.hidden } else { self.residual }
    }
}

/// A multi-token prediction head. From a position's state and the next token, it predicts the token after that.
pub struct Mtp {
    embedding_norm: Norm,
    state_norm: Norm,
    fuse: Linear,
    stack: Stack,
    /// The rows' states, and each stream of them joined to the embedding.
    states: Buffer,
    pairs: Buffer,
}

impl Mtp {
    pub fn bind(binder: &mut Binder, target: &Stack, layer: Layer, output: Input) -> Result<Self> {
        let width = target.x.width;
        let wide = target.residual.width;
        let head = Head { matrix: binder.draft_output(target.head.matrix)?, ..target.head };
        binder.loader.declared().draft_head = Some(head.matrix);
        Ok(Self {
            embedding_norm: binder.norm("nextn.enorm", width, 1)?,
            // One norm over all streams, as vLLM and SGLang have it; llama.cpp takes one for each.
            state_norm: binder.norm("nextn.hnorm", wide, 1)?,
            fuse: binder.matrix("nextn.eh_proj", 2 * width, width)?.into(),
            stack: Stack::new(binder, ["MTP residual", "MTP hidden"], vec![layer], output, head, target.branch_scale),
            states: binder.temporary("MTP input", "MTP states", wide),
            pairs: binder.temporary("MTP input", "MTP pairs", 2 * wide),
        })
    }

    /// Continues from the state of `target`, or from its own last one. Without `predict` it only fills its KV cache.
    pub fn run(&self, ops: &mut dyn Ops, target: Option<&Stack>, predict: bool) -> Result<()> {
        let Stack { residual, x, y, .. } = self.stack;
        ops.gather(self.states, target.unwrap_or(&self.stack).state())?;
        ops.norm(residual, self.states, &self.state_norm)?;
        ops.embed(y)?;
        ops.norm(x, y, &self.embedding_norm)?;
        ops.concatenate(self.pairs, x, residual)?;
        ops.project(&[(residual, self.fuse)], self.pairs)?;
        if predict {
            self.stack.run(ops, 0..1)?;
            self.stack.finish(ops)?;
            return self.stack.logits(ops);
        }
        let Branch { input, block, .. } = &self.stack.layers[0].sequence;
        input.read(ops, x, residual)?;
        match block {
            Block::Attention(attention) => attention.store_kv(ops, x),
            Block::LatentAttention(attention) => attention.store_kv(ops, x),
            _ => Err(error!(Internal, "only an attention layer can be an MTP head")),
        }
    }
}

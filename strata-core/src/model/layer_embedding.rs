//! Per-layer embeddings: each layer has a small embedding of the token, which it gates and adds to the residual.

use std::f32::consts::FRAC_1_SQRT_2;

use super::binder::Binder;
use super::ngram::NgramTable;
use crate::Result;
use crate::backend::{Activation, Buffer, Linear, Norm, Ops, Scale};

const WIDTH_KEY: &str = "embedding_length_per_layer_input";

pub struct LayerEmbedding {
    /// The embeddings of all layers side by side, and where this one's begins.
    all: Buffer,
    first: usize,
    /// The first layer makes them all.
    maker: Option<Maker>,
    gate: (Buffer, Linear),
    gated: Buffer,
    output: Linear,
    output_norm: Norm,
}

/// Each layer's embedding is its part of a table's row, plus a normed projection of the token's main embedding.
struct Maker {
    projection: (Buffer, Linear),
    norm: Norm,
    normed: Buffer,
}

pub fn is_present(binder: &Binder) -> Result<bool> {
    Ok(binder.optional(WIDTH_KEY)?.unwrap_or(0_usize) > 0)
}

pub fn table(binder: &Binder) -> Result<NgramTable> {
    let own = binder.size(WIDTH_KEY)?;
    let scale = (own as f32).sqrt() * FRAC_1_SQRT_2;
    binder.table("per_layer_token_embd", binder.layers()? * own, scale).map(NgramTable::of_tokens)
}

impl Maker {
    fn bind(binder: &mut Binder, own: usize) -> Result<Self> {
        let (width, layers) = (binder.width()?, binder.layers()?);
        let matrix = binder.matrix("per_layer_model_proj", width, layers * own)?;
        let weights = Vec::from_iter(binder.values("per_layer_proj_norm", &[own])?.iter().map(|x| x * FRAC_1_SQRT_2));
        // The projection is divided by the root of the width, which a norm notices only beside its epsilon.
        let epsilon = binder.key::<f32>("attention.layer_norm_rms_epsilon")? * width as f32;
        Ok(Self {
            projection: (binder.buffer("layer projections", layers * own), matrix.into()),
            norm: Norm::rms(binder.loader.declare_vector(weights.repeat(layers)), own, epsilon),
            normed: binder.buffer("normed layer projections", layers * own),
        })
    }
}

impl LayerEmbedding {
    pub fn bind(binder: &mut Binder, index: usize) -> Result<Self> {
        let (width, own) = (binder.width()?, binder.size(WIDTH_KEY)?);
        Ok(Self {
            all: binder.buffer("layer embeddings", binder.layers()? * own),
            first: index * own,
            maker: (index == 0).then(|| binder.global(|binder| Maker::bind(binder, own))).transpose()?,
            gate: (binder.buffer("embedding gate", own), binder.matrix("inp_gate", width, own)?.into()),
            gated: binder.buffer("gated embedding", own),
            output: binder.matrix("proj", own, width)?.into(),
            output_norm: binder.norm("post_norm", width, 1)?,
        })
    }

    /// Comes before the layer's branches.
    pub fn prepare(&self, ops: &mut dyn Ops, residual: Buffer) -> Result<()> {
        let Some(Maker { projection, norm, normed }) = &self.maker else { return Ok(()) };
        ops.project(&[*projection], residual)?;
        ops.norm(*normed, projection.0, norm)?;
        ops.embed_ngrams(self.all)?;
        ops.add(self.all, *normed, Scale::Constant(1.0))
    }

    /// Sets `out` to what joins the residual.
    pub fn apply(&self, ops: &mut dyn Ops, out: Buffer, scratch: Buffer, residual: Buffer) -> Result<()> {
        ops.project(&[self.gate], residual)?;
        ops.activate(self.gated, self.gate.0, self.all, self.first, Activation::Gelu)?;
        ops.project(&[(scratch, self.output)], self.gated)?;
        ops.norm(out, scratch, &self.output_norm)
    }
}

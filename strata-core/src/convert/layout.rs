//! The keys and tensors of the GGUF file that a checkpoint becomes. Each of the [`families`](super::families) fills it.

use std::collections::BTreeMap;

use super::Survey;
use super::config::Config;
use super::safetensors::Checkpoint;
use super::source::{Mxfp4, Source, Stored, View};
use crate::Result;
use crate::error::ensure;
use crate::gguf::Value;
use crate::model::Encoder;
use crate::quant::Format;

const MAX_LAYERS: usize = 1024;

/// How well a tensor bears rounding.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Care {
    /// Norms, biases and routers: small, and an error changes which experts run.
    Exact,
    /// Worth more bits than the rest.
    High,
    Normal,
}

pub struct Tensor {
    pub name: String,
    /// Fastest axis first.
    pub shape: Vec<usize>,
    pub care: Care,
    pub source: Source,
}

/// Moves tensors from a checkpoint to a list. Names are relative to the layer, and shapes in GGUF's order.
pub struct Layout<'a> {
    pub config: &'a Config,
    pub architecture: &'static str,
    /// Less the architecture's prefix.
    pub keys: BTreeMap<&'static str, Value>,
    /// In the order that a forward pass reads them.
    pub tensors: Vec<Tensor>,
    pub layers: usize,
    pub width: usize,
    pub vocabulary: usize,
    /// Whether the checkpoint's norms multiply by one more than their weights.
    pub norms_add_one: bool,
    /// What a position adds to the KV cache.
    pub cache_values: usize,
    /// Without one, the config alone is judged and measured, and no tensor can be read.
    checkpoint: Option<Checkpoint>,
    /// What names start with, in the checkpoint and in GGUF.
    scopes: [String; 2],
}

impl<'a> Layout<'a> {
    pub fn new(architecture: &'static str, config: &'a Config, checkpoint: Option<Checkpoint>) -> Result<Self> {
        let mut layout = Self {
            config,
            architecture,
            keys: BTreeMap::new(),
            tensors: Vec::new(),
            layers: config.size("num_hidden_layers")?,
            width: config.size("hidden_size")?,
            vocabulary: config.size("vocab_size")?,
            norms_add_one: false,
            cache_values: 0,
            checkpoint,
            scopes: Default::default(),
        };
        ensure!(layout.layers <= MAX_LAYERS, File, "it has {} layers, and the limit is {MAX_LAYERS}", layout.layers);
        layout.count("block_count", layout.layers);
        layout.count("embedding_length", layout.width);
        layout.count("vocab_size", layout.vocabulary);
        layout.key("context_length", config.require::<u32>("max_position_embeddings")?);
        layout.key("attention.layer_norm_rms_epsilon", config.require::<f32>("rms_norm_eps")?);
        Ok(layout)
    }

    pub fn key(&mut self, name: &'static str, value: impl Into<Value>) {
        self.keys.insert(name, value.into());
    }

    pub fn count(&mut self, name: &'static str, count: usize) {
        self.key(name, count as u32);
    }

    /// Carries a size over from the config.
    pub fn size(&mut self, from: &str, to: &'static str) -> Result<usize> {
        self.config.size(from).inspect(|&size| self.count(to, size))
    }

    /// Carries a real number over, if the config has it.
    pub fn real(&mut self, from: &str, to: &'static str) -> Result<()> {
        self.config.optional::<f32>(from)?.into_iter().for_each(|real| self.key(to, real));
        Ok(())
    }

    /// Adds the tensors of a block, whose names in the checkpoint start with `scope`.
    pub fn block(&mut self, scope: &str, block: usize, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.scopes = [format!("{scope}."), format!("blk.{block}.")];
        add(self)?;
        self.scopes = Default::default();
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.contains(&format!("{}{name}", self.scopes[0])))
    }

    /// Leaves out the checkpoint's tensors whose names start so.
    pub fn discard(&mut self, start: &str) {
        self.checkpoint.iter_mut().for_each(|checkpoint| checkpoint.discard(&format!("{}{start}", self.scopes[0])));
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        self.take_each([name.to_owned()].into_iter(), shape)
    }

    pub fn take_each(&mut self, names: impl Iterator<Item = String>, shape: &[usize]) -> Result<View> {
        let Some(checkpoint) = &mut self.checkpoint else { return Ok(View::new(Vec::new())) };
        let shape = Vec::from_iter(shape.iter().rev().copied());
        let parts = names.map(|name| checkpoint.take(&format!("{}{name}", self.scopes[0]), &shape));
        parts.collect::<Result<Vec<Stored>>>().map(View::new)
    }

    /// The `N` stacks of this shape whose rows take turns in `name_blocks` and `name_scales`.
    pub fn take_mxfp4<const N: usize>(
        &mut self,
        name: &str,
        [columns, rows, count]: [usize; 3],
    ) -> Result<[Source; N]> {
        ensure!(columns.is_multiple_of(32), File, "rows of {columns} values cannot be in MXFP4");
        let name = format!("{}{name}", self.scopes[0]);
        let Some(checkpoint) = &mut self.checkpoint else { return Ok([(); N].map(|()| Source::Mxfp4(None))) };
        let codes =
            checkpoint.take_bytes(&format!("{name}_blocks"), &[count, N * rows, columns / 32, 16], columns / 2)?;
        let exponents =
            checkpoint.take_bytes(&format!("{name}_scales"), &[count, N * rows, columns / 32], columns / 32)?;
        let stack = |first| Mxfp4 { codes: codes.clone(), exponents: exponents.clone(), first, step: N };
        Ok(std::array::from_fn(|first| Source::Mxfp4(Some(stack(first)))))
    }

    pub fn push(&mut self, name: &str, shape: &[usize], care: Care, source: impl Into<Source>) {
        let name = format!("{}{name}", self.scopes[1]);
        self.tensors.push(Tensor { name, shape: shape.to_vec(), care, source: source.into() });
    }

    /// Copies a tensor that stays in f32, under its full names.
    pub fn exact(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<()> {
        self.take(from, shape).map(|view| self.push(to, shape, Care::Exact, view))
    }

    /// Copies a tensor. Its names are given less `.weight`.
    pub fn weight(&mut self, from: &str, to: &str, shape: &[usize], care: Care) -> Result<()> {
        self.take(&format!("{from}.weight"), shape).map(|view| self.push(&format!("{to}.weight"), shape, care, view))
    }

    pub fn norm(&mut self, from: &str, to: &str, length: usize) -> Result<()> {
        let view = self.take(&format!("{from}.weight"), &[length])?;
        let view = if self.norms_add_one { view.values(|weight| weight + 1.0) } else { view };
        self.push(&format!("{to}.weight"), &[length], Care::Exact, view);
        Ok(())
    }

    /// The embeddings, what `layer` adds to each block, and the output.
    pub fn decoder(&mut self, mut layer: impl FnMut(&mut Self, usize) -> Result<()>) -> Result<()> {
        let is_tied = self.config.optional("tie_word_embeddings")?.unwrap_or(self.architecture == "gemma4");
        let table = [self.width, self.vocabulary];
        self.weight("model.embed_tokens", "token_embd", &table, if is_tied { Care::High } else { Care::Normal })?;
        for index in 0..self.layers {
            self.block(&format!("model.layers.{index}"), index, |layout| layer(layout, index))?;
        }
        self.norm("model.norm", "output_norm", self.width)?;
        if !is_tied || self.has("lm_head.weight") {
            self.weight("lm_head", "output", &table, Care::High)?;
        }
        Ok(())
    }

    /// Says that one more block follows the model's own, which is its draft head.
    pub fn count_draft(&mut self) {
        self.count("block_count", self.layers + 1);
        self.count("nextn_predict_layers", 1);
    }

    /// Fails if a weight was left out, since the converted model would then compute something else.
    pub fn finish(&mut self) -> Result<()> {
        self.checkpoint.take().map_or(Ok(()), Checkpoint::finish)
    }

    /// The sizes of the converted model, at `bits` a weight.
    pub fn survey(&self, bits: f64) -> Result<Survey> {
        let mut survey = Survey {
            cache_values: self.cache_values as u64,
            trained_context: self.config.require("max_position_embeddings")?,
            takes_images: Encoder::ARCHITECTURES.contains(&self.architecture)
                && self.config.peek("vision_config").is_object(),
            ..Survey::default()
        };
        for Tensor { name, shape, source, .. } in self.tensors.iter().filter(|tensor| tensor.care != Care::Exact) {
            let mxfp4_bits = (8 * Format::MXFP4.block_bytes()) as f64 / Format::MXFP4.block_values() as f64;
            let bits = if matches!(source, Source::Mxfp4(_)) { mxfp4_bits } else { bits };
            survey.count(name, shape.iter().fold(bits / 8.0, |bytes, &size| bytes * size as f64) as u64);
        }
        Ok(survey)
    }
}

//! Qwen's vision encoder, from its `mmproj` file. `docs/images.md` gives the arithmetic.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::backend::*;
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::gguf::{Fingerprint, Gguf, Rows, Snapshot};
use crate::images::{Pixels, Sizing};
use crate::model::binder::Binder;
use crate::model::unbound::check_tensors;
use crate::{Error, Result};

const PROJECTOR: &str = "qwen3vl_merger";
const PAD: &str = "<|image_pad|>";
const ROPE_BASE: f32 = 10_000.0;
const MOST_BLOCKS: usize = 1024;
const REMEDY: &str = "set `mmproj` to the file made for this model, or leave it unset";

/// `down · gelu(up · norm(x))`
struct Mlp {
    norm: Norm,
    up: Linear,
    down: Linear,
}

impl Mlp {
    fn run(&self, ops: &mut dyn EncoderOps, gelu: Gelu) -> Result<()> {
        ops.norm(&self.norm)?;
        ops.project(&self.up)?;
        ops.gelu(gelu)?;
        ops.project(&self.down)
    }
}

struct Block {
    norm: Norm,
    qkv: Linear,
    output: Linear,
    mlp: Mlp,
}

/// The layers, as handles to their weights.
pub struct Network {
    mean: [f32; 3],
    deviation: [f32; 3],
    positions: Matrix,
    /// The embedding is made for two frames of a video, and a still image is both.
    frames: [Linear; 2],
    blocks: Vec<Block>,
    merger: Mlp,
}

impl Network {
    pub fn run(&self, ops: &mut dyn EncoderOps) -> Result<()> {
        ops.positions(self.positions)?;
        ops.patches(self.mean, self.deviation)?;
        for frame in &self.frames {
            ops.project(frame)?;
            ops.add()?;
        }
        for block in &self.blocks {
            ops.norm(&block.norm)?;
            ops.project(&block.qkv)?;
            ops.attention()?;
            ops.project(&block.output)?;
            ops.add()?;
            block.mlp.run(ops, Gelu::Tanh)?;
            ops.add()?;
        }
        self.merger.run(ops, Gelu::Erf)
    }
}

/// An `mmproj` file that suits its model. Only its vectors have been read.
pub struct Encoder {
    pub shape: EncoderShape,
    pub sizing: Sizing,
    /// Of an embedding.
    pub width: usize,
    /// The token that stands for an image in the text.
    pub pad: u32,
    /// The positions in a block of the model's indexer, or 1.
    pub(super) index_block: usize,
    /// Tells this file from others.
    pub fingerprint: u64,
    pub(crate) files: Vec<Arc<Snapshot>>,
    weights: Declared,
    network: Network,
}

impl Encoder {
    /// Those whose RoPE has three axes.
    pub const ARCHITECTURES: [&str; 3] = ["qwen4exp", "qwen35moe", "qwen35"];

    /// The one that the settings name, if any.
    pub fn open(settings: &Settings, model: &Gguf) -> Result<Option<Arc<Self>>> {
        let open = |path| Self::bind(&Gguf::open(path)?, model, settings).map(Arc::new);
        settings.mmproj.as_deref().map(open).transpose().map_err(|error| error.about("mmproj"))
    }

    fn bind(file: &Gguf, model: &Gguf, settings: &Settings) -> Result<Self> {
        let architecture: String = model.require("general.architecture")?;
        check_kind(file, &architecture)?;
        let width = model.require(&format!("{architecture}.embedding_length"))?;
        let mut weights = Declared::default();
        let mut tensors = Tensors { file, binder: Binder::new(file, &mut weights)?, bound: HashSet::new() };
        let (network, [patch, inner_width, heads]) = tensors.network(width)?;
        check_tensors(file, |name| tensors.bound.contains(name), REMEDY)?;

        let max_tokens = settings.image_max_tokens;
        let sizing = Sizing { cell: 2 * patch, min_tokens: settings.image_min_tokens.min(max_tokens), max_tokens };
        let mut hasher = Fingerprint::default();
        file.fingerprint(&mut hasher);
        Ok(Self {
            shape: EncoderShape::new(&weights, patch, inner_width, heads, MERGED * sizing.most_tokens()),
            sizing,
            width,
            pad: pad_token(model)?,
            index_block: index_block(model, &architecture)?,
            fingerprint: hasher.finish(),
            files: file.snapshots().into(),
            weights,
            network,
        })
    }

    /// An embedding for each token of the image, row by row.
    pub(super) fn encode(
        &self,
        backend: &mut dyn Backend,
        pixels: &Pixels,
        cancelled: Option<&AtomicBool>,
    ) -> Result<Vec<f32>> {
        let pass = EncoderPass { shape: self.shape, weights: &self.weights, pixels, rope_base: ROPE_BASE, cancelled };
        let embeddings = backend.encode(&pass, &|ops| self.network.run(ops));
        self.files.iter().try_for_each(|file| file.check()).and(embeddings)
    }
}

fn fault(file: &Gguf, cause: impl std::fmt::Display) -> Error {
    error!(File, "{}: {cause}; {REMEDY}", file.path().display())
}

fn check_kind(file: &Gguf, architecture: &str) -> Result<()> {
    ensure!(
        Encoder::ARCHITECTURES.contains(&architecture),
        Config,
        "a {architecture} model takes no images in Strata; only {} do",
        Encoder::ARCHITECTURES.join(", ")
    );
    let projector = file.get::<String>("clip.projector_type")?.or(file.get("clip.vision.projector_type")?);
    match projector.as_deref() {
        None => Err(fault(file, "this is no vision encoder")),
        Some(PROJECTOR) if file.is_off("clip.vision.is_deepstack_layers") => Ok(()),
        Some(PROJECTOR) => Err(fault(file, "this encoder has deepstack layers, which belong to another model")),
        Some(other) => Err(fault(file, format_args!("this encoder is of the type {other:.60}, and not {PROJECTOR}"))),
    }
}

fn pad_token(model: &Gguf) -> Result<u32> {
    let tokens: Vec<String> = model.require("tokenizer.ggml.tokens")?;
    let pad = tokens.iter().rposition(|token| token == PAD).map(|pad| pad as u32);
    pad.ok_or_else(|| fault(model, format_args!("the vocabulary has no {PAD}")))
}

fn index_block(model: &Gguf, architecture: &str) -> Result<usize> {
    let mut blocks: Vec<usize> = model.get(&format!("{architecture}.attention.compress_ratios"))?.unwrap_or_default();
    blocks.retain(|&block| block > 0);
    blocks.dedup();
    ensure!(blocks.len() <= 1, Config, "a model whose indexers have blocks of several sizes takes no images");
    Ok(blocks.pop().unwrap_or(1))
}

/// Binds the file's tensors, and notes their names.
struct Tensors<'a> {
    file: &'a Gguf,
    binder: Binder<'a>,
    bound: HashSet<String>,
}

impl Tensors<'_> {
    /// With the side of a patch, the width and the heads.
    fn network(&mut self, model_width: usize) -> Result<(Network, [usize; 3])> {
        let size = |key| self.binder.size(&format!("vision.{key}"));
        let patch = size("patch_size")?;
        let width = size("embedding_length")?;
        let heads = size("attention.head_count")?;
        let hidden = size("feed_forward_length")?;
        let blocks = size("block_count")?;
        let out = size("projection_dim")?;
        if out != model_width {
            return Err(fault(
                self.file,
                format_args!("this encoder is for a model of width {out}, not {model_width}"),
            ));
        }
        let merge = self.binder.size_or("vision.spatial_merge_size", 2)?;
        let is_regular = width.is_multiple_of(32)
            && width.is_multiple_of(4 * heads)
            && [hidden, out].iter().all(|size| size.is_multiple_of(4));
        self.binder.check(
            is_regular && merge == 2 && patch.is_multiple_of(2) && blocks <= MOST_BLOCKS,
            "the encoder's sizes are not supported",
        )?;
        let is_silu = self.binder.optional("use_silu")? == Some(true);
        self.binder.check(!is_silu, "clip.use_silu asks for arithmetic that Strata does not have")?;
        let side = (size("image_size")? / patch).max(1);

        let frame_shape = [patch, patch, 3, width];
        let first_frame = self.matrix("v.patch_embd.weight", &frame_shape)?;
        let frames = [
            Linear { matrix: first_frame, bias: Some(self.vector("v.patch_embd.bias", width)?) },
            self.matrix("v.patch_embd.weight.1", &frame_shape)?.into(),
        ];
        let block = |index| {
            let name = |part: &str| format!("v.blk.{index}.{part}");
            Ok(Block {
                norm: self.norm(&name("ln1"), width)?,
                qkv: self.linear(&name("attn_qkv"), width, 3 * width)?,
                output: self.linear(&name("attn_out"), width, width)?,
                mlp: self.mlp(["ln2", "ffn_up", "ffn_down"].map(name), [width, width, hidden, width])?,
            })
        };
        let network = Network {
            blocks: (0..blocks).map(block).collect::<Result<_>>()?,
            mean: self.channels("vision.image_mean")?,
            deviation: self.channels("vision.image_std")?,
            positions: self.matrix("v.position_embd.weight", &[width, side * side])?,
            frames,
            merger: self
                .mlp(["v.post_ln", "mm.0", "mm.2"].map(Into::into), [width, MERGED * width, MERGED * width, out])?,
        };
        self.binder
            .check(network.deviation.iter().all(|&value| value > 0.0), "clip.vision.image_std is not positive")?;
        for width in [3 * patch * patch, 3 * width, hidden, out / MERGED] {
            self.binder.loader.declare_buffer(width);
        }
        Ok((network, [patch, width, heads]))
    }

    fn channels(&self, key: &str) -> Result<[f32; 3]> {
        let values: Vec<f32> = self.binder.key(key)?;
        values.try_into().map_err(|_| self.binder.fault(format_args!("clip.{key} does not have three values")))
    }

    /// A tensor of this shape, with its last axis as the rows.
    fn rows(&mut self, name: &str, shape: &[usize]) -> Result<Rows> {
        let tensor =
            self.file.tensor(name)?.ok_or_else(|| self.binder.fault(format_args!("tensor {name} is missing")))?;
        self.binder.check(
            tensor.shape == shape,
            format_args!("tensor {name} has the shape {:?}, but the encoder's keys imply {shape:?}", tensor.shape),
        )?;
        self.binder
            .check(tensor.rows.scales.is_none(), format_args!("tensor {name} has a scale, which is not supported"))?;
        self.bound.insert(name.into());
        let count = shape[shape.len() - 1];
        Ok(Rows { count, columns: shape.iter().product::<usize>() / count, ..tensor.rows })
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Matrix> {
        self.rows(name, shape).map(|rows| self.binder.loader.declare_matrix(rows))
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Vector> {
        self.bound.insert(name.into());
        self.binder.vector(name.trim_end_matches(".weight"), &[len])
    }

    fn linear(&mut self, name: &str, columns: usize, rows: usize) -> Result<Linear> {
        let matrix = self.matrix(&format!("{name}.weight"), &[columns, rows])?;
        Ok(Linear { matrix, bias: Some(self.vector(&format!("{name}.bias"), rows)?) })
    }

    fn norm(&mut self, name: &str, group: usize) -> Result<Norm> {
        Ok(Norm {
            kind: NormKind::Layer,
            weight: Some(self.vector(&format!("{name}.weight"), group)?),
            bias: Some(self.vector(&format!("{name}.bias"), group)?),
            group,
            epsilon: self.binder.key("vision.attention.layer_norm_epsilon")?,
        })
    }

    /// The widths are those of the norm, the input, the hidden layer and the output.
    fn mlp(&mut self, [norm, up, down]: [String; 3], [group, input, hidden, output]: [usize; 4]) -> Result<Mlp> {
        Ok(Mlp {
            norm: self.norm(&norm, group)?,
            up: self.linear(&up, input, hidden)?,
            down: self.linear(&down, hidden, output)?,
        })
    }
}

//! Converts the vision encoder of a Qwen checkpoint to an `mmproj` file, as llama.cpp's converter writes it.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::layout::{Care, Tensor};
use super::safetensors::{Checkpoint, PREPROCESSOR, read_json};
use super::source::View;
use super::{Precision, write_tensors};
use crate::Result;
use crate::error::ensure;
use crate::gguf::Writer;

const MOST_BLOCKS: usize = 1024;
/// transformers has it in its code.
const EPSILON: f32 = 1e-6;

#[derive(Deserialize)]
struct Preprocessor {
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

/// Writes the vision encoder of the checkpoint in `folder` to the GGUF file `output` in F16, for the setting `mmproj`.
/// [`Survey::takes_images`](super::Survey::takes_images) says whether there is one. The rest is as for
/// [`convert`](super::convert).
pub fn convert_encoder(folder: &Path, output: &Path, progress: impl FnMut(u64, u64)) -> Result<()> {
    let path = folder.join("config.json");
    let config = Config::new(&read_json::<Value>(&path)?["vision_config"]);
    let Preprocessor { image_mean, image_std } = read_json(&folder.join(PREPROCESSOR))?;
    let mut writer = Writer::default();
    writer.key("general.architecture", "clip").key("general.type", "mmproj");
    writer.key("general.file_type", Precision::F16.file_type());
    writer.key("clip.has_vision_encoder", true).key("clip.projector_type", "qwen3vl_merger").key("clip.use_gelu", true);
    writer.key("clip.vision.image_mean", image_mean.to_vec()).key("clip.vision.image_std", image_std.to_vec());
    writer.key("clip.vision.attention.layer_norm_epsilon", EPSILON);

    let mut layout = EncoderLayout { checkpoint: Checkpoint::open_encoder(folder)?, tensors: Vec::new() };
    let snapshots = std::mem::take(&mut layout.checkpoint.snapshots);
    layout.fill(&config, &mut writer).map_err(|error| error.about(format!("{}: vision_config", path.display())))?;
    layout.checkpoint.finish().map_err(|error| error.about(folder.display()))?;
    write_tensors(writer, &layout.tensors, &snapshots, output, Precision::F16, progress)
}

struct EncoderLayout {
    checkpoint: Checkpoint,
    tensors: Vec<Tensor>,
}

impl EncoderLayout {
    fn fill(&mut self, config: &Config, writer: &mut Writer) -> Result<()> {
        let mut size =
            |from, to| config.size(from).inspect(|&size| _ = writer.key(format!("clip.vision.{to}"), size as u32));
        let (width, hidden) =
            (size("hidden_size", "embedding_length")?, size("intermediate_size", "feed_forward_length")?);
        let (patch, blocks) = (size("patch_size", "patch_size")?, size("depth", "block_count")?);
        let (out, merge) =
            (size("out_hidden_size", "projection_dim")?, size("spatial_merge_size", "spatial_merge_size")?);
        size("num_heads", "attention.head_count")?;
        let positions = config.size("num_position_embeddings")?;
        writer.key("clip.vision.image_size", (positions.isqrt() * patch) as u32);
        ensure!(blocks <= MOST_BLOCKS && merge == 2, File, "its depth or its spatial_merge_size is not supported");
        let activation = config.optional::<String>("hidden_act")?.filter(|name| name != "gelu_pytorch_tanh");
        ensure!(
            activation.is_none(),
            File,
            "hidden_act is {:.60}, which is not supported",
            activation.unwrap_or_default()
        );

        // The checkpoint has one kernel for two frames, and GGUF one for each.
        let kernel = self.checkpoint.take("patch_embed.proj.weight", &[width, 3, 2, patch, patch])?;
        for (frame, name) in ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter().enumerate() {
            let view = View::new(vec![kernel.clone()]).rows(move |row| (row / patch * 2 + frame) * patch + row % patch);
            self.push(name.into(), &[patch, patch, 3, width], Care::Exact, view);
        }
        self.copy("patch_embed.proj", "v.patch_embd", "bias", &[width], Care::Exact)?;
        self.copy("pos_embed", "v.position_embd", "weight", &[width, positions], Care::Exact)?;
        for block in 0..blocks {
            for (from, to, shape) in [
                ("norm1", "ln1", &[width][..]),
                ("attn.qkv", "attn_qkv", &[width, 3 * width]),
                ("attn.proj", "attn_out", &[width, width]),
                ("norm2", "ln2", &[width]),
                ("mlp.linear_fc1", "ffn_up", &[width, hidden]),
                ("mlp.linear_fc2", "ffn_down", &[hidden, width]),
            ] {
                self.with_bias(&format!("blocks.{block}.{from}"), &format!("v.blk.{block}.{to}"), shape)?;
            }
        }
        self.with_bias("merger.norm", "v.post_ln", &[width])?;
        self.with_bias("merger.linear_fc1", "mm.0", &[4 * width, 4 * width])?;
        self.with_bias("merger.linear_fc2", "mm.2", &[4 * width, out])
    }

    fn push(&mut self, name: String, shape: &[usize], care: Care, view: View) {
        self.tensors.push(Tensor { name, shape: shape.into(), care, source: view.into() });
    }

    fn copy(&mut self, from: &str, to: &str, part: &str, shape: &[usize], care: Care) -> Result<()> {
        let stored = self.checkpoint.take(&format!("{from}.{part}"), &Vec::from_iter(shape.iter().rev().copied()))?;
        self.push(format!("{to}.{part}"), shape, care, View::new(vec![stored]));
        Ok(())
    }

    /// A norm or a matrix.
    fn with_bias(&mut self, from: &str, to: &str, shape: &[usize]) -> Result<()> {
        self.copy(from, to, "weight", shape, if shape.len() == 1 { Care::Exact } else { Care::High })?;
        self.copy(from, to, "bias", &shape[shape.len() - 1..], Care::Exact)
    }
}

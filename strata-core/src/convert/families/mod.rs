//! What each family's config and tensors are called in GGUF, and in which order their rows go. The result is what
//! llama.cpp's converter writes.

mod deepseek;
mod gemma;
mod gpt_oss;
mod llama;
mod qwen;

use super::config::Config;
use super::layout::Layout;
use super::options;
use super::safetensors::Checkpoint;
use crate::Result;
use crate::error::error;

type Describe = fn(&mut Layout) -> Result<()>;

/// The `model_type` less any `_text`, the architecture's name in GGUF, and what fills the layout.
const ALL: [(&str, &str, Describe); 15] = [
    ("llama", "llama", llama::dense),
    ("mistral", "llama", llama::dense),
    ("mixtral", "llama", llama::mixtral),
    ("granitemoe", "granitemoe", llama::granite),
    ("qwen3", "qwen3", qwen::qwen3),
    ("qwen3_moe", "qwen3moe", qwen::qwen3),
    ("qwen3_next", "qwen3next", qwen::hybrid),
    ("qwen3_5", "qwen35", qwen::hybrid),
    ("qwen3_5_moe", "qwen35moe", qwen::hybrid),
    ("gpt_oss", "gpt-oss", gpt_oss::describe),
    ("gemma4", "gemma4", gemma::describe),
    ("glm4_moe", "glm4moe", deepseek::glm),
    ("glm4_moe_lite", "deepseek2", deepseek::v3),
    ("deepseek_v2", "deepseek2", deepseek::v2),
    ("deepseek_v3", "deepseek2", deepseek::v3),
];

/// Fails unless the GGUF architecture computes what the config describes.
pub fn lay_out(config: &Config, checkpoint: Option<Checkpoint>) -> Result<Layout<'_>> {
    let kind: String = config.require("model_type")?;
    let Some(&(_, architecture, describe)) = ALL.iter().find(|known| known.0 == kind.trim_end_matches("_text")) else {
        let known = ALL.map(|(kind, ..)| kind).join(", ");
        return Err(error!(File, "the architecture {kind:.50} cannot be converted; these can: {known}"));
    };
    let mut layout = Layout::new(architecture, config, checkpoint)?;
    describe(&mut layout)?;
    options::check(config)?;
    layout.finish().map(|()| layout)
}

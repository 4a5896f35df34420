//! All that must be the same in the engine that saves a conversation and one that uses its state.

use serde::{Deserialize, Serialize};

use crate::Effect;
use crate::backend::Footprint;
use crate::config::Settings;
use crate::engine::plan::Plan;

/// These only choose the tokens or which prefixes are kept, or count as a part of the model.
const IRRELEVANT: &[&str] = &[
    "system_prompt",
    "thinking",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "chat_template",
    "prompt_cache",
    "parked_mib",
    "kv_pool",
    "conversation_dir",
    "conversation_dir_mib",
    "lora",
    "lora_scale",
    "yarn_factor",
    "image_min_tokens",
    "image_max_tokens",
];

/// What any conversation must fit to be restored.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub context: usize,
    pub vocabulary: usize,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// A hash of the model's files and its adapters.
    pub model: u64,
    /// A hash of the source code that lays the state out.
    build: String,
    backend: String,
    /// Each as `key = value`.
    settings: Vec<String>,
    pub checkpoint_bytes: usize,
    pub page_bytes: usize,
}

impl Identity {
    pub fn new(model: u64, plan: &Plan, settings: &Settings, footprint: Footprint) -> Self {
        let matters = |key: &str, effect| match effect {
            _ if IRRELEVANT.contains(&key) => false,
            Effect::Lossy => true,
            Effect::Rounding => key == "reproducible" || settings.reproducible,
            Effect::Same => false,
        };
        let relevant = settings.list().into_iter().filter(|setting| matters(setting.key, setting.output));
        Self {
            model,
            build: concat!(env!("STATE_SOURCE_HASH"), env!("KERNEL_SOURCE_HASH")).into(),
            backend: match plan.on_gpu {
                // It says which layers each card has.
                true if settings.gpu.len() > 1 || settings.reproducible => plan.device.clone(),
                true => "one GPU".into(),
                false => "the CPU".into(),
            },
            settings: relevant.map(|setting| format!("{} = {}", setting.key, setting.value)).collect(),
            checkpoint_bytes: footprint.checkpoint,
            page_bytes: footprint.page,
        }
    }
}

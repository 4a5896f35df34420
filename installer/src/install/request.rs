//! The flags of an install, and how they enter the run config.

use anyhow::Result;

use crate::arch::{self, Backend};
use crate::error::refusal;
use crate::run_config::{self, Entry, RunConfig};
use crate::toolchain::ToolchainOptions;

/// What the command line asks of an install.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "What to install")]
pub struct Request {
    /// A name from `strata-setup models`, a hub name (owner/name[:VARIANT]), a GGUF file or a safetensors folder
    #[arg(long, global = true, value_name = "NAME or PATH")]
    pub model: Option<String>,
    /// A GGUF file, here or on the hub, with the model's draft head
    #[arg(long, global = true, value_name = "NAME or PATH")]
    pub mtp: Option<String>,
    /// What computes: cuda (NVIDIA), hip (AMD), cpu, or auto for the best that works
    #[arg(long, global = true, ignore_case = true, hide_possible_values = true)]
    pub backend: Option<Backend>,
    /// The card, as its driver counts them, or several that share the layers, the fastest last
    #[arg(long = "gpu", global = true, value_name = "INDEX", value_delimiter = ',')]
    pub gpus: Vec<u8>,
    /// GPU architectures to build for, such as sm_89 or gfx1201
    #[arg(long = "arch", global = true, value_name = "ARCH", value_delimiter = ',', value_parser = arch::parse)]
    pub archs: Vec<String>,
    /// A setting for the run config, which later runs leave alone
    #[arg(long = "set", global = true, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub settings: Vec<Entry>,
    /// End with the model's answer to this
    #[arg(long, global = true, value_name = "TEXT", allow_hyphen_values = true)]
    pub ask: Option<String>,
    /// Ask nothing. Without --model, a first install takes the small model
    #[arg(long, short, global = true, help_heading = "General")]
    pub yes: bool,
    #[command(flatten)]
    pub toolchain: ToolchainOptions,
}

impl Request {
    /// Writes the flags into the config as the user's own values, so that later runs keep to them.
    pub(super) fn applied_to(&self, mut config: RunConfig) -> RunConfig {
        if let Some(backend) = self.backend {
            config.release("gpu");
            config.set_memo("archs", "");
            match backend {
                Backend::Auto => config.release("backend"),
                _ => config.set_users(&Entry::new("backend", backend.to_string(), "your choice")),
            }
        }
        if !self.archs.is_empty() {
            config.set_memo("archs", &self.archs.join(" "));
        }
        let gpu = match self.gpus[..] {
            [] => None,
            [one] => Some(i64::from(one).into()),
            _ => Some(toml_edit::Value::from_iter(self.gpus.iter().map(|&index| i64::from(index)))),
        };
        let gpu = gpu.map(|value| Entry::new("gpu", value, "your choice"));
        gpu.iter().chain(&self.settings).for_each(|entry| config.set_users(entry));
        config
    }
}

fn parse_setting(text: &str) -> Result<Entry> {
    let (key, value) = text.split_once('=').ok_or_else(|| refusal!("expected KEY=VALUE"))?;
    checked_setting(key, value, "your choice")
}

/// A setting as the engine reads it: under its own name, with its paths absolute.
pub(super) fn checked_setting(key: &str, value: &str, reason: &str) -> Result<Entry> {
    let mut config = run_config::defaults();
    config.set(key, value)?;
    let setting = config.get(key)?;
    Ok(Entry::new(setting.key, run_config::typed(&setting.value), reason))
}

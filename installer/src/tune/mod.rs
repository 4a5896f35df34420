//! Proves an install's arithmetic, and tunes its speed.

pub mod bench;
pub mod calibrate;
pub mod check;
mod contest;
pub mod gemm;
pub mod report;

use std::path::Path;

use anyhow::Result;
use strata_core::Config;

/// For the start of a child process: the run config with `KEY=VALUE` settings on top, and its variables set.
fn load_config(path: &Path, settings: &[String]) -> Result<Config> {
    let mut config = Config::load(Some(path))?;
    for (key, value) in settings.iter().filter_map(|setting| setting.split_once('=')) {
        config.set(key, value)?;
    }
    // SAFETY: this process has no other thread yet.
    unsafe { config.apply_environment() };
    Ok(config)
}

//! The cards that a HIP runtime lists.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use strata_core::Device;

use crate::{files, run_config};

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    pub arch: String,
    pub vram_bytes: u64,
    pub shares_ram: bool,
}

/// The body of the `list-radeons` step: a line of JSON for each card that the runtime in `folder` sees.
pub fn print_radeons(folder: &Path) -> Result<()> {
    let mut config = run_config::defaults();
    config.set("library_dirs", &files::path_text(folder)?)?;
    for device in Device::list(&config)?.into_iter().filter(|device| device.backend == "hip") {
        let Device { name, architecture: arch, vram_bytes, integrated: shares_ram, .. } = device;
        writeln!(io::stdout(), "\n{}", serde_json::to_string(&Listed { name, arch, vram_bytes, shares_ram })?)?;
    }
    Ok(())
}

//! `stamp.json`, which vouches for one architecture's modules. `kernels/stamp.cmake` or strata-setup writes it, last.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{ensure, error};

/// What a folder of modules was built from, for and by.
#[derive(Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the keys of the file")]
pub struct Stamp {
    pub version: u32,
    /// The hash of the kernels' source.
    pub source: String,
    pub arch: String,
    pub wave_size: u32,
    pub compiler: String,
    pub options: BTreeMap<String, bool>,
    /// Each file's size. A driver is not told an image's length, so it would read past the end of a short one.
    pub modules: BTreeMap<String, u64>,
}

impl Stamp {
    /// Its name in that folder.
    pub const FILE: &str = "stamp.json";
    /// Of its layout.
    pub const VERSION: u32 = 1;

    /// The stamp in `folder`, if it is that of modules built from this `source` for `arch`.
    pub fn read(folder: &Path, source: &str, arch: &str) -> Result<Self> {
        let text = std::fs::read(folder.join(Self::FILE));
        let text = text.map_err(|cause| error!(Config, "cannot read {}: {cause}", Self::FILE))?;
        let stamp: Self =
            serde_json::from_slice(&text).map_err(|cause| error!(Config, "{} is damaged: {cause}", Self::FILE))?;
        let is_current = stamp.version == Self::VERSION && stamp.source == source;
        ensure!(is_current, Config, "these kernels were built from another version of Strata");
        ensure!(stamp.arch == arch, Config, "these kernels are for {}, not {arch}", stamp.arch);
        Ok(stamp)
    }

    /// The folder of `root` that a GPU takes: that of its own architecture, or failing that of the latest PTX that its
    /// driver can compile.
    pub fn choose_arch(root: &Path, own: &str) -> Option<String> {
        let capability = own.strip_prefix("sm_").and_then(|number| number.parse().ok()).unwrap_or(0_u8);
        let ptx = (75..=capability).rev().map(|number| format!("compute_{number}"));
        [own.to_owned()].into_iter().chain(ptx).find(|arch| root.join(arch).join(Self::FILE).exists())
    }
}

//! `stamp.json`, which vouches for one architecture's modules. `kernels/stamp.cmake` or strata-setup writes it, last.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::config::Architecture;
use crate::error::{ensure, error};

/// What a folder of GPU modules was built from, for and by. The engine loads no modules without a current stamp.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stamp {
    version: u32,
    /// The hash of the kernels' source.
    source: String,
    /// The architecture that they were built for, which is also the folder's name.
    pub arch: String,
    /// The lanes in a warp.
    pub wave_size: u32,
    /// The name and version of what built them.
    pub compiler: String,
    /// Whether each build option, such as `WMMA`, was on.
    pub options: BTreeMap<String, bool>,
    /// Each file's size. A driver is not told an image's length, so it would read past the end of a short one.
    pub modules: BTreeMap<String, u64>,
}

impl Stamp {
    /// Its name in that folder.
    pub const FILE: &str = "stamp.json";
    const VERSION: u32 = 1;
    const SOURCE: &str = env!("KERNEL_SOURCE_HASH");

    /// The stamp for modules that were built from the kernel source of this very library.
    pub fn new(arch: &str, compiler: String, options: BTreeMap<String, bool>, modules: BTreeMap<String, u64>) -> Self {
        let source = Self::SOURCE.into();
        Self { version: Self::VERSION, source, arch: arch.into(), wave_size: 32, compiler, options, modules }
    }

    /// The stamp in `folder`, if it is that of modules built from this library's kernel source for `arch`.
    pub fn read(folder: &Path, arch: &str) -> Result<Self> {
        let text = std::fs::read(folder.join(Self::FILE));
        let text = text.map_err(|cause| error!(Config, "cannot read {}: {cause}", Self::FILE))?;
        let stamp: Self =
            serde_json::from_slice(&text).map_err(|cause| error!(Config, "{} is damaged: {cause}", Self::FILE))?;
        let is_current = stamp.version == Self::VERSION && stamp.source == Self::SOURCE;
        ensure!(is_current, Config, "these kernels were built from another version of Strata");
        ensure!(stamp.arch == arch, Config, "these kernels are for {}, not {arch}", stamp.arch);
        Ok(stamp)
    }

    /// The compiler's version alone, such as `13.0.88`. nvcc ends its own line with `V13.0.88`.
    pub fn compiler_version(&self) -> &str {
        self.compiler.rsplit([' ', 'V']).next().unwrap_or_default()
    }

    /// The folder of `root` that a GPU takes: that of its own architecture, or failing that of the latest PTX that its
    /// driver can compile.
    pub fn choose_arch(root: &Path, own: &str) -> Option<String> {
        let capability = Architecture(own).capability().unwrap_or(0).min(u8::MAX.into());
        let ptx = (1..=capability).rev().map(|number| format!("compute_{number}"));
        [own.to_owned()].into_iter().chain(ptx).find(|arch| root.join(arch).join(Self::FILE).exists())
    }
}

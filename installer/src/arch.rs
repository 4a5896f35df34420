//! Backends, and what setup makes of an [`Architecture`].

use anyhow::Result;
use clap::ValueEnum;
use derive_more::Display;
use serde::Serialize;
use strata_core::Architecture;

/// What computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, ValueEnum)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// The best card that works, or else the CPU
    Auto,
    Cpu,
    /// An NVIDIA card
    Cuda,
    /// An AMD card
    Hip,
}

/// The options of `kernels/CMakeLists.txt`, and whether each is on.
pub type BuildOptions = [(&'static str, bool); 3];

/// All that the architecture can use. Each can still be turned off at run time.
pub fn build_options(arch: &str) -> BuildOptions {
    [("PREFILL_MMQ", true), ("MMQ_KQUANTS", true), ("WMMA", Architecture(arch).has_wmma())]
}

/// The backend of an architecture that the kernels support.
pub fn check(arch: &str) -> Result<Backend> {
    Architecture(arch).check()?;
    Ok(if Architecture(arch).capability().is_some() { Backend::Cuda } else { Backend::Hip })
}

/// Reads an architecture as tools print it: `8.9`, `SM_89` or `gfx1030:xnack-`.
pub fn parse(text: &str) -> Result<String> {
    let name = text.split(':').next().unwrap_or(text).trim().to_lowercase();
    let digits = name.trim_start_matches("sm").replace('.', "");
    let name = if digits.parse::<u32>().is_ok() { format!("sm_{digits}") } else { name };
    check(&name).map(|_| name)
}

/// How much is known about Strata on the card of this name.
pub fn evidence(backend: Backend, arch: &str, name: &str) -> (&'static str, &'static str) {
    match (backend, Architecture(arch).is_reported()) {
        (Backend::Cuda, _) if name.contains("H100") => ("measured by us", "our GPU figures come from an H100"),
        (Backend::Cuda, true) => {
            ("only reported by others", "owners run the original Strata on it; ours ran on an H100")
        }
        (Backend::Cuda, false) => ("untested", "we know of no run on this architecture; ours ran on an H100"),
        (_, true) => (
            "only reported by others",
            "owners run the original Strata on it; ours is compiled and simulated, not yet run on AMD hardware",
        ),
        (_, false) => ("untested", "compiled and simulated, not yet run on AMD hardware"),
    }
}

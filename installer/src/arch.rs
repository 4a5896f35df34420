//! What is known about each GPU architecture.

use std::fmt::{self, Display};

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;
use strata_core::internal::AMD_ARCHITECTURES;

use crate::error::refusal;

const INTEGRATED: [&str; 13] = [
    "gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx1150",
    "gfx1151", "gfx1152", "gfx1153",
];
/// Those for which owners have published runs of the original Strata.
const REPORTED: [&str; 8] = ["sm_86", "sm_89", "sm_120", "gfx1030", "gfx1100", "gfx1151", "gfx1200", "gfx1201"];
const OLDEST_NVIDIA: u32 = 75;

/// What computes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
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

impl Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The options of `kernels/CMakeLists.txt`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct BuildOptions {
    pub prefill_mmq: bool,
    pub mmq_kquants: bool,
    pub wmma: bool,
}

impl BuildOptions {
    /// All that the architecture can use. Each can still be turned off at run time.
    pub fn of(arch: &str) -> Self {
        Self { prefill_mmq: true, mmq_kquants: true, wmma: arch.starts_with("gfx11") || arch.starts_with("gfx12") }
    }

    pub fn named(self) -> [(&'static str, bool); 3] {
        [("PREFILL_MMQ", self.prefill_mmq), ("MMQ_KQUANTS", self.mmq_kquants), ("WMMA", self.wmma)]
    }
}

/// The 89 of `sm_89`, or of `compute_89`, which is PTX for that card and later ones.
pub fn capability(arch: &str) -> Option<u32> {
    arch.strip_prefix("sm_").or(arch.strip_prefix("compute_"))?.parse().ok()
}

/// The backend of an architecture that the kernels support.
pub fn check(arch: &str) -> Result<Backend> {
    match capability(arch) {
        Some(OLDEST_NVIDIA..200) => Ok(Backend::Cuda),
        None if AMD_ARCHITECTURES.contains(&arch) => Ok(Backend::Hip),
        Some(_) => Err(refusal!("{arch} is not supported; Strata needs sm_{OLDEST_NVIDIA} (RTX 20) or later")),
        None => Err(refusal!(
            "{arch} is not supported; Strata runs on sm_{OLDEST_NVIDIA} and later, gfx1030-1032, gfx1100-1103, \
            gfx1150-1151 and gfx1200-1201"
        )),
    }
}

/// Reads an architecture as tools print it: `8.9`, `SM_89` or `gfx1030:xnack-`.
pub fn parse(text: &str) -> Result<String> {
    let name = text.split(':').next().unwrap_or(text).trim().to_lowercase();
    let digits = name.trim_start_matches("sm").replace('.', "");
    let name = if digits.parse::<u32>().is_ok() { format!("sm_{digits}") } else { name };
    check(&name).map(|_| name)
}

pub fn is_integrated(arch: &str) -> bool {
    INTEGRATED.contains(&arch)
}

/// How much is known about Strata on the card of this name.
pub fn evidence(backend: Backend, arch: &str, name: &str) -> (&'static str, &'static str) {
    match (backend, REPORTED.contains(&arch)) {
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

/// The variables that the vendor's runtime should start with, and why. The engine applies its own defaults itself.
pub fn environment(arch: &str) -> &'static [(&'static str, &'static str, &'static str)] {
    match arch.starts_with("gfx12") {
        true => {
            &[("GPU_MAX_HW_QUEUES", "2", "with 4 queues, R9700 owners report drafting 6-25% slower on some starts")]
        }
        false => &[],
    }
}

/// AMD's family of ROCm wheels for an architecture, and the version that owners report to work on it.
pub fn rocm_wheels(arch: &str) -> (&'static str, &'static str) {
    const USUAL: &str = "7.10.0a20251120";
    match arch {
        "gfx1030" | "gfx1031" | "gfx1032" => ("gfx103X-all", "7.13.0a20260515"),
        "gfx1103" => ("gfx110X-all", USUAL),
        "gfx1150" => ("gfx1150", USUAL),
        "gfx1151" => ("gfx1151", "7.14.0a20260608"),
        "gfx1200" | "gfx1201" => ("gfx120X-all", USUAL),
        _ => ("gfx110X-dgpu", USUAL),
    }
}

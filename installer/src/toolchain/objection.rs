//! Why a compiler or a runtime that is here must not be used for a card, although it would start.

use strata_core::Architecture;

use crate::detect::{Machine, version_numbers};

/// Whether `version` is `line`, or one within it: 12.8.93 is within 12.8, and 12.80 is not.
fn is_within(version: &str, line: &str) -> bool {
    version_numbers(version).starts_with(&version_numbers(line))
}

/// For the nvcc or NVRTC of this version, and for what it has built.
pub fn to_compiler(arch: &str, version: &str, machine: &Machine) -> Option<String> {
    Architecture(arch).capability()?;
    let major = *version_numbers(version).first()?;
    if major < 12 {
        return Some("the kernels are written for CUDA 12 or later".into());
    }
    if let Some(driver) = machine.cuda_12_driver().filter(|_| major > 12) {
        return Some(format!("driver {driver} loads only what CUDA 12 builds"));
    }
    let is_bad = Architecture(arch).bad_compilers().iter().any(|bad| is_within(version, bad));
    is_bad.then(|| format!("it is reported to build wrong kernels for {arch}"))
}

pub fn to_rocm(arch: &str, version: &str) -> Option<String> {
    let oldest = Architecture(arch).oldest_rocm();
    // A distribution's library may tell no more than its major version.
    let is_old = version_numbers(version) < version_numbers(oldest) && !is_within(oldest, version);
    if is_old {
        return Some(format!("{arch} needs ROCm {oldest} or later"));
    }
    let is_bad = Architecture(arch).bad_rocm().iter().any(|bad| is_within(version, bad));
    is_bad.then(|| format!("AMD does not support {arch} on it"))
}

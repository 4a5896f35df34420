//! What is known about each GPU architecture. The facts are in `kernels/architectures.json`, which CMake reads too.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;

use super::{Settings, Source, row_of, table::TABLE};
use crate::error::ensure;
use crate::{Log, Result};

static FACTS: LazyLock<Facts> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../../kernels/architectures.json")).expect("a test reads this file")
});

/// A name, its value, and the reason with its source.
type Preset = [&'static str; 3];

#[derive(Deserialize)]
#[serde(bound(deserialize = "'de: 'static"))]
struct Facts {
    /// The kernels run on this compute capability and every later one, whether it is listed or not.
    oldest_nvidia: u32,
    /// Of AMD's, the kernels run on these alone.
    architectures: BTreeMap<&'static str, Entry>,
    families: BTreeMap<&'static str, Family>,
    reported: Vec<&'static str>,
    integrated: Vec<&'static str>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Entry {
    family: Option<&'static str>,
    compiler_target: Option<&'static str>,
    bad_compilers: Vec<&'static str>,
    oldest_rocm: Option<&'static str>,
    bad_rocm: Vec<&'static str>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, bound(deserialize = "'de: 'static"))]
struct Family {
    wmma: bool,
    /// Defaults that differ from the built-in ones.
    settings: Vec<Preset>,
    environment: Vec<Preset>,
}

/// A GPU architecture by its name, such as `sm_89` or `gfx1201`. `compute_89` is PTX for `sm_89` and later cards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Architecture<'a>(pub &'a str);

impl<'a> Architecture<'a> {
    fn entry(self) -> Option<&'static Entry> {
        FACTS.architectures.get(self.0)
    }

    fn family(self) -> Option<&'static Family> {
        FACTS.families.get(self.entry()?.family?)
    }

    /// NVIDIA's compute capability: the 89 of `sm_89` or `compute_89`. AMD's architectures have none.
    pub fn capability(self) -> Option<u32> {
        self.0.strip_prefix("sm_").or(self.0.strip_prefix("compute_"))?.parse().ok()
    }

    /// Refuses an architecture that the kernels are not written for, and names those that they are.
    pub fn check(self) -> Result<()> {
        let Self(name) = self;
        let oldest = FACTS.oldest_nvidia;
        if let Some(capability) = self.capability() {
            let is_supported = (oldest..200).contains(&capability);
            ensure!(is_supported, Config, "{name} is not supported; Strata needs sm_{oldest} (RTX 20) or later");
        } else {
            let amd = FACTS.architectures.keys().copied().filter(|name| name.starts_with("gfx"));
            let amd = Vec::from_iter(amd).join(", ");
            let is_supported = self.entry().is_some();
            ensure!(is_supported, Config, "{name} is not supported; Strata runs on sm_{oldest} and later, {amd}");
        }
        Ok(())
    }

    /// The name to give a compiler. Hopper has its warpgroup instructions only as `sm_90a`.
    pub fn compiler_target(self) -> &'a str {
        self.entry().and_then(|entry| entry.compiler_target).unwrap_or(self.0)
    }

    /// The versions of nvcc and NVRTC that are reported to build wrong kernels for its generation, without an error.
    pub fn bad_compilers(self) -> &'static [&'static str] {
        let generation = self.capability().and_then(|number| FACTS.architectures.get(&*format!("sm_{}0", number / 10)));
        generation.map_or(&[], |entry| &entry.bad_compilers)
    }

    /// The first ROCm that AMD supports it on, of those that Strata runs on.
    pub fn oldest_rocm(self) -> &'static str {
        self.entry().and_then(|entry| entry.oldest_rocm).unwrap_or("6")
    }

    /// The later versions that AMD does not support it on.
    pub fn bad_rocm(self) -> &'static [&'static str] {
        self.entry().map_or(&[], |entry| &entry.bad_rocm)
    }

    /// Whether it has AMD's matrix instructions.
    pub fn has_wmma(self) -> bool {
        self.family().is_some_and(|family| family.wmma)
    }

    /// Whether it is one of AMD's APUs, supported or not.
    pub fn is_integrated(self) -> bool {
        FACTS.integrated.contains(&self.0)
    }

    /// Whether owners have published runs of the original Strata on it.
    pub fn is_reported(self) -> bool {
        FACTS.reported.contains(&self.0)
    }

    /// The variables that the vendor's runtime should start with: each name, its value and the reason.
    pub fn environment(self) -> &'static [[&'static str; 3]] {
        self.family().map_or(&[], |family| &family.environment)
    }
}

impl Settings {
    /// These settings with the defaults of a GPU architecture, such as `gfx1201`, wherever the user chose nothing.
    pub fn for_architecture(&self, architecture: &str, log: &Log) -> Self {
        let mut settings = self.clone();
        for [key, value, reason] in Architecture(architecture).family().iter().flat_map(|family| &family.settings) {
            if let Some(row) = row_of(key).filter(|&row| self.sources[row] == Source::Default) {
                (TABLE[row].assign)(&mut settings, value, Path::new(""));
                settings.sources[row] = Source::Architecture;
                log.debug(format_args!("{key} = {value} on {architecture}: {reason}"));
            }
        }
        settings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_architecture_has_its_family_and_valid_defaults() {
        for (&name, entry) in &FACTS.architectures {
            let architecture = Architecture(name);
            architecture.check().unwrap();
            assert_eq!(entry.family.is_some(), architecture.family().is_some(), "{name}");
            let settings = Settings::default().for_architecture(name, &Log::default()).list();
            for [key, value, _] in architecture.family().iter().flat_map(|family| &family.settings) {
                assert!(settings.iter().any(|setting| setting.key == *key && setting.value == *value), "{name}: {key}");
            }
        }
        for name in ["sm_70", "compute_61", "sm_890", "gfx906", "gfx1036", ""] {
            assert!(Architecture(name).check().is_err(), "{name}");
        }
    }
}

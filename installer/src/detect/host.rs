//! The CPU, memory, disk and distribution.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;

use super::System;
use crate::files;
use crate::progress::{Line, gibibytes, size};

/// One distribution's table of `data/advice.toml`: how to install what setup cannot.
#[derive(Clone, Deserialize)]
pub struct Advice {
    alias: Option<String>,
    pub nvidia_driver: String,
    pub cuda: String,
    pub clang: String,
    pub rocm: String,
}

pub struct Host {
    pub cores: usize,
    pub simd: &'static str,
    total_ram: Option<u64>,
    /// The tightest cgroup limit below the RAM, and its file.
    ram_limit: Option<(u64, PathBuf)>,
    /// The free bytes where models are downloaded to. A made-up machine has no disk.
    pub disk: Option<(u64, PathBuf)>,
    pub advice: Advice,
    pub is_wsl: bool,
}

/// The values of `key` in lines of the form `key : value` or `key=value`.
pub(super) fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = text.lines().filter_map(|line| line.split_once([':', '=']));
    pairs.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim().trim_matches('"'))
}

impl Host {
    pub(super) fn detect(system: &System, notes: &mut Vec<String>) -> Self {
        let mut read = |path| {
            system.text(path).unwrap_or_else(|| {
                notes.push(format!("{path} cannot be read."));
                String::new()
            })
        };
        let cpus = read("/proc/cpuinfo");
        let memory = read("/proc/meminfo");
        let cores = BTreeSet::from_iter(values(&cpus, "physical id").zip(values(&cpus, "core id"))).len();
        let flags: Vec<_> = values(&cpus, "flags").take(1).flat_map(str::split_whitespace).collect();
        let simd =
            [("avx512_vnni", "AVX-512 VNNI"), ("avx2", "AVX2")].into_iter().find(|(flag, _)| flags.contains(flag));
        let total_ram = values(&memory, "MemTotal").find_map(|value| value.trim_end_matches(" kB").parse::<u64>().ok());
        let total_ram = total_ram.map(|kibibytes| kibibytes << 10);
        let kernel = system.text("/proc/sys/kernel/osrelease").or_else(|| system.text("/proc/version"));
        let is_wsl = kernel.is_some_and(|kernel| kernel.to_lowercase().contains("microsoft"));
        let mut advice = advice(&system.text("/etc/os-release").unwrap_or_default());
        if is_wsl {
            advice.nvidia_driver = "update the NVIDIA driver in Windows, and install none inside WSL".into();
        }
        let ram_limit = strata_core::cgroup_memory_limit(&system.path("/"));
        let downloads = files::download_folder().ok().filter(|_| system.root.is_none());
        Self {
            cores: if cores > 0 { cores } else { values(&cpus, "processor").count() },
            simd: simd.map_or("no AVX2", |(_, name)| name),
            total_ram,
            ram_limit: ram_limit.filter(|(limit, _)| total_ram.is_none_or(|total| *limit < total)),
            disk: downloads.and_then(|folder| Some((files::free_bytes(&folder)?, folder))),
            advice,
            is_wsl,
        }
    }

    /// The RAM that a process here may use, or 0 if that is unknown.
    pub fn ram_bytes(&self) -> u64 {
        self.ram_limit.as_ref().map(|(limit, _)| *limit).or(self.total_ram).unwrap_or(0)
    }

    pub(super) fn lines(&self) -> Vec<Line> {
        let cpu = Line::new("CPU", format!("{} cores, {}", self.cores, self.simd), "/proc/cpuinfo");
        let mut lines = Vec::from_iter((self.cores > 0).then_some(cpu));
        lines.extend(self.total_ram.map(|bytes| Line::new("RAM", gibibytes(bytes), "/proc/meminfo")));
        if let Some((bytes, file)) = &self.ram_limit {
            lines.push(Line::new("RAM", format!("limited to {}", gibibytes(*bytes)), file.to_string_lossy()));
        }
        if let Some((bytes, folder)) = &self.disk {
            lines.push(Line::new("Disk", format!("{} free", size(*bytes)), folder.to_string_lossy()));
        }
        lines.extend(self.is_wsl.then(|| Line::new("System", "WSL", "the kernel's version")));
        lines
    }
}

fn advice(os_release: &str) -> Advice {
    let all: BTreeMap<String, Advice> = toml::from_str(include_str!("../../data/advice.toml")).expect("valid advice");
    let of = |id: &str| all.get(id).or(all.values().find(|advice| advice.alias.as_deref() == Some(id)));
    let mut ids = values(os_release, "ID").chain(values(os_release, "ID_LIKE")).flat_map(str::split_whitespace);
    ids.find_map(of).unwrap_or(&all["linux"]).clone()
}

//! The CPU, memory, disk and system.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::progress::{Line, gibibytes, size};

/// One system's table of `data/advice.toml`: how to install what setup cannot.
#[derive(Clone, Deserialize)]
pub struct Advice {
    alias: Option<String>,
    pub nvidia_driver: String,
    pub cuda: String,
    pub clang: String,
    pub rocm: String,
}

impl Advice {
    /// For the first of a system's names that has a table.
    pub fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let all: BTreeMap<String, Self> = toml::from_str(include_str!("../../data/advice.toml")).expect("valid advice");
        let of = |name: &str| all.get(name).or(all.values().find(|advice| advice.alias.as_deref() == Some(name)));
        names.into_iter().find_map(of).unwrap_or(&all["linux"]).clone()
    }
}

pub struct Host {
    pub cores: usize,
    pub has_avx2: bool,
    pub has_avx512_vnni: bool,
    pub total_ram: Option<u64>,
    /// Where the facts of the CPU and of the RAM come from.
    pub sources: [&'static str; 2],
    /// The tightest cgroup limit below the RAM, and its file.
    pub ram_limit: Option<(u64, PathBuf)>,
    /// The free bytes where models are downloaded to.
    pub disk: Option<(u64, PathBuf)>,
    /// The PCI vendor of each graphics card that is plugged in, with or without a driver.
    pub card_vendors: Vec<u16>,
    pub advice: Advice,
    pub is_wsl: bool,
    /// Whether Windows drives the cards, as it does under WSL too.
    pub is_wddm: bool,
}

impl Host {
    /// The RAM that a process here may use, or 0 if that is unknown.
    pub fn ram_bytes(&self) -> u64 {
        self.ram_limit.as_ref().map(|(limit, _)| *limit).or(self.total_ram).unwrap_or(0)
    }

    pub(super) fn lines(&self) -> Vec<Line> {
        let [cpu_source, ram_source] = self.sources;
        let simd = match (self.has_avx512_vnni, self.has_avx2) {
            (true, _) => "AVX-512 VNNI",
            (_, true) => "AVX2",
            _ => "no AVX2",
        };
        let cpu = Line::new("CPU", format!("{} cores, {simd}", self.cores), cpu_source);
        let mut lines = Vec::from_iter((self.cores > 0).then_some(cpu));
        lines.extend(self.total_ram.map(|bytes| Line::new("RAM", gibibytes(bytes), ram_source)));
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

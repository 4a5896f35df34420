//! Facts about the machine, each with its source. Nothing here fails: what cannot be read becomes a note.

mod host;
mod nvidia;
pub mod runtime;
pub mod toolkits;
mod visibility;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

pub use self::host::{Advice, Host};
use self::toolkits::{Kind, Tool};
use crate::arch::Backend;
use crate::progress::{Line, gibibytes};
use crate::{files, os};

/// Their numbers as PCI vendors.
pub const AMD: u16 = 0x1002;
const NVIDIA: u16 = 0x10de;

/// The system's files, which a made-up root can stand in for.
pub struct System {
    pub root: Option<PathBuf>,
}

impl System {
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let below = path.components().skip_while(|part| matches!(part, Component::Prefix(_) | Component::RootDir));
        match &self.root {
            Some(root) if !path.starts_with(root) => root.components().chain(below).collect(),
            _ => path.to_owned(),
        }
    }

    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(files::read_text(&self.path(path)).ok()?.trim().to_owned())
    }

    /// The entries of a folder whose names start with `start`.
    pub fn entries(&self, folder: impl AsRef<Path>, start: &str) -> Vec<PathBuf> {
        let entries = files::entries(&self.path(folder)).into_iter();
        entries.filter(|entry| files::file_name(entry).starts_with(start)).collect()
    }

    /// The free bytes where models are downloaded to. A made-up machine has no disk.
    pub fn download_disk(&self) -> Option<(u64, PathBuf)> {
        let folder = files::download_folder().ok().filter(|_| self.root.is_none())?;
        Some((files::free_bytes(&folder)?, folder))
    }
}

#[derive(Debug, Clone)]
pub struct Card {
    pub backend: Backend,
    /// Its place among its vendor's cards.
    pub index: usize,
    /// Its place among those that the environment leaves visible, which is what the setting `gpu` counts.
    pub ordinal: Option<usize>,
    pub name: String,
    /// As its runtime reports it.
    pub arch: String,
    pub uuid: Option<String>,
    /// The UUID and VRAM of each of its MIG devices.
    pub mig_slices: Vec<(String, u64)>,
    pub vram_bytes: u64,
    pub integrated: bool,
    /// Whether its VRAM is part of the RAM. An integrated GPU's is not, if the BIOS has set it aside.
    pub shares_ram: bool,
    pub drives_display: bool,
    pub driver: Option<String>,
    /// Why Strata cannot use it.
    pub obstacle: Option<String>,
    pub source: &'static str,
}

impl Card {
    pub fn new(backend: Backend, index: usize, arch: String, source: &'static str) -> Self {
        Self {
            backend,
            index,
            ordinal: Some(index),
            name: String::new(),
            arch,
            uuid: None,
            mig_slices: Vec::new(),
            vram_bytes: 0,
            integrated: false,
            shares_ram: false,
            drives_display: false,
            driver: None,
            obstacle: None,
            source,
        }
    }

    pub fn label(&self) -> String {
        format!("{} {}", if self.backend == Backend::Cuda { "NVIDIA GPU" } else { "AMD GPU" }, self.index)
    }

    fn line(&self) -> Line {
        let mut parts = vec![format!("{}: {}", self.index, self.name), self.arch.clone(), gibibytes(self.vram_bytes)];
        parts.extend(
            self.integrated
                .then(|| if self.shares_ram { "integrated" } else { "integrated, set aside by the BIOS" }.into()),
        );
        parts.extend(self.driver.iter().map(|driver| format!("driver {driver}")));
        parts.extend(self.drives_display.then(|| "drives a display".into()));
        Line::new(if self.backend == Backend::Cuda { "NVIDIA" } else { "AMD" }, parts.join(", "), self.source)
    }
}

/// The variables that a GPU's runtime will see: the process's own, and then these of the run config.
#[derive(Default)]
pub struct Variables(pub BTreeMap<String, String>);

impl Variables {
    pub fn get(&self, name: &str) -> Option<String> {
        std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()).or_else(|| self.0.get(name).cloned())
    }
}

/// A variable that changes what a runtime makes of the cards, so that the run config must repeat it.
pub struct Kept {
    pub backend: Backend,
    pub name: String,
    pub value: String,
    pub reason: &'static str,
}

pub struct Machine {
    pub host: Host,
    pub cards: Vec<Card>,
    pub kept: Vec<Kept>,
    pub tools: Vec<Tool>,
    pub notes: Vec<String>,
    /// Whether there seems to be a Radeon under Windows or WSL, which it would take a ROCm to tell more of.
    pub has_unseen_radeon: bool,
}

impl Machine {
    /// `library_dirs` are searched for ROCm before the system is.
    pub fn detect(system: &System, library_dirs: &[PathBuf], variables: &Variables) -> Self {
        let mut notes = Vec::new();
        let host = os::detect::host(system, &mut notes);
        let cards = nvidia::cards(system, &host, &mut notes);
        let mut machine = Self { host, cards, kept: Vec::new(), tools: Vec::new(), notes, has_unseen_radeon: false };
        os::detect::add_radeons_and_tools(&mut machine, system, library_dirs, variables);
        machine.hide_cards(variables);
        machine
    }

    pub fn keep(&mut self, backend: Backend, name: &str, value: String, reason: &'static str) {
        if self.kept.iter().all(|kept| kept.backend != backend || kept.name != name) {
            self.kept.push(Kept { backend, name: name.into(), value, reason });
        }
    }

    /// The version of NVIDIA's driver, if it is too old for CUDA 13.
    pub fn cuda_12_driver(&self) -> Option<&str> {
        let mut drivers = self.cards.iter().filter_map(|card| card.driver.as_deref());
        drivers.find(|driver| version_numbers(driver).first().is_some_and(|&major| major < nvidia::CUDA_13_DRIVER))
    }

    pub fn lines(&self) -> Vec<Line> {
        // hiprtc is a part of its ROCm.
        let tools = self.tools.iter().filter(|tool| tool.kind != Kind::Hiprtc).map(Tool::line);
        self.cards.iter().map(Card::line).chain(self.host.lines()).chain(tools).collect()
    }
}

/// The leading numbers of a version such as `7.13.0a20260515`, for ordering.
pub fn version_numbers(version: &str) -> Vec<u64> {
    version.split(|letter: char| !letter.is_ascii_digit()).map_while(|part| part.parse().ok()).collect()
}

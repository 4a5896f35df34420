//! Facts about the machine, each with its source. Nothing here fails: what cannot be read becomes a note.

mod amd;
mod host;
mod nvidia;
pub mod toolkits;
mod visibility;
mod wsl;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use self::host::Host;
use self::toolkits::{Kind, Tool};
use crate::arch::Backend;
use crate::files;
use crate::progress::{Line, gibibytes};

/// The system's files, which a made-up root can stand in for.
pub struct System {
    pub root: Option<PathBuf>,
}

impl System {
    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match &self.root {
            Some(root) if !path.starts_with(root) => root.join(path.strip_prefix("/").unwrap_or(path)),
            _ => path.to_owned(),
        }
    }

    fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(files::read_text(&self.path(path)).ok()?.trim().to_owned())
    }

    fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.text(path)?.parse().ok()
    }

    /// The entries of a folder whose names start with `start`.
    fn entries(&self, folder: impl AsRef<Path>, start: &str) -> Vec<PathBuf> {
        let entries = files::entries(&self.path(folder)).into_iter();
        entries.filter(|entry| files::file_name(entry).starts_with(start)).collect()
    }

    /// Whether a graphics card of this PCI vendor is plugged in, with or without a driver.
    fn has_card_of(&self, vendor: &str) -> bool {
        self.entries("/sys/bus/pci/devices", "").iter().any(|device| {
            self.text(device.join("vendor")).is_some_and(|id| id == vendor)
                && self.text(device.join("class")).is_some_and(|class| class.starts_with("0x03"))
        })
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
    fn new(backend: Backend, index: usize, arch: String, source: &'static str) -> Self {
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
    fn get(&self, name: &str) -> Option<String> {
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
    /// Whether there seems to be a Radeon under WSL, which it would take a ROCm to tell more of.
    pub has_unseen_radeon: bool,
}

impl Machine {
    /// `library_dirs` are searched for ROCm before the system is.
    pub fn detect(system: &System, library_dirs: &[PathBuf], variables: &Variables) -> Self {
        let mut notes = Vec::new();
        let host = Host::detect(system, &mut notes);
        let cards = nvidia::cards(system, &host, &mut notes);
        let mut machine = Self { host, cards, kept: Vec::new(), tools: Vec::new(), notes, has_unseen_radeon: false };
        machine.add_radeons(system, variables);
        machine.tools = toolkits::detect(system, library_dirs, machine.host.is_wsl, &mut machine.notes);
        if machine.host.is_wsl && machine.cards.iter().all(|card| card.backend != Backend::Hip) {
            machine.add_wsl_radeons(system, variables);
        }
        machine.hide_cards(variables);
        machine
    }

    fn keep(&mut self, backend: Backend, name: &str, value: String, reason: &'static str) {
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

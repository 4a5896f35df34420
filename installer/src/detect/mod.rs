//! Facts about the machine, each with its source. Nothing here fails: what cannot be read becomes a note.

mod amd;
mod host;
mod nvidia;
pub mod toolkits;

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
    pub ordinal: usize,
    pub name: String,
    pub arch: String,
    /// For an integrated GPU, all the RAM that it can use.
    pub vram_bytes: u64,
    pub integrated: bool,
    pub drives_display: bool,
    pub driver: Option<String>,
    /// Why Strata cannot use it.
    pub obstacle: Option<String>,
    pub source: &'static str,
}

impl Card {
    pub fn label(&self) -> String {
        format!("{} {}", if self.backend == Backend::Cuda { "NVIDIA GPU" } else { "AMD GPU" }, self.index)
    }

    fn line(&self) -> Line {
        let mut parts = vec![format!("{}: {}", self.index, self.name), self.arch.clone(), gibibytes(self.vram_bytes)];
        parts.extend(self.integrated.then(|| "integrated".into()));
        parts.extend(self.driver.iter().map(|driver| format!("driver {driver}")));
        parts.extend(self.drives_display.then(|| "drives a display".into()));
        Line::new(if self.backend == Backend::Cuda { "NVIDIA" } else { "AMD" }, parts.join(", "), self.source)
    }
}

pub struct Machine {
    pub host: Host,
    pub cards: Vec<Card>,
    /// The variables that hide some cards. The run config repeats them, since they change how cards are counted.
    pub visibility: Vec<(Backend, &'static str, String)>,
    pub tools: Vec<Tool>,
    pub notes: Vec<String>,
}

impl Machine {
    /// `library_dirs` are searched for ROCm before the system is.
    pub fn detect(system: &System, library_dirs: &[PathBuf]) -> Self {
        let mut notes = Vec::new();
        let host = Host::detect(system, &mut notes);
        let mut cards = nvidia::cards(system, &host, &mut notes);
        cards.extend(amd::cards(system, &host, &mut notes));
        let tools = toolkits::detect(system, library_dirs, &mut notes);
        let mut machine = Self { host, cards, visibility: Vec::new(), tools, notes };
        // The runtimes apply them in this order.
        machine.hide_cards(Backend::Cuda, "CUDA_VISIBLE_DEVICES");
        machine.hide_cards(Backend::Hip, "ROCR_VISIBLE_DEVICES");
        machine.hide_cards(Backend::Hip, "HIP_VISIBLE_DEVICES");
        machine
    }

    /// Follows a list of numbers. Cards named by UUID are left as they are.
    fn hide_cards(&mut self, backend: Backend, variable: &'static str) {
        let Ok(value) = std::env::var(variable) else { return };
        let numbers = value.split(',').filter(|part| !part.is_empty()).map(|part| part.trim().parse::<isize>());
        let Ok(visible) = numbers.collect::<Result<Vec<_>, _>>() else { return };
        for card in self.cards.iter_mut().filter(|card| card.backend == backend) {
            match visible.iter().position(|&number| number == card.ordinal as isize) {
                Some(ordinal) => card.ordinal = ordinal,
                None => card.obstacle = Some(format!("{variable} hides it")),
            }
        }
        self.visibility.push((backend, variable, value));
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

//! The GPUs that an engine could use.

use crate::config::{BackendChoice, Settings};
use crate::gpu::driver;
use crate::{Config, Log, Result, Setting};

/// A GPU of this machine.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The value of the setting `backend` that chooses it: `cuda` or `hip`.
    pub backend: &'static str,
    /// The value of the setting `gpu` that chooses it.
    pub index: usize,
    /// Its name, for people.
    pub name: String,
    /// Such as `sm_89` or `gfx1201`.
    pub architecture: String,
    /// All its memory.
    pub vram_bytes: u64,
    /// Whether that memory is the host's RAM.
    pub integrated: bool,
    /// Whether it is one that the config would try.
    pub selected: bool,
}

impl Device {
    /// Every GPU whose driver works, NVIDIA's first. [`Plan::fallback`](crate::Plan::fallback) says why one is missing.
    pub fn list(config: &Config) -> Result<Vec<Self>> {
        Ok(Self::found(&config.resolve()?))
    }

    pub(super) fn choice(backend: &str) -> BackendChoice {
        if backend == "hip" { BackendChoice::Hip } else { BackendChoice::Cuda }
    }

    pub(super) fn found(settings: &Settings) -> Vec<Self> {
        let mut list = Vec::<Self>::new();
        for (backend, choice) in ["cuda", "hip"].map(|backend| (backend, Self::choice(backend))) {
            let is_open = settings.backend == BackendChoice::Auto && !list.iter().any(|device| device.selected);
            let devices = driver::list(choice, &settings.library_dirs).unwrap_or_default();
            list.extend(devices.into_iter().enumerate().map(|(index, device)| Self {
                backend,
                index,
                name: device.name,
                architecture: device.arch,
                vram_bytes: device.total_bytes as u64,
                integrated: device.integrated,
                selected: settings.gpu.contains(&index) && (is_open || settings.backend == choice),
            }));
        }
        list
    }

    /// [`Config::settings`] as they are on this GPU, with the defaults of its architecture.
    pub fn settings(&self, config: &Config) -> Result<Vec<Setting>> {
        Ok(config.resolve()?.for_architecture(&self.architecture, &Log::default()).list())
    }
}

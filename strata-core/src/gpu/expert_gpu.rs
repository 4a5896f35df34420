//! Opens a card of `expert_gpus`.

use super::driver::{self, Gpu, Stream};
use super::launcher::Catalogue;
use crate::config::{Architecture, BackendChoice, Settings};
use crate::error::ensure;
use crate::{Log, Result};

/// What of the card outlasts a release of its VRAM.
pub struct ExpertGpu {
    pub stream: Stream,
    /// For experts on their way to its VRAM.
    pub copies: Stream,
    pub kernels: Catalogue,
    pub gpu: Gpu,
    pub index: usize,
}

/// Names the card in its errors.
pub fn on_card<T>(index: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.about(format_args!("GPU {index} of expert_gpus")))
}

impl ExpertGpu {
    /// Opens card `index` of the `first` one's vendor.
    pub fn open(index: usize, first: &Gpu, settings: &Settings, log: &Log) -> Result<Self> {
        let is_nvidia = Architecture(&first.device().arch).capability().is_some();
        let backend = if is_nvidia { BackendChoice::Cuda } else { BackendChoice::Hip };
        on_card(index, || {
            let gpu = driver::open(&Settings { backend, gpu: vec![index], ..settings.clone() })?;
            let device = gpu.device();
            ensure!(!device.is_apu, Config, "the {} has no VRAM of its own", device.name);
            let kernels = Catalogue::load(&gpu, &settings.for_architecture(&device.arch, log))?;
            Ok(Self { stream: Stream::new(&gpu)?, copies: Stream::new(&gpu)?, kernels, gpu, index })
        })
    }
}

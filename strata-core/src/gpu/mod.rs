//! The backend for GPUs, written once against [`driver`]. `docs/architecture.md` tells how its parts fit together.

mod args;
mod backend;
mod blocks;
mod declared;
mod dense;
pub mod driver;
mod encoder;
mod expert_gpu;
mod feed_forward;
mod flash;
mod gemm;
mod header;
mod inputs;
mod kv_cache;
mod launcher;
mod loaded;
mod mapped;
mod matmul;
mod micro_batch;
mod offload;
mod plan;
mod pointer;
mod record;
mod recurrent;
mod split;
mod summaries;
#[cfg(test)]
pub mod tests;
mod weights;
mod workspace;

use std::sync::{Arc, OnceLock};

pub use self::backend::GpuLoader;
use self::driver::{Event, Gpu, Stream};
use self::expert_gpu::ExpertGpu;
use self::gemm::Multipliers;
pub use self::gemm::{GemmCase, GemmTable, GemmTuning, TileCheck};
use self::launcher::Catalogue;
use self::micro_batch::MICRO_BATCHES;
pub use self::split::SplitLoader;
use crate::backend::{Capacity, Declared};
use crate::config::{KvChoice, Settings};
use crate::error::ensure;
use crate::experts::{RamBudget, VramTier};
use crate::{Log, Result};

/// What every part of the backend reads, and none changes once the model is loaded.
struct Context {
    /// For every pass, drafts included.
    stream: Stream,
    /// For a window's later micro-batches, and the event by which the first stream waits for the last.
    sides: [Stream; MICRO_BATCHES - 1],
    joined: Event,
    /// For experts on their way to VRAM.
    copies: Stream,
    /// Keeps the host within a layer of the GPU during a chunk.
    milestone: Event,
    kernels: Catalogue,
    multipliers: Multipliers,
    gpu: Gpu,
    expert_gpus: Vec<Arc<ExpertGpu>>,
    settings: Settings,
    log: Log,
    capacity: Capacity,
    declared: Declared,
    /// Whether other cards have some of the layers, and then this card's part of the RAM for experts.
    is_one_of_several: bool,
    expert_ram: OnceLock<u64>,
}

impl Context {
    fn open(settings: &Settings, capacity: Capacity, log: &Log) -> Result<Self> {
        let gpu = driver::open(settings)?;
        let settings = &settings.for_architecture(&gpu.device().arch, log);
        ensure!(settings.kv != KvChoice::F32, Config, "kv is f32, but a GPU stores the KV cache as fp16, int8 or int4");
        // Always these four streams in this order, because HIP maps streams to hardware queues by their order.
        let stream = Stream::new(&gpu)?;
        let sides = [Stream::new(&gpu)?, Stream::new(&gpu)?];
        let copies = Stream::new(&gpu)?;
        let kernels = Catalogue::load(&gpu, settings)?;
        log.debug(format_args!("the kernels were built by {}", kernels.modules.compiler()));
        Ok(Self {
            stream,
            sides,
            joined: Event::new(&gpu)?,
            copies,
            milestone: Event::new(&gpu)?,
            multipliers: Multipliers::load(&gpu, &kernels, settings, log)?,
            kernels,
            gpu,
            expert_gpus: Vec::new(),
            settings: settings.clone(),
            log: log.clone(),
            capacity,
            declared: Declared::default(),
            is_one_of_several: false,
            expert_ram: OnceLock::new(),
        })
    }

    /// How many of each layer's experts RAM holds.
    fn ram_budget(&self, vram: &VramTier) -> RamBudget {
        match self.expert_ram.get() {
            Some(&share) => RamBudget::within(&self.settings, &vram.ram_demands(), share),
            None => RamBudget::new(&self.settings, &vram.ram_demands(), self.capacity.ram),
        }
    }
}

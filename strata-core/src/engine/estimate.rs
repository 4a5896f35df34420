//! A plan's memory figures where there can be no [`Plan`](crate::Plan): before the model is downloaded, or for a card
//! whose driver or kernels are missing. The RAM is counted by the code that fits an engine.

use super::memory::{Fitter, Need};
use super::plan::context;
use crate::backend::{Footprint, PAGE};
use crate::config::{KvChoice, Settings};
use crate::convert::Survey;
use crate::experts::{Demand, RamBudget};
use crate::{Config, Result, os};

/// A generous guess at what only an opened GPU can tell: the driver's context, graphs and activations.
const WORKING_VRAM: u64 = 1 << 30;
/// The same for the GPU's runtime and the staging buffers in RAM.
const WORKING_RAM: u64 = 768 << 20;

/// The memory that an engine may take.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Hardware {
    /// The RAM that other programs leave.
    pub ram_bytes: u64,
    /// All the GPU's memory, or `None` where the CPU computes.
    pub vram_bytes: Option<u64>,
    /// Whether that memory is the host's RAM.
    pub integrated: bool,
}

/// Where a model's routed experts lie, from the fastest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Offload {
    /// VRAM holds all of them.
    InVram,
    /// RAM holds all of them, and VRAM a copy of the most used.
    InRam,
    /// RAM holds only those that VRAM does not.
    Divided,
    /// Some are read from the model's files as they are needed.
    OnDisk,
}

/// How a model would fit some hardware, judged by its [`Survey`] alone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Estimate {
    /// Positions in a conversation.
    pub context: u64,
    /// What one more position of context adds to the KV cache.
    pub position_bytes: u64,
    /// The KV cache on the device that computes.
    pub kv_bytes: u64,
    /// What the dense weights leave for it there, or `None` if they do not fit themselves.
    pub kv_capacity_bytes: Option<u64>,
    /// The VRAM that is left for experts, or `None` without a GPU that holds the rest of the model.
    pub expert_vram_bytes: Option<u64>,
    /// Where the experts lie.
    pub offload: Offload,
}

impl Estimate {
    /// The estimate under the settings of `config`, whose `model` and `backend` are not used.
    pub fn new(model: &Survey, config: &Config, hardware: Hardware) -> Result<Self> {
        let fitter = Fitter { wishes: config.resolve()?, available: 0 };
        let mut settings = fitter.wishes.clone();
        let can_page = hardware.vram_bytes.is_some() && !hardware.integrated;
        loop {
            let estimate = Self::under(&settings, model, &fitter, hardware);
            let is_short = estimate.kv_capacity_bytes.is_some_and(|capacity| capacity < estimate.kv_bytes);
            match fitter.offload_kv(&settings).filter(|_| can_page && is_short) {
                Some(paged) => settings = paged,
                None => return Ok(estimate),
            }
        }
    }

    fn under(settings: &Settings, model: &Survey, fitter: &Fitter, hardware: Hardware) -> Self {
        let on_gpu = hardware.vram_bytes.is_some();
        let context = context(settings, model.trained_context as usize);

        // Only beside 4 bits do the scales count.
        let value_bits = settings.kv.bits() as u64 + u64::from(settings.kv == KvChoice::Int4);
        let entry_bytes = model.cache_values.saturating_mul(value_bits) / 8;
        let is_paged = on_gpu && (1..context).contains(&settings.kv_resident);
        let is_in_ram = is_paged || !on_gpu;
        // A pool in VRAM is sure of one context, and takes more from the experts only while that is in use.
        let pages = fitter.capacity(settings, context, on_gpu).pages;
        let contexts = if is_in_ram { pages.div_ceil(context.div_ceil(PAGE)) } else { 1 };
        let position_bytes = entry_bytes.saturating_mul(contexts as u64);
        let pool_bytes = position_bytes.saturating_mul(context as u64);
        let kv_bytes = if is_paged { entry_bytes.saturating_mul(settings.kv_resident as u64) } else { pool_bytes };
        let kv_ram = if is_in_ram { pool_bytes } else { 0 };

        // The engine shrinks its caches before it gives up on a model.
        let ram = if on_gpu { WORKING_RAM } else { model.dense_bytes };
        let footprint = Footprint { ram, ..Footprint::default() };
        let need =
            Need { footprint, context, vocabulary: 0, key_bytes: 0, allowed_threads: os::allowed_threads(), on_gpu };
        let least = fitter.fit_caches(&need, settings);
        let free_ram = hardware.ram_bytes.checked_sub(need.total(&least));
        let whole_vram = model.dense_bytes + WORKING_VRAM + ((settings.vram_reserve_mib as u64) << 20);
        // A dense model that does not fit offloads its feed-forward networks, as if they were experts.
        let is_short = hardware.vram_bytes.is_some_and(|bytes| bytes < whole_vram.saturating_add(kv_bytes));
        let offloaded_dense = if is_short && model.expert_bytes == 0 { model.feed_forward_bytes } else { 0 };
        let fixed_vram = whole_vram.saturating_sub(offloaded_dense);
        // What an integrated GPU takes is RAM too.
        let most_vram = if hardware.integrated { free_ram.unwrap_or(0) } else { u64::MAX };
        let free_vram = hardware.vram_bytes.and_then(|bytes| bytes.min(most_vram).checked_sub(fixed_vram));

        let expert_vram_bytes = free_vram.and_then(|bytes| bytes.checked_sub(kv_bytes));
        let all = model.expert_bytes + offloaded_dense;
        let lacking = all.saturating_sub(expert_vram_bytes.unwrap_or(0));
        let demand = Demand { experts: all as usize, lacking: lacking as usize, expert_bytes: 1 };
        let allowed = RamBudget::new(settings, &[demand], u64::MAX).bytes;
        let beside_experts =
            kv_ram.saturating_add(if hardware.integrated { fixed_vram.saturating_add(kv_bytes) } else { 0 });
        let fits_ram = |bytes: u64| bytes <= allowed && Some(bytes.saturating_add(beside_experts)) <= free_ram;
        let offload = match expert_vram_bytes {
            Some(_) if lacking == 0 => Offload::InVram,
            _ if fits_ram(all) => Offload::InRam,
            Some(_) if !hardware.integrated && fits_ram(lacking) => Offload::Divided,
            _ => Offload::OnDisk,
        };
        // It keeps experts only if it can keep them all.
        let expert_vram_bytes =
            expert_vram_bytes.map(|bytes| if hardware.integrated && lacking > 0 { 0 } else { bytes });
        let kv_capacity_bytes = if on_gpu { free_vram } else { free_ram };
        Self { context: context as u64, position_bytes, kv_bytes, kv_capacity_bytes, expert_vram_bytes, offload }
    }
}

//! How a model fits a card and the RAM beside it.

use strata_core::internal::Survey;

use crate::detect::{Card, Machine};
use crate::progress::{GIB, gibibytes, size};

/// What the system, the n-gram rows, checkpoints and pinned buffers need beside a large model's experts.
const RAM_MARGIN: u64 = 10_000_000_000;
/// What graphs, activations and the driver's context take.
const VRAM_OVERHEAD: u64 = GIB;
const USUAL_RESERVE: u64 = 700 << 20;
const SHORTEST_CONTEXT: u64 = 4096;
/// On a CPU, reading more than this takes too long to be useful.
const LONGEST_CPU_CONTEXT: u64 = 32_768;
const LONGEST_GPU_CONTEXT: u64 = 131_072;

/// The VRAM to leave to a desktop. A full card makes it stutter, and Windows pages silently.
pub fn display_reserve(card: &Card, machine: &Machine) -> Option<u64> {
    let has_display = !card.integrated && (card.drives_display || machine.host.is_wsl);
    has_display.then(|| (card.vram_bytes / 8).clamp(GIB, 3 * GIB) / (256 << 20) * (256 << 20))
}

/// Where the experts lie, from the fastest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Experts {
    InVram,
    InRam,
    /// RAM holds only those that VRAM does not.
    Divided,
    /// Some are read from the files as they are needed.
    OnDisk,
}

pub struct Fit {
    pub context: u64,
    pub int8_cache: bool,
    pub experts: Experts,
    /// The VRAM that is left for experts, or `None` if the rest of the model does not fit on a card.
    pub expert_vram: Option<u64>,
    cache_bytes: u64,
}

impl Fit {
    pub fn new(model: &Survey, card: Option<&Card>, machine: &Machine) -> Self {
        let ram = machine.host.ram_bytes();
        let reserve = card.and_then(|card| display_reserve(card, machine)).unwrap_or(USUAL_RESERVE);
        let room = card.and_then(|card| card.vram_bytes.checked_sub(model.dense_bytes + reserve + VRAM_OVERHEAD));
        // Halving the cache pays only where experts compete for the space.
        let int8_cache = room.is_some_and(|room| room < model.expert_bytes);
        let token_bytes = model.cache_values * if int8_cache { 1 } else { 2 };
        let (memory, longest) = card.map_or((ram, LONGEST_CPU_CONTEXT), |card| (card.vram_bytes, LONGEST_GPU_CONTEXT));
        let affordable = (memory / 16 / token_bytes.max(1)).clamp(SHORTEST_CONTEXT, longest);
        let trained = if model.trained_context > 0 { model.trained_context } else { SHORTEST_CONTEXT };
        let context = trained.min(1 << affordable.ilog2());
        let cache_bytes = context * token_bytes;

        let expert_vram = room.and_then(|room| room.checked_sub(cache_bytes));
        let beside = if card.is_some() { 0 } else { model.dense_bytes + cache_bytes };
        let fits_ram = |bytes: u64| bytes + beside + RAM_MARGIN.min(bytes / 2) <= ram;
        let is_discrete = card.is_some_and(|card| !card.integrated);
        let experts = match expert_vram {
            Some(vram) if vram >= model.expert_bytes => Experts::InVram,
            Some(_) if !is_discrete => Experts::OnDisk,
            _ if fits_ram(model.expert_bytes) => Experts::InRam,
            Some(vram) if fits_ram(model.expert_bytes - vram) => Experts::Divided,
            _ => Experts::OnDisk,
        };
        Self { context, int8_cache, experts, expert_vram, cache_bytes }
    }

    /// Whether the model runs on a card, with its experts placed at least as well as `worst`.
    pub fn is_within(&self, worst: Experts) -> bool {
        self.expert_vram.is_some() && self.experts <= worst
    }

    pub fn context_reason(&self, model: &Survey) -> String {
        match self.context == model.trained_context {
            true => "all that the model was trained for".into(),
            false => format!("its cache takes {}; the model allows {}", size(self.cache_bytes), model.trained_context),
        }
    }

    /// The RAM mode that the engine is expected to choose, and why.
    pub fn describe(&self, model: &Survey, machine: &Machine) -> (&'static str, String) {
        let (experts, ram) = (gibibytes(model.expert_bytes), gibibytes(machine.host.ram_bytes()));
        let vram =
            self.expert_vram.map(|vram| format!(", about {} of them in VRAM", gibibytes(vram))).unwrap_or_default();
        let mode = match self.experts {
            Experts::InVram => {
                return (
                    "the whole model in VRAM",
                    format!("it takes {}", gibibytes(model.dense_bytes + model.expert_bytes)),
                );
            }
            Experts::InRam if model.expert_bytes == 0 => {
                return ("the whole model in RAM", format!("it takes {}", gibibytes(model.dense_bytes)));
            }
            Experts::InRam => "every expert in RAM",
            Experts::Divided => "RAM holds only the experts that VRAM does not",
            Experts::OnDisk => "some experts are read from disk, which is slow",
        };
        (mode, format!("{experts} of experts{vram}, and {ram} of RAM"))
    }
}

//! Chooses the context and the KV cache's format. The engine's [`Estimate`] says what they take.

use std::collections::BTreeMap;

use strata_core::{Estimate, Hardware, Offload, Survey};

use crate::detect::{Card, Machine};
use crate::progress::{GIB, gibibytes, size};
use crate::run_config;

/// The RAM to leave to other programs and to the file cache, which holds the n-gram rows; at most a quarter of all.
const SYSTEM_RAM: u64 = 9_000_000_000;
const SHORTEST_CONTEXT: u64 = 4096;
/// On a CPU, a longer prefill takes too long to be useful.
const LONGEST_CPU_CONTEXT: u64 = 32_768;
const LONGEST_GPU_CONTEXT: u64 = 131_072;

/// The VRAM to leave to a desktop. A full card makes it stutter, and Windows pages silently.
pub fn display_reserve(card: &Card, machine: &Machine) -> Option<u64> {
    let has_display = !card.shares_ram && (card.drives_display || machine.host.is_wddm);
    has_display.then(|| (card.vram_bytes / 8).clamp(GIB, 3 * GIB) / (256 << 20) * (256 << 20))
}

pub struct Fit {
    pub estimate: Estimate,
    /// Why the KV cache is int8, if it is.
    pub int8_reason: Option<String>,
}

impl Fit {
    /// `users` are the settings whose values are the user's.
    pub fn new(model: &Survey, card: Option<&Card>, machine: &Machine, users: &BTreeMap<String, String>) -> Self {
        let ram = machine.host.ram_bytes();
        let mut hardware = Hardware::default();
        hardware.ram_bytes = ram - SYSTEM_RAM.min(ram / 4);
        hardware.vram_bytes = card.map(|card| card.vram_bytes);
        hardware.integrated = card.is_some_and(|card| card.shares_ram);
        let reserve = card.and_then(|card| display_reserve(card, machine)).map(|bytes| (bytes >> 20).to_string());
        let estimate_with = |choice: Option<(&str, &str)>| {
            let mut config = run_config::defaults();
            let own = reserve.as_deref().map(|mebibytes| ("vram_reserve_mib", mebibytes)).into_iter().chain(choice);
            for (key, value) in own.chain(users.iter().map(|(key, value)| (key.as_str(), value.as_str()))) {
                // The run config has been checked, but it may hold variables that are no settings.
                config.set(key, value).ok();
            }
            Estimate::new(model, &config, hardware).expect("each value was checked as it was set")
        };

        let estimate = estimate_with(None);
        let capacity = estimate.kv_capacity_bytes.unwrap_or(u64::MAX);
        if !users.contains_key("max_context") {
            let longest = if card.is_some() { LONGEST_GPU_CONTEXT } else { LONGEST_CPU_CONTEXT };
            let share = capacity.min(hardware.vram_bytes.unwrap_or(ram) / 16);
            let affordable = (share / estimate.position_bytes.max(1)).clamp(SHORTEST_CONTEXT, longest);
            let trained = if model.trained_context > 0 { model.trained_context } else { SHORTEST_CONTEXT };
            let context = trained.min(1 << affordable.ilog2()).to_string();
            return Self { estimate: estimate_with(Some(("max_context", &context))), int8_reason: None };
        }
        // int8 is lossy, so only the user's own context is a reason for it.
        if estimate.kv_bytes <= capacity || users.contains_key("kv") {
            return Self { estimate, int8_reason: None };
        }
        let sizes = format!("it takes {}, and {} is left", size(estimate.kv_bytes), size(capacity));
        let reason = format!("lossy, but in fp16 a context of {} would not fit: {sizes}", estimate.context);
        Self { estimate: estimate_with(Some(("kv", "int8"))), int8_reason: Some(reason) }
    }

    /// Whether the model runs on a card, with its experts placed at least as well as `worst`.
    pub fn is_within(&self, worst: Offload) -> bool {
        self.estimate.expert_vram_bytes.is_some() && self.estimate.offload <= worst
    }

    /// What one token reads from RAM, if it uses this share of the experts and they are all alike.
    pub fn ram_bytes_a_token(&self, model: &Survey, expert_share: f64) -> f64 {
        let in_vram = self.estimate.expert_vram_bytes;
        let dense = if in_vram.is_some() { 0 } else { model.dense_bytes };
        dense as f64 + model.expert_bytes.saturating_sub(in_vram.unwrap_or(0)) as f64 * expert_share
    }

    pub fn context_reason(&self, model: &Survey) -> String {
        let Estimate { context, kv_bytes, .. } = self.estimate;
        match context == model.trained_context {
            true => "all that the model was trained for".into(),
            false => format!("its cache takes {}; the model allows {}", size(kv_bytes), model.trained_context),
        }
    }

    /// The RAM mode that the engine is expected to choose, and why.
    pub fn describe(&self, model: &Survey, machine: &Machine) -> (&'static str, String) {
        let experts = gibibytes(model.expert_bytes);
        let ram = gibibytes(machine.host.ram_bytes());
        let vram = self
            .estimate
            .expert_vram_bytes
            .filter(|&vram| vram > 0)
            .map(|vram| format!(", about {} of them in VRAM", gibibytes(vram)));
        let whole = format!("it takes {}", gibibytes(model.dense_bytes + model.expert_bytes));
        let mode = match self.estimate.offload {
            Offload::InVram => return ("the whole model in VRAM", whole),
            Offload::InRam | Offload::Divided
                if model.expert_bytes == 0 && self.estimate.expert_vram_bytes.is_some() =>
            {
                return ("RAM holds the feed-forward layers that VRAM does not", whole);
            }
            Offload::InRam if model.expert_bytes == 0 => return ("the whole model in RAM", whole),
            Offload::InRam => "every expert in RAM",
            Offload::Divided => "RAM holds only the experts that VRAM does not",
            Offload::OnDisk => "some experts are read from disk, which is slow",
        };
        (mode, format!("{experts} of experts{}, and {ram} of RAM", vram.unwrap_or_default()))
    }
}

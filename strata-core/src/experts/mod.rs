//! The expert store: where each routed expert's bytes are, and what moves. It never changes a result, since an expert
//! has one arithmetic everywhere.
//!
//! There are three tiers. [`FileTier`] reads the model's files, a [`RamTier`] holds one layer's experts within a
//! [`RamBudget`], and [`VramTier`] assigns the slots of the GPUs. [`ExpertStore`] joins them. It calls no driver and has
//! no kernel: a GPU backend makes the copies that it asks for, and an [`ExpertCompute`] computes the experts that miss.

mod compute;
mod files;
#[cfg(test)]
mod invariants;
mod pcie;
mod prefill;
mod profile;
mod ram;
mod ram_budget;
mod score;
mod store;
#[cfg(test)]
mod tests;
mod vram;

pub use compute::{ExpertCompute, Job, Route};
pub use files::{FileTier, read_packed};
pub use pcie::{GpuTimes, PcieShare};
pub use prefill::{CpuShare, SharedMisses};
pub use profile::{Layer, Profile};
pub use ram::{RamTier, STAGED_EXPERTS};
pub use ram_budget::{Demand, RamBudget, RamDemand, RamMode, divide_ram};
pub use store::{ExpertStore, HeldRam, SwapCopy};
pub use vram::{Load, Place, Routed, VramBudget, VramTier};

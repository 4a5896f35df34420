//! Which card computes, and which kernels it needs.

use std::cmp::Reverse;

use anyhow::Result;
use serde::Serialize;

use super::{Wishes, arch};
use crate::detect::{Backend, Card, Machine};
use crate::error::refusal;

/// The options of `kernels/CMakeLists.txt`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub struct BuildOptions {
    pub prefill_mmq: bool,
    pub mmq_kquants: bool,
    pub wmma: bool,
}

impl BuildOptions {
    /// All that the architecture can use. Each can still be turned off at run time.
    pub fn of(arch: &str) -> Self {
        Self { prefill_mmq: true, mmq_kquants: true, wmma: arch::has_wmma(arch) }
    }

    pub fn named(self) -> [(&'static str, bool); 3] {
        [("PREFILL_MMQ", self.prefill_mmq), ("MMQ_KQUANTS", self.mmq_kquants), ("WMMA", self.wmma)]
    }
}

pub struct Device {
    /// Never `Auto`.
    pub backend: Backend,
    /// `None` on the CPU, and when `--arch` names a card that is not here.
    pub card: Option<Card>,
    pub archs: Vec<String>,
    pub reason: String,
}

impl Device {
    pub fn cpu(reason: impl Into<String>) -> Self {
        Self { backend: Backend::Cpu, card: None, archs: Vec::new(), reason: reason.into() }
    }

    pub fn choose(machine: &Machine, wishes: &Wishes) -> Result<Self> {
        if wishes.backend == Backend::Cpu {
            return Ok(Self::cpu("you chose the CPU"));
        }
        let of_archs = wishes.archs.iter().map(|arch| arch::check(arch)).collect::<Result<Vec<_>>>()?;
        let backends = if wishes.backend == Backend::Auto { of_archs.clone() } else { vec![wishes.backend] };
        let mut cards: Vec<_> = (machine.cards.iter())
            .filter(|card| backends.is_empty() || backends.contains(&card.backend))
            .filter(|card| wishes.gpu.is_none_or(|index| card.ordinal == index))
            .collect();
        let has_kernels = |card: &Card| wishes.archs.contains(&card.arch);
        cards.sort_by_key(|card| {
            (card.obstacle.is_some(), !has_kernels(card), card.integrated, card.backend, Reverse(card.vram_bytes))
        });
        let usable: Vec<_> = cards.iter().copied().filter(|card| card.obstacle.is_none()).collect();
        let card = usable.first().copied().filter(|card| wishes.archs.is_empty() || has_kernels(card));

        if let Some(card) = card {
            let archs = if wishes.archs.is_empty() { vec![card.arch.clone()] } else { wishes.archs.clone() };
            let reason = if wishes.gpu.is_some() { "you chose it" } else { preference(card, usable.get(1).copied()) };
            return Ok(Self { backend: card.backend, card: Some(card.clone()), archs, reason: reason.into() });
        }
        if let Some(&backend) = backends.first().filter(|backend| of_archs.contains(backend)) {
            let reason = "you chose the architecture; no usable card of it was found".into();
            return Ok(Self { backend, card: None, archs: wishes.archs.clone(), reason });
        }
        if backends.is_empty() && wishes.gpu.is_none() {
            return Ok(Self::cpu(if cards.is_empty() { "no GPU was found" } else { "no GPU here can be used" }));
        }
        Err(match (cards.first(), wishes.gpu) {
            (Some(card), _) if card.obstacle.is_none() => {
                refusal!("--arch names nothing for --backend {}", card.backend)
            }
            (Some(card), _) => {
                refusal!("{} cannot be used: {}", card.label(), card.obstacle.as_deref().unwrap_or_default())
            }
            (None, Some(index)) => refusal!("there is no GPU {index}\nhint: `strata-setup plan` lists the cards"),
            (None, None) => refusal!(
                "the backend is {}, but no card for it was found\nhint: --arch builds for a card that is not here",
                wishes.backend
            ),
        })
    }

    pub fn build_options(&self) -> BuildOptions {
        let own = self.card.as_ref().map(|card| &card.arch).or(self.archs.first());
        own.map_or_else(BuildOptions::default, |arch| BuildOptions::of(arch))
    }
}

fn preference(best: &Card, next: Option<&Card>) -> &'static str {
    match next {
        None => "the only usable GPU",
        Some(next) if next.integrated != best.integrated => "a discrete card wins over an integrated one",
        Some(next) if next.backend != best.backend => "NVIDIA is tested on hardware; --backend hip takes the AMD card",
        Some(next) if next.vram_bytes < best.vram_bytes => "it has the most VRAM",
        Some(_) => "the first of equals",
    }
}

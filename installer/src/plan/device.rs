//! Which card computes, and which kernels it needs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;

use super::Wishes;
use crate::arch::{self, Backend, BuildOptions, build_options};
use crate::detect::{Card, Machine};
use crate::error::refusal;

/// What each further card needs for its own context, buffers and reserve.
const PARTNERS_OWN_NEEDS: u64 = 2 << 30;

pub struct Device {
    /// Never `Auto`.
    pub backend: Backend,
    /// `None` on the CPU, and when `--arch` names a card that is not here.
    pub card: Option<Card>,
    /// The cards that take the earlier layers, where the user has named several.
    pub partners: Vec<Card>,
    pub archs: Vec<String>,
    pub reason: &'static str,
}

impl Device {
    pub fn cpu(reason: &'static str) -> Self {
        Self { backend: Backend::Cpu, card: None, partners: Vec::new(), archs: Vec::new(), reason }
    }

    pub fn choose(machine: &Machine, wishes: &Wishes) -> Result<Self> {
        if wishes.backend == Backend::Cpu {
            return Ok(Self::cpu("you chose the CPU"));
        }
        let of_archs = wishes.archs.iter().map(|arch| arch::check(arch)).collect::<Result<Vec<_>>>()?;
        let backends = if wishes.backend == Backend::Auto { of_archs.clone() } else { vec![wishes.backend] };
        let mut cards: Vec<_> = (machine.cards.iter())
            .filter(|card| backends.is_empty() || backends.contains(&card.backend))
            .filter(|card| wishes.gpus.last().is_none_or(|&index| card.ordinal.is_none_or(|own| own == index)))
            .collect();
        let has_kernels = |card: &Card| wishes.archs.contains(&card.arch);
        cards.sort_by_key(|card| {
            (card.obstacle.is_some(), !has_kernels(card), card.integrated, card.backend, Reverse(card.vram_bytes))
        });
        let usable: Vec<_> = cards.iter().copied().filter(|card| card.obstacle.is_none()).collect();
        let card = usable.first().copied().filter(|card| wishes.archs.is_empty() || has_kernels(card));

        if let Some(card) = card {
            let partners = wishes.gpus.iter().rev().skip(1).map(|&index| partner(machine, card, index));
            let partners = partners.rev().collect::<Result<Vec<_>>>()?;
            let own = partners.iter().chain([card]).map(|card| card.arch.clone());
            let archs = Vec::from_iter(BTreeSet::from_iter(own.chain(wishes.archs.clone())));
            let reason = if wishes.gpus.is_empty() { preference(card, usable.get(1).copied()) } else { "you chose it" };
            return Ok(Self { backend: card.backend, card: Some(card.clone()), partners, archs, reason });
        }
        if let Some(&backend) = backends.first().filter(|backend| of_archs.contains(backend)) {
            let reason = "you chose the architecture; no usable card of it was found";
            return Ok(Self { backend, card: None, partners: Vec::new(), archs: wishes.archs.clone(), reason });
        }
        if backends.is_empty() && wishes.gpus.is_empty() {
            return Ok(Self::cpu(if cards.is_empty() { "no GPU was found" } else { "no GPU here can be used" }));
        }
        Err(match (cards.first(), wishes.gpus.last()) {
            (Some(card), _) => match &card.obstacle {
                Some(obstacle) => refusal!("{} cannot be used: {obstacle}", card.label()),
                None => refusal!("--arch names nothing for --backend {}", card.backend),
            },
            (None, Some(index)) => refusal!("there is no GPU {index}\nhint: `strata-setup plan` lists the cards"),
            (None, None) => refusal!(
                "the backend is {}, but no card for it was found\nhint: --arch builds for a card that is not here",
                wishes.backend
            ),
        })
    }

    /// The card, as if it also had the memory of its partners.
    pub fn pooled(&self) -> Option<Card> {
        let added: u64 =
            self.partners.iter().map(|partner| partner.vram_bytes.saturating_sub(PARTNERS_OWN_NEEDS)).sum();
        self.card.clone().map(|card| Card { vram_bytes: card.vram_bytes.saturating_add(added), ..card })
    }

    /// The largest unused card that could share the layers.
    pub fn spare_card<'a>(&self, machine: &'a Machine) -> Option<&'a Card> {
        let own = self.card.as_ref().filter(|_| self.partners.is_empty())?;
        let others = machine.cards.iter().filter(|card| card.backend == own.backend && card.index != own.index);
        let useful = others.filter(|card| card.obstacle.is_none() && !card.integrated);
        useful.filter(|card| card.vram_bytes > 2 * PARTNERS_OWN_NEEDS).max_by_key(|card| card.vram_bytes)
    }

    pub fn build_options(&self) -> BuildOptions {
        let own = self.card.as_ref().map(|card| &card.arch).or(self.archs.first());
        own.map_or(build_options("").map(|(name, _)| (name, false)), |arch| build_options(arch))
    }
}

fn partner(machine: &Machine, main: &Card, ordinal: usize) -> Result<Card> {
    let is_it = |card: &&Card| card.backend == main.backend && card.ordinal == Some(ordinal) && card.obstacle.is_none();
    let missing = || refusal!("there is no usable GPU {ordinal} of the same vendor as {}", main.label());
    machine.cards.iter().find(is_it).cloned().ok_or_else(missing)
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

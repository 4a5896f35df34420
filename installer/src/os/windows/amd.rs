//! AMD cards. Windows does not tell their architectures or HIP's order, so each HIP runtime is asked.

use std::cmp::Reverse;

use strata_core::Architecture;

use crate::arch::{self, Backend};
use crate::detect::runtime::Listed;
use crate::detect::toolkits::{Kind, Tool};
use crate::detect::{AMD, Card, Machine, Variables};
use crate::process;

impl Machine {
    /// An old runtime overlooks a new card. The one that sees the most counts, and only those that agree with it stay.
    pub(super) fn add_radeons(&mut self, variables: &Variables) {
        let runtimes = self.tools.iter().filter(|tool| tool.kind == Kind::Rocm);
        let answers = Vec::from_iter(runtimes.map(|tool| (tool.path.clone(), list(tool, variables))));
        let usable = |cards: &[Listed]| cards.iter().filter(|card| arch::check(&card.arch).is_ok()).count();
        let seeing = answers.iter().map(|(_, cards)| cards).filter(|cards| !cards.is_empty());
        let Some(best) = seeing.min_by_key(|cards| Reverse(usable(cards))) else {
            self.has_unseen_radeon = self.host.card_vendors.contains(&AMD);
            let advice = &self.host.advice.rocm;
            let note =
                format!("No HIP runtime here reaches the AMD card: {advice}, or run `strata-setup --backend hip`.");
            self.notes.extend(self.has_unseen_radeon.then_some(note));
            return;
        };
        let agrees = |cards: &[Listed]| cards.iter().map(|card| &card.arch).eq(best.iter().map(|card| &card.arch));
        self.tools.retain(|tool| answers.iter().all(|(path, cards)| *path != tool.path || agrees(cards)));
        self.cards.extend(best.iter().enumerate().map(|(index, listed)| Card {
            name: listed.name.clone(),
            vram_bytes: listed.vram_bytes,
            integrated: listed.shares_ram || Architecture(&listed.arch).is_integrated(),
            shares_ram: listed.shares_ram,
            obstacle: arch::check(&listed.arch).err().map(|error| error.to_string()),
            ..Card::new(Backend::Hip, index, listed.arch.clone(), "the HIP runtime")
        }));
    }
}

/// In a process of its own, as a runtime that does not suit the driver may crash or hang.
fn list(runtime: &Tool, variables: &Variables) -> Vec<Listed> {
    let printed = process::own_step("list-radeons").and_then(|mut command| {
        command.args(runtime.path.parent());
        command.envs(variables.0.keys().filter_map(|name| Some((name, variables.get(name)?))));
        // Every card is to be listed. Which are visible is worked out later.
        process::output_even_if_stuck(command.env_remove("HIP_VISIBLE_DEVICES").env_remove("CUDA_VISIBLE_DEVICES"))
    });
    // A runtime may print lines of its own.
    printed.unwrap_or_default().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

//! Radeons under WSL. Linux has no driver for them there, so only a ROCm that reaches Windows's can list them.

use std::path::Path;
use std::process::Command;

use super::amd;
use super::detect::values;
use crate::arch::{self, Backend};
use crate::detect::toolkits::Kind;
use crate::detect::{Card, Machine, System, Variables, version_numbers};
use crate::process;

const DXG_DETECTION: &str = "HSA_ENABLE_DXG_DETECTION";

impl Machine {
    /// Asks the `rocminfo` of each ROCm. The first that sees a card becomes the only runtime.
    pub(super) fn add_wsl_radeons(&mut self, system: &System, variables: &Variables) {
        let detection = variables.get(DXG_DETECTION).unwrap_or("1".into());
        let overridden = variables.get(amd::OVERRIDE);
        let runtimes = self.tools.iter().filter(|tool| tool.kind == Kind::Rocm).map(|tool| tool.path.clone());
        let own = runtimes.filter_map(|path| Some((path.parent()?.with_file_name("bin/rocminfo"), Some(path))));
        let others = process::find("rocminfo").into_iter().chain([system.path("/opt/rocm/bin/rocminfo")]);
        let list = |program: &Path| {
            let mut command = Command::new(program);
            // Every card is to be listed. Which are visible is worked out later.
            command.env(DXG_DETECTION, &detection).env_remove("ROCR_VISIBLE_DEVICES");
            command.envs(overridden.iter().map(|version| (amd::OVERRIDE, version)));
            parse(&process::output_even_if_stuck(&mut command).unwrap_or_default())
        };
        let mut answers = own.chain(others.map(|program| (program, None))).map(|(program, it)| (list(&program), it));
        let Some((cards, runtime)) = answers.find(|(cards, _)| !cards.is_empty()) else {
            self.has_unseen_radeon = has_amd_driver(system);
            let advice = "no ROCm here reaches it. `strata-setup --backend hip` fetches one that is made for WSL";
            self.notes.extend(self.has_unseen_radeon.then(|| format!("Windows has a Radeon's driver, but {advice}.")));
            return;
        };
        self.cards.extend(cards);
        self.tools.retain(|tool| tool.kind != Kind::Rocm || runtime.as_ref().is_none_or(|path| *path == tool.path));
        self.keep(Backend::Hip, DXG_DETECTION, detection, "has ROCm look for Windows's driver");
        overridden
            .into_iter()
            .for_each(|version| self.keep(Backend::Hip, amd::OVERRIDE, version, amd::OVERRIDE_REASON));
    }
}

/// WSL shows Windows's driver store, where AMD's has this library in a folder of its own.
fn has_amd_driver(system: &System) -> bool {
    let drivers = system.entries("/usr/lib/wsl/drivers", "");
    drivers.iter().flat_map(|driver| system.entries(driver, "")).any(|folder| folder.join("amdxc64.so").exists())
}

/// An agent is lines such as `Name: gfx1100`, `Device Type: GPU` and, for its first pool, `Size: 25100288(0x17f0000) KB`.
fn parse(listing: &str) -> Vec<Card> {
    let gpus = listing.split("\nAgent ").filter(|agent| values(agent, "Device Type").any(|kind| kind == "GPU"));
    let card = |(index, agent): (usize, &str)| {
        let first = |key| values(agent, key).next().unwrap_or_default();
        let arch = first("Name").to_owned();
        let integrated = first("Memory Properties").contains("APU") || strata_core::Architecture(&arch).is_integrated();
        Card {
            name: Some(first("Marketing Name")).filter(|name| !name.is_empty()).unwrap_or("AMD Radeon").into(),
            uuid: Some(first("Uuid").to_owned()).filter(|uuid| uuid != "GPU-XX"),
            vram_bytes: version_numbers(first("Size")).first().map_or(0, |kibibytes| kibibytes.saturating_mul(1024)),
            integrated,
            shares_ram: integrated,
            obstacle: arch::check(&arch).err().map(|error| error.to_string()),
            ..Card::new(Backend::Hip, index, arch, "rocminfo")
        }
    };
    gpus.enumerate().map(card).collect()
}

//! NVIDIA cards, from the `nvidia-smi` that comes with the driver. WSL keeps it off the `PATH` of some shells.

use std::path::Path;
use std::process::Command;

use super::{Card, Host, System, version_numbers};
use crate::arch::{self, Backend};
use crate::process;

/// The first driver that runs CUDA 13, whose functions the engine calls.
const OLDEST_DRIVER: u64 = 580;

fn query(tool: &Path, fields: &str) -> anyhow::Result<String> {
    process::output(Command::new(tool).arg(format!("--query-gpu={fields}")).arg("--format=csv,noheader,nounits"))
}

pub fn cards(system: &System, host: &Host, notes: &mut Vec<String>) -> Vec<Card> {
    let in_wsl = || Some(system.path("/usr/lib/wsl/lib/nvidia-smi")).filter(|tool| tool.is_file());
    let Some(tool) = which::which("nvidia-smi").ok().or_else(in_wsl) else {
        if system.has_card_of("0x10de") {
            notes.push(format!("An NVIDIA card has no driver: {}.", host.advice.nvidia_driver));
        }
        return Vec::new();
    };
    // Drivers before 510 do not know `compute_cap`.
    let listing = query(&tool, "index,name,memory.total,compute_cap,driver_version").or_else(|first| {
        let without = query(&tool, "index,name,memory.total,driver_version").map_err(|_| first)?;
        let halves = without.lines().filter_map(|line| line.rsplit_once(','));
        anyhow::Ok(halves.map(|(card, driver)| format!("{card},,{driver}\n")).collect())
    });
    let listing = listing.unwrap_or_else(|error| {
        let cause = error.to_string().lines().last().unwrap_or_default().trim_start_matches([' ', '|']).to_owned();
        notes.push(format!("nvidia-smi failed: {cause}"));
        String::new()
    });
    let displays = query(&tool, "display_active").unwrap_or_default();
    listing.lines().filter_map(|line| parse(line, &displays, host)).collect()
}

/// Reads `0, NVIDIA GeForce RTX 3060, 12288, 8.6, 580.95.05`. A card with no memory of its own gives `[N/A]`.
fn parse(line: &str, displays: &str, host: &Host) -> Option<Card> {
    let fields: Vec<_> = line.split(',').map(str::trim).collect();
    let [index, name @ .., memory, capability, driver] = fields.as_slice() else { return None };
    let index = index.parse().ok()?;
    let memory = version_numbers(memory).first().map(|mebibytes| mebibytes << 20);
    let arch = match version_numbers(capability)[..] {
        [major, minor] => format!("sm_{major}{minor}"),
        _ => "unknown".into(),
    };
    let is_old = version_numbers(driver).first().is_some_and(|&major| major < OLDEST_DRIVER);
    let old_driver = || format!("driver {driver} is older than {OLDEST_DRIVER}; {}", host.advice.nvidia_driver);
    let unsupported = arch::check(&arch).err().filter(|_| !(is_old && arch == "unknown"));
    Some(Card {
        backend: Backend::Cuda,
        index,
        ordinal: index,
        name: name.join(", "),
        vram_bytes: memory.unwrap_or(host.ram_bytes()),
        integrated: memory.is_none(),
        drives_display: displays.lines().nth(index).is_some_and(|state| state.trim() == "Enabled"),
        driver: Some((*driver).to_owned()),
        obstacle: unsupported.map(|error| error.to_string()).or_else(|| is_old.then(old_driver)),
        arch,
        source: "nvidia-smi",
    })
}

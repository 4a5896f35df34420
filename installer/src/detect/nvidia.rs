//! NVIDIA cards, from the `nvidia-smi` that comes with the driver.

use std::path::Path;
use std::process::Command;

use super::{Card, Host, NVIDIA, System, version_numbers};
use crate::arch::{self, Backend};
use crate::{os, process};

/// The first driver that runs CUDA 12, whose functions the engine calls.
const OLDEST_DRIVER: u64 = 525;
pub const CUDA_13_DRIVER: u64 = 580;

fn query(tool: &Path, fields: &str) -> anyhow::Result<String> {
    process::output(Command::new(tool).arg(format!("--query-gpu={fields}")).arg("--format=csv,noheader,nounits"))
}

pub fn cards(system: &System, host: &Host, notes: &mut Vec<String>) -> Vec<Card> {
    let of_driver = || Some(os::detect::nvidia_smi(system)).filter(|tool| tool.is_file());
    let Some(tool) = process::find("nvidia-smi").or_else(of_driver) else {
        if host.card_vendors.contains(&NVIDIA) {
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
    let uuids = query(&tool, "uuid").unwrap_or_default();
    let devices = process::output(Command::new(&tool).arg("-L")).unwrap_or_default();
    let with_names = |card: Card| {
        let uuid = uuids.lines().nth(card.index).map(|uuid| uuid.trim().to_owned());
        Card { uuid, mig_slices: mig_slices(&devices, card.index), ..card }
    };
    listing.lines().filter_map(|line| parse(line, &displays, host)).map(with_names).collect()
}

/// Under a line that starts with `GPU 0:`, each has one such as `  MIG 1g.10gb     Device  0: (UUID: MIG-56679450)`.
fn mig_slices(devices: &str, index: usize) -> Vec<(String, u64)> {
    let own = devices.lines().skip_while(|line| !line.starts_with(&format!("GPU {index}:"))).skip(1);
    let slice = |line: &str| {
        let gigabytes: u32 = line.trim().strip_prefix("MIG ")?.split_once("gb")?.0.rsplit('.').next()?.parse().ok()?;
        Some((line.split_once("UUID: ")?.1.trim_end_matches([')', ' ']).into(), u64::from(gigabytes) * 1_000_000_000))
    };
    own.map_while(slice).collect()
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
        name: name.join(", "),
        vram_bytes: memory.unwrap_or(host.ram_bytes()),
        integrated: memory.is_none(),
        shares_ram: memory.is_none(),
        drives_display: displays.lines().nth(index).is_some_and(|state| state.trim() == "Enabled"),
        driver: Some((*driver).to_owned()),
        obstacle: unsupported.map(|error| error.to_string()).or_else(|| is_old.then(old_driver)),
        ..Card::new(Backend::Cuda, index, arch, "nvidia-smi")
    })
}

//! AMD cards, from the kernel driver's own files, so that no ROCm is needed.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use strata_core::Architecture;

use super::{Card, Host, System};
use crate::arch::{self, Backend};
use crate::files;

const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// What an integrated GPU must leave of the RAM.
const HOST_SHARE: u64 = 6_000_000_000;

/// A number from lines such as `gfx_target_version 120001`.
fn property(properties: &str, key: &str) -> Option<u64> {
    properties.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

/// 100300 is gfx1030 and 90010 is gfx90a: the last two parts are hexadecimal.
fn arch_name(version: u64) -> String {
    format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
}

pub fn cards(system: &System, host: &Host, notes: &mut Vec<String>) -> Vec<Card> {
    let mut nodes = system.entries(NODES, "");
    nodes.sort_by_key(|node| files::file_name(node).parse::<u32>().ok());
    let mut cards = Vec::new();
    let mut device_files = vec![PathBuf::from("/dev/kfd")];
    for node in &nodes {
        let properties = system.text(node.join("properties")).unwrap_or_default();
        let number = |key| property(&properties, key).filter(|&value| value > 0);
        // The other nodes are CPUs. What is left is in HIP's order.
        let (Some(version), Some(_)) = (number("gfx_target_version"), number("simd_count")) else { continue };
        let render_node = format!("renderD{}", number("drm_render_minor").unwrap_or_default());
        let device = Path::new("/sys/class/drm").join(&render_node).join("device");
        let name = system.text(device.join("product_name")).filter(|name| !name.is_empty());
        let arch = arch_name(version);
        let index = cards.len();
        let bank = || property(&system.text(node.join("mem_banks/0/properties"))?, "size_in_bytes");
        let own_memory = system.number(device.join("mem_info_vram_total")).or_else(bank).unwrap_or(0);
        let integrated = Architecture(&arch).is_integrated();
        let shared_memory = system.number(device.join("mem_info_gtt_total")).filter(|_| integrated).unwrap_or(0);
        let obstacle = arch::check(&arch).err().map(|error| error.to_string());
        device_files.extend(obstacle.is_none().then(|| Path::new("/dev/dri").join(render_node)));
        cards.push(Card {
            backend: Backend::Hip,
            index,
            ordinal: index,
            name: name.unwrap_or("AMD Radeon".into()),
            arch,
            vram_bytes: own_memory + shared_memory.min(host.ram_bytes().saturating_sub(HOST_SHARE)),
            integrated,
            drives_display: drives_display(system, &device),
            driver: None,
            obstacle,
            source: NODES,
        });
    }
    if cards.is_empty() && system.has_card_of("0x1002") {
        notes.push(format!("An AMD card is not listed in {NODES}: its driver, amdgpu, is not loaded or is too old."));
    }
    if device_files.len() > 1 {
        notes.extend(device_files.iter().find_map(|file| access_problem(system, file)));
    }
    cards
}

fn drives_display(system: &System, device: &Path) -> bool {
    let cards = system.entries(device.join("drm"), "card");
    let mut connectors = cards.iter().flat_map(|card| system.entries(card, "card"));
    connectors.any(|connector| system.text(connector.join("status")).is_some_and(|status| status == "connected"))
}

fn access_problem(system: &System, file: &Path) -> Option<String> {
    let path = system.path(file);
    let file = file.display();
    let Ok(metadata) = path.metadata() else {
        return Some(format!("{file} is missing. A container needs `--device /dev/kfd --device /dev/dri`."));
    };
    // Root passes `access` whatever the mode, but whoever runs Strata afterwards would not.
    let is_open =
        metadata.permissions().mode() & 0o666 != 0 && access(&path, Access::READ_OK | Access::WRITE_OK).is_ok();
    (!is_open)
        .then(|| format!("There is no access to {file}. Run `sudo usermod -aG render,video $USER` and log in again."))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_two_parts_of_a_version_are_hexadecimal() {
        let names = [100_300, 110_501, 120_001, 90_010].map(super::arch_name);
        assert_eq!(names, ["gfx1030", "gfx1151", "gfx1201", "gfx90a"]);
    }
}

//! AMD cards, from the kernel driver's own files, so that no ROCm is needed.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use strata_core::Architecture;

use super::detect::number;
use crate::arch::{self, Backend};
use crate::detect::{AMD, Card, Machine, System, Variables};
use crate::files;
use crate::progress::{GIB, gibibytes};

const NODES: &str = "/sys/class/kfd/kfd/topology/nodes";
/// What an integrated GPU must leave of the RAM.
const HOST_SHARE: u64 = 6_000_000_000;
/// Makes every card pass for another architecture. With `_N` after it, the card that is node N.
pub const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";
pub const OVERRIDE_REASON: &str = "as it was during setup, since the kernels are built for it";

/// A number from lines such as `gfx_target_version 120001`.
fn property(properties: &str, key: &str) -> Option<u64> {
    properties.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.trim().parse().ok())
}

/// An architecture's major version, minor version and stepping.
#[derive(Clone, Copy)]
struct Version([u64; 3]);

impl Version {
    /// From the driver's `100300`.
    fn of_driver(number: u64) -> Self {
        Self([number / 10_000, number / 100 % 100, number % 100])
    }

    /// From a variable's `10.3.0`.
    fn parse(text: &str) -> Option<Self> {
        let parts = text.split('.').map(|part| part.trim_start().parse().ok()).collect::<Option<Vec<_>>>()?;
        Some(Self(parts.try_into().ok()?))
    }

    /// The last two parts are hexadecimal, as in gfx90a.
    fn name(self) -> String {
        let Self([major, minor, stepping]) = self;
        format!("gfx{major}{minor:x}{stepping:x}")
    }

    /// Cards of one generation have the same instructions. RDNA 1 and 2 share their major version.
    fn generation(self) -> (u64, bool) {
        let Self([major, minor, _]) = self;
        (major, major == 10 && minor >= 3)
    }
}

/// A GPU among the driver's nodes.
struct Node {
    folder: PathBuf,
    properties: String,
    version: Version,
    render_node: PathBuf,
    /// How many nodes that are CPUs come before it.
    cpus_before: usize,
}

/// In HIP's order.
fn nodes(system: &System) -> Vec<Node> {
    let mut folders = system.entries(NODES, "");
    folders.sort_by_key(|folder| files::file_name(folder).parse::<u32>().ok());
    let mut nodes = Vec::new();
    // A container cannot read those of the cards that it was not given.
    let readable = folders.into_iter().filter_map(|it| Some((system.text(it.join("properties"))?, it)));
    for (place, (properties, folder)) in readable.enumerate() {
        let positive = |key| property(&properties, key).filter(|&value| value > 0);
        let (Some(version), Some(_)) = (positive("gfx_target_version"), positive("simd_count")) else { continue };
        let cpus_before = place - nodes.len();
        let render_node = format!("/dev/dri/renderD{}", positive("drm_render_minor").unwrap_or_default()).into();
        nodes.push(Node { folder, version: Version::of_driver(version), properties, render_node, cpus_before });
    }
    nodes
}

impl Machine {
    pub(super) fn add_radeons(&mut self, system: &System, variables: &Variables) {
        let nodes = nodes(system);
        let is_reachable = |node: &Node| system.path(&node.render_node).exists();
        // The runtime skips a card without a device file. With no such file at all, a note says what is missing.
        let is_counted = |node: &Node| is_reachable(node) || !nodes.iter().any(is_reachable);
        let mut device_files = vec![Path::new("/dev/kfd")];
        for (index, node) in nodes.iter().enumerate() {
            let mut card = self.radeon(system, index, node);
            let ordinal = nodes[..index].iter().filter(|node| is_counted(node)).count();
            card.ordinal = is_counted(node).then_some(ordinal);
            let names = [format!("{OVERRIDE}_{}", node.cpus_before + ordinal), OVERRIDE.into()];
            if card.ordinal.is_none() {
                card.obstacle = Some(format!("{} is missing", node.render_node.display()));
            } else if let Some((value, name)) = names.into_iter().find_map(|name| Some((variables.get(&name)?, name))) {
                card.obstacle =
                    disguise(&mut card, node.version, &value).err().map(|why| format!("{name}={value} {why}"));
                self.keep(Backend::Hip, &name, value, OVERRIDE_REASON);
            }
            card.obstacle = card.obstacle.or_else(|| arch::check(&card.arch).err().map(|error| error.to_string()));
            device_files.extend(card.obstacle.is_none().then_some(&*node.render_node));
            self.cards.push(card);
        }
        if nodes.is_empty() && self.host.card_vendors.contains(&AMD) {
            let cause = "its driver, amdgpu, is not loaded or is too old";
            self.notes.push(format!("An AMD card is not listed in {NODES}: {cause}."));
        }
        if device_files.len() > 1 {
            self.notes.extend(device_files.iter().find_map(|file| access_problem(system, file)));
        }
    }

    fn radeon(&mut self, system: &System, index: usize, node: &Node) -> Card {
        let device = Path::new("/sys/class/drm").join(files::file_name(&node.render_node)).join("device");
        let name = system.text(device.join("product_name")).filter(|name| !name.is_empty());
        let arch = node.version.name();
        let integrated = Architecture(&arch).is_integrated();
        let bank =
            system.text(node.folder.join("mem_banks/0/properties")).and_then(|it| property(&it, "size_in_bytes"));
        let own = number(system, device.join("mem_info_vram_total")).or(bank).unwrap_or(0);
        // ROCm gets an APU's carve-out or its share of the RAM (GTT), never both. The bank is as large as the one that
        // Linux has chosen, which in recent versions is the larger.
        let is_chosen = |&shared: &u64| bank.map_or(shared > own, |bank| bank.abs_diff(shared) < bank.abs_diff(own));
        let shared = number(system, device.join("mem_info_gtt_total")).filter(|shared| integrated && is_chosen(shared));
        let card = Card {
            name: name.unwrap_or("AMD Radeon".into()),
            uuid: property(&node.properties, "unique_id").filter(|&id| id > 0).map(|id| format!("GPU-{id:016x}")),
            vram_bytes: shared.map_or(own, |shared| shared.min(self.host.ram_bytes().saturating_sub(HOST_SHARE))),
            integrated,
            shares_ram: shared.is_some(),
            drives_display: drives_display(system, &device),
            ..Card::new(Backend::Hip, index, arch, NODES)
        };
        if card.shares_ram && own >= 4 * GIB {
            let fact = format!("The BIOS sets {} aside for {}, which ROCm does not use", gibibytes(own), card.label());
            self.notes.push(format!("{fact}. With the least UMA frame buffer there, it is RAM again."));
        }
        card
    }
}

/// Gives a card the architecture that a variable names, or says what is wrong with that.
fn disguise(card: &mut Card, own: Version, value: &str) -> Result<(), String> {
    let other = Version::parse(value).ok_or("stops ROCm, which expects a version such as 10.3.0")?;
    card.arch = other.name();
    match other.generation() == own.generation() {
        true => Ok(()),
        false => Err(format!("makes this {} pass for a {}, whose code it cannot run", own.name(), card.arch)),
    }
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
        let names = [100_300, 110_501, 120_001, 90_010].map(|number| super::Version::of_driver(number).name());
        assert_eq!(names, ["gfx1030", "gfx1151", "gfx1201", "gfx90a"]);
    }
}

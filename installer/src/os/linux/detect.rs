//! The facts of the machine, from the kernel's files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::arch::Backend;
use crate::detect::{Advice, Host, Machine, System, Variables, toolkits};

/// Whether HIP runs on ROCr, which has a variable of its own that hides cards.
pub const HAS_ROCR: bool = true;

/// The values of `key` in lines of the form `key : value` or `key=value`.
pub(super) fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = text.lines().filter_map(|line| line.split_once([':', '=']));
    pairs.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim().trim_matches('"'))
}

pub(super) fn number(system: &System, path: impl AsRef<Path>) -> Option<u64> {
    system.text(path)?.parse().ok()
}

pub fn host(system: &System, notes: &mut Vec<String>) -> Host {
    let sources = ["/proc/cpuinfo", "/proc/meminfo"];
    let [cpus, memory] = sources.map(|path| {
        system.text(path).unwrap_or_else(|| {
            notes.push(format!("{path} cannot be read."));
            String::new()
        })
    });
    let cores = BTreeSet::from_iter(values(&cpus, "physical id").zip(values(&cpus, "core id"))).len();
    let flags: Vec<_> = values(&cpus, "flags").take(1).flat_map(str::split_whitespace).collect();
    let total_ram = values(&memory, "MemTotal").find_map(|value| value.trim_end_matches(" kB").parse::<u64>().ok());
    let total_ram = total_ram.map(|kibibytes| kibibytes << 10);
    let kernel = system.text("/proc/sys/kernel/osrelease").or_else(|| system.text("/proc/version"));
    let is_wsl = kernel.is_some_and(|kernel| kernel.to_lowercase().contains("microsoft"));
    let release = system.text("/etc/os-release").unwrap_or_default();
    let mut advice =
        Advice::of(values(&release, "ID").chain(values(&release, "ID_LIKE")).flat_map(str::split_whitespace));
    if is_wsl {
        advice.nvidia_driver = "update the NVIDIA driver in Windows, and install none inside WSL".into();
    }
    let ram_limit = strata_core::cgroup_memory_limit(&system.path("/"));
    Host {
        cores: if cores > 0 { cores } else { values(&cpus, "processor").count() },
        has_avx2: flags.contains(&"avx2"),
        has_avx512_vnni: flags.contains(&"avx512_vnni"),
        total_ram,
        sources,
        ram_limit: ram_limit.filter(|(limit, _)| total_ram.is_none_or(|total| *limit < total)),
        disk: system.download_disk(),
        card_vendors: card_vendors(system),
        advice,
        is_wsl,
        is_wddm: is_wsl,
    }
}

fn card_vendors(system: &System) -> Vec<u16> {
    let vendor = |device: PathBuf| {
        system.text(device.join("class")).filter(|class| class.starts_with("0x03"))?;
        u16::from_str_radix(system.text(device.join("vendor"))?.strip_prefix("0x")?, 16).ok()
    };
    system.entries("/sys/bus/pci/devices", "").into_iter().filter_map(vendor).collect()
}

/// Where it is if not on the `PATH`. WSL keeps it off that of some shells.
pub fn nvidia_smi(system: &System) -> PathBuf {
    system.path("/usr/lib/wsl/lib/nvidia-smi")
}

pub fn add_radeons_and_tools(machine: &mut Machine, system: &System, library_dirs: &[PathBuf], variables: &Variables) {
    machine.add_radeons(system, variables);
    machine.tools = toolkits::detect(system, library_dirs, machine.host.is_wsl, &mut machine.notes);
    if machine.host.is_wsl && machine.cards.iter().all(|card| card.backend != Backend::Hip) {
        machine.add_wsl_radeons(system, variables);
    }
}

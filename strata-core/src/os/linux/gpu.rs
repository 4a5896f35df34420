//! What the system knows of a GPU and its runtime does not.

use std::fs;
use std::path::Path;

/// Whether Windows drives the GPUs, as it does for WSL.
pub fn is_wddm() -> bool {
    Path::new("/dev/dxg").exists()
}

/// Whether an APU's memory is what the BIOS has set aside. Linux gives HIP either that or a share of its own RAM (GTT).
pub fn is_carve_out(total_bytes: usize, pci_address: &str) -> bool {
    is_nearer_to_vram(total_bytes, &Path::new("/sys/bus/pci/devices").join(pci_address))
}

fn is_nearer_to_vram(total_bytes: usize, device_files: &Path) -> bool {
    let distance = |name| {
        let bytes = fs::read_to_string(device_files.join(name)).ok()?.trim().parse().ok()?;
        Some(total_bytes.abs_diff(bytes))
    };
    distance("mem_info_vram_total").zip(distance("mem_info_gtt_total")).is_some_and(|(own, shared)| own <= shared)
}

/// Linux sets no budgets.
pub enum Adapter {}

impl Adapter {
    pub fn open(_luid: [u8; 8]) -> Option<Self> {
        None
    }

    pub fn limit_and_usage(&self, _segment: i32) -> Option<(usize, usize)> {
        match *self {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_apus_memory_is_its_carve_out_if_hip_reports_that_size() {
        let device = tempfile::tempdir().unwrap();
        assert!(!is_nearer_to_vram(64 << 30, device.path()));
        for (name, gib) in [("mem_info_vram_total", 64u64), ("mem_info_gtt_total", 31)] {
            fs::write(device.path().join(name), format!("{}\n", gib << 30)).unwrap();
        }
        assert_eq!([64 << 30, 31 << 30].map(|bytes| is_nearer_to_vram(bytes, device.path())), [true, false]);
    }
}

//! The physical cores that this process may use.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The allowed hardware threads of one physical core.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Core(Vec<usize>);

impl Core {
    /// Whether the calling thread is running here just now.
    pub fn is_current(&self) -> bool {
        self.0.contains(&sched_getcpu())
    }

    /// Keeps the calling thread, which must be one of Strata's own, on this core if the system allows it.
    pub fn pin_this_thread(&self) {
        let mut set = CpuSet::new();
        self.0.iter().for_each(|&cpu| set.set(cpu));
        let _ = sched_setaffinity(None, &set);
    }
}

/// The cores within the calling thread's affinity mask; none if the system does not say.
pub fn physical_cores() -> Vec<Core> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    group(Path::new("/sys/devices/system/cpu"), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)))
}

/// The hardware threads that this process may use, within its control group's share.
pub fn allowed_threads() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

/// Linux slows no thread for being in the background.
pub fn forbid_throttling() {}

/// A hardware thread whose siblings are unknown counts as a core.
fn group(topology: &Path, cpus: impl Iterator<Item = usize>) -> Vec<Core> {
    let mut cores = BTreeMap::<String, Vec<usize>>::new();
    for cpu in cpus {
        let siblings = std::fs::read_to_string(topology.join(format!("cpu{cpu}/topology/thread_siblings_list")));
        cores.entry(siblings.unwrap_or_else(|_| cpu.to_string())).or_default().push(cpu);
    }
    cores.into_values().map(Core).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_within_the_mask_form_one_core() {
        let root = tempfile::tempdir().unwrap();
        for (cpu, siblings) in ["0,2\n", "1,3\n", "0,2\n", "1,3\n"].into_iter().enumerate() {
            let folder = root.path().join(format!("cpu{cpu}/topology"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("thread_siblings_list"), siblings).unwrap();
        }
        assert_eq!(group(root.path(), [0, 2, 3, 4].into_iter()), [Core(vec![0, 2]), Core(vec![3]), Core(vec![4])]);
    }
}

//! The physical cores that this process may use, in all processor groups.

use std::num::NonZero;
use std::ptr::null_mut;
use std::thread;

use windows_sys::Win32::System::Kernel::PROCESSOR_NUMBER;
use windows_sys::Win32::System::SystemInformation::{
    GROUP_AFFINITY, GetLogicalProcessorInformationEx, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX,
};
use windows_sys::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentProcessorNumberEx, GetCurrentThread, GetProcessAffinityMask, SetThreadGroupAffinity,
    SetThreadInformation, THREAD_POWER_THROTTLING_CURRENT_VERSION, THREAD_POWER_THROTTLING_EXECUTION_SPEED,
    THREAD_POWER_THROTTLING_STATE, ThreadPowerThrottling,
};

/// The allowed hardware threads of one physical core.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Core {
    /// A group has at most 64 hardware threads. Windows 10 moves no thread to another by itself.
    group: u16,
    mask: usize,
}

impl Core {
    /// Whether the calling thread is running here just now.
    pub fn is_current(&self) -> bool {
        let current = current_processor();
        self.group == current.Group && self.mask >> current.Number & 1 != 0
    }

    /// Keeps the calling thread, which must be one of Strata's own, on this core if the system allows it.
    pub fn pin_this_thread(&self) {
        let affinity = GROUP_AFFINITY { Mask: self.mask, Group: self.group, Reserved: [0; 3] };
        // SAFETY: the pointer is to a local of the type that is expected.
        unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, null_mut()) };
    }
}

/// The cores within the process's affinity mask; none if the system does not say.
pub fn physical_cores() -> Vec<Core> {
    let (mut own, mut all) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut all) };
    // A process that was given a mask has threads in one group only.
    let allowed = (own != all).then(|| Core { group: current_processor().Group, mask: own });
    within(all_cores(), allowed)
}

fn within(mut cores: Vec<Core>, allowed: Option<Core>) -> Vec<Core> {
    if let Some(Core { group, mask }) = allowed {
        cores.iter_mut().for_each(|core| core.mask &= mask);
        cores.retain(|core| core.group == group && core.mask != 0);
    }
    cores
}

/// The hardware threads that this process may use. The standard library counts only those of one group.
pub fn allowed_threads() -> usize {
    let counted = physical_cores().iter().map(|core| core.mask.count_ones() as usize).sum();
    NonZero::new(counted).or(thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

/// Keeps the calling thread fast while its window is hidden, when Windows would move it to an efficiency core.
pub fn forbid_throttling() {
    let never = THREAD_POWER_THROTTLING_STATE {
        Version: THREAD_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: THREAD_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let size = size_of_val(&never) as u32;
    // SAFETY: the struct is given with its size.
    unsafe { SetThreadInformation(GetCurrentThread(), ThreadPowerThrottling, (&raw const never).cast(), size) };
}

fn current_processor() -> PROCESSOR_NUMBER {
    let mut number = PROCESSOR_NUMBER::default();
    // SAFETY: the pointer is to a local.
    unsafe { GetCurrentProcessorNumberEx(&mut number) };
    number
}

fn all_cores() -> Vec<Core> {
    type Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
    let mut bytes = 0;
    // SAFETY: without a buffer, this only gives the size of the list.
    unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, null_mut(), &mut bytes) };
    // An entry may be shorter than its type, so the last is given room to be read whole.
    let mut list = vec![Entry::default(); bytes as usize / size_of::<Entry>() + 2];
    // SAFETY: the list has the room that is claimed.
    let is_listed =
        unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, list.as_mut_ptr(), &mut bytes) } != 0;
    let mut cores = Vec::new();
    let mut offset = 0;
    while is_listed && offset < bytes {
        // SAFETY: an entry starts there, and all are of cores.
        let (size, GROUP_AFFINITY { Group: group, Mask: mask, .. }) = unsafe {
            let entry = list.as_ptr().byte_add(offset as usize).read_unaligned();
            (entry.Size, entry.Anonymous.Processor.GroupMask[0])
        };
        cores.push(Core { group, mask });
        offset += size;
    }
    cores
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_leaves_parts_of_the_cores_of_its_group() {
        let core = |(group, mask)| Core { group, mask };
        let machine = Vec::from([(0, 0b11), (0, 0b1100), (0, 0b1_0000), (1, 0b11), (1, 0b1100)].map(core));
        assert_eq!(within(machine.clone(), None), machine);
        assert_eq!(within(machine, Some(core((0, 0b1_0010)))), [(0, 0b10), (0, 0b1_0000)].map(core));
    }
}

//! How much more memory this process can take.

use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use windows_sys::Win32::System::JobObjects::{
    JOB_OBJECT_LIMIT_JOB_MEMORY, JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, QueryInformationJobObject,
};
use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

/// The bytes of RAM that are free or hold only cached files, within what Windows can still commit and the job's limits.
pub fn available_memory() -> Option<u64> {
    let system = status().map(|status| status.ullAvailPhys.min(status.ullAvailPageFile));
    system.into_iter().chain(left_in_job()).min()
}

/// Windows has no control groups.
pub fn cgroup_memory_limit(_root: &Path) -> Option<(u64, PathBuf)> {
    None
}

pub fn total_memory() -> Option<u64> {
    status().map(|status| status.ullTotalPhys)
}

fn status() -> Option<MEMORYSTATUSEX> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct states its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status)
}

/// A job object is how a container or a host program limits its processes.
fn left_in_job() -> Option<u64> {
    let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    let mut own = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: each struct is given with its size, and a null job is this process's.
    let is_known = unsafe {
        let (place, size) = ((&raw mut job).cast(), size_of_val(&job) as u32);
        QueryInformationJobObject(null_mut(), JobObjectExtendedLimitInformation, place, size, null_mut()) != 0
            && K32GetProcessMemoryInfo(GetCurrentProcess(), &mut own, size_of_val(&own) as u32) != 0
    };
    is_known.then(|| left_under(&job, own.PagefileUsage))?
}

fn left_under(job: &JOBOBJECT_EXTENDED_LIMIT_INFORMATION, committed: usize) -> Option<u64> {
    let limits =
        [(JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit), (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit)];
    let in_force = limits.into_iter().filter(|(flag, _)| job.BasicLimitInformation.LimitFlags & flag != 0);
    in_force.map(|(_, limit)| limit.saturating_sub(committed) as u64).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_in_force_counts() {
        assert!((1..=total_memory().unwrap()).contains(&available_memory().unwrap()));
        let mut job =
            JOBOBJECT_EXTENDED_LIMIT_INFORMATION { ProcessMemoryLimit: 900, JobMemoryLimit: 500, ..Default::default() };
        let both = JOB_OBJECT_LIMIT_PROCESS_MEMORY | JOB_OBJECT_LIMIT_JOB_MEMORY;
        for (flags, left) in [(0, None), (JOB_OBJECT_LIMIT_PROCESS_MEMORY, Some(800)), (both, Some(400))] {
            job.BasicLimitInformation.LimitFlags = flags;
            assert_eq!(left_under(&job, 100), left);
        }
    }
}

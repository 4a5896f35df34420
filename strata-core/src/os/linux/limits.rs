//! How much more memory this process can take.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use rustix::process::{Resource, getrlimit};

/// A resource limit also counts address space that holds no RAM, such as threads' stacks and the allocator's arenas.
const UNTOUCHED_BYTES: u64 = 512 << 20;

/// The bytes of RAM that are free or hold only cached files, within the process's control groups and resource limits.
pub fn available_memory() -> Option<u64> {
    let limits =
        [(Resource::As, "VmSize:"), (Resource::Data, "VmData:")].into_iter().filter_map(|(resource, usage)| {
            let limit = getrlimit(resource).current?;
            let used = field(Path::new("/proc/self/status"), usage).unwrap_or(0) << 10;
            Some(limit.saturating_sub(used + UNTOUCHED_BYTES.min(limit / 8)))
        });
    limits.chain(available_under(Path::new("/"))).min()
}

/// Where a version of control groups keeps its figures.
struct Version {
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version { controller: "", limit: "memory.max", usage: "memory.current", cache: ["active_file", "inactive_file"] },
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The tightest limit that a control group sets on this process's RAM, and the file that holds it. The system's files
/// are read below `root`, which is `/` on a real machine.
pub fn cgroup_memory_limit(root: &Path) -> Option<(u64, PathBuf)> {
    let files = groups(root).into_iter().map(|(version, group)| group.join(version.limit));
    files.filter_map(|file| Some((number(&file)?, file))).min()
}

fn available_under(root: &Path) -> Option<u64> {
    let system = field(&root.join("proc/meminfo"), "MemAvailable:").map(|kibibytes| kibibytes << 10);
    groups(root).iter().filter_map(|(version, group)| available_in(version, group)).chain(system).min()
}

/// The folders of the process's own control groups, and of all above them.
fn groups(root: &Path) -> Vec<(&'static Version, PathBuf)> {
    let listing = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let folders = VERSIONS.iter().flat_map(|version| {
        // A line reads `4:memory:/path` in version 1 and `0::/path` in version 2.
        let own = listing.lines().find_map(|line| Some(line.split_once(&format!(":{}:/", version.controller))?.1));
        let mount = root.join("sys/fs/cgroup").join(version.controller);
        Path::new(own.unwrap_or_default()).ancestors().map(move |group| (version, mount.join(group)))
    });
    folders.collect()
}

fn available_in(version: &Version, group: &Path) -> Option<u64> {
    let limit = number(&group.join(version.limit))?;
    let cache: u64 = version.cache.iter().filter_map(|key| field(&group.join("memory.stat"), key)).sum();
    Some(limit.saturating_sub(number(&group.join(version.usage))?.saturating_sub(cache)))
}

fn number(file: &Path) -> Option<u64> {
    read_to_string(file).ok()?.trim().parse().ok()
}

/// The number after `key` in a file of such lines.
fn field(file: &Path, key: &str) -> Option<u64> {
    read_to_string(file).ok()?.split_whitespace().skip_while(|&word| word != key).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_and_cached_files_do_not() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |files: &[(&str, &str)]| {
            for (name, text) in files {
                let path = root.path().join(name);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, text).unwrap();
            }
            available_under(root.path())
        };
        assert_eq!(after_writing(&[]), None);
        assert_eq!(after_writing(&[("proc/meminfo", "MemTotal:  90 kB\nMemAvailable:  10 kB\n")]), Some(10_240));
        let second = [
            ("proc/self/cgroup", "4:memory:/box\n3:cpu:/\n0::/outer/inner\n"),
            ("sys/fs/cgroup/outer/inner/memory.max", "max\n"),
            ("sys/fs/cgroup/outer/memory.max", "8000\n"),
            ("sys/fs/cgroup/outer/memory.current", "7000\n"),
            ("sys/fs/cgroup/outer/memory.stat", "anon 4000\ninactive_file 2000\nactive_file 1000\n"),
        ];
        assert_eq!(after_writing(&second), Some(4000));
        let first = [
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n"),
        ];
        assert_eq!(after_writing(&first), Some(800));
    }
}

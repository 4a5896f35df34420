//! The usual places.

use std::path::{Path, PathBuf};
use std::{env, fs};

use procfs_core::FromBufRead;
use procfs_core::process::{MMapPath, MemoryMaps};

/// Between the paths of a list.
pub const PATH_SEPARATOR: &str = ":";
/// Names the folder of temporary files.
pub const TEMP_VARIABLE: &str = "TMPDIR";

/// Where `strata-setup` installs unless it is given a prefix. `None` if the user has no home folder.
pub fn default_prefix() -> Option<PathBuf> {
    Some(env::home_dir()?.join(".local/share/strata"))
}

/// The file of the running library, or of the program that it is linked into.
///
/// The kernel is asked, because `dladdr` repeats a name as it was given: relative, a link, or a bare command.
pub fn own_path() -> Option<PathBuf> {
    let code = own_path as fn() -> Option<PathBuf> as usize as u64;
    // The host may have mapped files whose names are not UTF-8.
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes()).ok()?;
    let own = maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&code))?;
    let MMapPath::Path(module) = own.pathname else { return None };
    Some(module)
}

/// Whether two paths without links would name one file.
pub fn is_same_name(first: &Path, second: &Path) -> bool {
    first == second
}

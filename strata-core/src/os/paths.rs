//! Where links lead, where the user's home is, and where Strata is installed.

use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use procfs_core::FromBufRead;
use procfs_core::process::{MMapPath, MemoryMaps};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// `path`, and then the target of each link on the way to its file.
pub fn link_chain(path: &Path) -> impl Iterator<Item = PathBuf> {
    iter::successors(Some(path.to_owned()), |link| Some(link.parent()?.join(fs::read_link(link).ok()?))).take(MAX_LINKS)
}

/// Expands a leading `~`, which a shell leaves alone in quotes and after `=`.
pub fn expand_home(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}

/// Where `strata-setup` installs unless it is given a prefix. `None` if the user has no home folder.
pub fn default_prefix() -> Option<PathBuf> {
    Some(env::home_dir()?.join(".local/share/strata"))
}

/// The folder above the one that holds the running library, or the program that it is linked into.
///
/// The kernel is asked, because `dladdr` repeats a name as it was given: relative, a link, or a bare command.
pub fn installed_prefix() -> Option<PathBuf> {
    let code = installed_prefix as fn() -> Option<PathBuf> as usize as u64;
    // The host may have mapped files whose names are not UTF-8.
    let maps = fs::read("/proc/self/maps").ok()?;
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(&maps).as_bytes()).ok()?;
    let own = maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&code))?;
    let MMapPath::Path(module) = own.pathname else { return None };
    Some(module.parent()?.parent()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prefix_is_two_levels_above_the_running_code() {
        assert_eq!(installed_prefix().as_deref(), env::current_exe().unwrap().ancestors().nth(2));
    }
}

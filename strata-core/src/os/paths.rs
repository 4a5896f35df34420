//! Where links lead, where the user's home is, and where Strata is installed.

use std::path::{Path, PathBuf};
use std::{env, fs, iter};

use super::system;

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

/// The folder above the one that holds the running library, or the program that it is linked into.
pub fn installed_prefix() -> Option<PathBuf> {
    Some(system::own_path()?.parent()?.parent()?.to_owned())
}

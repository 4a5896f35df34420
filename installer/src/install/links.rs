//! Puts an install's commands on the `PATH`, by links in `~/.local/bin`.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::files;

const COMMANDS: [&str; 2] = ["strata", "strata-setup"];

pub fn folder() -> Result<PathBuf> {
    Ok(env::home_dir().ok_or_else(files::no_home)?.join(".local/bin"))
}

fn leads_to(path: &Path, prefix: &Path, command: &str) -> bool {
    strata_core::files::is_same_file(path, &prefix.join("bin").join(command))
}

/// Whether typing `strata` runs this install's.
pub fn is_on_path(prefix: &Path) -> bool {
    which::which(COMMANDS[0]).is_ok_and(|found| leads_to(&found, prefix, COMMANDS[0]))
}

/// Whether links are needed, and would take the place of nothing.
pub fn are_missing(prefix: &Path) -> bool {
    !is_on_path(prefix) && folder().is_ok_and(|folder| !folder.join(COMMANDS[0]).exists())
}

pub fn add(prefix: &Path) -> Result<()> {
    let folder = folder()?;
    let mut free = COMMANDS.into_iter().filter(|command| !folder.join(command).exists());
    free.try_for_each(|command| files::put_link(&folder.join(command), &prefix.join("bin").join(command)))
}

pub fn remove(prefix: &Path) -> Result<()> {
    let Ok(folder) = folder() else { return Ok(()) };
    let is_ours =
        |command: &&str| folder.join(command).is_symlink() && leads_to(&folder.join(command), prefix, command);
    COMMANDS.into_iter().filter(is_ours).try_for_each(|command| files::remove(&folder.join(command)))
}

/// What to type in this shell to talk to the model.
pub fn next_steps(prefix: &Path) -> String {
    let bin = prefix.join("bin").display().to_string();
    let export = match folder() {
        _ if is_on_path(prefix) => return "  strata chat".into(),
        Ok(folder) if leads_to(&folder.join(COMMANDS[0]), prefix, COMMANDS[0]) => "\"$HOME/.local/bin\"".into(),
        _ => format!("'{}'", bin.replace('\'', r"'\''")),
    };
    format!("  export PATH={export}:\"$PATH\"\n  strata chat")
}

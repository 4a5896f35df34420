//! Puts an install's commands on the `PATH`, by links in `~/.local/bin`, and their completions where shells look.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Result;
use etcetera::BaseStrategy;

use crate::detect::System;
use crate::files;
use crate::install::{command_in, is_on_path};

pub const QUESTION: &str = "Link the commands into ~/.local/bin, with completions for bash and fish?";
const COMMANDS: [&str; 2] = ["strata", "strata-setup"];

fn folder() -> Result<PathBuf> {
    Ok(env::home_dir().ok_or_else(files::no_home)?.join(".local/bin"))
}

fn leads_to(path: &Path, prefix: &Path, command: &str) -> bool {
    strata_core::files::is_same_file(path, &command_in(prefix, command))
}

/// Whether links are needed, and would take the place of nothing.
pub fn is_missing(_system: &System, prefix: &Path) -> bool {
    !is_on_path(prefix) && folder().is_ok_and(|folder| !folder.join(COMMANDS[0]).exists())
}

/// The files that bash and fish load when a command is first completed. Each asks the command, and so is never stale.
fn completions(command: &str) -> Result<[(PathBuf, String); 2]> {
    let data = etcetera::choose_base_strategy().map_err(|_| files::no_home())?.data_dir();
    let bash = data.join("bash-completion/completions").join(command);
    let fish = data.join("fish/vendor_completions.d").join(format!("{command}.fish"));
    Ok([
        (bash, format!("eval \"$({command} completions bash)\"\n")),
        (fish, format!("{command} completions fish | source\n")),
    ])
}

pub fn add(_system: &System, prefix: &Path) -> Result<()> {
    let folder = folder()?;
    for command in COMMANDS.into_iter().filter(|command| !folder.join(command).exists()) {
        files::put_link(&folder.join(command), &command_in(prefix, command))?;
        for (file, text) in completions(command)?.iter().filter(|(file, _)| !file.exists()) {
            files::put(file, text.as_bytes())?;
        }
    }
    Ok(())
}

pub fn remove(_system: &System, prefix: &Path) -> Result<()> {
    let Ok(folder) = folder() else { return Ok(()) };
    for command in COMMANDS {
        let link = folder.join(command);
        if link.is_symlink() && leads_to(&link, prefix, command) {
            let is_ours = |(file, text): &&(PathBuf, String)| files::read_text(file).is_ok_and(|found| found == *text);
            completions(command)?.iter().filter(is_ours).try_for_each(|(file, _)| files::remove(file))?;
            files::remove(&link)?;
        }
    }
    Ok(())
}

/// What to type in this shell to talk to the model.
pub fn next_steps(_system: &System, prefix: &Path) -> String {
    let bin = prefix.join("bin").display().to_string();
    let export = match folder() {
        _ if is_on_path(prefix) => return "  strata chat".into(),
        Ok(folder) if leads_to(&folder.join(COMMANDS[0]), prefix, COMMANDS[0]) => "\"$HOME/.local/bin\"".into(),
        _ => format!("'{}'", bin.replace('\'', r"'\''")),
    };
    format!("  export PATH={export}:\"$PATH\"\n  strata chat")
}

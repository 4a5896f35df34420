//! Has Windows start `strata serve` when the user signs in. A real service would take an administrator.

use std::path::Path;

use anyhow::Result;

use super::detect::create_user_key;
use super::shell::open;
use crate::detect::System;
use crate::error::require;
use crate::files;
use crate::install::command_in;
use crate::run_config::RunConfig;

pub const ABOUT: &str = "Have Windows start `strata serve` whenever you sign in";
/// What has it take up a new install.
pub const RESTART: &str = "you close its window and run `strata serve`, or sign in again";
const RUN: &str = r"Software\Microsoft\Windows\CurrentVersion\Run";
const NAME: &str = "Strata";
/// Windows passes over a longer one.
const LONGEST_COMMAND: usize = 260;

fn command_for(prefix: &Path) -> Result<String> {
    Ok(format!("\"{}\" serve", files::path_text(&command_in(prefix, "strata"))?))
}

fn registered(system: &System) -> Option<String> {
    open(system, RUN).ok()?.and_then(|key| key.get_value(NAME)).ok()
}

pub fn install(system: &System, prefix: &Path) -> Result<()> {
    RunConfig::installed(prefix)?;
    let command = command_for(prefix)?;
    let fits = command.encode_utf16().count() <= LONGEST_COMMAND;
    require!(fits, "at sign-in Windows runs no command of more than {LONGEST_COMMAND} characters, as {command} is");
    let is_setups = registered(system).is_none_or(|command| command.ends_with("\\strata.exe\" serve"));
    require!(is_setups, r"the value {NAME} of HKEY_CURRENT_USER\{RUN} is not setup's own");
    create_user_key(system, RUN)?.set_value(NAME, &command)?;
    eprintln!("`strata serve` will start in a window of its own whenever you sign in. To start it now, type that.");
    Ok(())
}

/// Whether there is a service, and it runs this install.
pub fn is_of(system: &System, prefix: &Path) -> bool {
    let is_own = |command: String| command_for(prefix).is_ok_and(|own| own.to_lowercase() == command.to_lowercase());
    registered(system).is_some_and(is_own)
}

/// Removes it if it is this install's, and says whether it was. A server that runs goes on until its window is closed.
pub fn remove(system: &System, prefix: &Path) -> Result<bool> {
    if !is_of(system, prefix) {
        return Ok(false);
    }
    create_user_key(system, RUN)?.delete_value(NAME)?;
    Ok(true)
}

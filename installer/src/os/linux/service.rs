//! A systemd user service that runs `strata serve`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use etcetera::BaseStrategy;

use crate::detect::System;
use crate::error::{refusal, require};
use crate::run_config::RunConfig;
use crate::{files, process};

pub const ABOUT: &str = "Have systemd run `strata serve` whenever you are logged in";
/// What has it take up a new install.
pub const RESTART: &str = "`systemctl --user restart strata`";
const UNIT: &str = "strata.service";
const TEMPLATE: &str = include_str!("../../../templates/linux/strata.service");

fn unit_file() -> Result<PathBuf> {
    Ok(etcetera::choose_base_strategy().map_err(|_| files::no_home())?.config_dir().join("systemd/user").join(UNIT))
}

fn unit_for(prefix: &Path) -> Result<String> {
    let program = files::path_text(&prefix.join("bin/strata"))?;
    let is_allowed = !program.contains(|letter: char| letter.is_control() || "\"'\\".contains(letter));
    require!(is_allowed, "systemd runs no program whose path holds a quote or a backslash, as {program} does");
    Ok(TEMPLATE.replace("@PROGRAM@", &program.replace('%', "%%")))
}

fn systemctl(words: &[&str]) -> Result<()> {
    let outcome = process::output(Command::new("systemctl").arg("--user").args(words));
    outcome.map(drop).map_err(|error| refusal!("{error:#}\nhint: the service needs a systemd user session"))
}

/// Starts it now and at every login.
pub fn install(_system: &System, prefix: &Path) -> Result<()> {
    RunConfig::installed(prefix)?;
    let unit = unit_for(prefix)?;
    let file = unit_file()?;
    let is_setups = |text: String| text.lines().next() == TEMPLATE.lines().next();
    require!(!file.exists() || files::read_text(&file).is_ok_and(is_setups), "{} is not setup's own", file.display());
    systemctl(&["show-environment"])?;
    files::put(&file, unit.as_bytes())?;
    [&["daemon-reload"][..], &["enable", UNIT], &["restart", UNIT]].into_iter().try_for_each(systemctl)?;
    eprintln!("`strata serve` now runs whenever you are logged in. `journalctl --user -u strata` shows its log.");
    Ok(())
}

/// Whether there is a service, and it runs this install.
pub fn is_of(_system: &System, prefix: &Path) -> bool {
    let text = unit_file().and_then(|file| files::read_text(&file));
    text.is_ok_and(|text| unit_for(prefix).is_ok_and(|unit| unit == text))
}

/// Stops and removes it if it is this install's, and says whether it was.
pub fn remove(system: &System, prefix: &Path) -> Result<bool> {
    if !is_of(system, prefix) {
        return Ok(false);
    }
    systemctl(&["disable", "--now", UNIT]).unwrap_or_else(|error| eprintln!("warning: {error:#}"));
    files::remove(&unit_file()?).map(|()| true)
}

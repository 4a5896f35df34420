//! Removes what setup installed, and nothing else.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::files::{is_same_file, scratch_path};

use super::purge::Purge;
use super::record::{RECORD, Record};
use super::registry;
use crate::detect::System;
use crate::error::{refusal, require};
use crate::files;
use crate::os::{self, service, shell};
use crate::prompt::confirm;
use crate::run_config::{CONFIG, RunConfig};

/// With `purge`, setup's cache goes too, but for what other installs use.
pub fn run(prefix: &Path, system: &System, yes: bool, purge: bool) -> Result<()> {
    let missing = || refusal!("Strata is not installed in {}: it has no {RECORD}", prefix.display());
    Record::read(prefix)?.ok_or_else(missing)?;
    let plan_purge = || purge.then(|| Purge::new(&registry::others(prefix)?)).transpose();
    let shown = plan_purge()?;
    shown.iter().for_each(|purge| eprint!("{purge}"));
    let and_cache = if purge { ", and delete these builds and models" } else { "" };
    let question = format!("Remove Strata from {}{and_cache}?", prefix.display());
    require!(yes || confirm(&question, false)?, "nothing was changed");
    let lock = files::lock(prefix)?;
    let record = Record::read(prefix)?.ok_or_else(missing)?;
    let is_as_shown = plan_purge()? == shown;
    require!(is_as_shown, "another setup has used the cache meanwhile, so nothing was changed\nhint: run this again");
    let installed = record.files.keys().map(|name| files::join(prefix, name));
    let installed = installed.flat_map(|file| strata_core::files::replaced(&file).into_iter().chain([file]));
    let program = std::env::current_exe()?;
    let (own, others): (Vec<_>, Vec<_>) = installed.partition(|file| is_same_file(file, &program));
    if let Some(file) = others.iter().find(|file| os::is_in_use(file)) {
        return Err(refusal!(
            "{} is in use, so nothing was changed\nhint: close the program that runs it",
            file.display()
        ));
    }
    service::remove(system, prefix)?;
    shell::remove(system, prefix)?;
    let remove = |path: &Path| files::remove(path).and(files::remove(&scratch_path(path)));
    others.iter().try_for_each(|file| remove(file))?;
    for learned in record.learned.iter().map(|name| prefix.join(name)) {
        // With several cards, each keeps its own file beside that one.
        let of_cards = format!("{}.layers-", files::file_name(&learned));
        let is_learned = |path: &&PathBuf| **path == learned || files::file_name(path).starts_with(&of_cards);
        let beside = files::entries(learned.parent().unwrap_or(prefix));
        beside.iter().filter(is_learned).try_for_each(|path| remove(path))?;
    }
    match RunConfig::open(prefix) {
        Ok(config) if !config.has_edits() => remove(&config.path)?,
        _ => eprintln!("Kept {}, which holds your own settings", files::join(prefix, CONFIG).display()),
    }
    registry::remove(prefix)?;
    own.iter()
        .try_for_each(|file| files::remove(&scratch_path(file)).and(Ok(os::remove_own_program(file, prefix)?)))?;
    // The record goes last, so that an interrupted run can be repeated.
    remove(&prefix.join(RECORD))?;
    // It may be a file in the prefix.
    drop(lock);
    for folder in record.folders.iter().rev() {
        // One that holds the user's files stays.
        std::fs::remove_dir(prefix.join(folder)).ok();
    }
    eprintln!("Removed Strata from {}", prefix.display());

    if let Some(purge) = shown {
        purge.run()?;
    } else if files::cache()?.exists() {
        eprintln!("Builds and converted models stay in {}", files::cache()?.display());
    }
    if files::download_folder()?.exists() {
        eprintln!("Downloads stay in {}, which other programs share", files::download_folder()?.display());
    }
    Ok(())
}

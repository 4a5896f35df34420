//! Removes what setup installed, and nothing else.

use std::path::Path;

use anyhow::Result;

use super::config::RunConfig;
use super::confirm;
use super::tree::{RECORD, Record};
use crate::error::refusal;
use crate::files::{self, Lock};
use crate::models;

/// With `purge`, setup's cache goes too, which other installs may be using.
pub fn run(prefix: &Path, yes: bool, purge: bool) -> Result<()> {
    let missing = || refusal!("Strata is not installed in {}: it has no {RECORD}", prefix.display());
    Record::read(prefix)?.ok_or_else(missing)?;
    if !yes && !confirm(&format!("Remove Strata from {}?", prefix.display()), false)? {
        return Err(refusal!("nothing was changed"));
    }
    let _lock = Lock::acquire(prefix)?;
    let record = Record::read(prefix)?.ok_or_else(missing)?;
    let remove = |path: &Path| files::remove(path).and(files::remove(&files::with_suffix(path, files::SCRATCH)));
    record.files.keys().chain(&record.learned).try_for_each(|name| remove(&prefix.join(name)))?;
    match RunConfig::open(prefix) {
        Ok(config) if !config.has_edits() => remove(&config.path)?,
        _ => eprintln!("Kept {}, which holds your own settings", prefix.join(super::CONFIG).display()),
    }
    // The record goes last, so that an interrupted run can be repeated.
    remove(&prefix.join(RECORD))?;
    for folder in record.folders.iter().rev() {
        // One that holds the user's files stays.
        std::fs::remove_dir(prefix.join(folder)).ok();
    }
    eprintln!("Removed Strata from {}", prefix.display());

    if purge {
        files::remove(&files::cache()?)?;
    } else if files::cache()?.exists() {
        eprintln!("Builds and converted models stay in {}", files::cache()?.display());
    }
    if models::download_folder()?.exists() {
        eprintln!("Downloads stay in {}, which other programs share", models::download_folder()?.display());
    }
    Ok(())
}

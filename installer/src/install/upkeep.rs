//! The commands that list, locate and remove models.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use strata_core::Survey;

use super::{Setup, registry};
use crate::error::{refusal, require};
use crate::files;
use crate::models::{self, Model, ModelFiles, catalogue, elsewhere, integrity};
use crate::network::Network;
use crate::plan::{self, Device};
use crate::progress::size;
use crate::prompt::confirm;

/// One line of `models`.
#[derive(Serialize)]
pub struct Listed {
    name: String,
    bytes: u64,
    /// Its name on the hub, or the program that holds it.
    source: String,
    /// Known for the models of the catalogue.
    architecture: Option<&'static str>,
    /// Absent until it is downloaded.
    path: Option<PathBuf>,
    installed: bool,
    recommended: bool,
    /// Where it would run here: `vram`, `vram+ram`, `ram` or `disk`. `no` if it would not run at all.
    fit: &'static str,
    /// Why Strata cannot open it.
    error: Option<String>,
}

impl Setup<'_> {
    /// The catalogue, and then what other programs hold.
    pub fn models(&self) -> Result<Vec<Listed>> {
        let device = Device::choose(&self.machine, &self.wishes)?;
        let best = plan::recommend(&self.machine, &device).map(|summary| &summary.name);
        let real = |path: &Path| path.canonicalize().ok();
        let installed = self.config.paths("model").pop().as_deref().and_then(real);
        let listed = |name: &String, bytes, source: &str, path: Option<PathBuf>, survey: Result<Survey>| Listed {
            name: name.clone(),
            bytes,
            source: source.into(),
            architecture: catalogue::find(name).map(|entry| &*entry.architecture),
            installed: installed.is_some() && path.as_deref().and_then(real) == installed,
            recommended: best == Some(name),
            path,
            fit: survey.as_ref().map_or("no", |survey| plan::place_of(survey, &self.machine, &device)),
            error: survey.err().map(|error| error.to_string()),
        };
        let known = catalogue::ENTRIES.iter().map(|catalogue::Entry { summary, source, .. }| {
            let path = models::locate(&summary.name, self.network).ok().map(|files| files.model);
            listed(&summary.name, summary.download_bytes, source, path, Ok(summary.survey.clone()))
        });
        let mut all = Vec::from_iter(known);
        for held in elsewhere::all() {
            if all.iter().all(|other| other.path.as_deref().and_then(real) != real(&held.path)) {
                let survey = models::survey_of(&held.path);
                all.push(listed(&held.name, models::bytes_of(&held.path), held.holder, Some(held.path), survey));
            }
        }
        Ok(all)
    }
}

pub fn table(models: &[Listed]) -> String {
    let width = models.iter().map(|model| model.name.chars().count()).max().unwrap_or(0);
    let mut text = format!("{:<width$}{:>10}  {:<12}{:<10}SOURCE\n", "NAME", "SIZE", "STATE", "FIT");
    for Listed { name, bytes, source, path, installed, recommended, fit, error, .. } in models {
        let states = [(*installed, "installed"), (path.is_some(), "downloaded"), (*recommended, "recommended")];
        let state = states.into_iter().find(|(applies, _)| *applies).map_or("-", |(_, state)| state);
        let cause = error.as_ref().map(|error| format!(" ({error})")).unwrap_or_default();
        writeln!(text, "{name:<width$}{:>10}  {state:<12}{fit:<10}{source}{cause}", size(*bytes)).ok();
    }
    text
}

/// Uses the network only once the user has agreed to a download of known size.
pub fn locate(name: &str, may_offer: bool, network: &Network) -> Result<ModelFiles> {
    models::locate(name, network).or_else(|error| {
        let Some(entry) = catalogue::find(name.trim()).filter(|_| may_offer) else { return Err(error) };
        let question = format!("{name} is not downloaded. Fetch it ({})?", size(entry.summary.download_bytes));
        require!(confirm(&question, true)?, "nothing was fetched");
        Model::find(name, None, network)?.fetch(network.audience)
    })
}

/// Deletes what setup has fetched or converted for a model, unless an install uses it.
pub fn remove(name: &str, prefix: &Path, yes: bool, network: &Network) -> Result<()> {
    let stored = models::stored_files(name, network)?;
    require!(!stored.is_empty(), "{name} is not downloaded\nhint: `strata-setup models` lists what is");
    let real = |path: &PathBuf| path.canonicalize().ok();
    let is_stored = |used: &PathBuf| real(used).is_some() && stored.iter().any(|file| real(file) == real(used));
    if let Some(user) = registry::all(prefix)?.iter().find(|install| install.uses.iter().any(is_stored)) {
        let hint = "switch to another first, with `strata-setup use NAME`";
        return Err(refusal!("the install in {} uses {name}\nhint: {hint}", user.prefix.display()));
    }
    stored.iter().for_each(|file| eprintln!("  {}", file.display()));
    let bytes = size(stored.iter().filter_map(|file| Some(file.symlink_metadata().ok()?.len())).sum());
    require!(yes || confirm(&format!("Delete these {bytes}?"), false)?, "nothing was changed");
    stored.iter().try_for_each(|file| files::remove(file).and(files::remove(&integrity::note_of(file)?)))?;
    eprintln!("Removed {name}, which frees {bytes}");
    Ok(())
}

//! Explains what is wrong with an install. It changes nothing.

use std::path::Path;

use anyhow::Result;
use strata_core::{Config, Log};

use super::record::{RECORD, Record};
use super::{answer, numbers_in};
use crate::arch::Backend;
use crate::build::kernels;
use crate::detect::{Card, Machine, System};
use crate::error::{refusal, require};
use crate::models::integrity::{self, Scope};
use crate::run_config::RunConfig;
use crate::tree::identity;
use crate::tune::check;

const RERUN: &str = "run strata-setup again";

pub fn run(prefix: &Path, system: &System) -> Result<()> {
    let mut problems = 0;
    let mut passes = |topic: &str, finding: Result<String>| {
        match &finding {
            Ok(text) => println!("ok       {topic}: {text}"),
            Err(error) => println!("PROBLEM  {topic}: {}", format!("{error:#}").replace('\n', "\n         ")),
        }
        problems += usize::from(finding.is_err());
        finding.is_ok()
    };
    // A damaged library may crash whoever loads it.
    if passes("files", check_files(prefix)) {
        passes("library", answer::open_library(prefix).map(|_| "it loads".into()));
    }
    match RunConfig::installed(prefix) {
        Err(error) => _ = passes("config", Err(error)),
        Ok((config, settings)) => {
            passes("config", Ok(config.path.display().to_string()));
            settings.warnings().for_each(|warning| println!("warning  {warning}"));
            passes("model", check_model(&config, &settings));
            let machine = config.machine(system, true);
            machine.notes.iter().for_each(|note| println!("note     {note}"));
            if passes("device", check_device(&config.kernel_root(), &settings, &machine)) {
                passes("self-check", check_arithmetic(&config));
            }
        }
    }
    require!(problems == 0, "{} has {problems} problem{}", prefix.display(), if problems == 1 { "" } else { "s" });
    Ok(())
}

fn check_files(prefix: &Path) -> Result<String> {
    let record = Record::read(prefix)?;
    let record = record
        .ok_or_else(|| refusal!("{} has no {RECORD}\nhint: run strata-setup, or give --prefix", prefix.display()))?;
    let faults = record.files.iter().filter_map(|(name, installed)| match identity(&prefix.join(name)) {
        None => Some(format!("{name} is missing")),
        Some(found) => (found != *installed).then(|| format!("{name} has changed")),
    });
    let faults = faults.collect::<Vec<_>>().join("\n");
    require!(faults.is_empty(), "{faults}\nhint: {RERUN}, from the release archive or the checkout");
    require!(record.complete, "the last setup did not finish\nhint: {RERUN}");
    Ok(format!("all {} are as they were installed", record.files.len()))
}

fn check_model(config: &RunConfig, settings: &Config) -> Result<String> {
    for model in ["model", "mtp", "mmproj"].iter().flat_map(|key| config.paths(key)) {
        if let Some(damaged) = integrity::find_damage(&model, Scope::All)? {
            let name = damaged.display();
            return Err(refusal!("{name} is damaged: its hash has changed\nhint: delete it and {RERUN}"));
        }
    }
    let mut on_cpu = settings.clone();
    on_cpu.set("backend", "cpu")?;
    let plan = strata_core::Plan::new(&on_cpu, &Log::default());
    let plan = plan.map_err(|error| refusal!("{error}\nhint: {RERUN} to fetch it, or give another with --model"))?;
    if settings.get("backend")?.value == "cpu" {
        plan.check()?;
    }
    Ok(format!("{} ({})", plan.model, plan.architecture))
}

fn check_device(kernel_root: &Path, settings: &Config, machine: &Machine) -> Result<String> {
    let backend = settings.get("backend")?.value;
    let gpu = settings.get("gpu")?.value;
    let is_meant = |vendor: Backend| backend == "auto" || backend == vendor.to_string();
    let cards = machine.cards.iter().filter(|card| is_meant(card.backend));
    // A hidden card is the likely reason why there is none of that number.
    let hidden = cards.clone().find(|card| card.ordinal.is_none() && !is_meant(Backend::Cpu));
    let card = cards.clone().find(|card| numbers_in(&gpu).pop() == card.ordinal).or(hidden);
    let Some(card) = card else {
        let hint = "run `strata-setup --backend auto`";
        require!(is_meant(Backend::Cpu), "the config asks for {backend} GPU {gpu}, which is not here\nhint: {hint}");
        return Ok("the CPU".into());
    };
    if let Some(obstacle) = &card.obstacle {
        return Err(refusal!("{} cannot be used: {obstacle}", card.label()));
    }
    let Card { name, arch, .. } = card;
    let folder = kernel_root.join(arch);
    let is_built = kernels::usable_in(kernel_root, arch).is_some();
    require!(is_built, "{} has no whole kernels of this version for the {name}\nhint: {RERUN}", folder.display());
    Ok(format!("{name} ({arch}), with its kernels"))
}

fn check_arithmetic(config: &RunConfig) -> Result<String> {
    match check::run(config, &config.kernel_root())?.into_result()?.first() {
        Some(entry) => Err(refusal!("{}: {}\nhint: `strata-setup check` turns it off", entry.key, entry.reason)),
        None => Ok("passed".into()),
    }
}

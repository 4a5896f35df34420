//! Files that can go into a bug report: the self-check's, and the whole of what a card's first owner can tell us.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use strata_core::files::{check_output, input_files};
use strata_core::{Device, Log};

use super::bench::Bench;
use super::check;
use super::contest::{Baseline, QUEUES};
use crate::detect::System;
use crate::progress::gibibytes;
use crate::run_config::{Entry, RunConfig};
use crate::{files, install, process};

/// A report that is saved as it grows, since a faulty card may stop the machine.
struct Document {
    path: PathBuf,
    text: String,
    /// The names of the user's home folder and own files.
    private: Vec<String>,
}

impl Document {
    /// Starts with the machine and the self-check. Also returns what that has to turn off.
    fn begin(prefix: &Path, system: &System, path: &Path) -> Result<(Self, Result<Vec<Entry>>)> {
        let (config, settings) = RunConfig::installed(prefix)?;
        let inputs = input_files(&settings)?;
        check_output(path, &[inputs.clone(), install::installed_files(prefix)?].concat())?;
        files::require_writable_beside(path)?;
        let own_files = inputs.iter().filter(|input| **input != config.path).cloned().chain(std::env::home_dir());
        let private = own_files.map(|path| files::file_name(&path)).filter(|name| !name.is_empty()).collect();
        let mut document = Self { path: path.into(), text: String::new(), private };

        let report = check::run(&config, &config.kernel_root())?;
        let verdict = report.verdict.as_ref().map_or_else(String::as_str, |_| "passed");
        let facts = config.machine(system, true).lines().into_iter().filter(|line| line.topic != "Disk");
        let facts: String = facts.map(|line| format!("{}: {}\n", line.topic, line.text)).collect();
        let version = env!("CARGO_PKG_VERSION");
        document.add(format_args!("Strata {version} self-check: {verdict}\n\n{facts}{}", report.transcript))?;
        Ok((document, report.into_result()))
    }

    fn add(&mut self, text: impl Display) -> Result<()> {
        self.text += &anonymous(&text.to_string(), &self.private);
        files::put(&self.path, self.text.as_bytes())
    }

    /// The same for a result that the user is waiting for.
    fn show(&mut self, text: impl Display) -> Result<()> {
        eprintln!("{text}");
        self.add(text)
    }
}

/// Paths can name their owner. A path may hold spaces, so all from a line's first one to its last goes.
fn anonymous(text: &str, private: &[String]) -> String {
    const SEPARATORS: [char; 2] = ['/', '\\'];
    let own_files =
        private.iter().flat_map(|name| SEPARATORS.map(|mark| (format!("{mark}{name}"), format!("{mark}FILE"))));
    let text = own_files.fold(text.to_owned(), |text, (name, blank)| text.replace(&name, &blank));
    let shorten = |line: &str| {
        // A path of Windows may start with its drive.
        let start_of = |at: usize| match line.as_bytes()[..at] {
            [.., drive, b':'] if drive.is_ascii_alphabetic() => at - 2,
            _ => at,
        };
        let mut starts = line.match_indices(SEPARATORS).map(|(at, _)| start_of(at));
        let start = starts.find(|&at| at == 0 || line[..at].ends_with([' ', '"', '\'', '(', '=']));
        match (start, line.rfind(SEPARATORS)) {
            (Some(start), Some(end)) => format!("{}...{}\n", &line[..start], &line[end..]),
            _ => format!("{line}\n"),
        }
    };
    text.lines().map(shorten).collect()
}

/// The `check` command, which also turns off what fails.
pub fn check(prefix: &Path, system: &System, path: &Path) -> Result<()> {
    let (_, turned_off) = Document::begin(prefix, system, path)?;
    eprintln!("The report is in {}", path.display());
    let (mut config, _) = RunConfig::installed(prefix)?;
    turned_off?.iter().for_each(|entry| config.set_users(entry));
    config.save()?;
    println!("The self-check passed.");
    Ok(())
}

/// The `report` command. It changes nothing in the install.
pub fn run(prefix: &Path, system: &System, path: &Path, tokens: u16) -> Result<()> {
    let (mut document, turned_off) = Document::begin(prefix, system, path)?;
    let outcome = turned_off.and_then(|turned_off| measure(prefix, &turned_off, tokens, &mut document));
    if let Err(error) = &outcome {
        document.add(format_args!("\nThe report ends here: {error:#}"))?;
    }
    println!("The report is in {}. `strata-setup calibrate` keeps the switches that win.", path.display());
    outcome
}

fn measure(prefix: &Path, turned_off: &[Entry], tokens: u16, document: &mut Document) -> Result<()> {
    let mut baseline = Baseline::of(prefix)?;
    for entry in turned_off {
        baseline.choices.push((baseline.config.get(&entry.key)?.key, entry.value.to_string()));
    }
    let Baseline { file, plan, choices, .. } = &baseline;
    let memory = format!("{} of VRAM and {} of RAM", gibibytes(plan.vram_bytes), gibibytes(plan.ram_bytes));
    let experts = format!("{} of {} experts in VRAM", plan.experts_in_vram, plan.experts);
    document.show(format_args!("\nModel: {}, on {}, with {memory}, and {experts}", plan.architecture, plan.device))?;
    if baseline.card.is_none() {
        return document.show("No GPU is in use, so there are no kernels or switches to time.");
    }

    document.show("\nKernels, each on made-up weights of the model's shape:")?;
    let settings = choices.iter().filter(|(key, _)| *key != QUEUES).map(|(key, value)| format!("{key}={value}"));
    let times = process::output(process::own_step("time-kernels")?.arg(&file.path).args(settings));
    document.show(times.unwrap_or_else(|error| format!("{error:#}")))?;

    document.show("\nSwitches, each against the defaults:")?;
    let mut bench = Bench::new(&file.path, tokens.into());
    for switch in baseline.card_switches()?.iter().filter(|switch| turned_off.iter().all(|off| off.key != switch.key)) {
        let findings = switch.contest(choices, |phase, choices| bench.measure(phase, choices))?;
        findings.iter().try_for_each(|finding| document.show(finding))?;
    }
    Ok(())
}

/// The body of the `time-kernels` step.
pub fn time_kernels(config: &Path, settings: &[String]) -> Result<()> {
    let config = super::load_config(config, settings)?;
    let card = Device::list(&config)?.into_iter().rfind(|card| card.selected).context("the GPU has gone")?;
    Ok(card.time_kernels(&config, &Log::new(|_, message| println!("{message}")))?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_report_names_no_folder_and_none_of_the_users_files() {
        let text =
            "clang: 19 at /home/Ann Lee/bin/clang\n3 GB/s\ncannot read '/data/diary.gguf': gone\nin /home/Ann Lee";
        let expected = "clang: 19 at .../clang\n3 GB/s\ncannot read '.../FILE': gone\nin .../FILE\n";
        let private = ["Ann Lee".into(), "diary.gguf".into()];
        assert_eq!(super::anonymous(text, &private), expected);
        for root in [r"C:\", r"\\?\C:\", r"\\Anns-PC\"] {
            let on_windows =
                text.replace("GB/s", "GB").replace(" /", &format!(" {root}")).replace("'/", &format!("'{root}"));
            let expected = expected.replace("GB/s", "GB").replace('/', r"\");
            assert_eq!(super::anonymous(&on_windows.replace('/', r"\"), &private), expected);
        }
    }
}

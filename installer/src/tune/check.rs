//! The numerical self-check, and the search for what must be turned off on a card that fails it.
//!
//! Each try has its own process, since a faulty kernel can take the GPU from the process that ran it.

use std::path::Path;

use anyhow::Result;
use strata_core::{ErrorKind, Level, Log};

use crate::error::refusal;
use crate::run_config::{Entry, RunConfig};
use crate::{files, os, process};

/// Ways of computing that have a plainer one to fall back on, each with the value that turns it off.
const OPTIONAL_PATHS: [(&str, bool); 8] = [
    ("warpgroup_mma", false),
    ("hip_wmma", false),
    ("hip_prompt_f16", false),
    ("dense_mmq", false),
    ("prefill_mmq", false),
    ("sh_stream", false),
    ("graphs", false),
    ("stepped", true),
];
/// The exit status of a try that could not start, which no switch would change.
const CANNOT_START: i32 = 2;

pub struct Report {
    /// The settings under which the check passes, or why the device cannot be used at all.
    pub verdict: Result<Vec<Entry>, String>,
    /// What each try printed.
    pub transcript: String,
}

impl Report {
    pub fn into_result(self) -> Result<Vec<Entry>> {
        self.verdict.map_err(|fault| refusal!("the self-check failed: {fault}"))
    }
}

type Switch = (&'static str, bool);

/// Why a try failed, and whether other settings might pass.
type Failure = (String, bool);

/// The fewest switches, of those found one at a time, under which `attempt` passes.
fn narrow(mut attempt: impl FnMut(&[Switch]) -> Result<Option<Failure>>) -> Result<Result<Vec<Switch>, String>> {
    let Some((fault, may_pass)) = attempt(&[])? else { return Ok(Ok(Vec::new())) };
    let mut off = OPTIONAL_PATHS.to_vec();
    if !may_pass || attempt(&off)?.is_some() {
        return Ok(Err(fault));
    }
    for switch in OPTIONAL_PATHS.into_iter().rev() {
        let fewer: Vec<_> = off.iter().copied().filter(|other| *other != switch).collect();
        if !fewer.is_empty() && attempt(&fewer)?.is_none() {
            off = fewer;
        }
    }
    Ok(Ok(off))
}

/// Checks the device that `config` names, which need not be saved, with the kernels below `kernel_dir`.
pub fn run(config: &RunConfig, kernel_dir: &Path) -> Result<Report> {
    let scratch = files::plain_scratch()?;
    let mut transcript = String::new();
    let copy = scratch.path().join("strata.toml");
    fs_err::write(&copy, config.to_string())?;
    // The copy lies elsewhere, so its relative paths are given again.
    let mut paths = vec![format!("kernel_dir={}", kernel_dir.display())];
    for key in ["library_dirs", "gemm_tuning", "rocblas_tuning", "model", "mtp", "mmproj"] {
        let list = Vec::from_iter(config.paths(key).iter().map(|path| path.display().to_string()));
        paths.extend((!list.is_empty()).then(|| format!("{key}={}", list.join(os::PATH_SEPARATOR))));
    }

    let attempt = |switches: &[Switch]| {
        let switches: Vec<_> = switches.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let output = process::own_step("check")?.arg(&copy).args(&paths).args(&switches).output()?;
        let [printed, complaint] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        let title = if switches.is_empty() { "the config's settings".into() } else { switches.join(" ") };
        transcript += &format!("\nWith {title}:\n{printed}{complaint}");
        let fault = complaint.lines().rev().find_map(|line| line.strip_prefix("error: "));
        let failure = (fault.map_or(output.status.to_string(), Into::into), output.status.code() != Some(CANNOT_START));
        Ok((!output.status.success()).then_some(failure))
    };
    eprintln!("Checking the arithmetic");
    let turn_off = |(key, value): Switch| {
        eprintln!("warning: this card passes the self-check only with {key} = {value}");
        Entry::new(key, value, "the self-check fails on this card otherwise")
    };
    let verdict = narrow(attempt)?.map(|switches| switches.into_iter().map(turn_off).collect());
    Ok(Report { verdict, transcript })
}

/// The body of the `check` step.
pub fn attempt(config: &Path, settings: &[String]) -> Result<()> {
    let config = super::load_config(config, settings)?;
    let log = Log::new(|level, message| {
        if level != Level::Debug {
            println!("{message}");
        }
    });
    strata_core::self_check(&config, &log).map_err(|error| match error.kind() {
        ErrorKind::OutOfMemory => refusal!("{error}"),
        _ => error.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(needed: &[&str], may_pass: bool) -> Result<Vec<&'static str>, String> {
        let passes = |off: &[Switch]| needed.iter().all(|key| off.iter().any(|(other, _)| other == key));
        let verdict = narrow(|off| Ok((!passes(off)).then(|| ("wrong".into(), may_pass)))).unwrap();
        verdict.map(|off| off.into_iter().map(|(key, _)| key).collect())
    }

    #[test]
    fn only_the_paths_that_fail_are_turned_off() {
        assert_eq!(verdict(&[], true).unwrap(), [""; 0]);
        assert_eq!(verdict(&["hip_wmma"], true).unwrap(), ["hip_wmma"]);
        assert_eq!(verdict(&["graphs", "prefill_mmq"], true).unwrap(), ["prefill_mmq", "graphs"]);
        assert_eq!(verdict(&["a basic kernel"], true).unwrap_err(), "wrong");
        assert_eq!(verdict(&["graphs"], false).unwrap_err(), "wrong");
    }
}

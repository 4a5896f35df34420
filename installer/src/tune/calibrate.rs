//! Finds the fastest settings for the installed model, and writes them into the run config.

use std::path::Path;

use anyhow::Result;

use super::bench::{Bench, Phase};
use super::contest::{Baseline, Finding, QUEUES};
use super::{check, gemm};
use crate::files;
use crate::run_config::{Entry, RunConfig, Writer, typed};

pub const USUAL_TOKENS: u16 = 128;
const LEAST_GAIN: f64 = 1.03;

/// The best value and its gain, if that is enough.
fn winner(findings: Vec<Finding>) -> Option<(String, f64)> {
    let sure = findings.into_iter().filter(|finding| finding.always_wins);
    let gains = sure.filter_map(|finding| Some((finding.value, finding.gain.ok()?)));
    gains.filter(|&(_, gain)| gain > LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1))
}

pub fn run(prefix: &Path, tokens: u16) -> Result<()> {
    let baseline = Baseline::of(prefix)?;
    let Baseline { file, plan, .. } = &baseline;
    files::require_writable_beside(&file.path)?;
    eprintln!("Calibrating {} on {}", plan.model, plan.device);
    let mut switches = baseline.card_switches()?;
    switches.extend(baseline.amounts()?);
    // rocBLAS would cost the promise of repeatable text, which is for the user to give up.
    switches.retain(|switch| switch.key != "hip_prompt_f16");

    let mut settled = baseline.choices.clone();
    let mut entries = Vec::new();
    let mut bench = Bench::new(&file.path, tokens.into());
    for switch in switches {
        let key = switch.key;
        if file.is_users(key) {
            eprintln!("  {key} stays as you set it");
            continue;
        }
        if key == "spec_min_p" && settled.contains(&("spec", "1".into())) {
            continue;
        }
        let findings = switch.contest(&settled, |phase, choices| bench.measure(phase, choices))?;
        findings.iter().for_each(|finding| eprintln!("  {finding}"));
        let Some((value, gain)) = winner(findings) else { continue };
        let gain = format!("{:.0}% faster", (gain - 1.0) * 100.0);
        let entry = Entry::new(
            key,
            if key == QUEUES { value.clone().into() } else { typed(&value) },
            format!("calibrated: {gain}"),
        );
        // These round differently, so their answers could not be compared.
        if switch.phase == Phase::Prefill {
            bench.unload();
            let mut changed = file.clone();
            changed.refresh(Writer::Calibration, &[&entries[..], std::slice::from_ref(&entry)].concat());
            if !check::run(&changed, &file.kernel_root())?.verdict.is_ok_and(|turned_off| turned_off.is_empty()) {
                eprintln!("  {key} = {value} is left out: it fails the self-check");
                continue;
            }
        }
        println!("{key} = {value}: {gain}");
        entries.push(entry);
        settled.push((key, value));
    }
    bench.unload();
    if entries.is_empty() {
        println!("No setting clearly gains more than 3%.");
    }
    keep(prefix, &baseline, &entries)?;
    if plan.on_gpu {
        // Last, as the tiles to choose from depend on the switches of prefill.
        let mut config = baseline.config.clone();
        settled.iter().filter(|(key, _)| *key != QUEUES).try_for_each(|(key, value)| config.set(key, value))?;
        match gemm::run(prefix, &config, gemm::Options::default()) {
            Ok(tables) => tables.iter().for_each(|table| println!("Wrote {}", table.display())),
            Err(error) => eprintln!("  matmuls are not tuned: {error:#}"),
        }
    }
    Ok(())
}

fn keep(prefix: &Path, baseline: &Baseline, entries: &[Entry]) -> Result<()> {
    // The user may have edited the file during all this.
    let (mut file, _) = RunConfig::installed(prefix)?;
    let mut entries = entries.to_vec();
    // With no value in the file, HIP's own default would apply and not the architecture's.
    if file.is_written_by(Writer::Calibration, QUEUES) && entries.iter().all(|entry| entry.key != QUEUES) {
        entries.push(Entry::new(QUEUES, baseline.queues(), "no other value gains"));
    }
    file.refresh(Writer::Calibration, &entries);
    file.save().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tune::bench::{Choices, Sample};
    use crate::tune::contest::Switch;

    fn contest(behaviour: impl Fn(&str, usize) -> (f64, &'static str)) -> (Option<String>, String) {
        let mut order = String::new();
        let measure = |_, choices: &Choices| {
            let value = choices.first().map_or("-", |(_, value)| value);
            let (tokens_per_second, answers) = behaviour(value, order.len());
            order += value;
            Ok(Sample { tokens_per_second, answers: answers.into() })
        };
        let switch = Switch { key: "spec", values: vec!["a".into(), "b".into()], phase: Phase::Decode };
        (winner(switch.contest(&Vec::new(), measure).unwrap()).map(|(value, _)| value), order)
    }

    #[test]
    fn a_winner_gains_over_three_percent_in_turns_and_keeps_the_answers() {
        let speed = |value: &str, a, b| [100.0, a, b]["-ab".find(value).unwrap()];
        assert_eq!(contest(|value, _| (speed(value, 104.0, 110.0), "")), (Some("b".into()), "-ab-ab-ab".into()));
        assert_eq!(contest(|value, _| (speed(value, 102.9, 90.0), "")).0, None);
        assert_eq!(contest(|_, turn| (if turn == 1 { 200.0 } else { 100.0 }, "")).0, None, "one lucky run");
        let noisy = [100.0, 150.0, 90.0, 160.0, 150.0, 90.0, 100.0, 150.0, 90.0];
        assert_eq!(contest(|_, turn| (noisy[turn], "")).0, None, "the settings so far were as fast once");
        let wrong = |value: &str, _| (speed(value, 104.0, 200.0), if value == "b" { "other" } else { "" });
        assert_eq!(contest(wrong), (Some("a".into()), "-ab-a-a".into()));
    }
}

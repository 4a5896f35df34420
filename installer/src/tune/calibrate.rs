//! Finds the fastest settings for the installed model by timing them in turns.

use std::path::Path;

use anyhow::{Result, ensure};
use strata_core::{Config, Engine, Event, Input, Request};

use super::gemm;
use crate::build::kernels::jobs;
use crate::run_config::{Entry, RunConfig, Writer, defaults, typed};

pub const USUAL_TOKENS: u16 = 128;
const ROUNDS: usize = 3;
const LEAST_GAIN: f64 = 1.03;
const EXACT_SWITCHES: [&str; 5] = ["sh_stream", "mtp_shared_branch", "head_mix_multi", "one_token_commit", "graphs"];

/// Prose, code and an edit, since drafts and experts behave differently in each.
const PROMPTS: [&str; 3] = [
    "The tide tables of a small harbour depend on more than the moon. In this essay we will see why.\n\n",
    "# Merges overlapping intervals and returns them in order, with tests.\ndef merge_intervals(intervals):\n",
    "Original: Our meeting is moved to Tuesday because the room is being painted, and the agenda stays as it was.\n\
    The same, with Thursday for Tuesday:",
];

type Choices = Vec<(&'static str, String)>;

struct Sample {
    tokens_per_second: f64,
    answers: String,
}

/// Each setting worth trying here, with its values. None of them may change the text.
fn candidates(config: &Config, plan: &strata_core::Plan) -> Result<Vec<(&'static str, Vec<String>)>> {
    let texts = |values: &[&str]| values.iter().map(|&value| value.to_owned()).collect::<Vec<_>>();
    let has_misses = plan.on_gpu && plan.experts_in_vram < plan.experts;
    let mut all = Vec::new();
    all.extend(has_misses.then(|| ("pcie_frac", texts(&["0", "0.2", "0.4", "0.6", "0.8"]))));
    all.push(("spec", texts(&["1", "4", "8"])));
    all.extend(plan.draft_head.then(|| ("spec_min_p", texts(&["0", "0.3", "0.6"]))));
    if has_misses || !plan.on_gpu {
        let mut threads = [1, 2, 3, 4].map(|quarters| (jobs() * quarters / 4).max(1).to_string()).to_vec();
        threads.dedup();
        all.push(("threads", threads));
    }
    all.extend(EXACT_SWITCHES.iter().filter(|_| plan.on_gpu).map(|&key| (key, texts(&["true", "false"]))));
    for (key, values) in &mut all {
        let present = config.get(key)?.value;
        values.retain(|value| *value != present);
    }
    all.retain(|(_, values)| !values.is_empty());
    Ok(all)
}

fn median(mut speeds: Vec<f64>) -> f64 {
    speeds.sort_by(f64::total_cmp);
    speeds.get(speeds.len() / 2).copied().unwrap_or(0.0)
}

/// Times each value against the settings so far. Returns the best and its gain, if that is enough.
fn contest(
    key: &'static str,
    values: &[String],
    settled: &Choices,
    measure: &mut impl FnMut(&Choices) -> Result<Sample>,
) -> Result<Option<(String, f64)>> {
    let mut baseline = Vec::new();
    let mut rivals = Vec::from_iter(values.iter().map(|value| (value, Vec::new())));
    for _ in 0..ROUNDS {
        let reference = measure(settled)?;
        baseline.push(reference.tokens_per_second);
        rivals.retain_mut(|(value, speeds)| {
            let sample = measure(&[settled.clone(), vec![(key, value.to_string())]].concat()).and_then(|sample| {
                ensure!(sample.answers == reference.answers, "it changes the answers, which is a bug worth reporting");
                Ok(sample)
            });
            let outcome = sample.map(|sample| speeds.push(sample.tokens_per_second));
            outcome.inspect_err(|error| eprintln!("warning: {key} = {value} is left out: {error:#}")).is_ok()
        });
    }
    let baseline = median(baseline);
    let gains = rivals.into_iter().map(|(value, speeds)| (value.clone(), median(speeds) / baseline));
    let gains = gains.inspect(|(value, gain)| eprintln!("  {key} = {value}: {gain:.2}x of {baseline:.1} tokens/s"));
    Ok(gains.filter(|&(_, gain)| gain > LEAST_GAIN).max_by(|a, b| a.1.total_cmp(&b.1)))
}

/// Times answers, and loads the model again only for a setting that a request cannot carry.
struct Bench {
    config: Config,
    tokens: usize,
    loaded: Option<(Choices, Engine)>,
}

impl Bench {
    fn measure(&mut self, choices: &Choices) -> Result<Sample> {
        let (per_request, per_engine): (Choices, Choices) =
            choices.iter().cloned().partition(|(key, _)| *key == "pcie_frac");
        let pcie_frac = per_request.first().and_then(|(_, value)| value.parse().ok());
        // The filter frees an engine that will not do, before the next takes its memory.
        let engine = match self.loaded.take().filter(|(loaded, _)| *loaded == per_engine) {
            Some((_, engine)) => engine,
            None => {
                let mut config = self.config.clone();
                per_engine.iter().try_for_each(|(key, value)| config.set(key, value))?;
                let engine = Engine::open(&config)?;
                // The first answers capture graphs and move experts.
                self.answer(&engine, pcie_frac)?;
                engine
            }
        };
        let sample = self.answer(&engine, pcie_frac);
        self.loaded = Some((per_engine, engine));
        sample
    }

    fn answer(&self, engine: &Engine, pcie_frac: Option<f32>) -> Result<Sample> {
        let mut answers = String::new();
        let mut tokens = 0;
        let mut seconds = 0.0;
        for prompt in PROMPTS {
            let mut request = Request::new(Input::Text(prompt.into()));
            request.max_tokens = Some(self.tokens);
            request.temperature = Some(0.0);
            request.ignore_eos = true;
            request.pcie_frac = pcie_frac;
            let done = engine.submit(&request)?.read_all(|event| {
                if let Event::Text(text) | Event::Reasoning(text) = event {
                    answers += text;
                }
                anyhow::Ok(())
            })?;
            tokens += done.usage.completion_tokens.saturating_sub(1);
            seconds += done.timings.decode.as_secs_f64();
        }
        Ok(Sample { tokens_per_second: tokens as f64 / seconds, answers })
    }
}

pub fn run(prefix: &Path, tokens: u16) -> Result<()> {
    let (file, mut config) = RunConfig::installed(prefix)?;
    // SAFETY: no other thread runs.
    unsafe { config.apply_environment() };
    config.set("kernel_dir", &crate::files::path_text(&file.kernel_root())?)?;
    // Earlier results must earn their place again. Resumed prompts may round differently, and these teach nothing.
    for setting in defaults().settings()?.iter().filter(|it| file.is_written_by(Writer::Calibration, it.key)) {
        config.set(setting.key, &setting.value)?;
    }
    let fixed = [("reproducible", "true"), ("expert_profile", ""), ("route_resident", "0"), ("route_tail_skip", "0")];
    fixed.iter().try_for_each(|(key, value)| config.set(key, value))?;
    let plan = strata_core::Plan::new(&config, &Default::default())?;
    eprintln!("Calibrating {} on {}", plan.model, plan.device);
    if plan.on_gpu {
        match gemm::run(prefix, &config, gemm::Options::default()) {
            Ok(tables) => tables.iter().for_each(|table| println!("Wrote {}", table.display())),
            Err(error) => eprintln!("  matmuls are not tuned: {error:#}"),
        }
    }

    let mut settled = Choices::new();
    let mut entries = Vec::new();
    let users = file.users_settings();
    let mut bench = Bench { config: config.clone(), tokens: tokens.into(), loaded: None };
    for (key, values) in candidates(&config, &plan)? {
        if users.contains_key(key) {
            eprintln!("  {key} stays as you set it");
        } else if let Some((value, gain)) = contest(key, &values, &settled, &mut |choices| bench.measure(choices))? {
            println!("{key} = {value}: {:.0}% faster", (gain - 1.0) * 100.0);
            entries.push(Entry::new(key, typed(&value), format!("calibrated: {:.0}% faster", (gain - 1.0) * 100.0)));
            settled.push((key, value));
        }
    }
    if entries.is_empty() {
        println!("No setting gains more than 3%.");
    }
    // The user may have edited the file during all this.
    let (mut file, _) = RunConfig::installed(prefix)?;
    file.refresh(Writer::Calibration, &entries);
    file.save().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winner(behaviour: impl Fn(&str, usize) -> (f64, &'static str)) -> (Option<String>, String) {
        let mut order = String::new();
        let mut measure = |choices: &Choices| {
            let value = choices.first().map_or("-", |(_, value)| value);
            let (tokens_per_second, answers) = behaviour(value, order.len());
            order += value;
            Ok(Sample { tokens_per_second, answers: answers.into() })
        };
        let found = contest("spec", &["a".into(), "b".into()], &Vec::new(), &mut measure).unwrap();
        (found.map(|(value, _)| value), order)
    }

    #[test]
    fn a_winner_gains_over_three_percent_in_turns_and_keeps_the_answers() {
        let speed = |value: &str, a, b| [100.0, a, b]["-ab".find(value).unwrap()];
        assert_eq!(winner(|value, _| (speed(value, 104.0, 110.0), "")), (Some("b".into()), "-ab-ab-ab".into()));
        assert_eq!(winner(|value, _| (speed(value, 102.9, 90.0), "")).0, None);
        assert_eq!(winner(|_, turn| (if turn == 1 { 200.0 } else { 100.0 }, "")).0, None, "one lucky run");
        let wrong = |value: &str, _| (speed(value, 104.0, 200.0), if value == "b" { "other" } else { "" });
        assert_eq!(winner(wrong), (Some("a".into()), "-ab-a-a".into()));
    }
}

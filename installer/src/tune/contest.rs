//! Which settings are worth trying on this machine, and the A/B runs that compare their values.

use std::fmt::{self, Display};
use std::path::Path;

use anyhow::{Result, ensure};
use strata_core::{Architecture, Config, Device, Plan};

use super::bench::{Choices, Phase, Sample};
use crate::build::kernels::jobs;
use crate::files;
use crate::run_config::{ENV, RunConfig, Writer, defaults};

const ROUNDS: usize = 3;
const EXACT_SWITCHES: [&str; 5] = ["sh_stream", "mtp_shared_branch", "head_mix_multi", "one_token_commit", "graphs"];
pub const QUEUES: &str = "env.GPU_MAX_HW_QUEUES";
const HIPS_QUEUES: &str = "4";
/// No prompt resumes another, no expert is skipped, and these made-up texts teach the expert profile nothing.
const FIXED: [(&str, &str); 5] = [
    ("reproducible", "true"),
    ("prompt_cache", "0"),
    ("expert_profile", ""),
    ("route_resident", "0"),
    ("route_tail_skip", "0"),
];

/// A setting, with the values that it does not have now.
pub struct Switch {
    pub key: &'static str,
    pub values: Vec<String>,
    pub phase: Phase,
}

/// An install as it would be without earlier calibrations, whose results must earn their place again.
pub struct Baseline {
    pub file: RunConfig,
    pub config: Config,
    /// What `config` has beyond `file`.
    pub choices: Choices,
    pub plan: Plan,
    pub card: Option<Device>,
}

impl Baseline {
    pub fn of(prefix: &Path) -> Result<Self> {
        let (file, mut config) = RunConfig::installed(prefix)?;
        // SAFETY: no other thread runs.
        unsafe { config.apply_environment() };
        let mut choices = vec![("kernel_dir", files::path_text(&file.kernel_root())?)];
        choices.extend(FIXED.map(|(key, value)| (key, value.into())));
        choices.iter().try_for_each(|(key, value)| config.set(key, value))?;
        let plan = Plan::new(&config, &Default::default())?;
        let cards = if plan.on_gpu { Device::list(&config)? } else { Vec::new() };
        let card = cards.into_iter().rfind(|card| card.selected);

        let usual = card.as_ref().map_or_else(|| defaults().settings(), |card| card.settings(&defaults()))?;
        for setting in usual.into_iter().filter(|setting| file.is_written_by(Writer::Calibration, setting.key)) {
            config.set(setting.key, &setting.value)?;
            choices.push((setting.key, setting.value));
        }
        if let Some(card) = card.as_ref().filter(|_| file.is_written_by(Writer::Calibration, QUEUES)) {
            let presets = Architecture(&card.architecture).environment();
            let preset = presets.iter().find(|[name, ..]| *name == &QUEUES[ENV.len()..]);
            choices.push((QUEUES, preset.map_or(HIPS_QUEUES, |[_, value, _]| value).into()));
        }
        Ok(Self { file, config, choices, plan, card })
    }

    fn has_misses(&self) -> bool {
        self.plan.on_gpu && self.plan.experts_in_vram < self.plan.experts
    }

    /// The ways in which the card can do the same work. Those of decode must not change the text.
    pub fn card_switches(&self) -> Result<Vec<Switch>> {
        let Some(card) = &self.card else { return Ok(Vec::new()) };
        let is_amd = card.backend == "hip";
        let has_wmma = Architecture(&card.architecture).has_wmma();
        let either = &["true", "false"][..];
        let all = [
            (has_wmma, "hip_wmma", Phase::Prefill, &["auto", "false"][..]),
            (true, "prefill_mmq", Phase::Prefill, either),
            (true, "dense_mmq", Phase::Prefill, either),
            (is_amd, "hip_prompt_f16", Phase::Prefill, either),
            (is_amd, QUEUES, Phase::Decode, &["2", HIPS_QUEUES]),
            // `true` might win in a short answer and lose in a long one, where `auto` goes on measuring.
            (self.has_misses(), "micro_batches", Phase::Decode, &["auto", "false"]),
            // Where it is on, the copy engine can hang the card.
            (is_amd && self.has_misses(), "hip_adapt_kernel_copy", Phase::Decode, &["true"]),
        ];
        let all = all.into_iter().chain(EXACT_SWITCHES.map(|key| (true, key, Phase::Decode, either)));
        let all = all.filter(|(applies, ..)| *applies).map(|(_, key, phase, values)| Switch::new(key, phase, values));
        self.without_present_values(all.collect())
    }

    /// The amounts that depend on the model and the CPU too.
    pub fn amounts(&self) -> Result<Vec<Switch>> {
        let amount = |key, values: &[&str]| Switch::new(key, Phase::Decode, values);
        let mut all =
            Vec::from_iter(self.has_misses().then(|| amount("pcie_frac", &["0", "0.2", "0.4", "0.6", "0.8"])));
        all.push(amount("spec", &["1", "4", "8"]));
        all.extend(self.plan.draft_head.then(|| amount("spec_min_p", &["0", "0.3", "0.6"])));
        if self.has_misses() || !self.plan.on_gpu {
            let mut values = [1, 2, 3, 4].map(|quarters| (jobs() * quarters / 4).max(1).to_string()).to_vec();
            values.dedup();
            all.push(Switch { key: "threads", values, phase: Phase::Decode });
        }
        self.without_present_values(all)
    }

    /// What setup itself has turned off for the self-check to pass stays off.
    fn without_present_values(&self, mut switches: Vec<Switch>) -> Result<Vec<Switch>> {
        let settings = self.card.as_ref().map_or_else(|| self.config.settings(), |card| card.settings(&self.config))?;
        for Switch { key, values, .. } in &mut switches {
            let setting = settings.iter().find(|setting| setting.key == *key).map(|setting| setting.value.clone());
            let present = setting.clone().unwrap_or_else(|| self.queues());
            let has_failed = setting.is_some() && self.file.is_written_by(Writer::Plan, key);
            values.retain(|value| *value != present && !has_failed);
        }
        switches.retain(|switch| !switch.values.is_empty());
        Ok(switches)
    }

    pub fn queues(&self) -> String {
        let reset = self.choices.iter().find(|(key, _)| *key == QUEUES).map(|(_, value)| value.clone());
        reset.or_else(|| files::text_variable(&QUEUES[ENV.len()..])).unwrap_or(HIPS_QUEUES.into())
    }
}

impl Switch {
    fn new(key: &'static str, phase: Phase, values: &[&str]) -> Self {
        Self { key, values: values.iter().map(|&value| value.into()).collect(), phase }
    }

    /// Times each value in turns with the settings so far.
    pub fn contest(
        &self,
        settled: &Choices,
        mut measure: impl FnMut(Phase, &Choices) -> Result<Sample>,
    ) -> Result<Vec<Finding>> {
        let Self { key, phase, .. } = *self;
        let mut references = Vec::new();
        let mut rivals = Vec::from_iter(self.values.iter().map(|value| (value, anyhow::Ok(Vec::new()))));
        for _ in 0..ROUNDS {
            if rivals.iter().all(|(_, speeds)| speeds.is_err()) {
                break;
            }
            let reference = measure(phase, settled)?;
            references.push(reference.tokens_per_second);
            for (value, outcome) in &mut rivals {
                let Ok(speeds) = outcome else { continue };
                let choices = [settled.clone(), vec![(key, value.to_string())]].concat();
                let measured = measure(phase, &choices).and_then(|sample| {
                    ensure!(
                        sample.answers == reference.answers,
                        "it changes the answers, which is a bug worth reporting"
                    );
                    speeds.push(sample.tokens_per_second);
                    Ok(())
                });
                if let Err(error) = measured {
                    *outcome = Err(error);
                }
            }
        }
        let fastest = references.iter().copied().fold(0.0, f64::max);
        let baseline = median(references);
        let finding = |(value, speeds): (&String, Result<Vec<f64>>)| {
            let always_wins = speeds.as_ref().is_ok_and(|speeds| speeds.iter().all(|&speed| speed > fastest));
            let gain = speeds.map(|speeds| median(speeds) / baseline);
            Finding { key, value: value.clone(), phase, baseline, gain, always_wins }
        };
        Ok(rivals.into_iter().map(finding).collect())
    }
}

fn median(mut speeds: Vec<f64>) -> f64 {
    speeds.sort_by(f64::total_cmp);
    speeds.get(speeds.len() / 2).copied().unwrap_or(0.0)
}

/// How one value did.
pub struct Finding {
    key: &'static str,
    pub value: String,
    phase: Phase,
    /// Tokens a second without it.
    baseline: f64,
    /// How many times as fast it is, or why that cannot be said.
    pub gain: Result<f64>,
    /// Whether its slowest run beat the fastest without it. Otherwise a gain may be noise.
    pub always_wins: bool,
}

impl Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, value, phase, baseline, .. } = self;
        match &self.gain {
            Ok(gain) => {
                let doubt = if *gain > 1.0 && !self.always_wins { ", within the noise" } else { "" };
                write!(out, "{key} = {value}: {gain:.2}x of {baseline:.1} tokens/s in {phase}{doubt}")
            }
            Err(error) => write!(out, "{key} = {value} is left out: {error:#}"),
        }
    }
}

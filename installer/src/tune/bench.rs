//! Times answers under several settings. Each engine has a process of its own: a runtime reads its variables only once,
//! and a setting that is wrong for the card may take the GPU from the process.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow, bail};
use derive_more::Display;
use serde::{Deserialize, Serialize};
use strata_core::{Engine, Event, Input, Log, Request};

use crate::process;
use crate::run_config::ENV;

/// Prose, code and an edit, since drafts and experts behave differently in each.
const PROMPTS: [&str; 3] = [
    "The tide tables of a small harbour depend on more than the moon. In this essay we will see why.\n\n",
    "# Merges overlapping intervals and returns them in order, with tests.\ndef merge_intervals(intervals):\n",
    "Original: Our meeting is moved to Tuesday because the room is being painted, and the agenda stays as it was.\n\
    The same, with Thursday for Tuesday:",
];
/// A timed prompt is this many times as long as a timed answer.
const PROMPT_FACTOR: usize = 16;

/// Settings, and variables under their `env.` names.
pub type Choices = Vec<(&'static str, String)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
pub enum Phase {
    Prefill,
    Decode,
}

#[derive(Serialize, Deserialize)]
struct Task {
    phase: Phase,
    tokens: usize,
    pcie_frac: Option<f32>,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub tokens_per_second: f64,
    /// Empty for a prefill, whose switches may change the rounding.
    pub answers: String,
}

pub struct Bench<'a> {
    config: &'a Path,
    tokens: usize,
    loaded: Option<Worker>,
}

/// A child process with a loaded engine.
struct Worker {
    choices: Choices,
    child: Child,
    replies: BufReader<ChildStdout>,
}

impl<'a> Bench<'a> {
    pub fn new(config: &'a Path, tokens: usize) -> Self {
        Self { config, tokens, loaded: None }
    }

    /// Loads the model again only for a setting that a request cannot carry.
    pub fn measure(&mut self, phase: Phase, choices: &Choices) -> Result<Sample> {
        let (per_request, per_engine): (Choices, Choices) =
            choices.iter().cloned().partition(|(key, _)| *key == "pcie_frac");
        let pcie_frac = per_request.last().and_then(|(_, value)| value.parse().ok());
        let task = Task { phase, tokens: self.tokens, pcie_frac };
        // The filter ends an engine that will not do, before the next takes its memory.
        let mut worker = match self.loaded.take().filter(|worker| worker.choices == per_engine) {
            Some(worker) => worker,
            None => {
                let mut worker = Worker::start(self.config, per_engine)?;
                // The first answers capture graphs and move experts.
                worker.ask(&task)?;
                worker
            }
        };
        let sample = worker.ask(&task)?;
        self.loaded = Some(worker);
        Ok(sample)
    }

    /// Gives the GPU and the RAM back.
    pub fn unload(&mut self) {
        self.loaded = None;
    }
}

impl Worker {
    fn start(config: &Path, choices: Choices) -> Result<Self> {
        let mut command = process::own_step("time")?;
        command.arg(config).stdin(Stdio::piped()).stdout(Stdio::piped());
        for (key, value) in &choices {
            match key.strip_prefix(ENV) {
                Some(name) => command.env(name, value),
                None => command.arg(format!("{key}={value}")),
            };
        }
        let mut child = command.spawn()?;
        let replies = BufReader::new(child.stdout.take().context("it was given a pipe")?);
        Ok(Self { choices, child, replies })
    }

    fn ask(&mut self, task: &Task) -> Result<Sample> {
        // If it has ended, its last reply or its status says why.
        writeln!(self.child.stdin.as_ref().context("it was given a pipe")?, "{}", serde_json::to_string(task)?).ok();
        // A GPU's runtime may print lines of its own.
        let mut lines = (&mut self.replies).split(b'\n').map_while(Result::ok);
        match lines.find_map(|line| serde_json::from_slice::<Result<Sample, String>>(&line).ok()) {
            Some(reply) => reply.map_err(|error| anyhow!(error)),
            None => bail!("the engine ended with {}", self.child.wait()?),
        }
    }
}

impl Drop for Worker {
    /// `wait` closes its input, which ends it.
    fn drop(&mut self) {
        self.child.wait().ok();
    }
}

/// The body of the `time` step. It answers each task on stdin with a line on stdout.
pub fn serve(config: &Path, settings: &[String]) -> Result<()> {
    let reply = |outcome: Result<Sample>| {
        let line = serde_json::to_string(&outcome.map_err(|error| format!("{error:#}")))?;
        anyhow::Ok(writeln!(io::stdout(), "\n{line}")?)
    };
    let engine = match open(config, settings) {
        Ok(engine) => engine,
        Err(error) => return reply(Err(error)),
    };
    io::stdin().lines().try_for_each(|line| {
        let task: Task = serde_json::from_str(&line?)?;
        reply(if task.phase == Phase::Prefill { prefill(&engine, &task) } else { decode(&engine, &task) })
    })
}

fn open(config: &Path, settings: &[String]) -> Result<Engine> {
    let (sender, messages) = mpsc::channel();
    let log = Log::new(move |_, message| _ = sender.send(message.to_string()));
    let engine = Engine::open_with(&super::load_config(config, settings)?, log, |_, _| true)?;
    // The engine would do without rocBLAS, and then the figure would say nothing about it.
    let wants_rocblas = settings.iter().any(|setting| setting == "hip_prompt_f16=true");
    match messages.try_iter().find(|message| wants_rocblas && message.contains("not rocBLAS")) {
        Some(message) => bail!(message),
        None => Ok(engine),
    }
}

fn greedy(input: Input, tokens: usize, task: &Task) -> Request {
    let mut request = Request::new(input);
    request.max_tokens = Some(tokens);
    request.temperature = Some(0.0);
    request.ignore_eos = true;
    request.pcie_frac = task.pcie_frac;
    request
}

fn prefill(engine: &Engine, task: &Task) -> Result<Sample> {
    let plan = engine.plan();
    let length = (PROMPT_FACTOR * task.tokens).min(plan.context - 1);
    // Tokens from all over the vocabulary reach most experts, as a long prompt does.
    let tokens = (0..length).map(|position| (position * 7919 % plan.vocabulary) as u32).collect();
    let done = engine.submit(&greedy(Input::Tokens(tokens), 1, task))?.read_all(|_| anyhow::Ok(()))?;
    Ok(Sample { tokens_per_second: length as f64 / done.timings.prompt.as_secs_f64(), answers: String::new() })
}

fn decode(engine: &Engine, task: &Task) -> Result<Sample> {
    let mut answers = String::new();
    let mut tokens = 0;
    let mut seconds = 0.0;
    for prompt in PROMPTS {
        let mut prompt = engine.tokenizer().encode(prompt, false);
        prompt.truncate(engine.plan().context / 2);
        let done = engine.submit(&greedy(Input::Tokens(prompt), task.tokens, task))?.read_all(|event| {
            if let Event::Text(text) | Event::Reasoning(text) = event {
                answers += text;
            }
            anyhow::Ok(())
        })?;
        tokens += done.usage.completion_tokens.saturating_sub(1);
        seconds += done.timings.decode.as_secs_f64();
    }
    Ok(Sample { tokens_per_second: tokens as f64 / seconds.max(f64::MIN_POSITIVE), answers })
}

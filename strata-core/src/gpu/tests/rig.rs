//! Whole engines on a simulated GPU.

use std::sync::{Arc, Mutex};

use strata_sim::Simulator;

use crate::{Config, Engine, Event, Input, Log, Request, Result, Stream};

pub const FIXTURES: [&str; 2] = ["qwen4exp-tiny", "qwen35moe-tiny"];

/// Each token and its log-probability, which any other rounding would change.
pub type Answer = Vec<(u32, f32)>;

/// What a [`Log`] has been told.
#[derive(Clone, Default)]
pub struct Messages(Arc<Mutex<String>>);

impl Messages {
    pub fn log(&self) -> Log {
        let text = Arc::clone(&self.0);
        Log::new(move |_, message| *text.lock().unwrap() += &format!("{message}\n"))
    }

    pub fn text(&self) -> String {
        self.0.lock().unwrap().clone()
    }
}

pub struct Rig {
    pub simulator: Simulator,
    pub messages: Messages,
    fixture: std::path::PathBuf,
}

impl Rig {
    pub fn new(simulator: Simulator, fixture: &str) -> Self {
        let fixture = strata_sim::repository().join("fixtures").join(fixture);
        Self { simulator, messages: Messages::default(), fixture }
    }

    pub fn open(&self, settings: &[(&str, &str)]) -> Result<Engine> {
        Engine::open_with(&self.config(settings)?, self.messages.log(), |_, _| true)
    }

    /// For an engine with some experts in VRAM, whose text does not depend on timing.
    pub fn config(&self, settings: &[(&str, &str)]) -> Result<Config> {
        let mut config = Config::new();
        config.set("model", self.fixture.join("model.gguf").to_str().unwrap())?;
        self.simulator.settings().iter().try_for_each(|(key, value)| config.set(key, value))?;
        let usual = [
            ("expert_cache", "12"),
            ("max_context", "256"),
            ("short_read", "8"),
            ("prompt_cache", "0"),
            ("spec", "3"),
            ("threads", "1"),
            ("pcie_frac", "0.5"),
            ("micro_batches", "false"),
            ("prefill_cpu_share", "0"),
            ("prefill_timing", "true"),
        ];
        usual.iter().chain(settings).try_for_each(|(key, value)| config.set(key, value))?;
        Ok(config)
    }

    /// Enough of the oracle's tokens for a prompt chunk.
    pub fn prompt(&self) -> Vec<u32> {
        let text = std::fs::read_to_string(self.fixture.join("tokens.txt")).unwrap();
        text.lines().take(36).map(|id| id.parse().unwrap()).collect()
    }

    /// The oracle's logits after [`Rig::prompt`].
    pub fn expected_logits(&self, vocabulary: usize) -> Vec<f32> {
        let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(self.fixture.join("logits.f32")).unwrap());
        logits[(self.prompt().len() - 1) * vocabulary..][..vocabulary].to_vec()
    }

    /// A greedy answer to [`Rig::prompt`].
    pub fn answer(&self, engine: &Engine, tokens: usize) -> Result<Answer> {
        let answer = read(&engine.submit(&greedy(&self.prompt(), tokens))?)?;
        assert!(self.messages.text().contains(" rows: "), "the prompt took no chunk:\n{}", self.messages.text());
        assert!(answer.len() == tokens && answer.iter().all(|(_, logprob)| logprob.is_finite()));
        Ok(answer)
    }
}

pub fn greedy(prompt: &[u32], tokens: usize) -> Request {
    let request = Request::new(Input::Tokens(prompt.to_vec()));
    Request { max_tokens: Some(tokens), ignore_eos: true, temperature: Some(0.0), logprobs: Some(1), ..request }
}

/// The answer to a request that resumed no prefix.
pub fn read(stream: &Stream) -> Result<Answer> {
    let mut answer = Vec::new();
    let done = stream.read_all(|event| -> Result<()> {
        if let Event::Token(token) = event {
            answer.push((token.id, token.logprob));
        }
        Ok(())
    })?;
    assert_eq!(done.usage.cached_tokens, 0);
    Ok(answer)
}

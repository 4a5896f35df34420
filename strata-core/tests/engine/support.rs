//! Engines on the small fixtures, and answers in a form that can be compared bit for bit.

use std::path::{Path, PathBuf};

use strata_core::{Config, Constraint, Done, Engine, Error, Event, Input, Request, Stream, Token};
use strata_sim::{Knob, Simulator};

pub const FIXTURES: [&str; 2] = ["qwen4exp-tiny", "qwen35moe-tiny"];
/// The one with every kind of state.
pub const QWEN4: &str = FIXTURES[0];

/// Makes tests of functions that take a [`Machine`].
macro_rules! on_every_backend {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use crate::support::Machine;

            #[test]
            fn cpu() {
                super::$test(&Machine::cpu());
            }

            #[test]
            fn gpu() {
                Machine::gpus().iter().for_each(super::$test);
            }
        }
    )+};
}

/// The settings that choose a backend.
pub struct Machine(strata_sim::GpuSettings);

impl Machine {
    pub fn cpu() -> Self {
        Self(vec![("backend", "cpu".into())])
    }

    pub fn gpus() -> Vec<Self> {
        strata_sim::gpus().into_iter().map(Self).collect()
    }

    /// Machines with the settings that name two cards, and three. A real GPU stands in for them with contexts.
    pub fn several_gpus() -> Vec<(Self, [&'static str; 2])> {
        if strata_sim::is_real_gpu() || !strata_sim::can_simulate() {
            return Self::gpus().into_iter().map(|machine| (machine, ["gpu=0,0", "gpu=0,0,0"])).collect();
        }
        let simulator = Simulator::default();
        simulator.set(Knob::SecondVramBytes, simulator.get(Knob::VramBytes));
        vec![(Self::of(&simulator), ["gpu=0,1", "gpu=1,0,1"])]
    }

    pub fn of(simulator: &Simulator) -> Self {
        Self(simulator.settings())
    }

    /// `settings` are `key=value` words. A GPU has room for some of a fixture's experts.
    pub fn config(&self, model: &Path, settings: &str) -> Config {
        let mut config = Config::new();
        config.set("model", model.to_str().unwrap()).unwrap();
        self.0.iter().for_each(|(key, value)| config.set(key, value).unwrap());
        for setting in format!("threads=1 max_context=512 parallel=1 expert_cache=12 {settings}").split_whitespace() {
            let (key, value) = setting.split_once('=').unwrap();
            config.set(key, value).unwrap();
        }
        config
    }

    /// The same for [`QWEN4`].
    pub fn qwen4(&self, settings: &str) -> Config {
        self.config(&fixture(QWEN4, "model.gguf"), settings)
    }

    pub fn open_file(&self, model: &Path, settings: &str) -> Engine {
        let engine = Engine::open(&self.config(model, settings)).unwrap();
        assert_eq!(engine.plan().fallback, None);
        engine
    }

    pub fn open(&self, name: &str, settings: &str) -> Engine {
        self.open_file(&fixture(name, "model.gguf"), settings)
    }
}

pub fn fixture(name: &str, file: &str) -> PathBuf {
    strata_sim::repository().join("fixtures").join(name).join(file)
}

/// Plain tokens of a fixture, with few repeats.
pub fn tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(100..290)).collect()
}

/// A greedy request that reports each token's log-probability, which any fault in the state would change.
pub fn greedy(prompt: &[u32], max_tokens: usize) -> Request {
    let mut request = Request::new(Input::Tokens(prompt.to_vec()));
    (request.max_tokens, request.temperature) = (Some(max_tokens), Some(0.0));
    (request.logprobs, request.ignore_eos) = (Some(2), true);
    request
}

/// Holds the answer to these digits, each of which is a token. Where they repeat, drafts are right.
pub fn dictated(prompt: &[u32], digits: &str) -> Request {
    let mut request = greedy(prompt, digits.len());
    request.constraint = Some(Constraint::Regex(digits.into()));
    request
}

/// Two are equal if they have the same text, tokens and log-probabilities, however they were computed.
#[derive(Debug)]
pub struct Answer {
    pub text: String,
    pub tokens: Vec<Token>,
    pub done: Done,
}

impl PartialEq for Answer {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.tokens, self.done.reason) == (&other.text, &other.tokens, other.done.reason)
    }
}

impl Answer {
    pub fn read(stream: &Stream) -> Result<Self, Error> {
        let (mut text, mut tokens) = (String::new(), Vec::new());
        let done = stream.read_all(|event| {
            match event {
                Event::Text(more) => text += more,
                Event::Token(token) => tokens.push(token.clone()),
                _ => {}
            }
            Ok::<_, Error>(())
        })?;
        Ok(Self { text, tokens, done })
    }

    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    pub fn cached(&self) -> usize {
        self.done.usage.cached_tokens
    }
}

#[track_caller]
pub fn ask(engine: &Engine, request: &Request) -> Answer {
    Answer::read(&engine.submit(request).unwrap()).unwrap()
}

/// Reads a stream up to the first event of some kind.
pub fn wait_for(stream: &Stream, is_awaited: impl Fn(&Event) -> bool) {
    loop {
        match stream.next().unwrap() {
            event if is_awaited(&event) => return,
            event => assert!(!matches!(event, Event::Done(_)), "the answer ended first"),
        }
    }
}

//! A loaded model that answers requests. One thread owns the model; any thread may call the engine.

mod activity;
mod answer;
mod backlog;
mod budget;
mod cards;
pub(crate) mod demand;
mod device;
mod embed;
mod estimate;
mod event;
mod images;
mod info;
mod launch;
mod lora;
mod memory;
mod plan;
mod pooling;
mod prepare;
mod queue;
mod report;
mod request;
mod saved;
mod score;
mod self_check;
mod stream;
mod tune;
mod worker;
mod yarn;

pub use activity::{Activity, Statistics};
pub use device::Device;
pub use embed::{EmbedOptions, Embeddings};
pub use estimate::{Estimate, Hardware, Offload};
pub use event::{Done, Event, FinishReason, Timings, Token, Usage};
pub use info::{Capabilities, ModelInfo};
pub use plan::Plan;
pub use request::{Input, Request};
pub use score::{ScoreOptions, Scores};
pub use self_check::self_check;
pub use stream::Stream;

pub(crate) use budget::Reservation;
pub(crate) use request::Source;

use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::budget::Budget;
use self::images::CheckedImages;
use self::launch::{Loading, Thread};
use self::plan::Files;
use self::queue::{Images, Job, Order, Task};
use self::score::Scoring;
use crate::config::Settings;
use crate::error::{Detail, ensure, error};
use crate::gguf::{Gguf, mistakes};
use crate::prefill::Scope;
use crate::text::{Language, Tokenizer};
use crate::{Config, Log, Result};

/// A loaded model. Clones share it, and it is freed with the last clone or [`Stream`].
///
/// ```no_run
/// use strata_core::{Config, Engine, Event, Request};
///
/// let engine = Engine::open(&Config::load(None)?)?;
/// engine.submit(&Request::ask("Why is the sky blue?"))?.read_all(|event| {
///     if let Event::Text(text) = event {
///         print!("{text}");
///     }
///     Ok::<_, strata_core::Error>(())
/// })?;
/// # Ok::<_, strata_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    inner: Arc<Inner>,
    scope: Scope,
}

struct Inner {
    thread: Thread,
    plan: Plan,
    budget: Arc<Budget>,
    info: ModelInfo,
    reproducible: bool,
    reuses_prefixes: bool,
    /// In bytes.
    longest_token: usize,
    checked_images: CheckedImages,
}

impl Engine {
    /// Loads the config's model, silently.
    pub fn open(config: &Config) -> Result<Self> {
        Self::open_with(config, Log::default(), |_, _| true)
    }

    /// Loads the config's model. `progress` is told the bytes loaded and in all, on this thread and at most 20 times
    /// a second, and returns whether to go on.
    pub fn open_with(config: &Config, log: Log, mut progress: impl FnMut(u64, u64) -> bool) -> Result<Self> {
        let settings = resolve(config, &log)?;
        let mut files = Files::open(&settings)?;
        // This must end before the load measures the free memory, as its large stack counts against a resource limit.
        let template = info::choose_template(&mut files.model, config, &settings)?;
        let files = Arc::new(files);
        let loading = Loading::start(files.clone(), settings.clone(), log.clone())?;
        let info = ModelInfo::new(&files.model, template, files.encoder.clone(), &settings)?;
        mistakes::unfinished_download(&files.model).into_iter().for_each(|warning| log.warn(warning));
        drop(files);
        let (thread, plan, budget) = loading.finish(&mut progress)?;
        log.info(format_args!("{} on {}, with a context of {}", plan.model, plan.device, plan.context));
        let tokens = 0..info.tokenizer().vocabulary_size() as u32;
        let longest_token = tokens.map(|token| info.tokenizer().bytes(token).len()).max().unwrap_or(0);
        let reuses_prefixes = settings.prompt_cache != Some(0);
        let reproducible = settings.reproducible;
        let checked_images = CheckedImages::default();
        let inner = Inner { thread, plan, budget, info, reproducible, reuses_prefixes, longest_token, checked_images };
        Ok(Self { inner: Arc::new(inner), scope: Scope::default() })
    }

    /// A handle to the same model for one user or tenant. What is submitted or scored through it shares cached prefixes
    /// only with handles of the same name, made from the same scope. So neither `cached_tokens` nor the time that a
    /// prompt takes tells what others have sent.
    pub fn scoped(&self, name: &str) -> Self {
        Self { inner: self.inner.clone(), scope: self.scope.named(name) }
    }

    /// What the model is, what computes it and how much memory it takes.
    pub fn plan(&self) -> &Plan {
        &self.inner.plan
    }

    /// What the model's file says: its keys, its chat template, its suggested sampling and what it can do.
    pub fn info(&self) -> &ModelInfo {
        &self.inner.info
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        self.inner.info.tokenizer()
    }

    pub(crate) fn scope(&self) -> Scope {
        self.scope
    }

    fn salted_scope(&self, salt: Option<&str>) -> Scope {
        salt.map_or(self.scope, |salt| self.scope.salted(salt))
    }

    pub(crate) fn language(&self) -> &Arc<Language> {
        &self.inner.info.language
    }

    /// The totals so far.
    pub fn statistics(&self) -> Statistics {
        Statistics { request_bytes: self.inner.budget.held(), ..self.inner.thread.queue.statistics() }
    }

    /// What the engine is doing, and where its memory went.
    pub fn activity(&self) -> Activity {
        self.inner.thread.queue.monitor.read(self.scope, self.statistics())
    }

    /// The fault that stopped the engine for good, such as a failed GPU or a changed model file, if there was one.
    pub fn health(&self) -> Result<()> {
        self.inner.thread.queue.check_open()
    }

    /// Gives VRAM back for other programs, once the requests in progress have ended. The weights stay in RAM, and the
    /// next request takes the VRAM again.
    pub fn release_vram(&self) -> Result<()> {
        self.order(true)
    }

    /// Takes the VRAM again now, so that the next request need not.
    pub fn reclaim_vram(&self) -> Result<()> {
        self.order(false)
    }

    /// The log-probability of each token given those before it. It waits its turn among the requests.
    pub fn score(&self, tokens: &[u32]) -> Result<Scores> {
        self.score_with(tokens, ScoreOptions::default())
    }

    /// The logits after the last token. A cached prefix needs no prefill.
    pub fn logits(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let options = ScoreOptions { first: tokens.len().saturating_sub(1), ..ScoreOptions::default() };
        Ok(self.score_with(tokens, options)?.last_logits)
    }

    /// [`Engine::score`] for a part of the tokens, or with all their logits.
    pub fn score_with(&self, tokens: &[u32], options: ScoreOptions) -> Result<Scores> {
        self.check_prompt(tokens, 0)?;
        let first = options.first;
        let count = tokens.len();
        ensure!(first < count, InvalidInput, "scoring cannot start at position {first} of {count} tokens");
        ensure!(
            options.draft_logits.is_none() || self.plan().draft_head,
            InvalidInput,
            "draft logits need a draft head; the model has none, or spec = 1 left it out"
        );
        let (reply, scores) = sync_channel(1);
        self.enqueue(
            self.scope,
            tokens.to_vec(),
            Images::default(),
            Task::Score(Box::new(Scoring::new(options, reply))),
        )?;
        scores.recv().map_err(|_| self.inner.thread.queue.wait_for_closing())?
    }

    fn order(&self, release: bool) -> Result<()> {
        let (reply, outcome) = sync_channel(1);
        self.inner.thread.queue.push_order(Order { release, reply })?;
        outcome.recv().map_err(|_| self.inner.thread.queue.wait_for_closing())?
    }

    /// `free` is the fewest positions that must stay free after the prompt.
    fn check_prompt(&self, prompt: &[u32], free: usize) -> Result<()> {
        let Plan { context, vocabulary, .. } = *self.plan();
        let tokens = prompt.len();
        ensure!(tokens > 0, InvalidInput, "the prompt is empty");
        if tokens + free > context {
            let error = error!(
                ContextFull,
                "the prompt has {tokens} tokens, which leaves no room in the context of {context}; shorten it or raise max_context"
            );
            return Err(error.with(Detail::Overflow { tokens: tokens.max(context + 1), context }));
        }
        match prompt.iter().position(|&token| token as usize >= vocabulary) {
            Some(index) => Err(error!(
                InvalidInput,
                "token {} at position {index} is not in the vocabulary of {vocabulary}", prompt[index]
            )),
            None => Ok(()),
        }
    }

    fn enqueue(&self, scope: Scope, mut prompt: Vec<u32>, images: Images, task: Task) -> Result<()> {
        let turn_ends = (1..=prompt.len()).filter(|&end| self.tokenizer().ends_turn(prompt[end - 1])).collect();
        images.list.iter().for_each(|image| image.mark(&mut prompt));
        self.inner.thread.queue.push(Job { scope, prompt, images, turn_ends, task })
    }
}

impl Plan {
    /// What [`Engine::open`] would take, or why it would fail, without reading the weights.
    pub fn new(config: &Config, log: &Log) -> Result<Self> {
        let mut settings = resolve(config, log)?;
        plan::plan(&Files::open(&settings)?, &mut settings, log)
    }
}

impl Tokenizer {
    /// The tokenizer of the config's model. It needs only the file's tokenizer keys, whatever the architecture.
    pub fn open(config: &Config) -> Result<Self> {
        Self::from_gguf(&Gguf::open(plan::model_path(&config.resolve()?)?)?)
    }
}

fn resolve(config: &Config, log: &Log) -> Result<Settings> {
    config.warnings().for_each(|warning| log.warn(warning));
    config.resolve()
}

/// What these locks guard stays valid through a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Chooses a backend for a model and says what the two will take. Planning and loading share this code.

use std::path::Path;
use std::sync::Arc;

use super::lora::Adapters;
use super::memory::{Fitter, Need};
use super::{cards, yarn};
use crate::backend::{Footprint, Loader, Progress};
use crate::config::{BackendChoice, Settings};
use crate::cpu::CpuLoader;
use crate::error::{ensure, error};
use crate::gguf::{Fingerprint, Gguf, mistakes};
use crate::model::{Encoder, Model};
use crate::{ErrorKind, Log, Result, os};

/// The most positions that `max_context = auto` gives.
const AUTO_CONTEXT: usize = 32_768;

/// A model on this machine: what it is, what computes it and how much memory it takes.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The setting `model_name`, or else the name in the model's file.
    pub model: String,
    /// Its architecture, such as `qwen4exp`.
    pub architecture: String,
    /// The number of logits in a row.
    pub vocabulary: usize,
    /// Positions in a conversation.
    pub context: usize,
    /// Positions that the model was trained for, times `yarn_factor`.
    pub trained_context: usize,
    /// Conversations that are answered at once.
    pub parallel: usize,
    /// Whether a draft head is loaded.
    pub draft_head: bool,
    /// What computes, for people: "CPU (AVX2, 8 threads)".
    pub device: String,
    /// Whether that is a GPU.
    pub on_gpu: bool,
    /// Why the CPU computes although the settings allowed a GPU.
    pub fallback: Option<String>,
    /// The most bytes of RAM that the engine takes, with every context and every cache full.
    pub ram_bytes: u64,
    /// The part of them that holds routed experts.
    pub expert_ram_bytes: u64,
    /// The part that holds checkpoints and parked conversations.
    pub cache_ram_bytes: u64,
    /// The part that the requests in progress may hold.
    pub request_ram_bytes: u64,
    /// The part that the machine, or a limit on the process, cannot give.
    pub missing_ram_bytes: u64,
    /// Whether nothing is missing. Otherwise an engine refuses to open.
    pub fits: bool,
    /// Bytes of VRAM.
    pub vram_bytes: u64,
    /// The model's routed experts, over all layers.
    pub experts: usize,
    /// How many of them fit in VRAM.
    pub experts_in_vram: usize,
    /// The bytes of dense weights that VRAM has no room for.
    pub offloaded_dense_bytes: u64,
}

impl Plan {
    /// The error with which an engine refuses a plan that does not fit.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.fits,
            OutOfMemory,
            "the plan does not fit: with a context of {} for {} at once, the engine needs up to {} MiB of RAM, but {} MiB \
             are available; lower max_context, parallel, parked_mib, request_memory_mib or resident_budget_gib",
            self.context,
            self.parallel,
            self.ram_bytes.div_ceil(1 << 20),
            self.ram_bytes.saturating_sub(self.missing_ram_bytes) >> 20
        );
        Ok(())
    }
}

/// A model's files, with their headers read.
pub struct Files {
    pub model: Gguf,
    pub draft: Option<Gguf>,
    pub encoder: Option<Arc<Encoder>>,
    adapters: Adapters,
}

impl Files {
    pub fn open(settings: &Settings) -> Result<Self> {
        let mut model = Gguf::open(model_path(settings)?)?;
        mistakes::check_is_model(&model)?;
        let draft = settings.mtp.as_deref().filter(|_| settings.spec > 1).map(Gguf::open).transpose();
        let adapters = Adapters::open(settings, &mut model)?;
        let mut draft = draft.map_err(|error| error.about("mtp"))?;
        [&mut model].into_iter().chain(&mut draft).try_for_each(|file| yarn::apply(file, settings))?;
        let encoder = Encoder::open(settings, &model)?;
        Ok(Self { model, draft, encoder, adapters })
    }

    /// Tells these weights from others.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = Fingerprint::default();
        [&self.model].into_iter().chain(&self.draft).for_each(|file| file.fingerprint(&mut hasher));
        self.adapters.fingerprint(&mut hasher);
        hasher.finish()
    }
}

pub fn model_name(gguf: &Gguf, settings: &Settings) -> Result<String> {
    settings.model_name.clone().map_or_else(|| gguf.name(), Ok)
}

pub fn model_path(settings: &Settings) -> Result<&Path> {
    settings.model.as_deref().ok_or_else(|| {
        error!(Config, "no model is set; name a GGUF file with --model or the setting `model`, or run strata-setup")
    })
}

/// The positions in a conversation, for a model that was `trained` for so many, or 0 if it does not say.
pub fn context(settings: &Settings, trained: usize) -> usize {
    settings.max_context.unwrap_or(if trained > 0 { trained.min(AUTO_CONTEXT) } else { AUTO_CONTEXT })
}

/// Plans the model on the best backend that takes it. Settings that the user left alone are lowered until it fits.
pub fn plan(files: &Files, settings: &mut Settings, log: &Log) -> Result<Plan> {
    Ok(Planner::new(files, settings, log, None)?.on_best_backend(settings)?.1)
}

/// [`plan`], and then the load.
pub fn load(files: &Files, settings: &mut Settings, log: &Log, progress: Progress) -> Result<(Model, Plan)> {
    files.adapters.merge(settings.threads, progress)?;
    let (model, plan) = Planner::new(files, settings, log, Some(progress))?.on_best_backend(settings)?;
    plan.check()?;
    Ok((model.expect("a model that fits is loaded"), plan))
}

struct Planner<'a> {
    files: &'a Files,
    architecture: String,
    trained_context: usize,
    layers: usize,
    fitter: Fitter,
    log: &'a Log,
    /// With this, a model is also loaded if its plan fits.
    progress: Option<Progress<'a>>,
}

impl<'a> Planner<'a> {
    fn new(files: &'a Files, settings: &Settings, log: &'a Log, progress: Option<Progress<'a>>) -> Result<Self> {
        let architecture: String = files.model.require("general.architecture")?;
        let count = |key| files.model.get::<usize>(&format!("{architecture}.{key}")).map(Option::unwrap_or_default);
        let trained_context = count("context_length")?;
        if let Some(context) = settings.max_context.filter(|&context| (1..context).contains(&trained_context)) {
            log.warn(format_args!(
                "max_context is {context}, but the model was trained for {trained_context} positions; yarn_factor \
                 stretches those"
            ));
        }
        // A file without layers gets its error as it is declared.
        let layers = count("block_count")?.saturating_sub(count("nextn_predict_layers")?).max(1);
        let fitter = Fitter { wishes: settings.clone(), available: os::available_memory().unwrap_or(u64::MAX) };
        Ok(Self { files, architecture, trained_context, layers, fitter, log, progress })
    }

    fn on_best_backend(&self, settings: &mut Settings) -> Result<(Option<Model>, Plan)> {
        use ErrorKind::{Config, Device, OutOfMemory};
        let mut fallback = None;
        if settings.backend != BackendChoice::Cpu {
            cards::check(settings, self.layers)?;
            let reason = match self.open(settings, true).map(|loader| self.on(loader, settings, true)) {
                // A fault of the model's files would be the same on the CPU.
                Ok(Err(error)) if matches!(error.kind(), Config | Device | OutOfMemory) => error,
                Ok(outcome) => return outcome,
                Err(error) => error,
            };
            if settings.backend != BackendChoice::Auto {
                return Err(reason);
            }
            self.log.info(format_args!("running on the CPU: {reason}"));
            fallback = Some(reason.to_string());
        }
        let (model, plan) = self.on(self.open(settings, false)?, settings, false)?;
        Ok((model, Plan { fallback, ..plan }))
    }

    fn open(&self, settings: &Settings, on_gpu: bool) -> Result<Box<dyn Loader>> {
        let context = context(settings, self.trained_context);
        let capacity = self.fitter.capacity(settings, context, on_gpu);
        if on_gpu {
            cards::open(settings, self.layers, capacity, self.log)
        } else {
            Ok(Box::new(CpuLoader::new(settings, capacity, self.log)?))
        }
    }

    /// Only if it succeeds does it set the settings that are `fitted`.
    fn on(&self, mut loader: Box<dyn Loader>, fitted: &mut Settings, on_gpu: bool) -> Result<(Option<Model>, Plan)> {
        let Self { files: Files { model: gguf, draft, encoder, .. }, fitter, .. } = self;
        let key_bytes = [gguf].into_iter().chain(draft).map(Gguf::key_bytes).sum::<usize>() as u64;
        let mut settings = fitter.wishes.clone();
        let mut log = self.log.clone();
        let (model, mut need) = loop {
            // What there is to say about the files is said only the first time.
            let model = Model::declare(gguf, draft.as_ref(), settings.spec > 1, loader, &std::mem::take(&mut log))?;
            let model = model.with_encoder(encoder.clone(), &settings);
            let context = context(&settings, self.trained_context);
            let smaller = match model.footprint() {
                Ok(footprint) => {
                    let footprint = Footprint { ram: footprint.ram + model.image_bytes(), ..footprint };
                    let allowed_threads = os::allowed_threads();
                    let need =
                        Need { footprint, context, vocabulary: model.vocabulary(), key_bytes, allowed_threads, on_gpu };
                    let Some(smaller) = fitter.shrink_model(&need, &settings) else { break (model, need) };
                    smaller
                }
                Err(error) if on_gpu && error.kind() == ErrorKind::OutOfMemory => {
                    fitter.offload(&settings, context).ok_or(error)?
                }
                Err(error) => return Err(error),
            };
            drop(model);
            settings = smaller;
            loader = self.open(&settings, on_gpu)?;
        };
        let missing_ram_bytes = fitter.missing(&need, &fitter.fit_caches(&need, &settings));
        let device = model.describe();
        let draft_head = model.has_draft();
        let mut loaded = None;
        if let Some(progress) = self.progress.filter(|_| missing_ram_bytes == 0) {
            // The load has divided the VRAM that was free by then.
            let model = loaded.insert(model.load(progress)?);
            need.footprint = model.backend().footprint();
            need.footprint.ram += model.image_bytes();
        }
        let name = model_name(gguf, &settings)?;
        *fitted = fitter.fit_caches(&need, &settings);
        let changes = fitter.changes(fitted);
        if missing_ram_bytes == 0 && !changes.is_empty() {
            let memory = if on_gpu { "RAM and VRAM" } else { "RAM" };
            self.log.info(format_args!("to fit the available {memory}, {}", changes.join(", ")));
        }
        let plan = Plan {
            model: name,
            architecture: self.architecture.clone(),
            vocabulary: need.vocabulary,
            context: need.context,
            trained_context: if self.trained_context > 0 { self.trained_context } else { need.context },
            parallel: settings.parallel,
            draft_head,
            device,
            on_gpu,
            fallback: None,
            ram_bytes: need.total(fitted),
            expert_ram_bytes: need.footprint.expert_ram,
            cache_ram_bytes: need.cache_bytes(fitted),
            request_ram_bytes: need.request_bytes(fitted),
            missing_ram_bytes,
            fits: missing_ram_bytes == 0,
            vram_bytes: need.footprint.vram,
            experts: need.footprint.experts,
            experts_in_vram: need.footprint.experts_in_vram,
            offloaded_dense_bytes: need.footprint.offloaded_dense,
        };
        Ok((loaded, plan))
    }
}

//! The pipeline: detect, plan, ask, build and check while the model is fetched, publish, answer.
//!
//! All slow work happens in caches, before the prefix is touched, so a failure leaves an earlier install as it was.

mod answer;
pub mod doctor;
pub mod import;
mod purge;
mod record;
mod registry;
mod request;
pub mod ship;
pub mod uninstall;
pub mod upkeep;

use std::path::{Path, PathBuf};
use std::{panic, thread};

use anyhow::Result;
use clap::ValueEnum;
use strata_core::Survey;

use self::record::{RECORD, Record};
pub use self::request::Request;
use crate::arch::{self, Backend};
use crate::build::engine;
use crate::detect::{Machine, System};
use crate::error::require;
use crate::models::{self, Model, ModelFiles, catalogue};
use crate::network::Network;
use crate::os::{PLATFORM, service, shell};
use crate::plan::{self, Device, Plan, Tooling, Wishes};
use crate::progress::{self, size};
use crate::prompt::confirm;
use crate::run_config::{self, CONFIG, Entry, RunConfig, Writer};
use crate::toolchain::Toolchains;
use crate::tree::{KERNELS, Tree};
use crate::tune::{calibrate, check};
use crate::{files, process};

const PROOF: &str = "In one sentence, why is the sky blue?";
const PROOF_TOKENS: usize = 64;
const ANSWER_TOKENS: usize = 2048;
/// A model of more than this was chosen for a card, and is no use on the CPU instead.
const LARGE_BYTES: u64 = 5_000_000_000;
/// Settings that are wrong for any model but the one that they were made for.
const MODEL_KEYS: [&str; 4] = ["model", "mtp", "mmproj", "expert_profile"];

/// The prefix that this program is installed in, or else the default one.
pub fn default_prefix() -> Result<PathBuf> {
    let own = std::env::current_exe()?.ancestors().nth(2).map(Path::to_owned).filter(|root| root.join(RECORD).exists());
    own.map_or_else(usual_prefix, Ok)
}

fn usual_prefix() -> Result<PathBuf> {
    strata_core::files::default_prefix().ok_or_else(files::no_home)
}

/// The file of `strata` or `strata-setup` in a prefix.
pub fn command_in(prefix: &Path, name: &str) -> PathBuf {
    files::join(prefix, &PLATFORM.command(name))
}

/// Whether typing `strata` runs this install's.
pub fn is_on_path(prefix: &Path) -> bool {
    process::find("strata").is_some_and(|found| strata_core::files::is_same_file(&found, &command_in(prefix, "strata")))
}

/// The files that setup has put into a prefix.
pub fn installed_files(prefix: &Path) -> Result<Vec<PathBuf>> {
    let names = Record::read(prefix)?.unwrap_or_default().files.into_keys().chain([RECORD.into()]);
    Ok(names.map(|name| prefix.join(name)).collect())
}

/// A request, with what it meets: the machine and the prefix's run config.
pub struct Setup<'a> {
    request: &'a Request,
    prefix: &'a Path,
    system: &'a System,
    network: &'a Network,
    machine: Machine,
    /// With the request's own settings written in.
    config: RunConfig,
    wishes: Wishes,
}

impl<'a> Setup<'a> {
    pub fn new(request: &'a Request, prefix: &'a Path, system: &'a System, network: &'a Network) -> Result<Self> {
        let config = request.applied_to(RunConfig::open(prefix)?);
        let settings = config.users_settings();
        let backend = settings.get("backend").and_then(|name| Backend::from_str(name, true).ok());
        let archs = config.memo("archs").unwrap_or_default().split_whitespace().map(arch::parse);
        let archs = archs.collect::<Result<_>>()?;
        let gpus = settings.get("gpu").map(|list| numbers_in(list)).unwrap_or_default();
        let wishes = Wishes { backend: backend.unwrap_or(Backend::Auto), archs, gpus, settings };
        let machine = config.machine(system, false);
        Ok(Self { request, prefix, system, network, machine, config, wishes })
    }

    /// Under Windows and WSL only a ROCm can tell which Radeon there is. So one is fetched first, if that card is wanted.
    pub fn with_radeon_found(mut self) -> Result<Self> {
        let has_card = self.machine.cards.iter().any(|card| card.obstacle.is_none());
        let is_wanted = match self.wishes.backend {
            Backend::Auto => {
                !has_card && self.network.may_ask && !self.network.is_offline() && !self.config.path.exists()
            }
            backend => backend == Backend::Hip,
        };
        if !self.machine.has_unseen_radeon || !is_wanted {
            return Ok(self);
        }
        let agrees = |bytes| {
            Ok(self.request.yes || confirm(&format!("Fetch ROCm ({}) to look for the Radeon?", size(bytes)), true)?)
        };
        Toolchains::new(&self.machine, &self.request.toolchain).fetch_rocm(self.network, agrees)?;
        self.machine = self.config.machine(self.system, false);
        Ok(self)
    }

    /// The name of the installed model, and its files if they are all there.
    fn installed_model(&self) -> Result<Option<(String, Option<ModelFiles>)>> {
        let Some(model) = self.config.paths("model").pop() else { return Ok(None) };
        let own_name = self.config.memo("source").filter(|_| self.config.is_written_by(Writer::Plan, "model"));
        let name = own_name.map_or_else(|| files::path_text(&model), |name| Ok(name.to_owned()))?;
        let files =
            ModelFiles { model, draft: self.config.paths("mtp").pop(), encoder: self.config.paths("mmproj").pop() };
        let is_there = files.draft.iter().chain(&files.encoder).chain([&files.model]).all(|file| file.exists());
        Ok(Some((name, is_there.then_some(files))))
    }

    /// The model's name, why it is that one, and its files if they need not be looked for.
    fn name_model(&self, device: &Device) -> Result<(String, &'static str, Option<ModelFiles>)> {
        let asked = self.request.model.as_deref().map(models::lasting_name).transpose()?;
        // A path is cheap to look at again, and a checkpoint there may have changed.
        let is_same =
            |name: &String| asked.as_ref().is_none_or(|asked| asked == name && !Path::new(name).is_absolute());
        Ok(match (self.installed_model()?.filter(|(name, _)| is_same(name)), asked) {
            (Some((name, files)), _) => (name, "it is installed", files.filter(|_| self.request.mtp.is_none())),
            (None, Some(name)) => (name, "you chose it", None),
            (None, None) => match plan::recommend(&self.machine, device) {
                Some(best) if !self.request.yes => {
                    (best.name.clone(), "the best that fits; `--model granite` is a quick trial", None)
                }
                Some(_) => (catalogue::SMALL_DEFAULT.into(), "--yes alone takes the small model", None),
                None => (catalogue::SMALL_DEFAULT.into(), "no larger model would run well here", None),
            },
        })
    }

    fn find_model(&self, name: String, files: Option<ModelFiles>) -> Result<Model> {
        let is_installed = self.installed_model()?.is_some_and(|(installed, _)| installed == name);
        let kept_draft = self.config.paths("mtp").pop().filter(|file| is_installed && file.exists());
        let kept_draft = kept_draft.filter(|_| self.request.mtp.is_none()).map(|file| self.draft_source(&file));
        let kept_draft = kept_draft.transpose()?;
        if let Some(files) = files
            && models::modified_and_damaged(&files.model, self.network)?.is_none()
            && kept_draft.as_deref().map(Path::new) == files.draft.as_deref()
        {
            return Model::installed(name, files);
        }
        Model::find(&name, self.request.mtp.as_deref().or(kept_draft.as_deref()), self.network)
    }

    /// The installed draft head's path, or if it is damaged the name that fetches it again.
    fn draft_source(&self, file: &Path) -> Result<String> {
        match models::hub_name_of(file) {
            Some(name) if models::modified_and_damaged(file, self.network)?.is_some() => Ok(name),
            _ => files::path_text(file),
        }
    }

    fn toolchains(&self, device: &Device) -> Result<Toolchains<'_>> {
        let mut toolchains = Toolchains::new(&self.machine, &self.request.toolchain);
        if let Some(card) = device.card.as_ref().filter(|card| card.backend == Backend::Hip) {
            let mut settings = run_config::defaults();
            if let Some(value) = self.wishes.settings.get("hip_prompt_f16") {
                settings.set("hip_prompt_f16", value)?;
            }
            toolchains.needs_rocblas = settings.get("hip_prompt_f16")?.value == "true";
            toolchains.add_runtime(&card.arch)?;
        }
        let roots = engine::prebuilt().into_iter().chain([self.prefix.to_owned()]);
        let built = Vec::from_iter(roots.map(|root| files::join(&root, KERNELS)));
        let is_here = |arch: &String| self.machine.cards.iter().any(|card| card.arch == *arch);
        device.archs.iter().try_for_each(|arch| toolchains.add_kernels(arch, &built, is_here(arch)))?;
        Ok(toolchains)
    }

    /// The `plan` command. It takes the catalogue's word for a model's sizes, and so needs no network for one.
    pub fn plan(&self) -> Result<Plan<'_>> {
        let device = Device::choose(&self.machine, &self.wishes)?;
        let (name, reason, files) = self.name_model(&device)?;
        let summary = match catalogue::find(&name).filter(|_| files.is_none()) {
            Some(entry) => entry.summary.clone(),
            None => self.find_model(name, files)?.summary,
        };
        let tooling = self.toolchains(&device)?.report;
        Ok(Plan::new(&self.machine, &self.wishes, device, summary, reason, tooling))
    }

    pub fn install(&self) -> Result<()> {
        files::require_writable(self.prefix)?;
        let engine = engine::describe()?;
        let device = Device::choose(&self.machine, &self.wishes)?;
        let (name, reason, files) = self.name_model(&device)?;
        let model = self.find_model(name, files)?;
        let mut toolchains = self.toolchains(&device)?;
        toolchains.locate_wheels(self.network)?;
        let mut tooling = std::mem::take(&mut toolchains.report);
        tooling.lines.insert(0, engine);
        let plan = Plan::new(&self.machine, &self.wishes, device, model.summary.clone(), reason, tooling);
        eprint!("{plan}");
        model.require_room()?;
        let question = format!("Install into {}?", self.prefix.display());
        require!(self.request.yes || confirm(&question, true)?, "nothing was changed");

        progress::share_terminal(model.summary.download_bytes > 0);
        let audience = self.network.audience;
        // If the build fails, the process ends this thread, and a rerun resumes the download.
        let fetching = thread::spawn(move || model.fetch(audience));
        let (plan, tree) = self.build(plan, &toolchains)?;
        progress::share_terminal(false);
        let files = fetching.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;

        let is_new_prefix = !self.prefix.exists();
        let _lock = files::lock(self.prefix)?;
        let mut record = Record::read(self.prefix)?.unwrap_or_default();
        record.folders.extend(is_new_prefix.then(String::new));
        let mut config = self.refreshed_config(&plan, &files, &mut record)?;
        record.install(&tree, self.prefix)?;
        record.complete &= !config.save()?;
        record.write(self.prefix)?;
        if let Err(error) = registry::add(self.prefix) {
            eprintln!("warning: `uninstall --purge` of another install will not know of this one: {error:#}");
        }
        self.finish(&files, &config, &mut record)
    }

    /// Builds what is missing, and proves it on the card.
    fn build<'p>(&'p self, mut plan: Plan<'p>, toolchains: &Toolchains) -> Result<(Plan<'p>, Tree)> {
        let mut tree = engine::tree(self.network.is_offline())?;
        let kernels = toolchains.build(self.network)?;
        tree.add_kernels(&kernels);
        if let Some(card) = plan.device.card.as_ref().filter(|card| card.backend == Backend::Hip) {
            let folders = toolchains.runtime_folders(&card.arch)?;
            let folders =
                folders.iter().map(|folder| files::path_text(folder)).collect::<Result<toml_edit::Array>>()?;
            plan.settings.push(Entry::new("library_dirs", folders, "where ROCm is"));
        }
        Ok((self.checked(plan, &kernels)?, tree))
    }

    /// Runs the self-check, and returns the plan with what fails on this card turned off.
    fn checked<'p>(&'p self, mut plan: Plan<'p>, kernels: &[PathBuf]) -> Result<Plan<'p>> {
        let mut config = self.config.clone();
        config.refresh(Writer::Plan, &plan.settings);
        // Each architecture's modules lie in a cache folder of their own.
        let kernel_dir = files::plain_scratch()?;
        let mut modules = Tree::default();
        kernels.iter().for_each(|folder| modules.add_folder(&files::file_name(folder), folder));
        modules.copy_to(kernel_dir.path())?;
        let report = check::run(&config, kernel_dir.path())?;
        let (Err(fault), Some(card)) = (&report.verdict, &plan.device.card) else {
            plan.settings.extend(report.into_result()?);
            return Ok(plan);
        };
        let is_demanded = self.wishes.backend != Backend::Auto || !self.wishes.gpus.is_empty();
        let refused = format!("{} failed the self-check: {fault}", card.label());
        let is_large =
            catalogue::find(&plan.model.name).is_some_and(|entry| entry.summary.download_bytes > LARGE_BYTES);
        require!(!is_demanded && !is_large, "{refused}\nhint: `--backend cpu` installs without it");
        eprintln!("warning: {refused}");
        eprintln!("warning: Strata will run on the CPU; run strata-setup again once that is mended");
        let device = Device::cpu("the card failed the self-check");
        self.checked(Plan::new(&self.machine, &self.wishes, device, plan.model, "as before", Tooling::default()), &[])
    }

    /// The config as it stands now, which another setup or an editor may have changed meanwhile, with the plan in it.
    fn refreshed_config(&self, plan: &Plan, files: &ModelFiles, record: &mut Record) -> Result<RunConfig> {
        let mut config = self.request.applied_to(RunConfig::open(self.prefix)?);
        record.claim_folders(self.prefix, CONFIG);
        if config.paths("model").pop().as_ref() != Some(&files.model) {
            for key in MODEL_KEYS.into_iter().filter(|key| self.request.settings.iter().all(|set| set.key != *key)) {
                if let Some(value) = config.users_settings().get(key) {
                    eprintln!("note: {key} was {value}, which belongs to the earlier model");
                }
                config.release(key);
            }
            config.refresh(Writer::Calibration, &[]);
        }
        if self.request.mtp.is_some() {
            config.release("mtp");
        }
        let model = files::path_text(&files.model)?;
        let mut entries = vec![Entry::new("model", &model, "`strata-setup --model` installs another")];
        if let Some(draft) = &files.draft {
            entries.push(Entry::new("mtp", files::path_text(draft)?, "its draft head"));
        }
        if let Some(encoder) = &files.encoder {
            entries.push(Entry::new("mmproj", files::path_text(encoder)?, "its vision encoder"));
        }
        if plan.device.card.is_some() && plan.model.survey.expert_bytes > 0 {
            let profile = format!("{}.profile", files::cache_key([model]));
            entries.push(Entry::new("expert_profile", &profile, "learns which experts you use"));
            record.learned.insert(format!("etc/{profile}"));
        }
        entries.extend(plan.settings.clone());
        let context = config.number("max_context");
        config.refresh(Writer::Plan, &entries);
        if let (Some(earlier), Some(now)) = (context, config.number("max_context"))
            && now < earlier
        {
            eprintln!("note: max_context was {earlier} and is now {now}; `--set max_context={earlier}` asks for more");
        }
        config.set_memo("source", &plan.model.name);
        Ok(config)
    }

    fn finish(&self, files: &ModelFiles, config: &RunConfig, record: &mut Record) -> Result<()> {
        let was_complete = record.complete;
        let question = self.request.ask.as_deref().map(|question| (question, ANSWER_TOKENS));
        if let Some((question, tokens)) = question.or((!was_complete).then_some((PROOF, PROOF_TOKENS))) {
            answer::stream(self.prefix, &config.path, question, Survey::of_gguf(&files.model)?.chat, tokens)?;
        }
        record.complete = true;
        record.write(self.prefix)?;
        if was_complete {
            eprintln!("Strata in {} is up to date.", self.prefix.display());
            return Ok(());
        }
        eprintln!("\nStrata is installed. Its commands are in {}:", self.prefix.join("bin").display());
        eprintln!("  strata chat               talk to the model");
        eprintln!("  strata serve              answer OpenAI- and Anthropic-style requests");
        eprintln!("  strata-setup models       see what else runs here");
        eprintln!("  strata-setup calibrate    tune for this machine");
        let offer = |question: &str, default| self.network.may_ask && confirm(question, default).unwrap_or(false);
        // Unasked, only the usual install goes on the `PATH`. Another prefix may be a frontend's own.
        let is_implied = self.request.yes && usual_prefix().is_ok_and(|usual| usual == self.prefix);
        if shell::is_missing(self.system, self.prefix) && (is_implied || offer(shell::QUESTION, true)) {
            shell::add(self.system, self.prefix).unwrap_or_else(|error| eprintln!("warning: {error:#}"));
        }
        if offer("Calibrate now? It can take half an hour.", false) {
            calibrate::run(self.prefix, calibrate::USUAL_TOKENS)?;
        }
        if service::is_of(self.system, self.prefix) {
            eprintln!("\nThe service runs as it was until {}.", service::RESTART);
        }
        eprintln!("\nNext, type:\n{}", shell::next_steps(self.system, self.prefix));
        Ok(())
    }
}

/// The numbers of a list that the engine has accepted, however it is punctuated.
fn numbers_in(list: &str) -> Vec<usize> {
    list.split(|letter: char| !letter.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

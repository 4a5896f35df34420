//! Finds, judges, fetches and converts models. None lies in a prefix: several installs share them.

pub mod catalogue;
pub mod elsewhere;
mod encoder;
mod hub;
pub mod integrity;
mod name;
mod source;
mod stored;

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use strata_core::{ErrorKind, Log, Precision, Survey};

use self::catalogue::Summary;
use self::hub::Repository;
use self::integrity::Scope;
use self::name::HubName;
use self::source::{CONFIG, Source, converted_file};
pub use self::stored::{bytes_of, locate, stored_files, survey_of};
use crate::error::{Ambiguous, refusal, require};
use crate::network::{Network, Outage};
use crate::progress::Audience;
use crate::{files, prompt, run_config};

/// The words for `--type` and for a checkpoint's variant. The first for a precision is in its converted files' names.
const PRECISIONS: [(&str, Precision); 4] =
    [("f16", Precision::F16), ("q8_0", Precision::Q8_0), ("q4_k", Precision::Q4K), ("q4_k_m", Precision::Q4K)];

/// A GGUF file, or the way to get it.
enum Origin {
    Gguf(Source),
    Converted { checkpoint: Source, precision: Precision, output: PathBuf },
}

/// A model that has been judged by its header.
pub struct Model {
    pub summary: Summary,
    origin: Origin,
    draft: Option<Source>,
    encoder: Option<Source>,
}

/// The files of a model that is ready to run.
pub struct ModelFiles {
    pub model: PathBuf,
    pub draft: Option<PathBuf>,
    pub encoder: Option<PathBuf>,
}

pub fn precision(word: &str) -> Result<Precision, &'static str> {
    let found = PRECISIONS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    found.map(|(_, precision)| precision).ok_or("expected f16, q8_0 or q4_k")
}

/// The absolute path that `text` names, if there is something there.
fn existing(text: &str) -> Result<Option<PathBuf>> {
    Ok(Some(files::typed_path(text.as_ref())?).filter(|path| path.exists()))
}

/// The form of a model's name that means the same in any folder.
pub fn lasting_name(text: &str) -> Result<String> {
    match (catalogue::find(text.trim()), existing(text)?) {
        (Some(entry), _) => Ok(entry.summary.name.clone()),
        (None, Some(path)) => files::path_text(&path),
        (None, None) => {
            elsewhere::find(text.trim()).map_or(Ok(text.trim().into()), |held| files::path_text(&held.path))
        }
    }
}

/// The name on the hub of a file in the hub cache, which is `models--OWNER--NAME/snapshots/COMMIT/FILE` there.
pub fn hub_name_of(path: &Path) -> Option<String> {
    let in_cache = files::slashed(path.strip_prefix(files::download_folder().ok()?).ok()?);
    let (repository, in_snapshots) = in_cache.strip_prefix("models--")?.split_once("/snapshots/")?;
    Some(format!("{}/{}", repository.replacen("--", "/", 1), in_snapshots.split_once('/')?.1))
}

fn hub_name(text: &str) -> Result<HubName> {
    HubName::parse(text).ok_or_else(|| {
        let guess = catalogue::nearest(text).map(|name| format!("; did you mean {name}?")).unwrap_or_default();
        let hint = "give a path, a hub name (owner/name) or a name that `strata-setup models` lists";
        refusal!("{text}: there is no such file or folder{guess}\nhint: {hint}")
    })
}

impl Model {
    /// Takes a name in the catalogue or on the hub, or a path, and the same for a draft head. It reads only headers.
    pub fn find(text: &str, draft: Option<&str>, network: &Network) -> Result<Self> {
        let name = lasting_name(text)?;
        let entry = catalogue::find(&name);
        let (origin, chosen) = Origin::find_asking(entry.map_or(&name, |entry| &entry.source), network)?;
        let name = chosen.unwrap_or(name);
        let draft = draft.or(entry.and_then(|entry| entry.draft.as_deref()));
        match draft.map(|draft| Origin::find_asking(draft, network)).transpose()? {
            None => Self::judge(name, origin, None, Origin::encoder),
            Some((Origin::Gguf(draft), _)) => Self::judge(name, origin, Some(draft), Origin::encoder),
            Some(_) => Err(refusal!("a draft head must be a GGUF file")),
        }
    }

    /// Files that are already here, which came from `name`.
    pub fn installed(name: String, files: ModelFiles) -> Result<Self> {
        let ModelFiles { model, draft, encoder } = files;
        Self::judge(name, Origin::Gguf(Source::Local(model)), draft.map(Source::Local), |_| {
            Ok(encoder.map(Source::Local))
        })
    }

    fn judge(
        name: String,
        origin: Origin,
        draft: Option<Source>,
        find_encoder: impl FnOnce(&Origin) -> Result<Option<Source>>,
    ) -> Result<Self> {
        let (source, mut survey) = match &origin {
            Origin::Gguf(source) => (source, survey_gguf(source, draft.as_ref())?),
            Origin::Converted { checkpoint, precision, .. } => (checkpoint, checkpoint.survey(*precision)?),
        };
        let mut encoder = None;
        if survey.takes_images && matches!(origin, Origin::Gguf(_)) {
            let unusable = |error| eprintln!("warning: {error:#}, so the model will not see images");
            encoder = find_encoder(&origin)?.filter(|encoder| check_encoder(source, encoder).map_err(unusable).is_ok());
            survey.takes_images = encoder.is_some();
        }
        let download_bytes = draft.iter().chain(&encoder).chain([source]).map(Source::download_bytes).sum();
        Ok(Self { summary: Summary { name, survey, download_bytes }, origin, draft, encoder })
    }

    /// Refuses a model that the disks cannot take.
    pub fn require_room(&self) -> Result<()> {
        let mut growth = Vec::from_iter(self.draft.iter().chain(&self.encoder).flat_map(Source::growth));
        match &self.origin {
            Origin::Gguf(source) => growth.extend(source.growth()),
            Origin::Converted { checkpoint, output, .. } => {
                growth.extend(checkpoint.growth().into_iter().chain([converted_file(output, &self.summary.survey)]));
            }
        }
        files::require_room(&growth)
    }

    pub fn fetch(&self, audience: Audience) -> Result<ModelFiles> {
        self.require_room()?;
        let mut encoder = self.encoder.as_ref().map(Source::fetch).transpose()?;
        let model = match &self.origin {
            Origin::Gguf(source) => source.fetch()?,
            Origin::Converted { checkpoint, precision, output } => {
                let _lock = files::lock(&converted_folder()?)?;
                if !output.exists() || integrity::is_damaged(output, None)? {
                    checkpoint.convert(output, *precision, audience)?;
                    integrity::remember(output)?;
                }
                if self.summary.survey.takes_images {
                    encoder = encoder::convert(checkpoint, output, audience)?;
                }
                output.clone()
            }
        };
        Ok(ModelFiles { model, draft: self.draft.as_ref().map(Source::fetch).transpose()?, encoder })
    }
}

/// Where converted models are kept.
pub fn converted_folder() -> Result<PathBuf> {
    Ok(files::cache()?.join("models"))
}

fn survey_gguf(model: &Source, draft: Option<&Source>) -> Result<Survey> {
    let scratch = files::plain_scratch()?;
    let model = model.headers(scratch.path())?;
    let draft = draft.map(|draft| draft.headers(scratch.path())).transpose()?;
    check_stand_ins(&model, ("mtp", draft.as_deref()), scratch.path())?;
    let mut survey = Survey::of_gguf(&model)?;
    if let Some(draft) = draft.as_deref().map(Survey::of_gguf).transpose()? {
        survey.dense_bytes += draft.dense_bytes + draft.expert_bytes;
        survey.draft_head = true;
    }
    Ok(survey)
}

fn check_encoder(model: &Source, encoder: &Source) -> Result<()> {
    let scratch = files::plain_scratch()?;
    let encoder = encoder.headers(scratch.path())?;
    check_stand_ins(&model.headers(scratch.path())?, ("mmproj", Some(&encoder)), scratch.path())
}

/// The message names the hub's files, and not their stand-ins in `scratch`.
fn check_stand_ins(model: &Path, companion: (&str, Option<&Path>), scratch: &Path) -> Result<()> {
    let reword = |error: String| error.replace(&*scratch.join("").to_string_lossy(), "");
    check_loadable(model, companion).map_err(|error| refusal!("{}", reword(error.to_string())))
}

/// Has the loader's own code check every key and tensor. Whether the model fits is for the plan to say.
fn check_loadable(model: &Path, (key, companion): (&str, Option<&Path>)) -> Result<()> {
    let mut config = run_config::defaults();
    config.set("backend", "cpu")?;
    config.set("max_context", "64")?;
    config.set("model", &files::path_text(model)?)?;
    config.set(key, &files::path_text(companion.unwrap_or(Path::new("")))?)?;
    match strata_core::Plan::new(&config, &Log::default()) {
        Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error.into()),
        _ => Ok(strata_core::Tokenizer::open(&config).map(drop)?),
    }
}

/// The place for a conversion, and whether an earlier one is there and whole.
fn conversion(name: &str, precision: Precision, network: &Network) -> Result<(PathBuf, bool)> {
    let word = PRECISIONS.iter().find(|(_, other)| *other == precision).map_or("", |(word, _)| word);
    let output = files::join(&converted_folder()?, &format!("{name}-{word}.gguf"));
    let is_damaged = output.exists() && !network.trusts_cache && integrity::is_damaged(&output, None)?;
    if is_damaged {
        eprintln!("warning: {} is damaged, so it will be converted again", output.display());
    }
    let is_whole = output.exists() && !is_damaged;
    Ok((output, is_whole))
}

/// Has `find` look on the hub, or in the hub cache if the hub is down and what it finds there `is_found`.
fn or_cached<T>(network: &Network, find: impl Fn(&Network) -> Result<T>, is_found: fn(&T) -> bool) -> Result<T> {
    let offline = network.offline("an outage of the hub");
    let mut glance = offline.clone();
    glance.trusts_cache = true;
    let is_cached = find(&glance).is_ok_and(|found| is_found(&found));
    let mut online = network.clone();
    online.retries_lookups = !is_cached;
    match find(&online) {
        Err(outage) if is_cached && outage.is::<Outage>() => {
            eprintln!("warning: {outage}, so the copy in the hub cache is used");
            find(&offline)
        }
        outcome => outcome,
    }
}

impl Origin {
    /// Where `text` fits several models and the user has chosen among them, it also gives the name of that one.
    fn find_asking(text: &str, network: &Network) -> Result<(Self, Option<String>)> {
        let error = match Self::find(text, network) {
            Ok(origin) => return Ok((origin, None)),
            Err(error) => error,
        };
        let Some(Ambiguous { title, choices }) = error.downcast_ref().filter(|_| network.may_ask) else {
            return Err(error);
        };
        let chosen = prompt::choose(title, choices)?;
        Ok((Self::find(chosen, network)?, Some(chosen.into())))
    }

    fn find(text: &str, network: &Network) -> Result<Self> {
        if let Some(path) = existing(text)? {
            return Self::at(path, network);
        }
        let name = hub_name(text)?;
        or_cached(network, |network| Self::on_hub(&name, network), |_| true)
    }

    fn on_hub(name: &HubName, network: &Network) -> Result<Self> {
        let repository = Repository::new(name, network)?;
        let variant = name.variant.as_deref();
        if let (Ok(precision), None) = (precision(variant.unwrap_or("q8_0")), &name.file) {
            let (output, is_whole) = conversion(&name.place(), precision, network)?;
            if is_whole {
                return Ok(Self::Gguf(Source::Local(output)));
            }
            if let Some(checkpoint) = Source::checkpoint_in(&repository)? {
                return Ok(Self::Converted { checkpoint, precision, output });
            }
        }
        let file = match &name.file {
            Some(file) => file.clone(),
            None => name::choose(&name.place(), &repository.list()?, variant)?.to_owned(),
        };
        // The last shard is fetched last, so a commit in the cache that has it has them all.
        let shards = name::shards(&file).into_iter().rev().map(|shard| repository.require(&shard));
        let mut shards = shards.collect::<Result<Vec<_>>>()?;
        shards.reverse();
        Ok(Self::Gguf(Source::Hub(repository, shards)))
    }

    fn at(path: PathBuf, network: &Network) -> Result<Self> {
        if !path.is_dir() {
            let hint = "give the model's name, to fetch it again";
            return match modified_and_damaged(&path, network)? {
                Some(shard) => Err(refusal!("{} is damaged\nhint: {hint}", shard.display())),
                None => Ok(Self::Gguf(Source::Local(path))),
            };
        }
        let entries = files::entries(&path);
        if !entries.iter().any(|entry| entry.extension().is_some_and(|extension| extension == "safetensors")) {
            let names: Vec<_> = entries.iter().map(|entry| files::file_name(entry)).collect();
            let file = name::choose(&files::path_text(&path)?, &names, None)?;
            return Ok(Self::Gguf(Source::Local(path.join(&name::shards(file)[0]))));
        }
        // A checkpoint that has changed is converted again.
        let version = entries.iter().filter(|entry| entry.is_file()).filter_map(|entry| {
            let metadata = entry.metadata().ok()?;
            Some(format!("{entry:?} {} {:?}", metadata.len(), metadata.modified().ok()?.duration_since(UNIX_EPOCH)))
        });
        let name = format!("{}/{}", files::cache_key(version), files::file_name(&path));
        let precision = Precision::Q8_0;
        Ok(match conversion(&name, precision, network)? {
            (output, true) => Self::Gguf(Source::Local(output)),
            (output, false) => Self::Converted { checkpoint: Source::Local(path.join(CONFIG)), precision, output },
        })
    }
}

/// A shard that was written to after it was cached, and is now damaged.
pub fn modified_and_damaged(model: &Path, network: &Network) -> Result<Option<PathBuf>> {
    if network.trusts_cache { Ok(None) } else { integrity::find_damage(model, Scope::Modified) }
}

/// The `convert` command. `source` is a folder, or a name in the catalogue or on the hub.
pub fn convert(source: &str, output: &Path, precision: Precision, network: &Network) -> Result<()> {
    let checkpoint = match existing(source)? {
        Some(path) => {
            require!(path.is_dir(), "{} is a file\nhint: give the folder that holds {CONFIG}", path.display());
            Source::Local(path.join(CONFIG))
        }
        None => {
            let name = hub_name(catalogue::find(source).map_or(source, |entry| &entry.source))?;
            let found = or_cached(
                network,
                |network| Source::checkpoint_in(&Repository::new(&name, network)?),
                Option::is_some,
            )?;
            let name = name.place();
            found.ok_or_else(|| refusal!("{name} is neither a folder here nor a safetensors checkpoint on the hub"))?
        }
    };
    let output = files::typed_path(output)?;
    checkpoint.convert(&output, precision, network.audience)?;
    if checkpoint.survey(precision)?.takes_images {
        encoder::convert(&checkpoint, &output, network.audience)?;
    }
    // If it took the place of a cached model, that one's hash no longer holds.
    files::remove(&integrity::note_of(&output)?)
}

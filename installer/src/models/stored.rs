//! What is on this machine already of a model. Nothing here uses the network or reads any weights.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::Survey;

use super::hub::Repository;
use super::source::{Source, is_of_checkpoint};
use super::{
    ModelFiles, Origin, catalogue, check_encoder, conversion, elsewhere, encoder, existing, hub_name, hub_name_of,
    lasting_name, name,
};
use crate::error::{Ambiguous, refusal};
use crate::files;
use crate::network::Network;
use crate::progress::size;

fn glance(network: &Network) -> Network {
    let mut glance = network.offline("this command");
    glance.trusts_cache = true;
    glance
}

/// The files of a model that is ready to run.
pub fn locate(text: &str, network: &Network) -> Result<ModelFiles> {
    let name = lasting_name(text)?;
    let entry = catalogue::find(&name);
    let source = entry.map_or(&name, |entry| &entry.source);
    let is_here = existing(source)?.is_some();
    if !is_here {
        hub_name(source)?;
    }
    let cost = entry.map_or("it".into(), |entry| size(entry.summary.download_bytes));
    let missing = || refusal!("{name} is not downloaded\nhint: `strata-setup download {name}` fetches {cost}");
    let file = |source: &str| match Origin::find(source, &glance(network)) {
        Ok(Origin::Gguf(source)) => source.fetch(),
        Ok(Origin::Converted { .. }) => {
            Err(refusal!("{name} is not converted\nhint: run `strata-setup download {name}`"))
        }
        Err(error) if is_here || error.is::<Ambiguous>() => Err(error),
        Err(_) => Err(missing()),
    };
    let model = file(source)?;
    let encoder = match Survey::of_gguf(&model).is_ok_and(|survey| survey.takes_images) {
        true => Origin::find(source, &glance(network))?.encoder()?,
        false => None,
    };
    let encoder = encoder.filter(|encoder| check_encoder(&Source::Local(model.clone()), encoder).is_ok());
    let encoder = encoder.as_ref().map(Source::fetch).transpose()?;
    Ok(ModelFiles { model, draft: entry.and_then(|entry| file(entry.draft.as_ref()?).ok()), encoder })
}

/// All that setup has fetched or converted for a model. A draft head or an encoder stays while another pack needs it.
pub fn stored_files(text: &str, network: &Network) -> Result<Vec<PathBuf>> {
    let entry = catalogue::find(text.trim());
    let held = elsewhere::find(text.trim()).filter(|_| entry.is_none());
    let source = match (entry, &held) {
        (Some(entry), _) => entry.source.clone(),
        (_, Some(elsewhere::Held { path, holder, .. })) => {
            hub_name_of(path).ok_or_else(|| refusal!("{text} belongs to {holder}, so remove it there"))?
        }
        _ if existing(text)?.is_some() => {
            return Err(refusal!("{text} is a path; setup removes only what it has fetched"));
        }
        _ => text.to_owned(),
    };
    let mut stored = of_source(&source, network)?;
    if let Some(own @ catalogue::Entry { draft: Some(draft), .. }) = entry {
        let others = catalogue::ENTRIES.iter().filter(|other| other.draft == own.draft && other.source != own.source);
        if others.into_iter().all(|other| locate(&other.summary.name, network).is_err()) {
            stored.extend(of_source(draft, network)?);
        }
    }
    stored.sort();
    stored.dedup();
    Ok(stored)
}

fn of_source(source: &str, network: &Network) -> Result<Vec<PathBuf>> {
    let network = glance(network);
    let name = hub_name(source)?;
    let repository = Repository::new(&name, &network)?;
    let mut begun = repository.list().unwrap_or_default();
    begun.extend(repository.unfinished().into_iter().map(|(name, _)| name));
    let precision = super::precision(name.variant.as_deref().unwrap_or("q8_0")).ok().filter(|_| name.file.is_none());
    let converted = precision.map(|precision| conversion(&name.place(), precision, &network)).transpose()?;
    let is_checkpoint = precision.is_some() && begun.iter().any(|file| file.ends_with(".safetensors"));
    let mut names = match &name.file {
        Some(file) => name::shards(file),
        None if is_checkpoint => begun.iter().filter(|file| is_of_checkpoint(file)).cloned().collect(),
        None => match name::choose(&name.place(), &begun, name.variant.as_deref()) {
            Err(error) if error.is::<Ambiguous>() => return Err(error),
            chosen => chosen.map(name::shards).unwrap_or_default(),
        },
    };
    let converted = converted.filter(|(_, is_there)| *is_there).map(|(path, _)| path);
    if begun.iter().all(|file| names.contains(file) || name::model_stem(file).is_none()) {
        names.extend(encoder::choose(&begun).cloned());
    }
    let encoder = converted.as_deref().map(encoder::of_conversion).filter(|path| path.exists());
    Ok(repository.stored(&names).into_iter().chain(converted).chain(encoder).collect())
}

/// The sizes of a GGUF model, or why the engine would refuse it.
pub fn survey_of(path: &Path) -> Result<Survey> {
    super::survey_gguf(&Source::Local(path.into()), None)
}

/// The size of all the shards of a GGUF model.
pub fn bytes_of(path: &Path) -> u64 {
    let shards = name::shards(&files::file_name(path));
    shards.iter().filter_map(|shard| Some(path.with_file_name(shard).metadata().ok()?.len())).sum()
}

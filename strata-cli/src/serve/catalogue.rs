//! From the command line to the list of models. Only this decides which files the server may load.

use std::path::{Path, PathBuf};

use strata_core::{Config, Error, ModelInfo, Result, Source};

use super::Stopping;
use super::models::Model;
use crate::{Context, invalid, model_name};

pub fn name_and_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, file)| !name.trim().is_empty() && !file.is_empty());
    parts.map(|(name, file)| (name.trim().into(), file.into())).ok_or("expected NAME=FILE")
}

/// Checks each added model's header, and then loads the config's own, which comes first. With added ones it may lack.
pub fn open(
    context: &Context,
    shared: &Config,
    added: &[(String, PathBuf)],
    stopping: &Stopping,
) -> Result<Vec<Model>> {
    let mut list = Vec::new();
    for (name, file) in added {
        let model = added_model(shared, name, file);
        list.push(model.map_err(|cause| Error::new(cause.kind(), format!("--add-model {name}: {cause}")))?);
    }
    if added.is_empty() || !context.config.get("model")?.value.is_empty() {
        let engine = context.open_unless(|| stopping.has_begun())?;
        list.insert(0, Model::new(engine.info(), context.config.clone(), Some(engine.clone())));
    }
    for (index, model) in list.iter().enumerate() {
        if list[..index].iter().any(|earlier| earlier.name == model.name) {
            return Err(invalid(format!("two models are named {}; give --add-model another name", model.name)));
        }
    }
    Ok(list)
}

fn added_model(shared: &Config, name: &str, file: &Path) -> Result<Model> {
    let mut config = shared.clone();
    if file.extension().is_some_and(|extension| extension == "toml") {
        config = Config::load(Some(file))?;
        for setting in shared.settings()? {
            if setting.source == Source::Set && setting.key != "model" {
                config.set(setting.key, &setting.value)?;
            }
        }
    } else {
        model_name::choose(&mut config, &file.to_string_lossy())?;
    }
    config.set("model_name", name)?;
    Ok(Model::new(&ModelInfo::open(&config)?, config, None))
}

//! From the command line to the list of models. Only this decides which files the server may load.

use std::path::{Path, PathBuf};

use strata_core::{Config, Error, ModelInfo, Result, Source};

use super::Stopping;
use super::models::Model;
use crate::{Context, invalid};

pub fn name_and_file(text: &str) -> Result<(String, PathBuf), &'static str> {
    let parts = text.split_once('=').filter(|(name, file)| !name.trim().is_empty() && !file.is_empty());
    parts.map(|(name, file)| (name.trim().into(), file.into())).ok_or("expected NAME=FILE")
}

/// Checks each added model's header, and then loads the config's own, which comes first. With added ones it may lack.
pub fn open(context: &Context, added: &[(String, PathBuf)], stopping: &Stopping) -> Result<Vec<Model>> {
    let mut list = Vec::new();
    for (name, file) in added {
        let model = added_model(context, name, file);
        list.push(model.map_err(|cause| Error::new(cause.kind(), format!("--add-model {name}: {cause}")))?);
    }
    if added.is_empty() || !context.config.get("model")?.value.is_empty() {
        let engine = context.open_unless(|| stopping.has_begun())?;
        let plan = engine.plan().clone();
        list.insert(0, Model::new(plan.model, context.config.clone(), plan.context, Some(engine)));
    }
    for (index, model) in list.iter().enumerate() {
        if list[..index].iter().any(|earlier| earlier.name == model.name) {
            return Err(invalid(format!("two models are named {}; give --add-model another name", model.name)));
        }
    }
    Ok(list)
}

fn added_model(context: &Context, name: &str, file: &Path) -> Result<Model> {
    let mut config = context.config.clone();
    if file.extension().is_some_and(|extension| extension == "toml") {
        config = Config::load(Some(file))?;
        for setting in context.config.settings()? {
            if setting.source == Source::Set && setting.key != "model" {
                config.set(setting.key, &setting.value)?;
            }
        }
    } else {
        config.set("model", &file.to_string_lossy())?;
    }
    config.set("model_name", name)?;
    let info = ModelInfo::open(&config)?;
    Ok(Model::new(info.name, config, info.context, None))
}

//! The GGUF models that other programs hold on this machine. Setup uses them where they lie, and never changes them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::name;
use crate::{files, os};

pub struct Held {
    /// What `--model` knows it by.
    pub name: String,
    /// Its first shard.
    pub path: PathBuf,
    pub holder: &'static str,
}

pub fn all() -> Vec<Held> {
    let home = std::env::home_dir().unwrap_or_default();
    let named = |variable| files::variable(variable).map(PathBuf::from);
    let of_ollama = [named("OLLAMA_MODELS"), Some(files::join(&home, ".ollama/models"))].into_iter().flatten();
    let mut all =
        Vec::from_iter(of_ollama.chain(os::OLLAMA_FOLDERS.iter().map(PathBuf::from)).flat_map(|it| ollama(&it)));
    // Today's llama.cpp uses the hub cache. Its older folder is flat.
    let of_llama = named("LLAMA_CACHE").or_else(|| Some(files::user_cache().ok()?.join("llama.cpp")));
    let folders = lm_studio_folders(&home).into_iter().map(|folder| (Some(folder), "LM Studio"));
    for (folder, holder) in folders.chain([(of_llama, "llama.cpp"), (files::download_folder().ok(), "the hub cache")]) {
        all.extend(folder.iter().flat_map(|folder| ggufs(folder, holder)));
    }
    let mut seen = std::collections::HashSet::new();
    all.retain(|held| seen.insert(held.name.clone()));
    all
}

pub fn find(name: &str) -> Option<Held> {
    let names = [name.to_lowercase(), format!("{}:latest", name.to_lowercase())];
    all().into_iter().find(|held| names.contains(&held.name))
}

fn json(path: &Path) -> Option<Value> {
    serde_json::from_str(&files::read_text(path).ok()?).ok()
}

/// `manifests/HOST/OWNER/MODEL/TAG` lists a model's layers, and `blobs/sha256-HASH` is each one.
fn ollama(folder: &Path) -> Vec<Held> {
    let held = |manifest: PathBuf| {
        let layers = json(&folder.join("manifests").join(&manifest))?["layers"].take();
        let weights =
            layers.as_array()?.iter().find(|layer| layer["mediaType"] == "application/vnd.ollama.image.model")?;
        let path = folder.join("blobs").join(weights["digest"].as_str()?.replace([':', '/', '\\'], "-"));
        let manifest = files::slashed(&manifest);
        let (model, tag) = manifest.rsplit_once('/')?;
        let model = model.trim_start_matches("registry.ollama.ai/").trim_start_matches("library/");
        path.is_file().then(|| Held { name: format!("{model}:{tag}").to_lowercase(), path, holder: "Ollama" })
    };
    files::walk(&folder.join("manifests")).into_iter().filter_map(held).collect()
}

/// Its home has moved between versions, and its settings may name any folder.
fn lm_studio_folders(home: &Path) -> Vec<PathBuf> {
    let pointed = files::read_text(&home.join(".lmstudio-home-pointer")).map(|text| PathBuf::from(text.trim()));
    let homes = pointed.into_iter().chain([".lmstudio", ".cache/lm-studio"].map(|name| files::join(home, name)));
    let chosen = |home: &Path| Some(PathBuf::from(json(&home.join("settings.json"))?["downloadsFolder"].as_str()?));
    homes.flat_map(|home| [chosen(&home), Some(home.join("models"))]).flatten().collect()
}

/// Each is named by its file, without the ending.
fn ggufs(folder: &Path, holder: &'static str) -> Vec<Held> {
    let held = |path: PathBuf| {
        let file = files::file_name(&path);
        let name = name::model_stem(&file)?.to_lowercase();
        let shards = name::shards(&file);
        let is_whole = file == shards[0] && shards.iter().all(|shard| path.with_file_name(shard).is_file());
        is_whole.then_some(Held { name, path, holder })
    };
    files::walk(folder).into_iter().filter_map(|file| held(folder.join(file))).collect()
}

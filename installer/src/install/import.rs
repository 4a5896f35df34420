//! Turns a JSON run config of the original Strata into a request, and lists what has no place here.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Map, Value};

use super::Request;
use super::request::checked_setting;
use crate::arch::Backend;
use crate::error::{refusal, require};
use crate::files;
use crate::models::catalogue;
use crate::run_config::Entry;

const REASON: &str = "imported";
const PATH_KEYS: [&str; 2] = ["expert_profile", "rocblas_tuning"];
const FROM_THE_MODEL: &str = "Strata reads this from the model's GGUF files";

struct Import<'a> {
    request: &'a mut Request,
    /// Where the original's relative paths start.
    base: PathBuf,
    left_out: Vec<String>,
}

/// Fills in what `request` leaves open, and returns a line for each thing that is not carried over.
pub fn read(path: &Path, request: &mut Request) -> Result<Vec<String>> {
    let original: Map<String, Value> = serde_json::from_str(&files::read_text(path)?)
        .map_err(|cause| refusal!("{} is not a run config of the original Strata: {cause}", path.display()))?;
    let folder = path.parent().unwrap_or(path);
    let base = folder.join(original.get("cwd").and_then(Value::as_str).unwrap_or_default());
    let own_settings = std::mem::take(&mut request.settings);
    let mut import = Import { request, base, left_out: Vec::new() };
    for (key, value) in &original {
        import.add_field(key, value)?;
    }
    let has_model = import.request.model.is_some();
    require!(has_model, "{} names no GGUF model in its args\nhint: give one with --model", path.display());
    import.request.settings.extend(own_settings);
    Ok(import.left_out)
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn items(value: &Value) -> Vec<String> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(text).collect()
}

impl Import<'_> {
    fn leave_out(&mut self, what: &str, why: impl std::fmt::Display) {
        self.left_out.push(format!("{what}: {why}"));
    }

    fn path(&self, text: &str) -> Result<PathBuf> {
        files::typed_path(&if text.starts_with('~') { text.into() } else { self.base.join(text) })
    }

    fn add_field(&mut self, key: &str, value: &Value) -> Result<()> {
        match key {
            _ if value.is_null() => {}
            "cwd" | "exe" => {}
            "args" => self.add_arguments(&items(value))?,
            "env" => self.add_variables(value)?,
            "lib_dirs" => self.add_library_dirs(&items(value))?,
            "backend" => match Backend::from_str(&text(value), true) {
                Ok(backend) => self.request.backend = self.request.backend.or(Some(backend)),
                Err(_) => self.leave_out(&format!("backend {value}"), "the backends are cuda, hip and cpu"),
            },
            "gpu" => self.add_gpus(&items(value)),
            "tokenizer" | "model_name" => self.leave_out(key, FROM_THE_MODEL),
            "host" | "port" | "api_key" => {
                self.leave_out(key, format_args!("give it to `strata serve --{}`", key.replace('_', "-")))
            }
            "sampling" => self.leave_out(key, "each request gives its own, and the model's file the defaults"),
            _ => self.add_setting(key, key, &text(value))?,
        }
        Ok(())
    }

    fn add_arguments(&mut self, arguments: &[String]) -> Result<()> {
        let mut arguments = arguments.iter().map(String::as_str).peekable();
        while let Some(argument) = arguments.next() {
            let mut next = || arguments.next_if(|next| !next.starts_with("--"));
            let (flag, value) =
                argument.split_once('=').map_or_else(|| (argument, next()), |(flag, value)| (flag, Some(value)));
            // A key is a secret.
            let shown = value.filter(|_| !flag.contains("key")).map_or(flag.into(), |value| format!("{flag} {value}"));
            let value = value.unwrap_or("true");
            match flag.trim_start_matches('-').replace('-', "_").as_str() {
                "native" | "model" | "gguf" if self.request.model.is_none() => {
                    self.request.model = Some(files::path_text(&self.path(value)?)?)
                }
                "native" | "model" | "gguf" => {}
                "pack" | "ple_gguf" => self.leave_out(&shown, FROM_THE_MODEL),
                "mtp" => self.add_draft(&shown, value)?,
                "gpu" => self.add_gpus(&Vec::from_iter(value.split(',').map(String::from))),
                "pool_workers" => {
                    // The original's host thread works beside its pool, where ours is one of the threads.
                    let threads = value.parse::<u32>().map(|workers| workers.saturating_add(1).to_string());
                    self.add_setting(&shown, "threads", threads.as_deref().unwrap_or(value))?;
                }
                key => self.add_setting(&shown, key, value)?,
            }
        }
        Ok(())
    }

    /// The original reads a folder that it has unpacked from a GGUF file, which may still lie in or beside it.
    fn add_draft(&mut self, shown: &str, value: &str) -> Result<()> {
        let path = self.path(value)?;
        let beside =
            path.ancestors().take(2).flat_map(files::entries).filter(|file| files::file_name(file).contains("mtp"));
        let mut files =
            [path.clone()].into_iter().chain(beside).filter(|file| file.extension().is_some_and(|end| end == "gguf"));
        // Its own `qwen4exp-mtp` files have other tensor names.
        match files.find(|file| strata_core::Survey::of_gguf(file).is_ok_and(|survey| survey.draft_head)) {
            Some(file) => self.request.mtp = self.request.mtp.take().or(Some(files::path_text(&file)?)),
            None => {
                let draft = catalogue::ENTRIES.iter().find_map(|entry| entry.draft.as_deref()).unwrap_or_default();
                let why = format!("Strata needs the draft head as a GGUF file; `--mtp {draft}` fetches one");
                self.leave_out(shown, why);
            }
        }
        Ok(())
    }

    fn add_gpus(&mut self, cards: &[String]) {
        match cards.iter().map(|index| index.trim().parse::<u8>()).collect() {
            Ok(cards) if self.request.gpus.is_empty() => self.request.gpus = cards,
            Ok(_) => {}
            Err(_) => self.leave_out(&format!("gpu {}", cards.join(",")), "cards are named by their numbers"),
        }
    }

    fn add_library_dirs(&mut self, folders: &[String]) -> Result<()> {
        let mut present = toml_edit::Array::new();
        for folder in folders {
            match self.path(folder)? {
                path if path.is_dir() => present.push(files::path_text(&path)?),
                _ => self.leave_out(&format!("lib_dirs {folder}"), "there is no such folder"),
            }
        }
        self.request.settings.extend((!present.is_empty()).then(|| Entry::new("library_dirs", present, REASON)));
        Ok(())
    }

    fn add_variables(&mut self, table: &Value) -> Result<()> {
        for (name, value) in table.as_object().into_iter().flatten().map(|(name, value)| (name, text(value))) {
            let is_valid = !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0');
            match name.strip_prefix("STRATA_") {
                Some(key) => self.add_setting(name, &key.to_lowercase(), &value)?,
                None if is_valid => self.request.settings.push(Entry::new(&format!("env.{name}"), value, REASON)),
                None => self.leave_out(name, "it is no variable"),
            }
        }
        Ok(())
    }

    fn add_setting(&mut self, shown: &str, key: &str, value: &str) -> Result<()> {
        let path = PATH_KEYS.contains(&key).then(|| self.path(value)).transpose()?;
        let value = path.as_deref().map_or(Ok(value.into()), files::path_text)?;
        match checked_setting(key, &value, REASON) {
            _ if path.is_some_and(|path| !path.exists()) => {
                self.leave_out(shown, format_args!("{value} does not exist"))
            }
            Ok(entry) => self.request.settings.push(entry),
            Err(error) if error.to_string().starts_with("unknown setting") => {
                self.leave_out(shown, "Strata has no such setting")
            }
            Err(error) => self.leave_out(shown, error),
        }
        Ok(())
    }
}

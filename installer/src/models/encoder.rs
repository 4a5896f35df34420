//! A model's vision encoder, which lies beside it or is converted with it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::convert_encoder;

use super::source::{PREPROCESSOR, Source};
use super::{Origin, integrity, name};
use crate::files;
use crate::progress::{Audience, Progress};

/// Where the encoder of a converted model is kept.
pub fn of_conversion(model: &Path) -> PathBuf {
    model.with_extension("mmproj.gguf")
}

/// The encoder among `files`. Of several it takes one in 16 bits, which is how it is run.
pub fn choose(files: &[String]) -> Option<&String> {
    let encoders = files.iter().filter(|file| file.contains("mmproj") && file.ends_with(".gguf"));
    encoders.min_by_key(|file| {
        let name = file.to_lowercase();
        (!name.contains("f16"), name.contains("bf16"), name)
    })
}

impl Origin {
    /// The encoder that is published or was converted with a GGUF model.
    pub(super) fn encoder(&self) -> Result<Option<Source>> {
        Ok(match self {
            Self::Gguf(Source::Hub(repository, _)) => {
                // Some mirrors serve files but no lists.
                let names = repository.list().unwrap_or_default();
                let file = choose(&names).map(|name| repository.find(name)).transpose()?.flatten();
                file.map(|file| Source::Hub(repository.clone(), vec![file]))
            }
            Self::Gguf(Source::Local(model)) => beside(model).map(Source::Local),
            Self::Converted { .. } => None,
        })
    }
}

/// In a folder of several models, nothing says which one an encoder is for.
fn beside(model: &Path) -> Option<PathBuf> {
    Some(of_conversion(model)).filter(|path| path.exists()).or_else(|| {
        let names = Vec::from_iter(files::entries(model.parent()?).iter().map(|entry| files::file_name(entry)));
        name::choose("", &names, None).ok()?;
        Some(model.with_file_name(choose(&names)?))
    })
}

/// Converts the encoder of a checkpoint that has become `model`, unless it does not say how images are prepared.
pub fn convert(checkpoint: &Source, model: &Path, audience: Audience) -> Result<Option<PathBuf>> {
    let (folder, output) = (checkpoint.fetch()?.with_file_name(""), of_conversion(model));
    if !folder.join(PREPROCESSOR).exists() {
        eprintln!("warning: the checkpoint has no {PREPROCESSOR}, so the model will not see images");
        return Ok(None);
    }
    let mut progress = Progress::new(audience, "Converting", files::file_name(&output));
    let report = |done, total| progress.bytes(done, total);
    files::publish_file(&output, |scratch| Ok(convert_encoder(&folder, scratch, report)?))?;
    integrity::remember(&output)?;
    Ok(Some(output))
}

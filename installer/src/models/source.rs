//! Where a model's files are: here or on the hub, as GGUF or as a safetensors checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use strata_core::files::check_output;
use strata_core::{Precision, Survey, check_checkpoint, checkpoint_files, convert};

use super::hub::{HubFile, Repository};
use crate::error::refusal;
use crate::files::{self, Growth};
use crate::os;
use crate::progress::{Audience, Progress};

pub const CONFIG: &str = "config.json";
/// The files that come first in a checkpoint, and decide whether it can be converted.
const TEXTS: [&str; 3] = [CONFIG, "tokenizer.json", "tokenizer_config.json"];
const INDEX: &str = "model.safetensors.index.json";
const TEMPLATE: &str = "chat_template.jinja";
pub const PREPROCESSOR: &str = "preprocessor_config.json";
/// How much of a remote file is read for its header: first enough for any published model, then the format's limit.
const HEADER_TRIES: [u64; 2] = [16 << 20, 256 << 20];

/// The first file is a GGUF model's first shard, or a checkpoint's [`CONFIG`].
pub enum Source {
    /// The first file, beside which the others lie.
    Local(PathBuf),
    Hub(Repository, Vec<HubFile>),
}

/// Whether conversion may read a file of this name.
pub fn is_of_checkpoint(file: &str) -> bool {
    TEXTS.contains(&file)
        || [INDEX, TEMPLATE, PREPROCESSOR].contains(&file)
        || file.ends_with(".safetensors") && !file.contains('/')
}

impl Source {
    /// The files that conversion reads, or `None` if the repository holds no safetensors checkpoint.
    pub fn checkpoint_in(repository: &Repository) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let weights = if let Some(weights) = repository.find("model.safetensors")? {
            vec![weights]
        } else if let Some(index) = repository.find(INDEX)? {
            let shards = serde_json::from_slice::<Index>(&repository.beginning(&index, u64::MAX)?);
            let shards = shards.map_err(|cause| refusal!("{}/{INDEX}: {cause}", repository.name))?.weight_map;
            let shards = BTreeSet::from_iter(shards.into_values());
            shards.iter().map(|shard| repository.require(shard)).chain([Ok(index)]).collect::<Result<_>>()?
        } else {
            return Ok(None);
        };
        let texts = TEXTS.map(|name| repository.require(name));
        let mut found = texts.into_iter().collect::<Result<Vec<_>>>()?;
        found.extend(repository.find(TEMPLATE)?.into_iter().chain(repository.find(PREPROCESSOR)?).chain(weights));
        Ok(Some(Self::Hub(repository.clone(), found)))
    }

    pub fn download_bytes(&self) -> u64 {
        let Self::Hub(_, files) = self else { return 0 };
        files.iter().map(HubFile::missing_bytes).fold(0, u64::saturating_add)
    }

    /// What fetching it writes.
    pub fn growth(&self) -> Vec<Growth> {
        let Self::Hub(_, files) = self else { return Vec::new() };
        files.iter().map(HubFile::growth).collect()
    }

    /// Brings all the files here, and returns the first.
    pub fn fetch(&self) -> Result<PathBuf> {
        match self {
            Self::Local(path) => Ok(path.clone()),
            Self::Hub(hub, files) => hub.fetch(files),
        }
    }

    /// A file with a GGUF model's headers. For one on the hub it is a sparse stand-in, with zeros for the weights.
    pub fn headers(&self, scratch: &Path) -> Result<PathBuf> {
        let Self::Hub(repository, shards) = self else { return self.fetch() };
        let stand_in = |shard: &HubFile| scratch.join(&repository.name).join(&shard.name);
        for bytes in HEADER_TRIES {
            for shard in shards {
                files::create_parent(&stand_in(shard))?;
                let mut file = fs_err::File::create(stand_in(shard))?;
                os::make_sparse(&file);
                file.set_len(shard.remote.bytes)?;
                file.write_all(&repository.beginning(shard, bytes)?)?;
            }
            // A header that is cut off goes on in zeros, which read as an error or as tensors with no size.
            if Survey::of_gguf(&stand_in(&shards[0])).is_ok_and(|survey| survey.dense_bytes > 0) {
                break;
            }
        }
        Ok(stand_in(&shards[0]))
    }

    /// Judges a checkpoint by its config alone.
    pub fn survey(&self, precision: Precision) -> Result<Survey> {
        let (name, config) = match self {
            Self::Local(path) => (path.display().to_string(), fs_err::read(path)?),
            Self::Hub(hub, files) => (format!("{}/{CONFIG}", hub.name), hub.beginning(&files[0], u64::MAX)?),
        };
        Survey::of_checkpoint(&String::from_utf8_lossy(&config), precision).map_err(|cause| refusal!("{name}: {cause}"))
    }

    /// Converts a checkpoint to GGUF.
    pub fn convert(&self, output: &Path, precision: Precision, audience: Audience) -> Result<()> {
        let converted = converted_file(output, &self.survey(precision)?);
        files::require_room(&Vec::from_iter(self.growth().into_iter().chain([converted])))?;
        if let Self::Hub(hub, files) = self {
            check_checkpoint(&hub.fetch_ahead(&files[..TEXTS.len()])?.with_file_name(""))?;
        }
        let mut folder = self.fetch()?;
        folder.pop();
        check_output(output, &checkpoint_files(&folder)?)?;
        let mut progress = Progress::new(audience, "Converting", files::file_name(output));
        let report = |done, total| progress.bytes(done, total);
        files::publish_file(output, |scratch| Ok(convert(&folder, scratch, precision, report)?))
    }
}

/// What a conversion writes.
pub fn converted_file(output: &Path, survey: &Survey) -> Growth {
    let size = survey.dense_bytes + survey.expert_bytes;
    Growth { path: output.to_owned(), size, missing: size }
}

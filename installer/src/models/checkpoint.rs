//! Safetensors checkpoints: fetching one from the hub, and converting it to GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use serde::Deserialize;
use strata_core::Precision;

use super::hub::{HubFile, Repository};
use crate::error::refusal;
use crate::files;
use crate::progress::{Audience, Progress};

const INDEX: &str = "model.safetensors.index.json";

/// How finely a converted model stores its weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum WeightType {
    /// 16-bit floats
    F16,
    /// 8.5 bits a weight, nearly lossless
    #[value(name = "q8_0")]
    Q8_0,
    /// About 5 bits a weight: Q4_K, with Q6_K where it matters most
    #[value(name = "q4_k", alias = "q4_k_m")]
    Q4K,
}

impl WeightType {
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::Q4K => "q4_k",
        }
    }

    fn precision(self) -> Precision {
        match self {
            Self::F16 => Precision::F16,
            Self::Q8_0 => Precision::Q8_0,
            Self::Q4K => Precision::Q4K,
        }
    }

    /// Roughly what a checkpoint of 16-bit weights shrinks to.
    pub fn converted_bytes(self, checkpoint_bytes: u64) -> u64 {
        let sixteenths = match self {
            Self::F16 => 16.0,
            Self::Q8_0 => 8.5,
            Self::Q4K => 5.2,
        };
        (checkpoint_bytes as f64 * sixteenths / 16.0) as u64
    }
}

/// The files that conversion reads, or `None` if the repository holds no safetensors checkpoint.
pub fn hub_files(repository: &Repository) -> Result<Option<Vec<HubFile>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let mut found = Vec::new();
    if let Some(weights) = repository.find("model.safetensors")? {
        found.push(weights);
    } else if let Some(index) = repository.find(INDEX)? {
        let shards = serde_json::from_slice::<Index>(&repository.read(&index)?);
        let shards = shards.map_err(|cause| refusal!("{}/{INDEX}: {cause}", repository.name))?.weight_map;
        for shard in shards.into_values().collect::<BTreeSet<_>>() {
            found.push(repository.require(&shard)?);
        }
        found.push(index);
    } else {
        return Ok(None);
    }
    let config = repository.require("config.json")?;
    let verdict = strata_core::check_convertible(&String::from_utf8_lossy(&repository.read(&config)?));
    verdict.map_err(|cause| refusal!("{}/config.json: {cause}", repository.name))?;
    found.extend([config, repository.require("tokenizer.json")?, repository.require("tokenizer_config.json")?]);
    found.extend(repository.find("chat_template.jinja")?);
    Ok(Some(found))
}

/// Brings the files into the hub cache and returns their folder.
pub fn fetch(repository: &Repository, hub_files: &[HubFile]) -> Result<PathBuf> {
    hub_files.iter().try_fold(PathBuf::new(), |_, file| repository.cache(file))
}

pub fn convert(folder: &Path, output: &Path, weights: WeightType, audience: Audience) -> Result<()> {
    let mut progress = Progress::new(audience, "Converting", files::file_name(output));
    files::publish(output, |scratch| {
        Ok(strata_core::convert(folder, scratch, weights.precision(), |done, total| progress.bytes(done, total))?)
    })
}

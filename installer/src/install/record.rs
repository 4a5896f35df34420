//! The record that lets a rerun, `doctor` and `uninstall` know the files of an install.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Result, ensure};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::error::refusal;
use crate::files;
use crate::tree::{Tree, identity};

pub const RECORD: &str = "lib/strata/installed.json";
const VERSION: u32 = 1;

/// What setup has put into a prefix.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Whether the last setup ran to its end.
    pub complete: bool,
    /// Each file's [`identity`].
    pub files: BTreeMap<String, String>,
    /// Files that the engine writes.
    pub learned: BTreeSet<String>,
    /// The folders that setup made; the empty name is the prefix itself.
    pub folders: BTreeSet<String>,
}

impl Record {
    pub fn read(prefix: &Path) -> Result<Option<Self>> {
        let path = files::join(prefix, RECORD);
        if !path.exists() {
            return Ok(None);
        }
        let damaged = |why: String| refusal!("{}: {why}\nhint: delete it and run strata-setup again", path.display());
        let record: Self = serde_json::from_slice(&fs::read(&path)?).map_err(|cause| damaged(cause.to_string()))?;
        let version = record.version;
        if version != VERSION {
            return Err(damaged(format!("version {version} is from a newer Strata; this one reads {VERSION}")));
        }
        for name in record.files.keys().chain(&record.learned).chain(&record.folders) {
            let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(is_inside, damaged(format!("{name} lies outside the prefix")));
        }
        Ok(Some(record))
    }

    pub fn write(&mut self, prefix: &Path) -> Result<()> {
        self.version = VERSION;
        files::put(&prefix.join(RECORD), serde_json::to_string_pretty(self)?.as_bytes())
    }

    /// Notes which of the folders above `name` do not exist yet.
    pub fn claim_folders(&mut self, prefix: &Path, name: &str) {
        let missing = Path::new(name).ancestors().skip(1).filter(|folder| !prefix.join(folder).exists());
        self.folders.extend(missing.map(|folder| folder.to_string_lossy().into_owned()));
    }

    /// Makes `prefix` hold `tree`, and removes what an earlier version installed and this one lacks.
    pub fn install(&mut self, tree: &Tree, prefix: &Path) -> Result<()> {
        let earlier = self.files.clone();
        self.claim_folders(prefix, RECORD);
        for (name, source) in tree.iter() {
            self.claim_folders(prefix, name);
            // A prefix that is its own source cannot vouch for itself.
            if *source != prefix.join(name) || !earlier.contains_key(name) {
                let found = identity(source).ok_or_else(|| refusal!("{} cannot be read", source.display()))?;
                self.files.insert(name.clone(), found);
            }
        }
        // The record goes first, so that nothing is ever there without it.
        self.complete &= self.files == earlier;
        self.write(prefix)?;
        self.complete &= !tree.copy_to(prefix)?;
        for name in earlier.keys().filter(|name| !tree.contains_key(*name)) {
            files::remove(&prefix.join(name))?;
            self.files.remove(name);
        }
        // One that still runs is left for the next time.
        tree.keys()
            .flat_map(|name| strata_core::files::replaced(&prefix.join(name)))
            .for_each(|old| _ = files::remove(&old));
        self.write(prefix)
    }
}

//! The files of an install, and the record that lets a rerun, `doctor` and `uninstall` know them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::error::refusal;
use crate::files;

pub const KERNELS: &str = "lib/strata/kernels";
pub const RECORD: &str = "lib/strata/installed.json";
const RECORD_VERSION: u32 = 1;

/// Each file's place below a prefix, and where it lies now.
#[derive(Default)]
pub struct Tree(BTreeMap<String, PathBuf>);

/// A file's hash, or a link's target. `None` if there is no such file.
pub fn identity(path: &Path) -> Option<String> {
    fs::read_link(path).map(|target| format!("-> {}", target.display())).ok().or_else(|| files::sha256(path).ok())
}

impl Tree {
    pub fn add(&mut self, name: &str, source: PathBuf) {
        self.0.insert(name.into(), source);
    }

    pub fn add_folder(&mut self, name: &str, folder: &Path) {
        for file in files::walk(folder) {
            self.add(&Path::new(name).join(&file).to_string_lossy(), folder.join(file));
        }
    }

    /// Adds folders of modules, each named for its architecture.
    pub fn add_kernels(&mut self, folders: &[PathBuf]) {
        folders.iter().for_each(|folder| self.add_folder(&format!("{KERNELS}/{}", files::file_name(folder)), folder));
    }

    pub fn source(&self, name: &str) -> Option<&PathBuf> {
        self.0.get(name)
    }

    pub fn files(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        self.0.iter()
    }

    /// Copies the files that differ and says whether any did. All are written before the first is renamed into
    /// place, so a full disk leaves the old ones as they were.
    pub fn copy_to(&self, root: &Path) -> Result<bool> {
        let mode = |name: &str| if name.starts_with("bin/") || name.contains(".so") { 0o755 } else { 0o644 };
        let is_in_place = |name: &str, source: &Path| {
            let runs = root
                .join(name)
                .metadata()
                .is_ok_and(|file| file.permissions().mode() & mode(name) & 0o100 == mode(name) & 0o100);
            runs && identity(&root.join(name)) == identity(source)
        };
        let mut changed: Vec<_> = self.files().filter(|(name, source)| !is_in_place(name, source)).collect();
        // A stamp vouches for the modules beside it, so it goes in after them.
        changed.sort_by_key(|(name, _)| name.ends_with("stamp.json"));
        let scratch = |name: &str| files::with_suffix(&root.join(name), files::SCRATCH);
        let stage = |name: &str, source: &Path| {
            files::create_parent(&scratch(name))?;
            files::remove(&scratch(name))?;
            if let Ok(target) = fs::read_link(source) {
                return Ok(fs::os::unix::fs::symlink(target, scratch(name))?);
            }
            fs::copy(source, scratch(name))?;
            fs::set_permissions(scratch(name), Permissions::from_mode(mode(name)))?;
            anyhow::Ok(fs::File::open(scratch(name))?.sync_all()?)
        };
        let outcome = (changed.iter().try_for_each(|(name, source)| stage(name, source)))
            .and_then(|()| Ok(changed.iter().try_for_each(|(name, _)| fs::rename(scratch(name), root.join(name)))?));
        self.0.keys().try_for_each(|name| files::remove(&scratch(name))).ok();
        outcome.map(|()| !changed.is_empty())
    }
}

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
        let path = prefix.join(RECORD);
        if !path.exists() {
            return Ok(None);
        }
        let damaged =
            |cause: String| refusal!("{}: {cause}\nhint: delete it and run strata-setup again", path.display());
        let record: Self = serde_json::from_slice(&fs::read(&path)?).map_err(|cause| damaged(cause.to_string()))?;
        if record.version != RECORD_VERSION {
            return Err(damaged(format!("version {} is from a newer Strata", record.version)));
        }
        let is_inside =
            |name: &&String| Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)));
        let outside = record.files.keys().chain(&record.learned).chain(&record.folders).find(|name| !is_inside(name));
        match outside {
            Some(name) => Err(damaged(format!("{name} lies outside the prefix"))),
            None => Ok(Some(record)),
        }
    }

    pub fn write(&mut self, prefix: &Path) -> Result<()> {
        self.version = RECORD_VERSION;
        files::put(&prefix.join(RECORD), serde_json::to_string_pretty(self)?.as_bytes(), 0o644)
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
        for (name, source) in tree.files() {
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
        for name in earlier.keys().filter(|name| tree.source(name).is_none()) {
            files::remove(&prefix.join(name))?;
            self.files.remove(name);
        }
        self.write(prefix)
    }
}

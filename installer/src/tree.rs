//! The files of an install, gathered from wherever they were built, and copied as one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use derive_more::{Deref, DerefMut};
use fs_err as fs;
use strata_core::Stamp;
use strata_core::files::scratch_path;

use crate::{files, os};

pub const KERNELS: &str = "lib/strata/kernels";

/// Each file's place below a prefix, and where it lies now.
#[derive(Default, Deref, DerefMut)]
pub struct Tree(BTreeMap<String, PathBuf>);

/// A file's hash, or a link's target. `None` if there is no such file.
pub fn identity(path: &Path) -> Option<String> {
    fs::read_link(path).map(|target| format!("-> {}", target.display())).ok().or_else(|| files::sha256(path).ok())
}

/// The mode of the file of this name.
pub fn mode(name: &str) -> u32 {
    if name.starts_with("bin/") || name.contains(".so") { 0o755 } else { 0o644 }
}

impl Tree {
    pub fn add_folder(&mut self, name: &str, folder: &Path) {
        for file in files::walk(folder) {
            self.insert(files::slashed(&Path::new(name).join(&file)), folder.join(file));
        }
    }

    /// Adds folders of modules, each named for its architecture.
    pub fn add_kernels(&mut self, folders: &[PathBuf]) {
        folders.iter().for_each(|folder| self.add_folder(&format!("{KERNELS}/{}", files::file_name(folder)), folder));
    }

    /// Copies the files that differ and says whether any did. All are written before the first is renamed into
    /// place, so a full disk leaves the old ones as they were.
    pub fn copy_to(&self, root: &Path) -> Result<bool> {
        let place = |name: &str| files::join(root, name);
        let is_in_place = |name: &str, source: &Path| {
            let runs = place(name).metadata().is_ok_and(|file| os::has_mode(&file, mode(name) & 0o100));
            runs && (place(name) == source || identity(&place(name)) == identity(source))
        };
        let mut changed: Vec<_> = self.iter().filter(|(name, source)| !is_in_place(name, source)).collect();
        // A stamp vouches for the modules beside it, so it goes in after them.
        changed.sort_by_key(|(name, _)| name.ends_with(Stamp::FILE));
        let scratch = |name: &str| scratch_path(&place(name));
        let stage = |name: &str, source: &Path| {
            files::create_parent(&scratch(name))?;
            files::remove(&scratch(name))?;
            if let Ok(target) = fs::read_link(source) {
                return Ok(os::symlink(target, scratch(name))?);
            }
            files::copy(source, &scratch(name))?;
            anyhow::Ok(os::set_mode(&scratch(name), mode(name))?)
        };
        let outcome = (changed.iter().try_for_each(|(name, source)| stage(name, source)))
            .and_then(|()| changed.iter().try_for_each(|(name, _)| files::rename(&scratch(name), &place(name))));
        self.keys().try_for_each(|name| files::remove(&scratch(name))).ok();
        outcome.map(|()| !changed.is_empty())
    }
}

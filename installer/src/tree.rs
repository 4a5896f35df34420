//! The files of an install, gathered from wherever they were built, and copied as one.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use derive_more::{Deref, DerefMut};
use fs_err as fs;
use strata_core::Stamp;
use strata_core::files::scratch_path;

use crate::files;

pub const KERNELS: &str = "lib/strata/kernels";

/// Each file's place below a prefix, and where it lies now.
#[derive(Default, Deref, DerefMut)]
pub struct Tree(BTreeMap<String, PathBuf>);

/// A file's hash, or a link's target. `None` if there is no such file.
pub fn identity(path: &Path) -> Option<String> {
    fs::read_link(path).map(|target| format!("-> {}", target.display())).ok().or_else(|| files::sha256(path).ok())
}

impl Tree {
    pub fn add_folder(&mut self, name: &str, folder: &Path) {
        for file in files::walk(folder) {
            self.insert(Path::new(name).join(&file).display().to_string(), folder.join(file));
        }
    }

    /// Adds folders of modules, each named for its architecture.
    pub fn add_kernels(&mut self, folders: &[PathBuf]) {
        folders.iter().for_each(|folder| self.add_folder(&format!("{KERNELS}/{}", files::file_name(folder)), folder));
    }

    /// Copies the files that differ and says whether any did. All are written before the first is renamed into
    /// place, so a full disk leaves the old ones as they were.
    pub fn copy_to(&self, root: &Path) -> Result<bool> {
        let mode = |name: &str| if name.starts_with("bin/") || name.contains(".so") { 0o755 } else { 0o644 };
        let is_in_place = |name: &str, source: &Path| {
            let executable = mode(name) & 0o100;
            let runs =
                root.join(name).metadata().is_ok_and(|file| file.permissions().mode() & executable == executable);
            runs && identity(&root.join(name)) == identity(source)
        };
        let mut changed: Vec<_> = self.iter().filter(|(name, source)| !is_in_place(name, source)).collect();
        // A stamp vouches for the modules beside it, so it goes in after them.
        changed.sort_by_key(|(name, _)| name.ends_with(Stamp::FILE));
        let scratch = |name: &str| scratch_path(&root.join(name));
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
        self.keys().try_for_each(|name| files::remove(&scratch(name))).ok();
        outcome.map(|()| !changed.is_empty())
    }
}

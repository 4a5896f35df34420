//! The list of this user's installs, so that one does not purge what another needs from the cache that they share.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;
use serde::{Deserialize, Serialize};

use super::record::RECORD;
use crate::run_config::RunConfig;
use crate::{files, os};

pub const FOLDER: &str = "installs";
/// The settings that can name something in the cache.
const PATH_KEYS: [&str; 5] = ["model", "mtp", "mmproj", "library_dirs", "kernel_dir"];

#[derive(Serialize, Deserialize)]
pub struct Install {
    pub prefix: PathBuf,
    /// The prefix's, by which it is known after a move.
    inode: u64,
    /// The files and folders that its config names.
    pub uses: Vec<PathBuf>,
}

impl Install {
    fn at(prefix: &Path) -> Result<Self> {
        let (_, inode) = os::disk_and_inode(prefix)?;
        Ok(Self { prefix: files::real_path(prefix), inode, uses: Vec::new() })
    }

    fn read(prefix: &Path) -> Result<Self> {
        let config = RunConfig::open(prefix)?;
        Ok(Self { uses: PATH_KEYS.iter().flat_map(|key| config.paths(key)).collect(), ..Self::at(prefix)? })
    }

    /// Whether it is still where it was listed. Otherwise it was moved or deleted, or its disk is away.
    pub fn is_present(&self) -> bool {
        self.prefix.join(RECORD).exists()
    }

    /// Whether `other` is this install, as it is or as it was listed before a move.
    fn is(&self, other: &Self) -> bool {
        self.prefix == other.prefix || self.inode == other.inode && !other.is_present()
    }
}

/// Each entry of the list, with its file.
fn listed() -> Result<Vec<(PathBuf, Install)>> {
    let read = |file: PathBuf| serde_json::from_slice(&fs::read(&file).ok()?).ok().map(|install| (file, install));
    Ok(files::entries(&files::cache()?.join(FOLDER)).into_iter().filter_map(read).collect())
}

pub fn add(prefix: &Path) -> Result<()> {
    let own = Install::read(prefix)?;
    let file = files::cache()?.join(FOLDER).join(files::cache_key([own.prefix.as_os_str().as_encoded_bytes()]));
    files::put(&file, &serde_json::to_vec(&own)?)?;
    unlist(&own, &file)
}

pub fn remove(prefix: &Path) -> Result<()> {
    unlist(&Install::at(prefix)?, Path::new(""))?;
    // Each goes only if it is empty.
    [files::cache()?.join(FOLDER), files::cache()?].iter().for_each(|folder| _ = fs::remove_dir(folder));
    Ok(())
}

fn unlist(own: &Install, kept: &Path) -> Result<()> {
    listed()?.iter().filter(|(file, other)| file != kept && own.is(other)).try_for_each(|(file, _)| files::remove(file))
}

/// Every install but the one in `prefix`.
pub fn others(prefix: &Path) -> Result<Vec<Install>> {
    let own = Install::at(prefix)?;
    Ok(all(prefix)?.into_iter().filter(|other| !own.is(other)).collect())
}

/// Every install, with the one in `prefix` if there is one.
pub fn all(prefix: &Path) -> Result<Vec<Install>> {
    let present = |prefix: &Path| Install::read(prefix).ok().filter(Install::is_present);
    // A config may have been edited since setup last ran.
    let listed = listed()?.into_iter().map(|(_, other)| present(&other.prefix).unwrap_or(other));
    // A cleared cache has no list, but the usual places are known without one.
    let usual = [super::usual_prefix()?, super::default_prefix()?, prefix.into()].map(|prefix| present(&prefix));
    Ok(listed.chain(usual.into_iter().flatten()).collect())
}

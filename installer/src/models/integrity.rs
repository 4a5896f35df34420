//! Finds damage in a cached model, by the hash that the file had when it was whole.
//!
//! The hub cache names a file's blob by its published hash. For any other file, setup keeps a hash of its own.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fs_err as fs;

use super::name;
use crate::files;
use crate::network::Digest;

/// The hash that a file should have, and the link or note that was made along with the file to say so.
fn known_hash(path: &Path) -> Option<(Digest, PathBuf)> {
    let blob = fs::read_link(path).ok().filter(|blob| blob.parent().is_some_and(|up| up.ends_with("blobs")));
    if let Some(digest) = blob.and_then(|blob| Digest::parse(&files::file_name(&blob))) {
        return Some((digest, path.to_owned()));
    }
    let note = note_of(path).ok()?;
    Some((Digest::parse(&files::read_text(&note).ok()?)?, note))
}

/// Where setup keeps its own hash of a file.
pub fn note_of(path: &Path) -> Result<PathBuf> {
    Ok(files::cache()?.join("hashes").join(files::cache_key([path.as_os_str().as_encoded_bytes()])))
}

/// Notes the hash of a whole file for which none is published.
pub fn remember(path: &Path) -> Result<()> {
    remember_as(path, &files::sha256(path)?)
}

/// Notes the hash of a whole file that is no link to a blob.
pub fn remember_as(path: &Path, hash: &str) -> Result<()> {
    let note = note_of(path)?;
    // Its time must follow the file's, even if the hash is the same.
    files::remove(&note)?;
    files::put(&note, hash.as_bytes())
}

/// Reads all of a file, and compares it with `published` or else with the hash that it is known by, if any.
pub fn is_damaged(path: &Path, published: Option<&Digest>) -> Result<bool> {
    let Some(digest) = published.cloned().or_else(|| Some(known_hash(path)?.0)) else { return Ok(false) };
    let total = fs::metadata(path)?.len();
    let mut hasher = digest.hasher(total);
    files::drain_showing(fs::File::open(path)?, total, &files::file_name(path), |bytes| hasher.update(bytes))?;
    Ok(hex::encode(hasher.finalize()) != digest.hex)
}

/// Which files of an installed model to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    All,
    /// Those that were written to after they were cached.
    Modified,
}

/// The first of a model's shards that is damaged.
pub fn find_damage(model: &Path, scope: Scope) -> Result<Option<PathBuf>> {
    for shard in name::shards(&files::file_name(model)).iter().map(|shard| model.with_file_name(shard)) {
        let Some((digest, source)) = known_hash(&shard).filter(|_| shard.exists()) else { continue };
        let is_modified = fs::metadata(&shard)?.modified()? > fs::symlink_metadata(source)?.modified()?;
        if (scope == Scope::All || is_modified) && is_damaged(&shard, Some(&digest))? {
            return Ok(Some(shard));
        }
    }
    Ok(None)
}

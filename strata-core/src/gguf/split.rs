//! Finds the other shards of a split model, and checks that they belong together.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::header::Header;
use crate::Result;
use crate::error::{ensure, error};
use crate::os::link_chain;

pub(super) const INDEX_KEY: &str = "split.no";
pub(super) const COUNT_KEY: &str = "split.count";
pub(super) const TENSORS_KEY: &str = "split.tensors.count";

const MAX_SHARDS: usize = 512;

pub(super) fn suffix(index: usize, count: usize) -> String {
    format!("-{:05}-of-{count:05}.gguf", index + 1)
}

/// `stem` is a shard's path up to its numbers.
pub(super) fn shard_path(stem: &OsStr, index: usize, count: usize) -> PathBuf {
    let mut path = stem.to_owned();
    path.push(suffix(index, count));
    path.into()
}

/// Where a file says that it stands in its model.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    index: usize,
    count: usize,
    tensors: Option<usize>,
}

impl Place {
    fn of(header: &Header) -> Result<Self> {
        let (index, count) = (header.get(INDEX_KEY)?.unwrap_or(0), header.get(COUNT_KEY)?.unwrap_or(1));
        Ok(Self { index, count, tensors: header.get(TENSORS_KEY)? })
    }
}

/// The header of each shard in order, given any one of them.
pub(super) fn gather(given: Header) -> Result<Vec<Header>> {
    let place @ Place { index, count, .. } = Place::of(&given)?;
    if count <= 1 {
        return Ok(vec![given]);
    }
    let given_path = given.snapshot.shard.path.clone();
    let name = given_path.display();
    ensure!(count <= MAX_SHARDS, File, "{name}: the model has {count} shards, more than the limit of {MAX_SHARDS}");
    ensure!(index < count, File, "{name}: {INDEX_KEY} is {index}, yet the model has only {count} shards");
    let stem = find_stem(&given_path, place)?;

    let mut headers = Vec::new();
    for index in (0..count).filter(|&other| other != index) {
        let path = shard_path(stem.as_os_str(), index, count);
        let other = path.display();
        let number = index + 1;
        ensure!(path.exists(), File, "{other}: shard {number} of {count} is missing; download it into that folder");
        let mut header = Header::read(&path)?;
        ensure!(
            Place::of(&header)? == Place { index, ..place },
            File,
            "{other}: this is not shard {number} of the model that {name} belongs to; download its shards again"
        );
        if index > 0 {
            // Only the first shard's keys count, and the limits on a header would not bound them all.
            header.keys = HashMap::new();
        }
        headers.push(header);
    }
    headers.insert(index, given);

    let found = headers.iter().map(|header| header.tensors.len()).sum();
    let declared = place.tensors.unwrap_or(found);
    ensure!(
        found == declared,
        File,
        "{name}: the shards hold {found} tensors instead of {declared}, so one is from another model; download them again"
    );
    Ok(headers)
}

/// A shard may be reached through links, and its siblings may lie beside any link on the way.
fn find_stem(path: &Path, Place { index, count, .. }: Place) -> Result<PathBuf> {
    let suffix = suffix(index, count);
    let stem_of = |path: PathBuf| {
        let stem = path.as_os_str().as_encoded_bytes().strip_suffix(suffix.as_bytes())?;
        // SAFETY: the cut is just before ASCII text.
        Some(PathBuf::from(unsafe { OsStr::from_encoded_bytes_unchecked(stem) }))
    };
    let stems = Vec::from_iter(link_chain(path).filter_map(stem_of));
    let has_sibling = |stem: &&PathBuf| shard_path(stem.as_os_str(), (index + 1) % count, count).exists();
    stems.iter().find(has_sibling).or(stems.first()).cloned().ok_or_else(|| {
        let path = path.display();
        let number = index + 1;
        error!(File, "{path}: this is shard {number} of {count}; to find the others, its name must end in {suffix}")
    })
}

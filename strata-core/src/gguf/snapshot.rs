//! Notices that an open file has been written to. One that is renamed, replaced or deleted keeps its contents.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Fingerprint, Shard};
use crate::Result;
use crate::error::{ensure, error};
use crate::os::{At, change_time, open_model};

const SAMPLES: u64 = 32;
const SAMPLE_BYTES: usize = 256;

/// What a file was like when it was opened.
#[derive(Debug)]
pub struct Snapshot {
    pub shard: Arc<Shard>,
    pub length: u64,
    modified: SystemTime,
    /// The inode's change time when the samples last matched.
    status_changed: AtomicI64,
    samples: u64,
    is_stale: AtomicBool,
}

impl Snapshot {
    pub fn open(path: &Path) -> io::Result<Self> {
        let shard = Arc::new(Shard { path: path.to_owned(), file: open_model(path)? });
        let metadata = shard.file.metadata()?;
        Ok(Self {
            length: metadata.len(),
            modified: metadata.modified()?,
            status_changed: change_time(&metadata).into(),
            samples: hash_samples(&shard, metadata.len())?,
            is_stale: false.into(),
            shard,
        })
    }

    /// Vouches for every read so far, as Linux moves a file's times before its bytes, and Windows lets nobody write.
    pub fn check(&self) -> Result<()> {
        let path = self.shard.path.display();
        let matches = self.matches().map_err(|cause| error!(File, "{path}: {cause}"))?;
        let is_stale = self.is_stale.fetch_or(!matches, Ordering::Relaxed) || !matches;
        ensure!(!is_stale, File, "{path}: the file was changed while it was in use; start again once it is whole");
        Ok(())
    }

    pub(super) fn fingerprint(&self, hasher: &mut Fingerprint) {
        // Windows keeps no finer time.
        let modified = self.modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() / 100;
        [self.length, modified as u64, self.samples].into_iter().for_each(|number| hasher.add(number.to_le_bytes()));
    }

    fn matches(&self) -> io::Result<bool> {
        let now = self.shard.file.metadata()?;
        if now.len() != self.length || now.modified()? != self.modified {
            return Ok(false);
        }
        // A rename or a chmod moves only this time, but so does a copy that sets the other one back.
        if change_time(&now) != self.status_changed.load(Ordering::Relaxed) {
            if hash_samples(&self.shard, self.length)? != self.samples {
                return Ok(false);
            }
            self.status_changed.store(change_time(&now), Ordering::Relaxed);
        }
        Ok(true)
    }
}

fn hash_samples(shard: &Shard, length: u64) -> io::Result<u64> {
    let mut hasher = Fingerprint::default();
    let mut bytes = [0; SAMPLE_BYTES];
    for sample in 0..SAMPLES {
        let count = At(&shard.file, length / SAMPLES * sample).read(&mut bytes)?;
        hasher.add(&bytes[..count]);
    }
    Ok(hasher.finish())
}

//! Downloads that resume, and are hashed on the way.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use fs_err as fs;
use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest as _, Sha256};

use super::retry::{self, Outage, Retries};
use super::{Network, header, successful};
use crate::files;
use crate::progress::Progress;

/// The hub's storage serves a larger file only in ranges.
const LARGEST_RESPONSE: u64 = 50_000_000_000;
const RANGE_OF_LARGER: u64 = 8 << 30;
/// What servers answer that do not know ranges, and do not just ignore them.
const RANGE_REFUSED: [u16; 3] = [400, 416, 501];

/// What a file must hash to: its SHA-256, or for a small one on the hub Git's shorter name for it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Digest {
    pub hex: String,
}

impl Digest {
    pub fn parse(text: &str) -> Option<Self> {
        matches!(hex::decode(text).ok()?.len(), 20 | 32).then(|| Self { hex: text.to_ascii_lowercase() })
    }

    /// For a file of this many bytes.
    pub fn hasher(&self, bytes: u64) -> Box<dyn DynDigest> {
        match self.hex.len() {
            40 => Box::new(Sha1::new_with_prefix(format!("blob {bytes}\0"))),
            _ => Box::new(Sha256::new()),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Remote {
    pub url: String,
    pub bytes: u64,
    pub digest: Option<Digest>,
    /// Its entity tag, which tells the versions of a file apart even where it is no hash.
    pub tag: String,
}

impl Remote {
    /// Where it grows on its way to `path`. The name holds its version, so that no newer upload continues it.
    pub fn partial(&self, path: &Path) -> PathBuf {
        let unhashed = || files::cache_key([&self.tag, &self.bytes.to_string()]);
        let version = self.digest.as_ref().map_or_else(unhashed, |digest| digest.hex[..8].into());
        path.with_added_extension(format!("{version}.part"))
    }

    /// What earlier runs have left to fetch.
    pub fn missing_bytes(&self, path: &Path) -> u64 {
        self.bytes.saturating_sub(self.partial(path).metadata().map_or(0, |partial| partial.len()))
    }

    /// The `Range` header with which to ask for what follows `start`, if it takes one.
    fn range_from(&self, start: u64) -> Option<String> {
        match self.bytes > LARGEST_RESPONSE {
            true => Some(format!("bytes={start}-{}", self.bytes.min(start + RANGE_OF_LARGER) - 1)),
            false => (start > 0).then(|| format!("bytes={start}-")),
        }
    }
}

impl Network {
    /// The first `bytes` of a file, or all of a shorter one. Nothing can verify them.
    pub fn beginning(&self, remote: &Remote, bytes: u64) -> Result<Vec<u8>> {
        let mut beginning = Vec::new();
        self.transfer(remote, 0..bytes.min(remote.bytes), |bytes| beginning.write_all(bytes))?;
        Ok(beginning)
    }

    /// Fetches `remote` to `path`, which appears only when whole and verified. The caller locks the folder.
    pub fn download(&self, remote: &Remote, path: &Path, label: &str) -> Result<()> {
        self.agent(&remote.url)?;
        let partial = remote.partial(path);
        files::create_parent(path)?;
        for _ in 0..2 {
            // Windows cannot shorten a file that is opened to append. Hashing what is kept reaches its end as well.
            let mut file = fs::OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&partial)?;
            let kept = file.metadata()?.len().min(remote.bytes);
            file.set_len(kept)?;
            files::require_space(path, remote.bytes - kept)?;
            let mut hasher = remote.digest.as_ref().map_or(Box::new(Sha256::new()) as _, |it| it.hasher(remote.bytes));
            files::drain_showing(&file, kept, label, |bytes| hasher.update(bytes))?;
            let mut done = kept;
            let mut progress = Progress::new(self.audience, "Downloading", label);
            self.transfer(remote, kept..remote.bytes, |bytes| {
                hasher.update(bytes);
                done += bytes.len() as u64;
                progress.bytes(done, remote.bytes);
                file.write_all(bytes)
            })?;
            drop(progress);
            file.sync_all()?;
            // A drive of Windows does not rename a file that is open.
            drop(file);
            let found = hex::encode(hasher.finalize());
            if remote.digest.as_ref().is_none_or(|digest| digest.hex == found) {
                return files::rename(&partial, path);
            }
            eprintln!("warning: {label} arrived damaged: its hash is {found}");
            fs::remove_file(&partial)?;
        }
        bail!("{} does not match its published hash after two downloads", remote.url)
    }

    /// Gives `take` a range of a file, piece by piece. An [`Outage`] is retried, and any other failure is final.
    fn transfer(
        &self,
        remote: &Remote,
        range: Range<u64>,
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let Range { start: mut position, end } = range;
        let mut buffer = vec![0; 1 << 18];
        let mut retries = Retries::default();
        while position < end {
            let start = position;
            let outcome = self.body_from(remote, start).and_then(|body| {
                let mut body = body.take(end - start);
                loop {
                    match body.read(&mut buffer).map_err(Outage::new)? {
                        0 if position > start => return Ok(()),
                        0 => bail!(Outage::new("the server ended the file early")),
                        count => take(&buffer[..count]).map(|()| position += count as u64)?,
                    }
                }
            });
            match outcome {
                Err(error) if !error.is::<Outage>() => return Err(error),
                Err(outage) if position == start => retries.wait(outage).map_err(|cause| {
                    anyhow!("{} stopped at byte {start} of {end}: {cause}\nhint: run this again to resume", remote.url)
                })?,
                _ => retries = Retries::default(),
            }
        }
        Ok(())
    }

    /// A file from byte `start` on, even from a server that ignores, refuses or widens a range.
    fn body_from(&self, remote: &Remote, start: u64) -> Result<impl Read> {
        let url = &remote.url;
        let ask = |range: Option<String>| {
            let request = self.authorised(self.agent(url)?.get(url));
            retry::classify(url, range.into_iter().fold(request, |request, it| request.header("Range", it)).call())
        };
        let first_byte = |range: &str| range.strip_prefix("bytes ")?.split_once('-')?.0.parse::<u64>().ok();
        let mut response = ask(remote.range_from(start))?;
        let mut first = header(&response, "content-range").and_then(first_byte).unwrap_or(0);
        if first > start || RANGE_REFUSED.contains(&response.status().as_u16()) {
            response = ask(None)?;
            first = 0;
        }
        let mut body = successful(url, response)?.into_body().into_reader();
        io::copy(&mut body.by_ref().take(start - first), &mut io::sink()).map_err(Outage::new)?;
        Ok(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_too_large_for_one_response_is_asked_for_in_ranges() {
        let of = |bytes| Remote { url: String::new(), bytes, digest: None, tag: String::new() };
        assert_eq!([0, 7].map(|start| of(LARGEST_RESPONSE).range_from(start)), [None, Some("bytes=7-".into())]);
        let ranges = [0, 59_000_000_000].map(|start| of(60_000_000_000).range_from(start).unwrap());
        assert_eq!(ranges, ["bytes=0-8589934591", "bytes=59000000000-59999999999"]);
    }
}

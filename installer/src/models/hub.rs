//! One repository of the Hugging Face hub, and its copy in the cache that the hub's own clients use.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use ureq::Body;
use ureq::http::Response;
use url::Url;

use super::integrity;
use crate::error::{refusal, require};
use crate::files::{self, text_variable};
use crate::network::{Digest, Network, Remote, header, successful};

const MAX_REDIRECTS: usize = 5;

/// A file on the repository's main branch.
#[derive(Debug, Clone)]
pub struct HubFile {
    pub name: String,
    pub remote: Remote,
    commit: String,
    /// The hub cache's copy, unless that is damaged.
    pub cached: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Repository {
    pub name: String,
    endpoint: String,
    cache: PathBuf,
    network: Network,
}

/// Whether `name` is a relative path of plain words, safe both in a URL and below a folder.
pub fn is_plain_path(name: &str) -> bool {
    let is_word = |part: &str| part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.+".contains(letter));
    name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && is_word(part))
}

impl Repository {
    pub fn new(name: &str, network: &Network) -> Result<Self> {
        let saved_token = || Some(files::read_text(&files::hub_home().ok()?.join("token")).ok()?.trim().to_owned());
        let endpoint = text_variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        Ok(Self {
            name: name.to_owned(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: files::download_folder()?.join(format!("models--{}", name.replace('/', "--"))),
            network: network.with_token(text_variable("HF_TOKEN").or_else(saved_token)),
        })
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.join("snapshots").join(commit)
    }

    fn cached_commit(&self) -> Result<String> {
        let commit = files::read_text(&self.cache.join("refs/main"));
        let absent = refusal!("{} is not in {}, and --offline forbids the network", self.name, self.cache.display());
        commit.map(|commit| commit.trim().to_owned()).or(Err(absent))
    }

    fn check_access(&self, response: &Response<Body>) -> Result<()> {
        let Self { endpoint, name, .. } = self;
        let status = response.status();
        let hint = "check the name; a private or gated model needs HF_TOKEN";
        require!(status != 401 && status != 403, "{endpoint} answered {status} for {name}\nhint: {hint}");
        Ok(())
    }

    /// The names of all files. Offline, of those in the cache.
    pub fn list(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        if self.network.is_offline() {
            let names = files::walk(&self.snapshot(&self.cached_commit()?));
            return Ok(names.iter().map(|name| name.to_string_lossy().into_owned()).collect());
        }
        let url = format!("{}/api/models/{}", self.endpoint, self.name);
        let response = self.network.get(&url)?;
        self.check_access(&response)?;
        require!(response.status() != 404, "{} is neither a path here nor a model at {}", self.name, self.endpoint);
        let listing = serde_json::from_reader(successful(&url, response)?.into_body().into_reader());
        let listing: Listing = listing.with_context(|| format!("{url} did not answer with a list of files"))?;
        Ok(listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    pub fn require(&self, name: &str) -> Result<HubFile> {
        let place = if self.network.is_offline() { "in the hub cache".into() } else { format!("at {}", self.endpoint) };
        self.find(name)?.ok_or_else(|| refusal!("{} has no file {name} {place}", self.name))
    }

    /// A file's size, hash and commit, or `None` if there is no such file.
    pub fn find(&self, name: &str) -> Result<Option<HubFile>> {
        require!(is_plain_path(name), "{}: the file name {name:?} is not supported", self.name);
        let url = format!("{}/{}/resolve/main/{name}", self.endpoint, self.name);
        let (commit, remote) = if self.network.is_offline() {
            let commit = self.cached_commit()?;
            let Ok(metadata) = self.snapshot(&commit).join(name).metadata() else { return Ok(None) };
            (commit, Remote { url, bytes: metadata.len(), digest: None })
        } else {
            let Some(found) = self.look_up(url)? else { return Ok(None) };
            found
        };
        let blob = remote.digest.as_ref().map(|digest| self.cache.join("blobs").join(&digest.hex));
        let mut copies = Vec::from_iter([self.snapshot(&commit).join(name)].into_iter().chain(blob));
        copies.retain(|path| has_size(path, &remote));
        copies.dedup_by_key(|path| path.canonicalize().ok());
        Ok(Some(HubFile { name: name.to_owned(), cached: self.first_whole(copies, &remote)?, remote, commit }))
    }

    fn first_whole(&self, copies: Vec<PathBuf>, remote: &Remote) -> Result<Option<PathBuf>> {
        for copy in copies {
            if self.network.trusts_cache || !integrity::is_damaged(&copy, remote.digest.as_ref())? {
                return Ok(Some(copy));
            }
            let name = copy.display();
            require!(!self.network.is_offline(), "{name} is damaged, and --offline forbids fetching it again");
            eprintln!("warning: {name} is damaged, so it will be fetched again");
        }
        Ok(None)
    }

    /// The hub answers for a large file with a redirect to storage, whose `x-linked-` headers describe the file.
    fn look_up(&self, url: String) -> Result<Option<(String, Remote)>> {
        let mut location = Url::parse(&url).map_err(|cause| refusal!("HF_ENDPOINT is {}: {cause}", self.endpoint))?;
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.network.head(location.as_str())?;
            self.check_access(&response)?;
            if response.status() == 404 {
                return Ok(None);
            }
            let commit = header(&response, "x-repo-commit").filter(|commit| is_plain_path(commit));
            let commit = commit.unwrap_or("main").to_owned();
            if let Some(next) = header(&response, "location").filter(|_| header(&response, "x-linked-size").is_none()) {
                let next = location.join(next).with_context(|| format!("{url} redirects to {next}"))?;
                if next.origin() == location.origin() {
                    location = next;
                    continue;
                }
                // The token is for the hub alone.
                response = self.network.with_token(None).head(next.as_str())?;
            }
            let linked_size = header(&response, "x-linked-size").map(str::to_owned);
            let response = if linked_size.is_some() { response } else { successful(&url, response)? };
            let size = linked_size.as_deref().or(header(&response, "content-length"));
            let bytes = size.and_then(|size| size.parse().ok()).with_context(|| format!("{url} has no size"))?;
            let digest = header(&response, "x-linked-etag").or(header(&response, "etag")).and_then(digest_of);
            return Ok(Some((commit, Remote { url, bytes, digest })));
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    /// The first `bytes` of a file, or all of a shorter one, without storing them.
    pub fn beginning(&self, file: &HubFile, bytes: u64) -> Result<Vec<u8>> {
        let Some(path) = &file.cached else { return self.network.beginning(&file.remote, bytes) };
        let mut beginning = Vec::new();
        fs_err::File::open(path)?.take(bytes).read_to_end(&mut beginning)?;
        Ok(beginning)
    }

    /// Brings a file into the hub cache, and returns its path there.
    pub fn fetch(&self, file: &HubFile) -> Result<PathBuf> {
        let path = self.snapshot(&file.commit).join(&file.name);
        if file.cached.as_ref() == Some(&path) {
            return Ok(path);
        }
        let _lock = files::lock(&self.cache)?;
        match &file.remote.digest {
            Some(digest) => {
                let blob = Path::new("blobs").join(&digest.hex);
                self.download(file, &self.cache.join(&blob))?;
                let up: PathBuf = Path::new(&file.name).components().map(|_| "..").chain([".."]).collect();
                // A new link, whose time says when the blob was whole.
                files::put_link(&path, &up.join(blob))?;
            }
            None => self.download(file, &path).and_then(|()| integrity::remember(&path))?,
        }
        files::put(&self.cache.join("refs/main"), file.commit.as_bytes(), 0o644)?;
        Ok(path)
    }

    /// Fetches a file to `path`, unless it is there, as another setup may have seen to meanwhile.
    fn download(&self, file: &HubFile, path: &Path) -> Result<()> {
        let is_known = file.cached.as_deref() == Some(path);
        if is_known || has_size(path, &file.remote) && !integrity::is_damaged(path, file.remote.digest.as_ref())? {
            return Ok(());
        }
        self.network.download(&file.remote, path, &file.name)
    }
}

fn has_size(path: &Path, remote: &Remote) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.len() == remote.bytes)
}

/// The hub's entity tags are hashes. A mirror's may be anything.
fn digest_of(tag: &str) -> Option<Digest> {
    Digest::parse(tag.trim_start_matches("W/").trim_matches('"'))
}

//! One repository of the Hugging Face hub, at one commit, and its copy in the cache that the hub's own clients use.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use fs_err as fs;
use serde::Deserialize;
use ureq::Body;
use ureq::http::Response;
use url::Url;

use super::integrity;
use super::name::{HubName, MAIN, is_plain_path, is_safe_path};
use crate::error::{refusal, require};
use crate::files::{self, Growth, text_variable};
use crate::network::{Digest, Network, Outage, Remote, header, successful};

const MAX_REDIRECTS: usize = 5;
/// The ending of a file beside an unfinished download. It holds the name that the download's hash does not tell.
const LABEL: &str = "label";

#[derive(Debug, Clone)]
pub struct HubFile {
    pub name: String,
    pub remote: Remote,
    /// Where it belongs in the hub cache.
    path: PathBuf,
    /// Where it is downloaded to: the blob that `path` links to, if it has a hash to name one by.
    blob: PathBuf,
    /// The hub cache's copy, unless that is damaged.
    cached: Option<PathBuf>,
}

impl HubFile {
    pub fn missing_bytes(&self) -> u64 {
        if self.cached.is_some() { 0 } else { self.remote.missing_bytes(&self.blob) }
    }

    pub fn growth(&self) -> Growth {
        Growth { path: self.path.clone(), size: self.remote.bytes, missing: self.missing_bytes() }
    }

    fn is_in_place(&self) -> bool {
        self.cached.as_ref() == Some(&self.path)
    }
}

/// The commit of the first file that was found. All the others must be of the same.
struct Pin {
    commit: String,
    /// What asks for it: the commit, or the branch on a mirror that knows only branches.
    revision: String,
}

#[derive(Clone)]
pub struct Repository {
    pub name: String,
    revision: String,
    pin: Arc<OnceLock<Pin>>,
    endpoint: String,
    cache: PathBuf,
    network: Network,
    /// What to do if the hub refuses access.
    access_hint: &'static str,
}

/// Whether one of the hub's switches is on.
fn is_on(variable: &str) -> bool {
    text_variable(variable).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

/// The token to send, and what to do if the hub refuses access with it.
fn token() -> (Option<String>, &'static str) {
    let file = files::variable("HF_TOKEN_PATH").map(|path| files::typed_path(path.as_ref()));
    let file = file.unwrap_or_else(|| Ok(files::hub_home()?.join("token")));
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        (None, "a private or gated model needs a token, which HF_HUB_DISABLE_IMPLICIT_TOKEN holds back")
    } else if let Some(token) = text_variable("HF_TOKEN").or_else(|| text_variable("HUGGING_FACE_HUB_TOKEN")) {
        (Some(token), "HF_TOKEN was sent, and may have expired; a gated model also needs its terms accepted")
    } else if let Some(token) = file.and_then(|file| files::read_text(&file)).ok().filter(|it| !it.trim().is_empty()) {
        (Some(token.trim().into()), "the hub's saved token was sent, and may have expired; HF_TOKEN replaces it")
    } else {
        (None, "a private or gated model needs HF_TOKEN")
    }
}

impl Repository {
    pub fn new(name: &HubName, network: &Network) -> Result<Self> {
        let endpoint = text_variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let (token, access_hint) = token();
        let network = network.with_token(token);
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|variable| is_on(variable));
        Ok(Self {
            name: name.repository.clone(),
            revision: name.revision.clone(),
            pin: Arc::default(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: files::download_folder()?.join(format!("models--{}", name.repository.replace('/', "--"))),
            network: offline.map(|variable| network.offline(variable)).unwrap_or(network),
            access_hint,
        })
    }

    fn url<'a>(&self, parts: impl IntoIterator<Item = &'a str>) -> Result<Url> {
        let bad = |cause: &dyn std::fmt::Display| refusal!("HF_ENDPOINT is {}: {cause}", self.endpoint);
        let mut url = Url::parse(&self.endpoint).map_err(|cause| bad(&cause))?;
        url.path_segments_mut().map_err(|()| bad(&"it must start with https://"))?.pop_if_empty().extend(parts);
        Ok(url)
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.cache.join("snapshots").join(commit)
    }

    /// The commits in the cache that may serve, the best first. A file may lie only under an older one of `main`.
    fn cached_commits(&self) -> Result<Vec<String>> {
        if let Some(pin) = self.pin.get() {
            return Ok(vec![pin.commit.clone()]);
        }
        let named = files::read_text(&self.cache.join("refs").join(&self.revision));
        let mut commits = vec![named.map_or(self.revision.clone(), |commit| commit.trim().into())];
        if self.revision == MAIN {
            let mut snapshots = files::entries(&self.cache.join("snapshots"));
            snapshots.sort_by_key(|snapshot| Reverse(snapshot.metadata().and_then(|it| it.modified()).ok()));
            commits.extend(snapshots.iter().map(|snapshot| files::file_name(snapshot)));
        }
        commits.retain(|commit| self.snapshot(commit).is_dir());
        let cause = self.network.forbidden_by().unwrap_or_default();
        require!(
            !commits.is_empty(),
            "{} is not in {}, and {cause} forbids the network",
            self.name,
            self.cache.display()
        );
        Ok(commits)
    }

    fn check_access(&self, response: &Response<Body>) -> Result<()> {
        let Self { endpoint, name, access_hint, .. } = self;
        let status = response.status();
        let is_open = status != 401 && status != 403;
        require!(is_open, "{endpoint} answered {status} for {name}\nhint: check the name; {access_hint}");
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
            let names = self.cached_commits()?.into_iter().flat_map(|commit| files::walk(&self.snapshot(&commit)));
            return Ok(BTreeSet::from_iter(names.map(|name| files::slashed(&name))).into_iter().collect());
        }
        let revision = ["revision", &self.revision].into_iter().filter(|_| self.revision != MAIN);
        let url = String::from(self.url(["api", "models"].into_iter().chain(self.name.split('/')).chain(revision))?);
        let response = self.network.get(&url)?;
        self.check_access(&response)?;
        require!(response.status() != 404, "{} is neither a path here nor a model at {}", self.name, self.endpoint);
        let listing = serde_json::from_reader(successful(&url, response)?.into_body().into_reader());
        let listing: Listing = listing.with_context(|| format!("{url} did not answer with a list of files"))?;
        Ok(listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    pub fn require(&self, name: &str) -> Result<HubFile> {
        let place = match self.network.forbidden_by() {
            Some(cause) => format!("in the hub cache, and {cause} forbids the network"),
            None => format!("at {}", self.endpoint),
        };
        self.find(name)?.ok_or_else(|| refusal!("{} has no file {name} {place}", self.name))
    }

    /// A file's size and hash, or `None` if there is no such file.
    pub fn find(&self, name: &str) -> Result<Option<HubFile>> {
        require!(is_safe_path(name), "{}: the file name {name:?} is not supported", self.name);
        let found = if self.network.is_offline() { self.find_in_cache(name)? } else { self.find_online(name)? };
        let Some((pin, remote)) = found else { return Ok(None) };
        let commit = pin.commit.clone();
        let is_pinned = self.pin.get_or_init(|| pin).commit == commit;
        require!(is_pinned, "{} has just been changed at {}\nhint: run this again", self.name, self.endpoint);

        let path = files::join(&self.snapshot(&commit), name);
        let blob = remote.digest.as_ref().map_or(path.clone(), |digest| self.cache.join("blobs").join(&digest.hex));
        let mut copies = vec![path.clone(), blob.clone()];
        copies.retain(|path| has_size(path, &remote));
        copies.dedup_by_key(|path| path.canonicalize().ok());
        Ok(Some(HubFile { name: name.to_owned(), cached: self.first_whole(copies, &remote)?, remote, path, blob }))
    }

    fn find_in_cache(&self, name: &str) -> Result<Option<(Pin, Remote)>> {
        Ok(self.cached_commits()?.into_iter().find_map(|commit| {
            let bytes = self.snapshot(&commit).join(name).metadata().ok()?.len();
            let remote = Remote { url: format!("{}/{name}", self.name), bytes, digest: None, tag: String::new() };
            Some((Pin { revision: commit.clone(), commit }, remote))
        }))
    }

    fn find_online(&self, name: &str) -> Result<Option<(Pin, Remote)>> {
        if let Some(pin) = self.pin.get() {
            return self.look_up(&pin.revision, name);
        }
        match self.look_up(&self.revision, name)? {
            Some((pin, remote)) if pin.commit != pin.revision => match self.look_up(&pin.commit, name) {
                Ok(Some(at_commit)) => Ok(Some(at_commit)),
                Err(error) if error.is::<Outage>() => Err(error),
                _ => Ok(Some((pin, remote))),
            },
            found => Ok(found),
        }
    }

    fn first_whole(&self, copies: Vec<PathBuf>, remote: &Remote) -> Result<Option<PathBuf>> {
        for copy in copies {
            if self.network.trusts_cache || !integrity::is_damaged(&copy, remote.digest.as_ref())? {
                return Ok(Some(copy));
            }
            let name = copy.display();
            if let Some(cause) = self.network.forbidden_by() {
                return Err(refusal!("{name} is damaged, and {cause} forbids fetching it again"));
            }
            eprintln!("warning: {name} is damaged, so it will be fetched again");
        }
        Ok(None)
    }

    /// The hub answers for a large file with a redirect to storage, whose `x-linked-` headers describe the file.
    fn look_up(&self, revision: &str, name: &str) -> Result<Option<(Pin, Remote)>> {
        let mut location = self.url(self.name.split('/').chain(["resolve", revision]).chain(name.split('/')))?;
        let url = location.to_string();
        let mut pin = Pin { commit: revision.into(), revision: revision.into() };
        for _ in 0..MAX_REDIRECTS {
            let mut response = self.network.head(location.as_str())?;
            self.check_access(&response)?;
            if response.status() == 404 {
                return Ok(None);
            }
            if let Some(commit) = header(&response, "x-repo-commit").filter(|commit| is_plain_path(commit)) {
                pin.commit = commit.into();
            }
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
            // The hub's entity tags are hashes. A mirror's may be anything.
            let tag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
            let digest = Digest::parse(tag.trim_start_matches("W/").trim_matches('"'));
            return Ok(Some((pin, Remote { url, bytes, digest, tag: tag.into() })));
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    /// The first `bytes` of a file, or all of a shorter one, without storing them.
    pub fn beginning(&self, file: &HubFile, bytes: u64) -> Result<Vec<u8>> {
        let Some(path) = &file.cached else { return self.network.beginning(&file.remote, bytes) };
        let mut beginning = Vec::new();
        fs::File::open(path)?.take(bytes).read_to_end(&mut beginning)?;
        Ok(beginning)
    }

    /// The name of each file whose download has stopped, and what it has left behind.
    pub fn unfinished(&self) -> Vec<(String, [PathBuf; 2])> {
        let all = files::walk(&self.cache).into_iter().map(|file| self.cache.join(file));
        let with_name = |partial: PathBuf| {
            let label = partial.with_extension(LABEL);
            Some((files::read_text(&label).ok()?, [partial, label]))
        };
        all.filter(|file| file.extension().is_some_and(|ending| ending == "part")).filter_map(with_name).collect()
    }

    /// All that the cache holds for these files under any commit, but for blobs that others link to as well.
    pub fn stored(&self, names: &[String]) -> Vec<PathBuf> {
        let snapshots = files::entries(&self.cache.join("snapshots"));
        let entries = snapshots.iter().flat_map(|snapshot| {
            files::walk(snapshot).into_iter().map(|name| (names.iter().any(|own| name == *own), snapshot.join(name)))
        });
        let (own, others): (Vec<_>, Vec<_>) = entries.partition(|(is_own, _)| *is_own);
        let blobs = |entries: &[(bool, PathBuf)]| {
            let targets = entries.iter().filter_map(|(_, entry)| fs::read_link(entry).ok());
            BTreeSet::from_iter(targets.map(|target| self.cache.join("blobs").join(files::file_name(&target))))
        };
        let partial = self.unfinished().into_iter().filter(|(name, _)| names.contains(name)).flat_map(|(_, left)| left);
        let unshared = (&blobs(&own) - &blobs(&others)).into_iter().filter(|blob| blob.exists());
        own.into_iter().map(|(_, entry)| entry).chain(unshared).chain(partial).collect()
    }

    /// Brings files into the hub cache, and returns the path of the first. The branch moves once all are there.
    pub fn fetch(&self, wanted: &[HubFile]) -> Result<PathBuf> {
        if !wanted.iter().all(HubFile::is_in_place) {
            let _lock = files::lock(&self.cache)?;
            wanted.iter().filter(|file| !file.is_in_place()).try_for_each(|file| self.fetch_file(file))?;
            let Pin { commit, .. } = self.pin.get().expect("a file has been found");
            if *commit != self.revision || commit == MAIN {
                files::put(&self.cache.join("refs").join(&self.revision), commit.as_bytes())?;
            }
        }
        Ok(wanted[0].path.clone())
    }

    /// The same for the first few of a model's files, which leaves the branch where it is.
    pub fn fetch_ahead(&self, wanted: &[HubFile]) -> Result<PathBuf> {
        for file in wanted.iter().filter(|file| !file.is_in_place()) {
            let _lock = files::lock(&self.cache)?;
            self.fetch_file(file)?;
        }
        Ok(wanted[0].path.clone())
    }

    fn fetch_file(&self, HubFile { name, remote, path, blob, cached }: &HubFile) -> Result<()> {
        // Another setup may have seen to it meanwhile.
        let is_whole =
            |path| anyhow::Ok(has_size(path, remote) && !integrity::is_damaged(path, remote.digest.as_ref())?);
        if !path.is_symlink() && is_whole(path)? {
            return Ok(());
        }
        let is_new = cached.is_none() && !is_whole(blob)?;
        if is_new {
            let partial = remote.partial(blob);
            let label = partial.with_extension(LABEL);
            files::put(&label, name.as_bytes())?;
            let outcome = self.network.download(remote, blob, name);
            outcome.and(if partial.exists() { Ok(()) } else { files::remove(&label) })?;
        }
        let Some(digest) = &remote.digest else { return integrity::remember(path) };
        let up: PathBuf = path.strip_prefix(&self.cache)?.components().skip(1).map(|_| "..").collect();
        // A new link, whose time says when the blob was whole.
        if !is_on("HF_HUB_DISABLE_SYMLINKS") && files::put_link(path, &up.join("blobs").join(&digest.hex)).is_ok() {
            return Ok(());
        }
        // Drives such as exFAT have no links, and Windows allows them to few. An older blob stays, since another snapshot may link to it.
        files::create_parent(path)?;
        match is_new {
            true => files::rename(blob, path)?,
            false => files::publish(path, |scratch| files::copy(blob, scratch))?,
        }
        integrity::remember_as(path, &digest.hex)
    }
}

fn has_size(path: &Path, remote: &Remote) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.len() == remote.bytes)
}

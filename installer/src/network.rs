//! HTTP through the system's proxies and certificates, and downloads that resume and are hashed on the way.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use fs_err as fs;
use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest as _, Sha256};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use crate::error::refusal;
use crate::files;
use crate::progress::{Audience, Progress};

/// How many tries in a row may bring no new byte.
const FRUITLESS_TRIES: u32 = 4;
const PATIENCE: Duration = Duration::from_secs(120);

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
}

#[derive(Clone)]
pub struct Network {
    /// Absent when offline, so that no request can be made.
    agent: Option<Agent>,
    token: Option<String>,
    pub audience: Audience,
    /// Whether cached models are taken as whole without reading them, which takes minutes for a large one.
    pub trusts_cache: bool,
}

impl Network {
    pub fn new(offline: bool, audience: Audience) -> Self {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("strata-setup/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(PATIENCE / 4))
            .timeout_per_read(Some(PATIENCE));
        Self { agent: (!offline).then(|| config.build().new_agent()), token: None, audience, trusts_cache: false }
    }

    pub fn is_offline(&self) -> bool {
        self.agent.is_none()
    }

    /// The same network, with `token` sent along with every request.
    pub fn with_token(&self, token: Option<String>) -> Self {
        Self { token, ..self.clone() }
    }

    fn agent(&self, url: &str) -> Result<&Agent> {
        self.agent.as_ref().ok_or_else(|| refusal!("{url} is needed, but --offline forbids the network"))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// The headers of `url` itself: a redirect is not followed.
    pub fn head(&self, url: &str) -> Result<Response<Body>> {
        let request = self.authorised(self.agent(url)?.head(url)).config().max_redirects(0).build();
        request.call().with_context(|| format!("cannot reach {url}"))
    }

    pub fn get(&self, url: &str) -> Result<Response<Body>> {
        self.authorised(self.agent(url)?.get(url)).call().with_context(|| format!("cannot reach {url}"))
    }

    /// The first `bytes` of a file, or all of a shorter one. Nothing can verify them.
    pub fn beginning(&self, remote: &Remote, bytes: u64) -> Result<Vec<u8>> {
        let mut beginning = Vec::new();
        self.transfer(&remote.url, 0..bytes.min(remote.bytes), |bytes| beginning.write_all(bytes))?;
        Ok(beginning)
    }

    /// Fetches `remote` to `path`, which appears only when whole and verified. The caller locks the folder.
    pub fn download(&self, remote: &Remote, path: &Path, label: &str) -> Result<()> {
        self.agent(&remote.url)?;
        // The digest is in the name, so that a newer upload does not continue an older one's bytes.
        let version = remote.digest.as_ref().map_or("unhashed", |digest| &digest.hex[..8]);
        let partial = path.with_added_extension(format!("{version}.part"));
        files::create_parent(path)?;
        for _ in 0..2 {
            let mut file = fs::OpenOptions::new().read(true).append(true).create(true).open(&partial)?;
            let mut done = file.metadata()?.len().min(remote.bytes);
            file.set_len(done)?;
            files::require_space(path, remote.bytes - done)?;
            let mut hasher = remote.digest.as_ref().map_or(Box::new(Sha256::new()) as _, |it| it.hasher(remote.bytes));
            files::drain(&file, |bytes| hasher.update(bytes))?;
            let mut progress = Progress::new(self.audience, "Downloading", label);
            self.transfer(&remote.url, done..remote.bytes, |bytes| {
                hasher.update(bytes);
                done += bytes.len() as u64;
                progress.bytes(done, remote.bytes);
                file.write_all(bytes)
            })?;
            drop(progress);
            file.sync_all()?;
            let found = hex::encode(hasher.finalize());
            if remote.digest.as_ref().is_none_or(|digest| digest.hex == found) {
                return Ok(fs::rename(&partial, path)?);
            }
            eprintln!("warning: {label} arrived damaged: its hash is {found}");
            fs::remove_file(&partial)?;
        }
        bail!("{} does not match its published hash after two downloads", remote.url)
    }

    /// Gives `take` a range of a file, piece by piece. A failure of the network is retried, and one of `take` is final.
    fn transfer(&self, url: &str, range: Range<u64>, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let agent = self.agent(url)?;
        let Range { start: mut position, end } = range;
        let mut buffer = vec![0; 1 << 18];
        let mut fruitless = 0;
        while position < end {
            let start = position;
            let cause = match self.body_from(agent, url, start).map(|body| body.take(end - start)) {
                Err(cause) => cause,
                Ok(mut body) => loop {
                    match body.read(&mut buffer) {
                        Ok(0) if position == end => return Ok(()),
                        Ok(0) => break anyhow!("the server ended the file early"),
                        Ok(count) => take(&buffer[..count]).map(|()| position += count as u64)?,
                        Err(cause) => break cause.into(),
                    }
                },
            };
            fruitless = if position > start { 0 } else { fruitless + 1 };
            if fruitless == FRUITLESS_TRIES {
                bail!("{url} stopped at byte {position} of {end}: {cause:#}\nhint: run this again to resume");
            }
            thread::sleep(Duration::from_millis(400) * fruitless.pow(2));
        }
        Ok(())
    }

    /// A file from byte `start` on, even from a server that ignores ranges.
    fn body_from(&self, agent: &Agent, url: &str, start: u64) -> Result<impl Read> {
        let request = self.authorised(agent.get(url));
        let request = if start > 0 { request.header("Range", format!("bytes={start}-")) } else { request };
        let response = successful(url, request.call().with_context(|| format!("cannot reach {url}"))?)?;
        let resumes = header(&response, "content-range").is_some_and(|it| it.starts_with(&format!("bytes {start}-")));
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(if resumes { 0 } else { start }), &mut io::sink())?;
        Ok(body)
    }
}

pub fn successful(url: &str, response: Response<Body>) -> Result<Response<Body>> {
    match response.status() {
        status if status.is_success() => Ok(response),
        status => bail!("{url} answered {status}"),
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

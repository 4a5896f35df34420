//! HTTP through the system's proxies and certificates.

mod download;
mod retry;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

pub use self::download::{Digest, Remote};
pub use self::retry::Outage;
use self::retry::Retries;
use crate::error::refusal;
use crate::files;
use crate::progress::Audience;

/// How long a server may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const TIMEOUT_SECONDS: u32 = 30;

#[derive(Clone)]
pub struct Network {
    /// Offline it is the flag or variable that says so, so that no request can be made.
    agent: Result<Agent, &'static str>,
    token: Option<String>,
    pub audience: Audience,
    /// Whether someone is there to answer a question.
    pub may_ask: bool,
    /// Whether cached models are taken as whole without reading them, which takes minutes for a large one.
    pub trusts_cache: bool,
    /// Whether [`Self::head`] and [`Self::get`] wait for an [`Outage`] to pass. A download always does.
    pub retries_lookups: bool,
}

impl Network {
    pub fn new(offline: bool, audience: Audience) -> Self {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let seconds = files::text_variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let timeout = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(TIMEOUT_SECONDS).into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("strata-setup/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges are to count the file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout));
        let agent = if offline { Err("--offline") } else { Ok(config.build().new_agent()) };
        Self { agent, token: None, audience, may_ask: false, trusts_cache: false, retries_lookups: true }
    }

    pub fn is_offline(&self) -> bool {
        self.agent.is_err()
    }

    /// What forbids the network, if anything does.
    pub fn forbidden_by(&self) -> Option<&'static str> {
        self.agent.as_ref().err().copied()
    }

    /// The same settings with no network, because of `cause`.
    pub fn offline(&self, cause: &'static str) -> Self {
        Self { agent: self.agent.clone().and(Err(cause)), ..self.clone() }
    }

    /// The same network, with `token` sent along with every request.
    pub fn with_token(&self, token: Option<String>) -> Self {
        Self { token, ..self.clone() }
    }

    fn agent(&self, url: &str) -> Result<&Agent> {
        self.agent.as_ref().map_err(|cause| refusal!("{url} is needed, but {cause} forbids the network"))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// The headers of `url` itself: a redirect is not followed.
    pub fn head(&self, url: &str) -> Result<Response<Body>> {
        self.look_up(url, |agent| self.authorised(agent.head(url)).config().max_redirects(0).build().call())
    }

    pub fn get(&self, url: &str) -> Result<Response<Body>> {
        self.look_up(url, |agent| self.authorised(agent.get(url)).call())
    }

    fn look_up(
        &self,
        url: &str,
        call: impl Fn(&Agent) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>> {
        let mut retries = Retries::default();
        loop {
            match retry::classify(url, call(self.agent(url)?)) {
                Err(error) if self.retries_lookups => retries.wait(error)?,
                outcome => return outcome,
            }
        }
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

//! Who may call the server. A loopback port is open to every web page that its user visits: the Origin check stops
//! a page that calls it directly, and the Host check one that points its own name at it.

use std::net::IpAddr;
use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use strata_core::{Engine, Scope};
use subtle::ConstantTimeEq;

use super::failure::{Failure, api_of};
use super::{Arguments, Server, page};
use crate::invalid;

/// Who sent a request: its key, if the server asks for one. Each has its own scope in every model.
#[derive(Clone)]
pub struct Client(Option<String>);

impl Client {
    pub fn engine(&self, engine: &Engine) -> Engine {
        self.0.as_ref().map_or_else(|| engine.clone(), |key| engine.scoped(key))
    }

    pub fn scope(&self) -> Scope {
        self.0.iter().fold(Scope::default(), |scope, key| scope.named(key))
    }
}

pub struct Guard {
    /// None is asked for if there are none.
    keys: Vec<String>,
    /// Besides `localhost` and plain addresses. `None` admits every name.
    hosts: Option<Vec<String>>,
    /// Besides this machine's pages and the server's own.
    origins: Vec<String>,
}

impl Guard {
    pub fn new(arguments: &Arguments, address: IpAddr) -> strata_core::Result<Self> {
        let keys = arguments.api_key.iter().chain(&arguments.api_keys).map(|key| key.trim());
        let keys: Vec<String> = keys.filter(|key| !key.is_empty()).map(str::to_owned).collect();
        if keys.is_empty() && !address.is_loopback() {
            return Err(invalid(format!(
                "other machines can reach {address}, so it needs an API key; set STRATA_API_KEY or pass --api-key"
            )));
        }
        let checks_host = address.is_loopback() || !arguments.allow_host.is_empty();
        let host = |name: &String| name.parse::<Authority>().map_or_else(|_| name.clone(), |name| name.host().into());
        Ok(Self {
            keys,
            hosts: checks_host.then(|| arguments.allow_host.iter().map(host).collect()),
            origins: arguments.allow_origin.iter().map(|origin| origin.trim_end_matches('/').into()).collect(),
        })
    }

    pub fn has_several_keys(&self) -> bool {
        self.keys.iter().any(|key| *key != self.keys[0])
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let forbidden = |message| Err(Failure::new(StatusCode::FORBIDDEN, message));
        if let (Some(hosts), Some(value)) = (&self.hosts, headers.get(header::HOST)) {
            let is_known = |name: &str| is_local(name) || address_in(name).is_some() || is_listed(hosts, name);
            if !Authority::try_from(value.as_bytes()).is_ok_and(|authority| is_known(authority.host())) {
                return forbidden(format!("the host {value:?} is not allowed; start the server with --allow-host"));
            }
        }
        if let Some(value) = headers.get(header::ORIGIN) {
            // A name that a page has pointed at this server was refused above, or else the page lacks the key.
            let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
            let origin = Uri::try_from(value.as_bytes()).ok().and_then(|origin| origin.authority().cloned());
            let is_own = origin.is_some_and(|origin| is_local(origin.host()) || Some(origin) == host);
            if !is_own && !is_listed(&self.origins, value.to_str().unwrap_or_default()) {
                return forbidden(format!("the origin {value:?} is not allowed; start the server with --allow-origin"));
            }
        }
        Ok(())
    }

    fn authenticate(&self, headers: &HeaderMap) -> Result<Client, Failure> {
        if self.keys.is_empty() {
            return Ok(Client(None));
        }
        let text = |name: &str| headers.get(name)?.to_str().ok();
        let bearer = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        let known = |offered: &str| self.keys.iter().find(|key| offered.trim().as_bytes().ct_eq(key.as_bytes()).into());
        if let Some(key) = bearer.into_iter().chain(text("x-api-key")).find_map(known) {
            return Ok(Client(Some(key.clone())));
        }
        let message = "the API key is missing or wrong; send it as a bearer token or in x-api-key";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }
}

fn address_in(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn is_local(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || address_in(host).is_some_and(|address| address.is_loopback())
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|listed| listed == "*" || listed.eq_ignore_ascii_case(name))
}

/// Stands before every route.
pub async fn admit(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let api = api_of(&request);
    let has_body = !request.body().is_end_stream();
    let mut response = match server.guard.check_site(request.headers()) {
        Ok(()) => admit_from_site(&server, request, next).await,
        Err(failure) => failure.into_response(),
    };
    // These may come before the body is read, and then no other request can follow on the connection.
    if has_body && response.status().is_client_error() && response.status() != StatusCode::BAD_REQUEST {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    Failure::shape(response, api)
}

async fn admit_from_site(server: &Server, mut request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let mut response = match server.guard.authenticate(request.headers()) {
        _ if request.method() == Method::OPTIONS => preflight(request.headers()),
        Ok(client) => {
            request.extensions_mut().insert(client);
            next.run(request).await
        }
        // Balancers and supervisors ask for the health without a key, and the page asks its user for one.
        Err(_) if request.uri().path() == "/health" || page::has_file(request.uri().path()) => next.run(request).await,
        Err(failure) => failure.into_response(),
    };
    if let Some(origin) = origin {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from(header::ORIGIN));
    }
    response
}

/// Tells a browser that an admitted page may make the call that it announces.
fn preflight(headers: &HeaderMap) -> Response {
    let mut response =
        (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")]).into_response();
    if let Some(wanted) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}

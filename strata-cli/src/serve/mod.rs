//! `strata serve`: a chat page, and the OpenAI and Anthropic APIs. It only moves bytes; the engine does the rest.

mod answer;
mod bottleneck;
mod catalogue;
mod connection;
mod embeddings;
mod failure;
mod guard;
mod live;
mod log;
mod models;
mod page;
mod prepare;
mod status;
mod stored;
mod stored_options;
mod tokens;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::routing::{get, post};
use axum::{Router, middleware};
use clap::{ArgMatches, Args};
use serde_json::json;
use strata_core::protocol::{Api, ResponseStore};
use strata_core::{Config, Error, ErrorKind, Result};
use tokio::net::{TcpListener, lookup_host};
use tokio::sync::{Semaphore, oneshot, watch};

use self::answer::respond;
use self::connection::Limits;
use self::guard::Guard;
use self::log::RequestLog;
use self::models::Models;
use crate::{Context, console, invalid, os};

/// How long clients have to take their last bytes once the server stops.
const GRACE: Duration = Duration::from_secs(2);
/// Threads that parse, render and tokenize requests.
const PREPARING_THREADS: usize = 8;
/// The most connections besides those that `max_queue` allows for.
const SPARE_CONNECTIONS: usize = 1024;

#[derive(Args)]
pub struct Arguments {
    /// The address to listen on; any but a loopback one needs an API key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// A key that clients send as a bearer token or in x-api-key; may be repeated. Each has its own cached prefixes
    #[arg(long, value_name = "KEY", env = "STRATA_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// Further keys, separated by commas
    #[arg(long, value_name = "KEY,KEY", env = "STRATA_API_KEYS", hide_env_values = true, value_delimiter = ',')]
    api_keys: Vec<String>,
    /// A further name by which clients may reach this server; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A site, such as https://example.org, whose pages may call this server, or * for all; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The largest request body, in MiB
    #[arg(long, value_name = "N", default_value = "32")]
    max_body_mib: NonZero<u16>,
    /// The seconds that a client has for a request's headers, and that its body may stall
    #[arg(long, value_name = "N", default_value = "20")]
    client_timeout_s: NonZero<u16>,
    /// The RAM for responses that later requests go on from with previous_response_id, in MiB
    #[arg(long, value_name = "N", default_value_t = 64)]
    stored_responses_mib: u16,
    /// A further model, as a GGUF file, a short name or a run config, which is loaded when a request names it; may be repeated
    #[arg(long, value_name = "NAME=FILE", value_parser = catalogue::name_and_file)]
    add_model: Vec<(String, PathBuf)>,
    /// The most models that are loaded at once
    #[arg(long, value_name = "N", default_value = "1")]
    max_loaded: NonZero<u16>,
    /// Unload a model after this many seconds without a request [default: never]
    #[arg(long, value_name = "N")]
    unload_after_s: Option<NonZero<u32>>,
}

/// What the handlers share.
struct Server {
    models: Arc<Models>,
    /// The RAM, in bytes, for bodies that have yet to reach their model.
    waiting_bodies: Semaphore,
    guard: Guard,
    store: ResponseStore,
    max_body_mib: usize,
    client_timeout: Duration,
    stopping: Stopping,
}

/// Turns true when the system asks the server to stop.
#[derive(Clone)]
struct Stopping(watch::Receiver<bool>);

impl Stopping {
    fn listen() -> Result<Self> {
        let signal = os::stop_signal().map_err(internal)?;
        let (stop, stopping) = watch::channel(false);
        tokio::spawn(async move {
            signal.await;
            stop.send_replace(true);
        });
        Ok(Self(stopping))
    }

    fn has_begun(&self) -> bool {
        *self.0.borrow()
    }

    async fn wait(mut self) {
        self.0.wait_for(|&is_stopping| is_stopping).await.ok();
    }
}

/// Added models start from the `shared` config.
pub fn serve(context: Context, shared: Config, given: &ArgMatches) -> Result<()> {
    let arguments = stored_options::merge(given, &context.config)?;
    let (log, _log_writer) = RequestLog::start()?;
    // One thread moves all the bytes, which leaves the cores to the engine.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(PREPARING_THREADS).build().map_err(internal)?;
    let served = runtime.block_on(listen(context, shared, arguments, log));
    // Requests that are being prepared are cancelled, but a grammar that is being compiled cannot be.
    runtime.shutdown_timeout(GRACE);
    served
}

async fn listen(context: Context, shared: Config, arguments: Arguments, log: RequestLog) -> Result<()> {
    let stopping = Stopping::listen()?;
    let address = resolve(&arguments).await?;
    let guard = Guard::new(&arguments, address.ip())?;
    let number = |key| context.config.get(key)?.value.parse::<usize>().map_err(internal);
    let max_queue = number("max_queue")?;
    let waiting_bodies = Semaphore::new(number("request_memory_mib")? << 20);
    // Binding first finds a taken port before a long load. Clients that come early wait in the backlog.
    let listener = TcpListener::bind(address).await;
    let listener = listener.map_err(|cause| invalid(format!("cannot listen on {address}: {cause}")))?;
    let engine_log = context.log.clone();
    let cancelled = stopping.clone();
    let list = on_own_thread(move || catalogue::open(&context, &shared, &arguments.add_model, &cancelled)).await??;
    announce(listener.local_addr().map_err(internal)?, &list[0].name);
    let models = Models::new(list, arguments.max_loaded.get().into(), engine_log, stopping.clone());
    if let Some(seconds) = arguments.unload_after_s {
        tokio::spawn(models.clone().unload_idle(Duration::from_secs(seconds.get().into())));
    }

    let max_body_mib = arguments.max_body_mib.get().into();
    let client_timeout = Duration::from_secs(arguments.client_timeout_s.get().into());
    let store = ResponseStore::new(usize::from(arguments.stored_responses_mib) << 20);
    let server = Arc::new(Server {
        models: models.clone(),
        waiting_bodies,
        guard,
        store,
        max_body_mib,
        client_timeout,
        stopping: stopping.clone(),
    });
    let limits = Limits { connections: SPARE_CONNECTIONS + max_queue, timeout: client_timeout };
    let serving = connection::serve_all(listener, routes(server, log), limits, stopping.clone());
    let deadline = async {
        stopping.wait().await;
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        () = serving => {}
        () = deadline => {}
    }
    models.finish_switch().await;
    Ok(())
}

/// For work that waits for long, and so must not take a thread from those that prepare requests.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (reply, outcome) = oneshot::channel();
    std::thread::Builder::new().name("strata-wait".into()).spawn(|| _ = reply.send(work())).map_err(internal)?;
    outcome.await.map_err(internal)
}

/// Tells people on stderr, and a program in the one line that goes to stdout.
fn announce(bound: SocketAddr, model: &str) {
    console::note(format_args!("listening on http://{bound}"));
    let host = match bound.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        host => host,
    };
    let url = format!("http://{}", SocketAddr::new(host, bound.port()));
    console::note(format_args!("open {url} in a browser to chat"));
    let line = json!({"url": url, "host": host, "port": bound.port(), "pid": std::process::id(), "model": model});
    // The server is of use even if nobody reads this.
    console::print_line(line).ok();
}

async fn resolve(Arguments { host, port, .. }: &Arguments) -> Result<SocketAddr> {
    let unknown = |cause: &dyn std::fmt::Display| invalid(format!("--host {host} is not an address: {cause}"));
    let addresses = lookup_host((host.trim_matches(['[', ']']), *port)).await.map_err(|cause| unknown(&cause))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| unknown(&"the name has none"))
}

fn routes(server: Arc<Server>, log: RequestLog) -> Router {
    Router::new()
        .route("/", get(page::file))
        .route("/page/{*name}", get(page::file))
        .route("/v1/chat/completions", post(|call| respond(call, Api::ChatCompletions)))
        .route("/v1/completions", post(|call| respond(call, Api::Completions)))
        .route("/v1/messages", post(|call| respond(call, Api::Messages)))
        .route("/v1/messages/count_tokens", post(|call| tokens::count(call, Api::Messages)))
        .route("/v1/messages/apply-template", post(|call| tokens::apply_template(call, Api::Messages)))
        .route("/v1/responses", post(|call| respond(call, Api::Responses)))
        .route("/v1/responses/input_tokens", post(|call| tokens::count(call, Api::Responses)))
        .route("/v1/responses/apply-template", post(|call| tokens::apply_template(call, Api::Responses)))
        .route("/v1/responses/{id}", get(stored::get).delete(stored::delete))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/apply-template", post(|call| tokens::apply_template(call, Api::ChatCompletions)))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .route("/live", get(live::live))
        .route("/live/{*name}", get(live::live))
        .fallback(failure::unknown_route)
        .method_not_allowed_fallback(failure::wrong_method)
        .layer(middleware::from_fn_with_state(server.clone(), guard::admit))
        .layer(middleware::from_fn_with_state(log, log::record))
        .with_state(server)
}

fn internal(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("the server failed: {cause}"))
}

//! From a request's bytes to the engine's queue. The body is read within its limits, and all further work happens off
//! the server's thread, only for as long as the client waits.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use strata_core::ErrorKind;
use strata_core::protocol::{Cancellation, Submission, requested_model};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, InUse};
use super::failure::Failure;
use super::guard::Client;
use super::log::Entry;
use super::models::Lease;
use super::{Server, internal, on_own_thread};
use crate::os::return_freed_memory;

/// Past its first timeout, a body must arrive at this many bytes a second on average.
const SLOWEST_RATE: f64 = 16_384.0;
/// From this size on, preparing a body may leave tens of megabytes with the allocator.
const LARGE_BODY: usize = 256 << 10;

/// An admitted request whose body is yet to be read.
pub struct Call {
    pub server: Arc<Server>,
    client: Client,
    pub entry: Entry,
    connection: Connection,
    body: Body,
}

impl FromRequest<Arc<Server>> for Call {
    type Rejection = Failure;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let passed = (head.extensions.remove(), head.extensions.remove(), head.extensions.remove());
        let (Some(client), Some(entry), Some(connection)) = passed else {
            return Err(internal("a request has not passed the guard").into());
        };
        Ok(Self { server: server.clone(), client, entry, connection, body })
    }
}

/// Keeps a request's connection open and its model loaded. It must last until the response is sent.
pub struct Held {
    _connection: InUse,
    _model: Lease,
}

/// What is done with a body's JSON.
pub trait Work<T>: FnOnce(&mut Submission, Value) -> strata_core::Result<T> + Send + 'static {}

impl<T, F: FnOnce(&mut Submission, Value) -> strata_core::Result<T> + Send + 'static> Work<T> for F {}

impl Call {
    /// Gives the body's JSON to `work`, on one of the threads that prepare requests.
    pub async fn prepare<T: Send + 'static>(self, work: impl Work<T>) -> Result<(T, Held), Failure> {
        self.run(work, false).await
    }

    /// The same for work that waits for the engine.
    pub async fn wait_for<T: Send + 'static>(self, work: impl Work<T>) -> Result<(T, Held), Failure> {
        self.run(work, true).await
    }

    async fn run<T: Send + 'static>(self, work: impl Work<T>, waits: bool) -> Result<(T, Held), Failure> {
        let stopping = self.server.stopping.clone();
        let prepared = async {
            let (held, mut submission, bytes) = self.receive().await?;
            let _cancel = CancelOnDrop(submission.cancellation());
            let task = move || {
                let is_large = bytes.len() >= LARGE_BODY;
                let prepared = submission.parse(bytes).and_then(|json| work(&mut submission, json));
                drop(submission);
                if is_large {
                    return_freed_memory();
                }
                prepared.map(|prepared| (prepared, held))
            };
            Ok(if waits { on_own_thread(task).await } else { spawn_blocking(task).await.map_err(internal) }??)
        };
        tokio::select! {
            prepared = prepared => prepared,
            () = stopping.wait() => Err(Failure::stopping()),
        }
    }

    /// Reads the body, and waits for its model. With one model the body counts against that engine's RAM for requests
    /// as it arrives. With several, only the whole body tells which.
    async fn receive(self) -> Result<(Held, Submission, Vec<u8>), Failure> {
        let Self { server, client, connection, body, .. } = self;
        let start = |lease: &Lease| Submission::new(&client.engine(&lease.engine)).with_store(server.store.clone());
        if !server.models.has_several() {
            let lease = server.models.lease(0).await?;
            let mut submission = start(&lease);
            let bytes = read_body(body, &server, |bytes| reserve(&mut submission, bytes)).await?;
            return Ok((Held { _connection: connection.keep_open(), _model: lease }, submission, bytes));
        }
        let mut share = server.waiting_bodies.try_acquire_many(0).map_err(internal)?;
        let grow = |bytes: usize| {
            let more = u32::try_from(bytes - share.num_permits()).unwrap_or(u32::MAX);
            let message = "requests that wait for their models fill request_memory_mib; try again later, or raise it";
            let more = server.waiting_bodies.try_acquire_many(more);
            more.map(|more| share.merge(more)).map_err(|_| Failure::new(StatusCode::TOO_MANY_REQUESTS, message))
        };
        let bytes = read_body(body, &server, grow).await?;
        let _connection = connection.keep_open();
        let (name, bytes) = spawn_blocking(|| (requested_model(&bytes), bytes)).await.map_err(internal)?;
        let lease = server.models.lease(server.models.find(name?.as_deref())?).await?;
        let mut submission = start(&lease);
        reserve(&mut submission, bytes.capacity())?;
        Ok((Held { _connection, _model: lease }, submission, bytes))
    }
}

fn reserve(submission: &mut Submission, bytes: usize) -> Result<(), Failure> {
    submission.reserve(bytes).map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => Failure::new(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
        _ => error.into(),
    })
}

/// A handler is dropped when its client leaves.
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

async fn read_body(
    body: Body,
    server: &Server,
    mut reserve: impl FnMut(usize) -> Result<(), Failure>,
) -> Result<Vec<u8>, Failure> {
    let Server { max_body_mib, client_timeout, .. } = *server;
    let check = |bytes: usize| {
        let message =
            || format!("the request is larger than the limit of {max_body_mib} MiB; --max-body-mib raises it");
        if bytes > max_body_mib << 20 { Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message())) } else { Ok(()) }
    };
    check(body.size_hint().lower() as usize)?;
    let mut pieces = body.into_data_stream();
    let mut bytes = Vec::new();
    let began = Instant::now();
    loop {
        let earned = began + Duration::from_secs_f64(bytes.len() as f64 / SLOWEST_RATE);
        let Ok(piece) = timeout_at(earned.min(Instant::now()) + client_timeout, pieces.next()).await else {
            let message =
                format!("the request stalled after {} bytes; --client-timeout-s allows more time", bytes.len());
            return Err(Failure::new(StatusCode::REQUEST_TIMEOUT, message));
        };
        let Some(piece) = piece else { return Ok(bytes) };
        let piece = piece.map_err(|cause| Failure::invalid(format!("cannot read the request: {cause}")))?;
        let length = bytes.len() + piece.len();
        check(length)?;
        // RAM is reserved as the bytes come, as a client that only announces them must not hold any.
        let capacity = length.next_power_of_two().min(max_body_mib << 20);
        reserve(capacity)?;
        bytes.reserve_exact(capacity - bytes.len());
        bytes.extend_from_slice(&piece);
    }
}

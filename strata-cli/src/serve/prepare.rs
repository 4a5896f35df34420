//! From a request's bytes to the engine's queue. The body is read within its limits, and all further work happens off
//! the server's thread, only for as long as the client waits.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use strata_core::protocol::{Cancellation, Submission};
use strata_core::{Engine, ErrorKind};
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, InUse};
use super::failure::Failure;
use super::log::Entry;
use super::{Server, internal};

/// Past its first timeout, a body must arrive at this many bytes a second on average.
const SLOWEST_RATE: f64 = 16_384.0;
/// From this size on, preparing a body may leave tens of megabytes with the allocator.
const LARGE_BODY: usize = 256 << 10;

/// An admitted request whose body is yet to be read.
pub struct Call {
    pub server: Arc<Server>,
    /// In the scope of the client's key.
    engine: Engine,
    pub entry: Entry,
    connection: Connection,
    body: Body,
}

impl FromRequest<Arc<Server>> for Call {
    type Rejection = Failure;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, Failure> {
        let (mut head, body) = request.into_parts();
        let passed = (head.extensions.remove(), head.extensions.remove(), head.extensions.remove());
        let (Some(engine), Some(entry), Some(connection)) = passed else {
            return Err(internal("a request has not passed the guard").into());
        };
        Ok(Self { server: server.clone(), engine, entry, connection, body })
    }
}

impl Call {
    /// Gives the body's JSON to `work`, on another thread. The [`InUse`] must last until the response is sent.
    pub async fn prepare<T: Send + 'static>(
        self,
        work: impl FnOnce(&mut Submission, Value) -> strata_core::Result<T> + Send + 'static,
    ) -> Result<(T, InUse), Failure> {
        let Self { server, engine, connection, body, .. } = self;
        let prepared = async {
            let mut submission = Submission::new(&engine).with_store(server.store.clone());
            let bytes = read_body(body, &server, &mut submission).await?;
            let in_use = connection.keep_open();
            let _cancel = CancelOnDrop(submission.cancellation());
            let task = tokio::task::spawn_blocking(move || {
                let is_large = bytes.len() >= LARGE_BODY;
                let prepared = submission.parse(bytes).and_then(|json| work(&mut submission, json));
                if is_large {
                    return_freed_memory();
                }
                prepared
            });
            Ok((task.await.map_err(internal)??, in_use))
        };
        tokio::select! {
            prepared = prepared => prepared,
            () = server.stopping.clone().wait() => Err(Failure::stopping()),
        }
    }
}

/// glibc keeps what a thread has freed for that thread, so in time each would hold as much as its largest request.
fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and any thread may call it at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A handler is dropped when its client leaves.
struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

async fn read_body(body: Body, server: &Server, submission: &mut Submission) -> Result<Vec<u8>, Failure> {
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
        submission.reserve(capacity).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => Failure::new(StatusCode::PAYLOAD_TOO_LARGE, error.to_string()),
            _ => error.into(),
        })?;
        bytes.reserve_exact(capacity - bytes.len());
        bytes.extend_from_slice(&piece);
    }
}

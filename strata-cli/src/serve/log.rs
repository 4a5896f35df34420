//! A line on stderr for each request. It holds no text of the request's or the answer's, and so no error's message.

use std::fmt::Write;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use strata_core::protocol::ApiError;
use strata_core::{Event, Result, Usage};

use super::failure::Failure;
use super::{internal, page};
use crate::console;

/// Further lines are dropped while so many wait, as they do if nobody reads stderr.
const BACKLOG: usize = 4096;
const LAST_LINES_WAIT: Duration = Duration::from_millis(200);
/// nginx's status for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;

/// Lines are written by a thread of their own, so that a full pipe holds up no request.
#[derive(Clone)]
pub struct RequestLog(SyncSender<String>);

/// Waits a moment for the last lines, once every [`RequestLog`] is dropped.
pub struct LogWriter(Receiver<()>);

impl RequestLog {
    pub fn start() -> Result<(Self, LogWriter)> {
        let (lines, waiting) = sync_channel::<String>(BACKLOG);
        let (end, ended) = sync_channel(1);
        let write = move || {
            waiting.into_iter().for_each(console::note);
            end.send(()).ok();
        };
        std::thread::Builder::new().name("strata-log".into()).spawn(write).map_err(internal)?;
        Ok((Self(lines), LogWriter(ended)))
    }
}

impl Drop for LogWriter {
    fn drop(&mut self) {
        self.0.recv_timeout(LAST_LINES_WAIT).ok();
    }
}

/// What is known of a request. The line is written when the last clone is dropped, which is when its response ends.
#[derive(Clone)]
pub struct Entry(Arc<Mutex<Line>>);

struct Line {
    log: RequestLog,
    began: Instant,
    route: String,
    status: u16,
    /// Summed over its answers, once one has begun.
    usage: Option<Usage>,
    finish: Option<&'static str>,
    error: Option<&'static str>,
}

impl Entry {
    pub fn count(&self, event: &Event) {
        let mut line = self.lock();
        match event {
            // So it stays, unless the answer comes to its end.
            Event::Progress { .. } => line.finish = Some("cancelled"),
            Event::Done(done) => {
                line.finish = Some(done.reason.name());
                let total = line.usage.get_or_insert_default();
                total.prompt_tokens += done.usage.prompt_tokens;
                total.cached_tokens += done.usage.cached_tokens;
                total.completion_tokens += done.usage.completion_tokens;
            }
            _ => {}
        }
    }

    /// For a request that has no answer but its embeddings.
    pub fn count_inputs(&self, tokens: usize) {
        self.lock().usage.get_or_insert_default().prompt_tokens += tokens;
    }

    pub fn fail(&self, error: &ApiError) {
        let mut line = self.lock();
        line.finish = None;
        line.error = error.code().or(Some(if error.status() < 500 { "invalid_request" } else { "server_error" }));
    }

    fn lock(&self) -> MutexGuard<'_, Line> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let mut text = format!("request {} status={}", self.route, self.status);
        if let Some(Usage { prompt_tokens, cached_tokens, completion_tokens, .. }) = self.usage {
            write!(text, " prompt_tokens={prompt_tokens} cached_tokens={cached_tokens}").ok();
            write!(text, " completion_tokens={completion_tokens}").ok();
        }
        text.extend(self.finish.map(|reason| format!(" finish={reason}")));
        text.extend(self.error.map(|code| format!(" error={code}")));
        self.log.0.try_send(format!("{text} ms={}", self.began.elapsed().as_millis())).ok();
    }
}

/// Stands before all else. The routes that are polled, and the page's files, are left out.
pub async fn record(State(log): State<RequestLog>, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    if matches!(path, "/health" | "/metrics" | "/live") || path.starts_with("/live/") || page::has_file(path) {
        return next.run(request).await;
    }
    let route = format!("method={:.16} path={:.100}", request.method().as_str(), path.escape_debug().to_string());
    let line = Line { log, began: Instant::now(), route, status: CLIENT_LEFT, usage: None, finish: None, error: None };
    let entry = Entry(Arc::new(line.into()));
    request.extensions_mut().insert(entry.clone());
    let response = next.run(request).await;
    entry.lock().status = response.status().as_u16();
    if let Some(Failure(error)) = response.extensions().get() {
        entry.fail(error);
    }
    response
}

//! What both APIs do with a request: read its body, give it to the engine, and send the answer whole or as it comes.
//!
//! A client that leaves drops its handler or its response, and with that the [`Stream`], which cancels the request.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use strata_core::internal::{parse_flag, parse_json};
use strata_core::{Engine, Event, Request, Stream};
use tokio::sync::Notify;

use super::failure::{Failure, reply};
use super::{Server, Stopping, internal};

/// The longest silence on a stream, so that proxies and clients outlast a long prompt or queue.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Writes one answer in an API's format: as a whole, or as server-sent events, never both.
pub trait Encoder: Send + 'static {
    const KEEP_ALIVE: &str;
    /// Takes in an event, and returns the response after the last.
    fn whole(&mut self, event: &Event) -> Option<Value>;
    fn stream(&mut self, event: &Event, out: &mut String);
    fn stream_failure(failure: &Failure, out: &mut String);
}

/// Reads a JSON body and works on it off the server's thread, as megabytes take a while to parse and tokenize.
pub async fn with_json<T: Send + 'static>(
    server: &Server,
    body: Body,
    work: impl FnOnce(&Engine, Value) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let (bytes, engine) = (read_body(body, server.max_body_mib).await?, server.engine.clone());
    let task = tokio::task::spawn_blocking(move || match parse_json("the request", &bytes)? {
        json @ Value::Object(_) => work(&engine, json),
        _ => Err(Failure::invalid("the request must be a JSON object")),
    });
    task.await.map_err(internal)?
}

async fn read_body(body: Body, limit_mib: usize) -> Result<Vec<u8>, Failure> {
    let check = |bytes: usize| {
        let message = || format!("the request is larger than the limit of {limit_mib} MiB; --max-body-mib raises it");
        if bytes > limit_mib << 20 { Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message())) } else { Ok(()) }
    };
    check(body.size_hint().lower() as usize)?;
    let (mut bytes, mut pieces) = (Vec::new(), body.into_data_stream());
    while let Some(piece) = pieces.next().await {
        bytes.extend_from_slice(&piece.map_err(|cause| Failure::invalid(format!("cannot read the request: {cause}")))?);
        check(bytes.len())?;
    }
    Ok(bytes)
}

/// Answers the request that `translate` makes of a body.
pub async fn respond<E: Encoder>(
    server: &Server,
    body: Body,
    translate: impl FnOnce(&Engine, Value) -> Result<(Request, E), Failure> + Send + 'static,
) -> Result<Response, Failure> {
    let submit = |engine: &Engine, json: Value| {
        let is_streamed = flag("stream", &json["stream"])?;
        let (request, encoder) = translate(engine, json)?;
        Ok((engine.submit(&request)?, encoder, is_streamed))
    };
    let (stream, mut encoder, is_streamed) = with_json(server, body, submit).await?;
    let events = Events::new(stream, server.stopping.clone());
    if is_streamed {
        let body = Body::from_stream(stream::unfold(Some((events, encoder)), |state| async {
            let (events, mut encoder) = state?;
            let (text, has_ended) = events.next_frames(&mut encoder).await;
            Some((Ok::<_, Infallible>(text), (!has_ended).then_some((events, encoder))))
        }));
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        return Ok((headers, [("x-accel-buffering", "no")], body).into_response());
    }
    loop {
        if let Some(response) = encoder.whole(&events.next().await?) {
            return Ok(reply(&response));
        }
    }
}

pub fn flag(name: &str, value: &Value) -> Result<bool, Failure> {
    let flag = if value.is_null() { Some(false) } else { parse_flag(value.to_string().trim_matches('"')) };
    flag.ok_or_else(|| Failure::invalid(format!("{name} must be true or false")))
}

/// A [`Stream`] that is awaited.
struct Events {
    stream: Stream,
    news: Arc<Notify>,
    stopping: Stopping,
}

impl Events {
    fn new(stream: Stream, stopping: Stopping) -> Self {
        let news = Arc::new(Notify::new());
        let waker = news.clone();
        stream.set_waker(move || waker.notify_one());
        Self { stream, news, stopping }
    }

    fn ready(&self) -> Option<Result<Event, Failure>> {
        self.stream.next_within(Duration::ZERO).map_err(Failure::from).transpose()
    }

    async fn next(&self) -> Result<Event, Failure> {
        loop {
            if let Some(event) = self.ready() {
                return event;
            }
            tokio::select! {
                () = self.news.notified() => {}
                () = self.stopping.clone().wait() => {
                    return Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
                }
            }
        }
    }

    /// Waits for something to send, and says whether that is the end. A window's tokens go out in one write.
    async fn next_frames<E: Encoder>(&self, encoder: &mut E) -> (String, bool) {
        let (mut out, deadline) = (String::new(), tokio::time::Instant::now() + KEEP_ALIVE);
        while out.is_empty() {
            let Ok(first) = tokio::time::timeout_at(deadline, self.next()).await else {
                return (E::KEEP_ALIVE.into(), false);
            };
            for event in std::iter::once(first).chain(std::iter::from_fn(|| self.ready())) {
                match &event {
                    Ok(event) => encoder.stream(event, &mut out),
                    Err(failure) => E::stream_failure(failure, &mut out),
                }
                if matches!(event, Ok(Event::Done(_)) | Err(_)) {
                    return (out, true);
                }
            }
        }
        (out, false)
    }
}

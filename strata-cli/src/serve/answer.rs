//! What every API does with a request: give it to the engine, and send the answer whole or as it comes.
//!
//! A client that leaves drops its handler or its response, and with that the [`Stream`], which cancels the request.
//! Text is made only as the client takes it, a frame at a time, so a long answer holds up no other connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use strata_core::protocol::{Api, Encoder};
use strata_core::{Event, Stream};
use tokio::sync::Notify;
use tokio::task::{coop, yield_now};
use tokio::time::{Instant, timeout_at};

use super::Stopping;
use super::failure::Failure;
use super::log::Entry;
use super::prepare::{Call, Held};

/// The longest silence on a stream, so that proxies and clients outlast a long prompt or queue.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// After making this much of one response, the server's thread turns to the other connections.
const FRAME_BYTES: usize = 64 << 10;

pub async fn respond(call: Call, api: Api) -> Result<Response, Failure> {
    let stopping = call.server.stopping.clone();
    let entry = call.entry.clone();
    let ((streams, encoder), _held) = call.prepare(move |submission, json| submission.answer(api, json)).await?;
    if let Some(error) = encoder.error() {
        entry.fail(error);
    }
    let mut answer = Answer { events: Events::new(streams, stopping, entry), encoder, _held };
    if answer.encoder.is_streamed() {
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        return Ok((headers, [("x-accel-buffering", "no")], Body::from_stream(answer.frames())).into_response());
    }
    answer.collect().await?;
    let mut first = String::new();
    answer.fill(&mut first);
    let body = if answer.encoder.has_text() {
        Body::from_stream(stream::iter([Ok(first)]).chain(answer.frames()))
    } else {
        Body::from(first)
    };
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// An answer between the engine and its client.
struct Answer {
    events: Events,
    encoder: Encoder,
    /// Last, as it must outlast the streams.
    _held: Held,
}

impl Answer {
    /// Moves text into the frame, until that is full or there is no more.
    fn fill(&mut self, frame: &mut String) {
        while frame.len() < FRAME_BYTES
            && let Some(piece) = self.encoder.next()
        {
            *frame += &piece;
        }
    }

    /// Waits for the end, after which the encoder has the whole response.
    async fn collect(&mut self) -> Result<(), Failure> {
        while !self.encoder.has_ended() {
            self.encoder.push(&self.events.next().await?);
            coop::consume_budget().await;
        }
        Ok(())
    }

    fn frames(self) -> impl futures_util::Stream<Item = Result<String, Infallible>> {
        stream::unfold(self, |mut answer| async { Some((Ok(answer.next_frame().await?), answer)) })
    }

    /// Waits for something to send, unless all is sent. A window's tokens go out in one write.
    async fn next_frame(&mut self) -> Option<String> {
        if self.encoder.has_text() {
            yield_now().await;
        }
        let mut frame = String::new();
        let deadline = Instant::now() + KEEP_ALIVE;
        loop {
            self.fill(&mut frame);
            if self.encoder.has_ended() || self.encoder.has_text() {
                return Some(frame).filter(|frame| !frame.is_empty());
            }
            let event = match self.events.ready() {
                Some(event) => event,
                None if !frame.is_empty() => return Some(frame),
                None => match timeout_at(deadline, self.events.next()).await {
                    Ok(event) => event,
                    Err(_) => return Some(self.encoder.keep_alive().into()),
                },
            };
            match &event {
                Ok(event) => self.encoder.push(event),
                Err(Failure(error)) => {
                    self.events.entry.fail(error);
                    self.encoder.push_error(error);
                }
            }
        }
    }
}

/// A request's streams, which are awaited one after the other.
struct Events {
    streams: Vec<Stream>,
    /// How many have ended.
    finished: usize,
    news: Arc<Notify>,
    stopping: Stopping,
    entry: Entry,
}

impl Events {
    fn new(streams: Vec<Stream>, stopping: Stopping, entry: Entry) -> Self {
        let news = Arc::new(Notify::new());
        for stream in &streams {
            let waker = news.clone();
            stream.set_waker(move || waker.notify_one());
        }
        Self { streams, finished: 0, news, stopping, entry }
    }

    fn ready(&mut self) -> Option<Result<Event, Failure>> {
        let event = self.streams.get(self.finished)?.next_within(Duration::ZERO).map_err(Failure::from).transpose()?;
        if let Ok(event) = &event {
            self.entry.count(event);
            self.finished += usize::from(matches!(event, Event::Done(_)));
        }
        Some(event)
    }

    async fn next(&mut self) -> Result<Event, Failure> {
        loop {
            if let Some(event) = self.ready() {
                return event;
            }
            tokio::select! {
                () = self.news.notified() => {}
                () = self.stopping.clone().wait() => return Err(Failure::stopping()),
            }
        }
    }
}

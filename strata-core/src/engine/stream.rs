//! Carries one request's events from the worker to whoever reads them.
//!
//! Events wait in RAM that was reserved for them, so a slow reader holds up no answer.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::backlog::Backlog;
use super::budget::Reservation;
use super::{Done, Engine, Event, FinishReason, Timings, Usage, demand, lock};
use crate::Result;

type Waker = Box<dyn Fn() + Send>;

struct State {
    events: Backlog,
    /// For all events so far, and those that are expected.
    reservation: Reservation,
    bytes_sent: usize,
    /// What follows the events.
    end: Option<Result<Done>>,
    /// As of the last event, for a cancellation to report.
    usage: Usage,
}

pub(super) struct Channel {
    state: Mutex<State>,
    changed: Condvar,
    /// Locked while it is called, so that it is never called once it has been replaced.
    waker: Mutex<Option<Waker>>,
    cancelled: AtomicBool,
}

impl Channel {
    pub fn new(reservation: Reservation) -> Self {
        let state =
            State { events: Backlog::default(), reservation, bytes_sent: 0, end: None, usage: Usage::default() };
        Self {
            state: state.into(),
            changed: Condvar::new(),
            waker: Mutex::default(),
            cancelled: AtomicBool::new(false),
        }
    }

    pub fn cancelled(&self) -> &AtomicBool {
        &self.cancelled
    }

    /// Ends the answer with an error if it outgrows its reservation and no more RAM is to be had.
    pub fn send(&self, events: impl IntoIterator<Item = Event>, usage: Usage) {
        self.change(|state| {
            for event in events {
                state.bytes_sent += demand::event(&event);
                state.events.push(event);
            }
            state.usage = usage;
            if let Err(error) = state.reservation.grow_to(state.bytes_sent) {
                state.end = Some(Err(error));
                self.cancelled.store(true, Ordering::Relaxed);
            }
        });
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).end.is_some()
    }

    pub fn end(&self, end: Result<Done>) {
        self.change(|state| state.end = Some(end));
    }

    /// Changes the state and wakes the reader, unless the stream has ended.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        if state.end.is_none() {
            change(&mut state);
            if let State { end: Some(_), reservation, bytes_sent, .. } = &mut *state {
                reservation.shrink_to(*bytes_sent);
            }
            drop(state);
            self.changed.notify_all();
            if let Some(wake) = &*lock(&self.waker) {
                // One reader's bug must not stop the engine, or keep other readers from hearing that it has stopped.
                catch_unwind(AssertUnwindSafe(wake)).ok();
            }
        }
    }
}

/// The events of one request. Any thread may call it. Dropping it cancels the request.
///
/// It keeps its engine alive, so the two can be dropped in either order.
pub struct Stream {
    channel: Arc<Channel>,
    engine: Engine,
    /// Otherwise the RAM of the events is given back once the last is read.
    reserved_until_dropped: bool,
}

impl Stream {
    pub(super) fn new(channel: Arc<Channel>, engine: Engine) -> Self {
        Self { channel, engine, reserved_until_dropped: false }
    }

    pub(crate) fn reserved_until_dropped(mut self) -> Self {
        self.reserved_until_dropped = true;
        self
    }

    /// Waits for the next event. After [`Event::Done`] or an error, every call gives that again.
    pub fn next(&self) -> Result<Event> {
        loop {
            if let Some(event) = self.next_within(Duration::MAX)? {
                return Ok(event);
            }
        }
    }

    /// Like [`Stream::next`], but gives `None` if no event comes in time. A zero timeout only looks.
    pub fn next_within(&self, timeout: Duration) -> Result<Option<Event>> {
        let Channel { state, changed, .. } = &*self.channel;
        let waited =
            changed.wait_timeout_while(lock(state), timeout, |state| state.events.is_empty() && state.end.is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(event) = state.events.pop() {
            return Ok(Some(event));
        }
        let Some(end) = state.end.clone() else { return Ok(None) };
        state.events = Backlog::default();
        if !self.reserved_until_dropped {
            state.reservation.shrink_to(0);
        }
        end.map(|done| Some(Event::Done(done)))
    }

    /// Hands every event to `handle`, the last included, and returns how the answer ended.
    pub fn read_all<E: From<crate::Error>>(&self, mut handle: impl FnMut(&Event) -> Result<(), E>) -> Result<Done, E> {
        loop {
            let event = self.next()?;
            handle(&event)?;
            if let Event::Done(done) = event {
                return Ok(done);
            }
        }
    }

    /// For event loops: calls `wake` now, and whenever there may be something new to read. It runs on whichever thread
    /// made the news, so it must return quickly and must not call this stream.
    pub fn set_waker(&self, wake: impl Fn() + Send + 'static) {
        lock(&self.channel.waker).insert(Box::new(wake))();
    }

    /// Ends the answer at once: after the events that already wait comes [`FinishReason::Cancelled`].
    pub fn cancel(&self) {
        self.channel.cancelled.store(true, Ordering::Relaxed);
        self.engine.inner.thread.queue.drop_cancelled();
        self.channel.change(|state| {
            let reason = FinishReason::Cancelled;
            let timings = Timings::default();
            state.end = Some(Ok(Done { reason, stop_string: None, usage: state.usage, timings, warnings: Vec::new() }));
        });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        lock(&self.channel.waker).take();
        self.cancel();
    }
}

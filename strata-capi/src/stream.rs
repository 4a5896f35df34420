//! `strata_stream`: the events of one request.
//!
//! One thread may cancel a stream while another reads it. So the exports take raw pointers and share the handle, and
//! what reading changes lies behind a lock.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use strata_core::protocol::Submission;
use strata_core::{Engine, Error, ErrorKind, Event, Request, Response, Result, Stream};

use crate::arguments::given;
use crate::error::{ErrorOut, call, make, quietly, strata_status};
use crate::event::strata_event;
use crate::os::Signal;
use crate::results::release_display;

/// The events of one request. They wait until they are read, so a slow reader holds up no other request.
pub struct strata_stream {
    events: Stream,
    reader: Mutex<Reader>,
}

struct Reader {
    response: Response,
    /// The event that C has borrowed.
    current: Option<strata_event>,
    /// Raised for each event, once the host has asked for one.
    signal: Option<Arc<Signal>>,
}

impl strata_stream {
    pub(crate) fn start(engine: &Engine, submission: &mut Submission, request: &Request) -> Result<Box<Self>> {
        let reader = Reader { response: Response::new(engine, request), current: None, signal: None };
        Ok(Box::new(Self { events: submission.submit(request)?, reader: Mutex::new(reader) }))
    }

    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self, reader: &Reader, timeout: Duration) -> Result<Option<Event>> {
        match (self.events.next_within(timeout)?, &reader.signal) {
            (None, Some(signal)) => {
                signal.clear();
                // An event may have come just before.
                let late = self.events.next_within(Duration::ZERO);
                if !matches!(late, Ok(None)) {
                    signal.raise();
                }
                late
            }
            (event, _) => Ok(event),
        }
    }
}

/// Waits for the next event, for at most `timeout_ms`; a negative timeout is none, and 0 only looks.
/// The event lasts until the stream gives another or is freed. After STRATA_EVENT_DONE or a failure, each call gives
/// that again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_stream_next(
    stream: *mut strata_stream,
    timeout_ms: c_int,
    event: Option<&mut MaybeUninit<*const strata_event>>,
    error: ErrorOut,
) -> strata_status {
    let mut timed_out = false;
    let status = call(error, || {
        // SAFETY: the header's contract.
        let stream = given("stream", unsafe { stream.as_ref() })?;
        let place = given("event", event)?;
        let reader = &mut *stream.reader();
        let event = stream.next(reader, u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis))?;
        timed_out = event.is_none();
        if let Some(event) = event {
            place.write(reader.current.insert(strata_event::new(&event, reader.response.chunk_json(&event))));
        }
        Ok(())
    });
    if timed_out { strata_status::StrataTimeout } else { status }
}

/// Waits for the end, and gives the events that were not yet read as one OpenAI-style response.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_stream_collect_json(
    stream: *mut strata_stream,
    json: Option<&mut MaybeUninit<*mut c_char>>,
    error: ErrorOut,
) -> strata_status {
    make("json", json, error, || {
        // SAFETY: the header's contract.
        let stream = given("stream", unsafe { stream.as_ref() })?;
        let mut reader = stream.reader();
        loop {
            if let Some(response) = reader.response.collect_json(&stream.events.next()?) {
                return release_display(response);
            }
        }
    })
}

/// A descriptor for poll, epoll or any event loop. It is readable whenever an event may be waiting, until
/// strata_stream_next returns STRATA_TIMEOUT. It belongs to the stream: do not read or close it.
/// On Windows, `(HANDLE)(intptr_t)descriptor` is an event that is set at those times, for WaitForMultipleObjects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_stream_descriptor(
    stream: *mut strata_stream,
    descriptor: Option<&mut MaybeUninit<c_int>>,
    error: ErrorOut,
) -> strata_status {
    make("descriptor", descriptor, error, || {
        // SAFETY: the header's contract.
        let stream = given("stream", unsafe { stream.as_ref() })?;
        let mut reader = stream.reader();
        if let Some(signal) = &reader.signal {
            return Ok(signal.descriptor());
        }
        let signal = Signal::new()
            .map_err(|cause| Error::new(ErrorKind::Internal, format!("cannot make a descriptor: {cause}")))?;
        let signal = reader.signal.insert(Arc::new(signal));
        let shared = signal.clone();
        stream.events.set_waker(move || shared.raise());
        Ok(signal.descriptor())
    })
}

/// Ends the answer, even while another thread waits on the stream. After the events that are already there comes
/// STRATA_EVENT_DONE with STRATA_FINISH_CANCELLED. It does nothing to null or to an answer that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_stream_cancel(stream: *mut strata_stream) {
    // SAFETY: the header's contract.
    if let Some(stream) = unsafe { stream.as_ref() } {
        quietly(|| stream.events.cancel());
    }
}

/// Cancels the request if it is still running.
#[unsafe(no_mangle)]
pub extern "C" fn strata_stream_free(stream: Option<Box<strata_stream>>) {
    quietly(|| drop(stream));
}

//! What an engine's callers and its worker share: the requests that wait, and the totals.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::activity::{Monitor, Statistics};
use super::answer::Answer;
use super::budget::Reservation;
use super::lock;
use super::pooling::Embedding;
use super::score::Scoring;
use crate::error::ensure;
use crate::model::PromptImage;
use crate::prefill::Scope;
use crate::{Error, Result};

/// What is done with a prompt after its prefill.
pub enum Task {
    Answer(Box<Answer>),
    Score(Box<Scoring>),
    Embed(Box<Embedding>),
    Save(Transfer),
    /// It has a prompt only if the file's state must be computed again.
    Restore(Transfer),
}

impl Task {
    pub fn cancelled(&self) -> Option<&AtomicBool> {
        match self {
            Self::Answer(answer) => Some(answer.channel.cancelled()),
            Self::Score(_) | Self::Embed(_) | Self::Save(_) | Self::Restore(_) => None,
        }
    }

    pub fn is_cancelled(&self) -> bool {
        match self {
            Self::Embed(embedding) => embedding.cancellation.is_cancelled(),
            _ => self.cancelled().is_some_and(|flag| flag.load(Ordering::Relaxed)),
        }
    }

    pub fn fail(self, error: Error) {
        match self {
            Self::Answer(answer) => answer.channel.end(Err(error)),
            Self::Score(scoring) => scoring.end(Err(error)),
            Self::Embed(embedding) => embedding.end(Err(error)),
            Self::Save(transfer) | Self::Restore(transfer) => _ = transfer.reply.send(Err(error)),
        }
    }
}

/// A call to save a conversation to a file, or to restore one from it.
pub struct Transfer {
    pub path: PathBuf,
    /// Takes the number of its tokens.
    pub reply: SyncSender<Result<usize>>,
}

/// A prompt's images, and the RAM that they hold.
#[derive(Default)]
pub struct Images {
    pub list: Vec<PromptImage>,
    pub reservation: Option<Reservation>,
}

pub struct Job {
    pub scope: Scope,
    pub prompt: Vec<u32>,
    pub images: Images,
    /// The positions after the prompt's end-of-turn tokens.
    pub turn_ends: Vec<usize>,
    pub task: Task,
}

/// A call to give the VRAM back or to take it again. It goes ahead of all jobs.
pub struct Order {
    pub release: bool,
    pub reply: SyncSender<Result<()>>,
}

#[derive(Default)]
struct State {
    orders: VecDeque<Order>,
    jobs: VecDeque<Job>,
    /// Why the worker takes no more jobs.
    closed: Option<Error>,
    statistics: Statistics,
}

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// The most requests that may be active or waiting.
    pub capacity: usize,
    pub monitor: Monitor,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), capacity, monitor: Monitor::default() }
    }

    pub fn push(&self, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        self.check_capacity_in(&state)?;
        state.jobs.push_back(job);
        self.changed.notify_one();
        Ok(())
    }

    /// Sends an active request to the back with its next prompt. It keeps its share of the capacity.
    pub fn push_again(&self, job: Job) {
        let mut state = lock(&self.state);
        state.statistics.active -= 1;
        match state.closed.clone() {
            Some(reason) => job.task.fail(reason),
            None => state.jobs.push_back(job),
        }
    }

    /// Whether a job would be taken now, so that none is prepared in vain.
    pub fn check_capacity(&self) -> Result<()> {
        self.check_capacity_in(&lock(&self.state))
    }

    fn check_capacity_in(&self, state: &State) -> Result<()> {
        state.closed.clone().map_or(Ok(()), Err)?;
        let requests = state.jobs.len() + state.statistics.active;
        ensure!(
            requests < self.capacity,
            Busy,
            "the queue is full with {requests} requests; try again later, or raise max_queue"
        );
        Ok(())
    }

    /// Frees the places and the RAM of the jobs that were cancelled while they waited.
    pub fn drop_cancelled(&self) {
        lock(&self.state).jobs.retain(|job| !job.task.is_cancelled());
    }

    pub fn push_order(&self, order: Order) -> Result<()> {
        let mut state = lock(&self.state);
        state.closed.clone().map_or(Ok(()), Err)?;
        state.orders.push_back(order);
        self.changed.notify_one();
        Ok(())
    }

    pub fn pop_order(&self) -> Option<Order> {
        lock(&self.state).orders.pop_front()
    }

    /// The next job, which then counts as active. There is none while an order waits for the active ones to end.
    pub fn pop(&self) -> Option<Job> {
        let mut state = Some(lock(&self.state)).filter(|state| state.orders.is_empty())?;
        let job = state.jobs.pop_front()?;
        state.statistics.active += 1;
        Some(job)
    }

    /// Sleeps until there is something to do, and returns false if the time ran out first.
    pub fn wait(&self, timeout: Duration) -> bool {
        let is_idle = |state: &mut State| state.jobs.is_empty() && state.orders.is_empty() && state.closed.is_none();
        let waited = self.changed.wait_timeout_while(lock(&self.state), timeout, is_idle);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Refuses this and every later job for the given reason, unless it was closed before.
    pub fn close(&self, reason: &Error) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert_with(|| reason.clone());
        state.statistics.failures += state.jobs.len() as u64;
        state.orders.drain(..).for_each(|order| drop(order.reply.send(Err(reason.clone()))));
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        self.changed.notify_all();
        jobs.into_iter().for_each(|job| job.task.fail(reason.clone()));
    }

    /// Why the worker dropped a caller's reply. Only a panic does that, and the queue is closed right after it.
    pub fn wait_for_closing(&self) -> Error {
        let mut state = lock(&self.state);
        loop {
            match &state.closed {
                Some(reason) => return reason.clone(),
                None => state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    pub fn check_open(&self) -> Result<()> {
        lock(&self.state).closed.clone().map_or(Ok(()), Err)
    }

    pub fn statistics(&self) -> Statistics {
        let state = lock(&self.state);
        Statistics { queued: state.jobs.len(), ..state.statistics }
    }

    pub fn count(&self, update: impl FnOnce(&mut Statistics)) {
        update(&mut lock(&self.state).statistics);
    }
}

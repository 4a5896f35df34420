//! What an engine's callers and its worker share: the requests that wait, and the totals.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::answer::Answer;
use super::lock;
use super::score::Scoring;
use crate::error::ensure;
use crate::{Error, Result};

/// An engine's totals since it opened.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that have a slot now.
    pub active: usize,
    /// Requests that wait for one now.
    pub queued: usize,
    /// Answers that have ended, the cancelled ones included.
    pub answers: u64,
    /// Requests that ended in an error after they were accepted.
    pub failures: u64,
    /// Tokens in the prompts of those answers.
    pub prompt_tokens: u64,
    /// Of those, found in the cache.
    pub cached_tokens: u64,
    /// Tokens in those answers.
    pub completion_tokens: u64,
    /// Drafts that joined a window.
    pub drafts_offered: u64,
    /// Drafts that were right.
    pub drafts_accepted: u64,
    /// Time spent on prompts.
    pub prompt_time: Duration,
    /// Time spent on windows and drafts.
    pub decode_time: Duration,
    /// Uses of an expert that was in VRAM.
    pub experts_from_vram: u64,
    /// Uses of an expert that the GPU read over PCIe.
    pub experts_from_link: u64,
    /// Uses of an expert that the CPU computed.
    pub experts_from_cpu: u64,
    /// Experts swapped into VRAM.
    pub expert_swaps: u64,
}

/// What is done with a prompt once it is read.
pub enum Task {
    Answer(Box<Answer>),
    Score(Box<Scoring>),
}

impl Task {
    pub fn is_cancelled(&self) -> bool {
        matches!(self, Self::Answer(answer) if answer.channel.cancelled().load(Ordering::Relaxed))
    }

    pub fn fail(self, error: Error) {
        match self {
            Self::Answer(answer) => answer.channel.end(Err(error)),
            Self::Score(scoring) => scoring.end(Err(error)),
        }
    }
}

pub struct Job {
    pub prompt: Vec<u32>,
    /// The positions after the prompt's end-of-turn tokens.
    pub turn_ends: Vec<usize>,
    pub task: Task,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// Why the worker takes no more jobs.
    closed: Option<Error>,
    statistics: Statistics,
}

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    /// The most requests that may be active or waiting.
    capacity: usize,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), capacity }
    }

    pub fn push(&self, job: Job) -> Result<()> {
        let mut state = lock(&self.state);
        state.closed.clone().map_or(Ok(()), Err)?;
        state.jobs.retain(|job| !job.task.is_cancelled());
        let requests = state.jobs.len() + state.statistics.active;
        ensure!(
            requests < self.capacity,
            Busy,
            "the queue is full with {requests} requests; try again later, or raise max_queue"
        );
        state.jobs.push_back(job);
        self.changed.notify_one();
        Ok(())
    }

    /// The next job, which then counts as active.
    pub fn pop(&self) -> Option<Job> {
        let mut state = lock(&self.state);
        let job = std::iter::from_fn(|| state.jobs.pop_front()).find(|job| !job.task.is_cancelled())?;
        state.statistics.active += 1;
        Some(job)
    }

    /// Sleeps until there may be a job.
    pub fn wait(&self) {
        let state = self.changed.wait_while(lock(&self.state), |state| state.jobs.is_empty() && state.closed.is_none());
        drop(state.unwrap_or_else(PoisonError::into_inner));
    }

    /// Refuses this and every later job for the given reason, unless it was closed before.
    pub fn close(&self, reason: &Error) {
        let mut state = lock(&self.state);
        state.closed.get_or_insert_with(|| reason.clone());
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        self.changed.notify_one();
        jobs.into_iter().for_each(|job| job.task.fail(reason.clone()));
    }

    pub fn check_open(&self) -> Result<()> {
        lock(&self.state).closed.clone().map_or(Ok(()), Err)
    }

    pub fn statistics(&self) -> Statistics {
        let state = lock(&self.state);
        Statistics { queued: state.jobs.iter().filter(|job| !job.task.is_cancelled()).count(), ..state.statistics }
    }

    pub fn count(&self, update: impl FnOnce(&mut Statistics)) {
        update(&mut lock(&self.state).statistics);
    }
}

//! What an engine is doing, for a live view. The worker publishes it, so a reader never waits for a pass.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::{Engine, Statistics, lock};
use crate::backend::{ExpertUse, MemoryUse, Occupancy};
use crate::decode::Tally;
use crate::prefill::Scope;

/// The least time between two updates of a busy engine. Figures for single windows would tell of an answer's text.
const INTERVAL: Duration = Duration::from_secs(1);

/// An engine's work and memory. While it is busy, they are updated once a second.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Activity {
    /// The totals, with the tokens and drafts of the answers in progress.
    pub totals: Statistics,
    /// Over all cards.
    pub vram: MemoryUse,
    /// Without the prefix cache and the requests.
    pub ram: MemoryUse,
    /// The routed experts of each layer that has some. Routing follows the text, so there are none once the engine
    /// has had a request from any scope but that of this handle.
    pub experts: Option<Vec<Vec<ExpertUse>>>,
}

/// The scopes whose requests an engine has taken.
#[derive(Clone, Copy, Default)]
enum Users {
    #[default]
    None,
    One(Scope),
    Several,
}

impl Users {
    fn are_only(self, scope: Scope) -> bool {
        match self {
            Self::None => true,
            Self::One(user) => user == scope,
            Self::Several => false,
        }
    }
}

#[derive(Default)]
struct State {
    totals: Statistics,
    occupancy: Occupancy,
    published: Option<Instant>,
    /// Whether anybody has looked since then. An engine that nobody watches does no work for it while it decodes.
    was_read: bool,
    users: Users,
}

#[derive(Default)]
pub struct Monitor(Mutex<State>);

impl Monitor {
    /// Must come before the request's first pass.
    pub fn admit(&self, scope: Scope) {
        let users = &mut lock(&self.0).users;
        *users = if users.are_only(scope) { Users::One(scope) } else { Users::Several };
    }

    pub fn is_due(&self) -> bool {
        let State { published, was_read, .. } = *lock(&self.0);
        published.is_none_or(|time| was_read && time.elapsed() >= INTERVAL)
    }

    /// `answers` are those in progress.
    pub fn publish(&self, mut totals: Statistics, answers: impl Iterator<Item = Tally>, occupancy: Occupancy) {
        for Tally { windows, drafts_offered, drafts_accepted, .. } in answers {
            totals.completion_tokens += (1 + windows + drafts_accepted) as u64;
            totals.drafts_offered += drafts_offered as u64;
            totals.drafts_accepted += drafts_accepted as u64;
        }
        let mut state = lock(&self.0);
        *state = State { totals, occupancy, published: Some(Instant::now()), was_read: false, users: state.users };
    }
}

impl Engine {
    /// What the engine is doing, and where its memory went.
    pub fn activity(&self) -> Activity {
        let Statistics { active, queued, request_bytes, .. } = self.statistics();
        let mut state = lock(&self.inner.thread.queue.monitor.0);
        state.was_read = true;
        Activity {
            totals: Statistics { active, queued, request_bytes, ..state.totals },
            vram: state.occupancy.vram,
            ram: state.occupancy.ram,
            experts: state.users.are_only(self.scope).then(|| state.occupancy.experts.clone()),
        }
    }
}

//! An engine's totals, and what it is doing. The worker publishes that, so a reader never waits for a pass.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::lock;
use crate::backend::{ExpertUse, MemoryUse, Occupancy};
use crate::decode::Tally;
use crate::prefill::Scope;

/// The least time between two updates of a busy engine. Figures for single windows would tell of an answer's text.
const INTERVAL: Duration = Duration::from_secs(1);

/// An engine's totals since it opened.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Statistics {
    /// Requests that have a slot now.
    pub active: usize,
    /// Requests that wait for one now.
    pub queued: usize,
    /// Bytes of `request_memory_mib` that requests have reserved now.
    pub request_bytes: usize,
    /// Answers that have ended, those that were cancelled after their first token included.
    pub answers: u64,
    /// Requests that ended in an error after they were accepted.
    pub failures: u64,
    /// Tokens in the prompts of those answers, and in the inputs of embeddings.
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
    /// Uses of an expert that was in VRAM. This and the next five count only while decoding.
    pub experts_from_vram: u64,
    /// Uses of an expert that the GPU read over PCIe.
    pub experts_from_link: u64,
    /// Uses of an expert that the CPU computed.
    pub experts_from_cpu: u64,
    /// Experts swapped into VRAM.
    pub expert_swaps: u64,
    /// Time in which the CPU computed experts for a GPU.
    pub cpu_expert_time: Duration,
    /// Bytes of experts that were read from the model's files, as RAM lacked them.
    pub bytes_from_files: u64,
    /// Images that went through the vision encoder.
    pub images_encoded: u64,
    /// Whether the engine has given its VRAM back.
    pub vram_released: bool,
}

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

    /// The latest figures as `scope` may see them, with the queue as it is `now`.
    pub fn read(&self, scope: Scope, now: Statistics) -> Activity {
        let Statistics { active, queued, request_bytes, .. } = now;
        let mut state = lock(&self.0);
        state.was_read = true;
        Activity {
            totals: Statistics { active, queued, request_bytes, ..state.totals },
            vram: state.occupancy.vram,
            ram: state.occupancy.ram,
            experts: state.users.are_only(scope).then(|| state.occupancy.experts.clone()),
        }
    }
}

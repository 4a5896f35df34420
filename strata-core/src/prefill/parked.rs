//! Conversations that gave up their slots and wait in RAM, within a budget.

use super::Conversation;
use crate::backend::Footprint;

pub const MOST_PARKED: usize = 16;

pub struct Parked {
    pub conversation: Conversation,
    /// Its KV cache. Empty if only the tokens are remembered, to recognise the conversation should it return.
    pub pages: Vec<Vec<u8>>,
}

pub struct ParkedList {
    /// The least recent is first. One is added only after the [`ParkedList::excess`] has gone.
    pub list: Vec<Parked>,
    budget: usize,
    checkpoint_bytes: usize,
    page_bytes: usize,
}

impl ParkedList {
    pub fn new(budget: usize, footprint: Footprint) -> Self {
        Self { list: Vec::new(), budget, checkpoint_bytes: footprint.checkpoint, page_bytes: footprint.page }
    }

    /// Whether these fit in the budget together, once their pages are filled.
    pub fn fits<'a>(&self, conversations: impl IntoIterator<Item = &'a Parked>) -> bool {
        let bytes = |parked: &Parked| {
            parked.conversation.checkpoints.len() * self.checkpoint_bytes + parked.pages.len() * self.page_bytes
        };
        conversations.into_iter().map(bytes).sum::<usize>() <= self.budget
    }

    /// How many of the oldest must go for those that are coming.
    pub fn excess(&self, coming: &[&Parked]) -> usize {
        let has_room = |rest: &[Parked]| {
            rest.len() + coming.len() <= MOST_PARKED && self.fits(rest.iter().chain(coming.iter().copied()))
        };
        (0..self.list.len()).find(|&oldest| has_room(&self.list[oldest..])).unwrap_or(self.list.len())
    }
}

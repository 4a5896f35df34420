//! The responses that later requests may go on from.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::prefill::Scope;

/// What an entry takes besides its text.
const ENTRY_BYTES: usize = 256;

/// Keeps the latest responses in RAM, each for the [scope](crate::Engine::scoped) that asked for it. Clones share them.
#[derive(Clone)]
pub struct ResponseStore {
    limit: usize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The least recently used comes first.
    entries: VecDeque<Arc<Stored>>,
    bytes: usize,
}

/// It holds its whole history, so that it needs no other entry.
pub struct Stored {
    pub scope: Scope,
    pub id: String,
    /// As JSON: the list of items that it answers, the list of its own, and the whole response.
    pub input: Box<str>,
    pub output: Box<str>,
    pub response: Box<str>,
}

impl Stored {
    fn bytes(&self) -> usize {
        ENTRY_BYTES + self.input.len() + self.output.len() + self.response.len()
    }
}

impl ResponseStore {
    /// A store of at most so many bytes, which makes room by dropping the least recently used response.
    pub fn new(limit: usize) -> Self {
        Self { limit, state: Arc::default() }
    }

    /// The JSON text of a response.
    pub fn get(&self, scope: Scope, id: &str) -> Option<String> {
        self.find(scope, id).map(|stored| stored.response.to_string())
    }

    /// Drops a response, and returns whether it was there.
    pub fn delete(&self, scope: Scope, id: &str) -> bool {
        self.lock().remove(scope, id).is_some()
    }

    pub(super) fn find(&self, scope: Scope, id: &str) -> Option<Arc<Stored>> {
        let mut state = self.lock();
        let stored = state.remove(scope, id)?;
        state.push(stored.clone());
        Some(stored)
    }

    /// Returns whether it fits.
    pub(super) fn insert(&self, stored: Stored) -> bool {
        let Some(room_for_others) = self.limit.checked_sub(stored.bytes()) else { return false };
        let mut state = self.lock();
        while state.bytes > room_for_others
            && let Some(oldest) = state.entries.pop_front()
        {
            state.bytes -= oldest.bytes();
        }
        state.push(Arc::new(stored));
        true
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn push(&mut self, stored: Arc<Stored>) {
        self.bytes += stored.bytes();
        self.entries.push_back(stored);
    }

    fn remove(&mut self, scope: Scope, id: &str) -> Option<Arc<Stored>> {
        let index = self.entries.iter().rposition(|stored| stored.id == id && stored.scope == scope)?;
        self.entries.remove(index).inspect(|stored| self.bytes -= stored.bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_response_makes_room() {
        let scope = Scope::default();
        let stored = |id: &str, bytes| Stored {
            scope,
            id: id.into(),
            input: "x".repeat(bytes).into(),
            output: "".into(),
            response: "".into(),
        };
        let store = ResponseStore::new(2 * ENTRY_BYTES + 20);
        assert!(store.insert(stored("a", 10)) && store.insert(stored("b", 10)));
        assert!(store.find(scope, "a").is_some() && store.find(scope.named("other"), "a").is_none());
        assert!(store.insert(stored("c", 10)) && !store.insert(stored("d", ENTRY_BYTES + 21)));
        assert_eq!(["a", "b", "c", "d"].map(|id| store.find(scope, id).is_some()), [true, false, true, false]);
    }
}

//! Conversations on disk: a prompt's KV cache and recurrent state, so that a later engine need not prefill it again.

mod file;
mod identity;
mod store;

use std::path::Path;
use std::sync::mpsc::sync_channel;

pub use self::file::{SavedFile, write};
pub use self::identity::{Bounds, Identity};
pub use self::store::{Occasion, Store};
use super::Engine;
use super::queue::{Task, Transfer};
use crate::Result;
use crate::error::ensure;

impl Engine {
    /// Puts a conversation that [`Engine::save_conversation`] wrote back into the prefix cache, and returns the number
    /// of its tokens. It returns to the scope and the salt that it was saved from, so no other request can reuse it.
    ///
    /// If another build, backend or KV format saved it, its state is computed again from its tokens. A file that is
    /// damaged or from another model is refused as [`ErrorKind::File`](crate::ErrorKind::File), and the engine goes on.
    pub fn restore_conversation(&self, path: &Path) -> Result<usize> {
        self.transfer(None, Vec::new(), path, Task::Restore)
    }

    pub(crate) fn save_prompt(&self, salt: Option<&str>, prompt: Vec<u32>, path: &Path) -> Result<usize> {
        self.check_prompt(&prompt, 0)?;
        self.transfer(salt, prompt, path, Task::Save)
    }

    fn transfer(&self, salt: Option<&str>, prompt: Vec<u32>, path: &Path, task: fn(Transfer) -> Task) -> Result<usize> {
        ensure!(self.inner.reuses_prefixes, Config, "with prompt_cache = 0 no conversation is saved or restored");
        let (reply, outcome) = sync_channel(1);
        self.enqueue(self.salted_scope(salt), prompt, task(Transfer { path: path.into(), reply }))?;
        outcome.recv().map_err(|_| self.inner.thread.queue.wait_for_closing())?
    }
}

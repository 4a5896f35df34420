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
use crate::error::ensure;
use crate::text::Cancellation;
use crate::{Prompt, Result};

impl Engine {
    /// Puts a conversation that [`Engine::save_conversation`] wrote back into the prefix cache, and returns the number
    /// of its tokens. It returns to the scope and the salt that it was saved from, so no other request can reuse it.
    ///
    /// If another build, backend or KV format saved it, its state is computed again from its tokens, up to its first
    /// image. A file that is
    /// damaged or from another model is refused as [`ErrorKind::File`](crate::ErrorKind::File), and the engine goes on.
    pub fn restore_conversation(&self, path: &Path) -> Result<usize> {
        let nothing = Prompt { text: String::new(), tokens: Vec::new(), images: Vec::new() };
        self.transfer(None, nothing, path, Task::Restore)
    }

    pub(crate) fn save_prompt(&self, salt: Option<&str>, prompt: Prompt, path: &Path) -> Result<usize> {
        self.check_prompt(&prompt.tokens, 0)?;
        self.transfer(salt, prompt, path, Task::Save)
    }

    fn transfer(&self, salt: Option<&str>, prompt: Prompt, path: &Path, task: fn(Transfer) -> Task) -> Result<usize> {
        ensure!(self.inner.reuses_prefixes, Config, "with prompt_cache = 0 no conversation is saved or restored");
        let (reply, outcome) = sync_channel(1);
        let scope = self.salted_scope(salt);
        let images = self.read_images(scope, prompt.images, &Cancellation::default())?;
        self.enqueue(scope, prompt.tokens, images, task(Transfer { path: path.into(), reply }))?;
        outcome.recv().map_err(|_| self.inner.thread.queue.wait_for_closing())?
    }
}

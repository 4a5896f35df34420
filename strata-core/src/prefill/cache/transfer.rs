//! Takes conversations out of the prefix cache, and puts them back, for whoever keeps them elsewhere.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::Cache;
use crate::Result;
use crate::backend::{Backend, PAGE};
use crate::prefill::checkpoint::Checkpoint;
use crate::prefill::parked::Parked;
use crate::prefill::{Conversation, Scope};

/// Besides the state at the conversation's end. Each may take a hundred megabytes.
const MOST_CHECKPOINTS: usize = 3;

/// All of a conversation but its state. The state comes in blocks: the checkpoints, and then the KV cache's pages.
#[derive(Clone, Serialize, Deserialize)]
pub struct Prefix {
    pub scope: Scope,
    #[serde(skip)]
    pub tokens: Vec<u32>,
    aligned: usize,
    pub anchor: usize,
    /// Their positions, in rising order.
    pub checkpoints: Vec<usize>,
}

impl Prefix {
    fn shared_with(&self, scope: Scope, prompt: &[u32]) -> usize {
        let own = if scope == self.scope { &self.tokens[..] } else { &[] };
        own.iter().zip(prompt).take_while(|(own, new)| own == new).count()
    }

    /// How many tokens the two begin with. Those of different scopes have none in common.
    pub fn common_tokens(&self, other: &Self) -> usize {
        self.shared_with(other.scope, &other.tokens)
    }

    /// Whether the other is a later turn of this conversation.
    pub fn is_continued_by(&self, other: &Self) -> bool {
        self.common_tokens(other) >= self.anchor.max(1)
    }
}

/// Whoever keeps conversations beyond RAM.
pub trait Archive {
    /// Is offered a conversation that RAM is about to lose.
    fn offer(&mut self, export: Export, backend: &mut dyn Backend) -> Result<()>;
}

impl<Kind: Archive> Archive for Option<Kind> {
    fn offer(&mut self, export: Export, backend: &mut dyn Backend) -> Result<()> {
        self.as_mut().map_or(Ok(()), |archive| archive.offer(export, backend))
    }
}

/// A conversation that is ready to be copied out.
pub struct Export<'a> {
    pub prefix: Prefix,
    checkpoints: Vec<Rc<Checkpoint>>,
    slot: usize,
    /// Unless it is in its slot.
    parked_pages: Option<&'a [Vec<u8>]>,
}

impl Export<'_> {
    /// Hands over each block of the state in turn.
    pub fn copy(&self, backend: &mut dyn Backend, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.checkpoints.iter().try_for_each(|checkpoint| checkpoint.copy(backend, &mut take))?;
        if self.prefix.checkpoints.len() > self.checkpoints.len() {
            take(&backend.checkpoint(self.slot)?)?;
        }
        (0..self.prefix.tokens.len().div_ceil(PAGE)).try_for_each(|page| match self.parked_pages {
            Some(pages) => take(&pages[page]),
            None => take(&backend.read_pages(self.slot, page..page + 1)?),
        })
    }
}

impl Cache {
    /// The conversations that no request is using, the least recent first.
    pub fn exports(&self) -> impl Iterator<Item = Export<'_>> {
        self.export_parked(&self.parked.list).chain(self.idle.iter().map(|conversation| self.export(conversation)))
    }

    pub(super) fn export_parked<'a>(&'a self, parked: &'a [Parked]) -> impl Iterator<Item = Export<'a>> {
        let whole = parked.iter().filter(|parked| !parked.pages.is_empty());
        whole.map(|parked| self.export_from(&parked.conversation, Some(&parked.pages)))
    }

    /// A conversation that is in its slot.
    pub fn export(&self, conversation: &Conversation) -> Export<'static> {
        self.export_from(conversation, None)
    }

    fn export_from<'a>(&self, conversation: &Conversation, parked_pages: Option<&'a [Vec<u8>]>) -> Export<'a> {
        let mut conversation = conversation.clone();
        while conversation.checkpoints.len() > MOST_CHECKPOINTS {
            conversation.thin_checkpoints();
        }
        let has_later_state =
            self.recurrent && parked_pages.is_none() && conversation.held > conversation.last_checkpoint();
        let Conversation { slot, mut tokens, held, scope, aligned, anchor, checkpoints, .. } = conversation;
        let positions = checkpoints.iter().map(|checkpoint| checkpoint.position);
        let positions = Vec::from_iter(positions.chain(has_later_state.then_some(held)));
        tokens.truncate(if self.recurrent { positions.last().copied().unwrap_or(0) } else { held });
        let anchor = anchor.min(tokens.len());
        let prefix = Prefix { scope, tokens, aligned, anchor, checkpoints: positions };
        Export { prefix, checkpoints, slot, parked_pages }
    }

    /// How many of a prompt's tokens would need no prefill once the prefix is imported.
    pub fn resumable_from(&self, prefix: &Prefix, scope: Scope, prompt: &[u32]) -> usize {
        let limit = self.exact_limit(prefix.shared_with(scope, prompt), prefix.aligned);
        let checkpoint = prefix.checkpoints.iter().copied().rfind(|&position| position <= limit);
        if self.recurrent { checkpoint.unwrap_or(0) } else { limit }
    }

    /// Fills a slot with a prefix up to `position`, which is its end or one that [`Cache::resumable_from`] gave, unless
    /// the requests in progress leave no memory for it. `read` gives a block of its state.
    pub fn import(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        prefix: &Prefix,
        position: usize,
        mut read: impl FnMut(usize) -> Result<Vec<u8>>,
    ) -> Result<bool> {
        let slot = loop {
            if let Some(slot) = self.take_slot(backend, None, 0..position)? {
                break slot;
            }
            if !self.free_memory(backend, archive, None)? {
                return Ok(false);
            }
        };
        let mut conversation = Conversation {
            slot,
            tokens: prefix.tokens[..position].into(),
            held: position,
            scope: prefix.scope,
            aligned: prefix.aligned.min(position),
            anchor: prefix.anchor.min(position),
            promising: true,
            ..Conversation::default()
        };
        let needed = prefix.checkpoints.partition_point(|&checkpoint| checkpoint <= position);
        let mut fill = || {
            for block in needed.saturating_sub(self.most_checkpoints)..needed {
                conversation.checkpoints.push(Checkpoint::in_ram(prefix.checkpoints[block], read(block)?));
            }
            for page in 0..position.div_ceil(PAGE) {
                backend.write_pages(slot, page, &read(prefix.checkpoints.len() + page)?)?;
            }
            conversation.checkpoints.last().map_or(Ok(()), |checkpoint| checkpoint.restore(backend, slot))
        };
        match fill() {
            Ok(()) => self.keep(backend, conversation).map(|()| true),
            Err(error) => self.free_slot(backend, slot).and(Err(error)),
        }
    }
}

//! Who gives up memory in the backend's pool: conversations that no request is using, checkpoints, and at last an answer.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Archive, Cache};
use crate::Result;
use crate::backend::{Backend, PAGE};
use crate::prefill::checkpoint::Checkpoint;
use crate::prefill::parked::Parked;
use crate::prefill::{Conversation, Prefill};

/// For so long after its answer, a conversation may keep VRAM from the experts, as an agent's next turn comes at once.
const GRACE: Duration = Duration::from_secs(2);

/// A parked conversation that a prompt begins with.
pub(super) struct Unparked {
    pub parked: Parked,
    /// Whether the prompt only branches off it.
    pub stays: bool,
}

/// What the cache must be told again when a suspended answer goes on.
#[derive(Clone, Copy)]
pub struct Suspension {
    anchor: usize,
    promising: bool,
}

impl Suspension {
    /// `prefill` is that of the conversation's tokens, of which the last `answered` are the answer's.
    pub fn resume(self, prefill: &mut Prefill, answered: usize) {
        prefill.conversation.anchor = self.anchor;
        prefill.conversation.promising = self.promising;
        prefill.marks.clear();
        prefill.answered = answered;
    }
}

impl Cache {
    /// Takes a free slot, if the pool has memory for the positions that will be `written`. For those before them, it
    /// shares the pages of another slot.
    pub(super) fn take_slot(
        &mut self,
        backend: &mut dyn Backend,
        sharing: Option<usize>,
        written: Range<usize>,
    ) -> Result<Option<usize>> {
        let Some(slot) = self.free_slots.pop() else { return Ok(None) };
        let shared = sharing.map_or(Ok(()), |from| backend.share_pages(from, slot, written.start));
        match shared.and_then(|()| backend.reserve(slot, written)) {
            Ok(true) => Ok(Some(slot)),
            outcome => self.free_slot(backend, slot).and(outcome).map(|_| None),
        }
    }

    /// The same for an idle conversation's slot, which still holds that conversation.
    pub(super) fn take_idle(
        &mut self,
        backend: &mut dyn Backend,
        index: usize,
        written: Range<usize>,
    ) -> Result<Option<Conversation>> {
        let Conversation { slot, held, .. } = self.idle[index];
        if backend.reserve(slot, written)? {
            return Ok(Some(self.idle.remove(index)));
        }
        backend.truncate(slot, held).map(|()| None)
    }

    pub(super) fn free_slot(&mut self, backend: &mut dyn Backend, slot: usize) -> Result<()> {
        self.free_slots.push(slot);
        backend.truncate(slot, 0)
    }

    /// Frees the slots of checkpoints that were dropped or downloaded, and tells whether there were any.
    pub(super) fn free_unused_slots(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        let count = self.in_slots.len();
        while let Some(index) = self.in_slots.iter().rposition(|(_, checkpoint)| !checkpoint.needs_slot()) {
            let (slot, _) = self.in_slots.remove(index);
            self.free_slot(backend, slot)?;
        }
        Ok(self.in_slots.len() < count)
    }

    /// Takes a conversation back from its request. What it holds stays until the memory is needed.
    pub fn end(&mut self, backend: &mut dyn Backend, conversation: Conversation) -> Result<()> {
        self.busy -= 1;
        self.keep(backend, conversation)
    }

    pub(super) fn keep(&mut self, backend: &mut dyn Backend, conversation: Conversation) -> Result<()> {
        let Conversation { slot, held, .. } = conversation;
        if held == 0 || self.most_checkpoints == 0 {
            return self.free_slot(backend, slot);
        }
        self.idle.push(Conversation { idle_since: Some(Instant::now()), ..conversation });
        backend.truncate(slot, held)
    }

    /// Takes the memory for a conversation's next window, unless the other requests hold it all.
    pub fn make_room(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        conversation: &Conversation,
    ) -> Result<bool> {
        while !backend.reserve(conversation.slot, self.lookahead(conversation.held))? {
            if !self.free_memory(backend, archive, None)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Readies a conversation whose answer must wait for memory. After [`Cache::end`] it is parked as any other is,
    /// and what is lost of it is computed again.
    pub fn suspend(conversation: &mut Conversation) -> Suspension {
        conversation.is_suspended = true;
        Suspension {
            anchor: std::mem::replace(&mut conversation.anchor, conversation.held),
            promising: std::mem::replace(&mut conversation.promising, true),
        }
    }

    /// Frees what is cheapest to free, though not the `spared` slot, and tells whether there was anything.
    pub(super) fn free_memory(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        spared: Option<usize>,
    ) -> Result<bool> {
        if self.free_unused_slots(backend)? {
            return Ok(true);
        }
        let mut candidates = (0..self.idle.len()).filter(|&index| Some(self.idle[index].slot) != spared);
        let oldest = candidates.clone().next().filter(|_| self.in_slots.is_empty() || self.has_too_many());
        match candidates.find(|&index| !self.idle[index].promising).or(oldest) {
            Some(index) => self.park(backend, archive, index)?,
            None if self.in_slots.is_empty() => return Ok(false),
            None => self.in_slots[0].1.download(backend)?,
        }
        self.free_unused_slots(backend).map(|_| true)
    }

    fn has_too_many(&self) -> bool {
        self.idle.len() + self.busy > self.parallel
    }

    /// Makes one of the downloads that no first token was to wait for, and tells whether one was due.
    pub fn tidy(&mut self, backend: &mut dyn Backend, archive: &mut dyn Archive) -> Result<bool> {
        self.free_unused_slots(backend)?;
        let is_crowded = backend.is_crowded();
        // The most recent conversation stays, as it would if there were no other.
        let earlier = &self.idle[..self.idle.len().saturating_sub(1)];
        let is_stale = |idle: &Conversation| !idle.promising || idle.idle_since.is_some_and(|at| at.elapsed() >= GRACE);
        let stale = if self.busy == 0 { earlier } else { &self.idle }.iter().position(is_stale).filter(|_| is_crowded);
        let superseded = self.in_slots.iter().position(|(_, checkpoint)| checkpoint.is_superseded.get());
        if let Some(index) = self.has_too_many().then_some(0).or(stale) {
            self.park(backend, archive, index)?;
        } else if let Some(index) = superseded.or((is_crowded && self.in_slots.len() > self.parallel).then_some(0)) {
            self.in_slots[index].1.download(backend)?;
        } else {
            return Ok(false);
        }
        self.free_unused_slots(backend).map(|_| true)
    }

    /// Parks every idle conversation.
    pub fn vacate(&mut self, backend: &mut dyn Backend, archive: &mut dyn Archive) -> Result<()> {
        while !self.idle.is_empty() {
            self.park(backend, archive, 0)?;
        }
        self.free_unused_slots(backend).map(drop)
    }

    /// Drops all state that is not in use.
    pub fn clear(&mut self, backend: &mut dyn Backend) -> Result<()> {
        self.parked.list.clear();
        while let Some(Conversation { slot, .. }) = self.idle.pop() {
            self.free_slot(backend, slot)?;
        }
        Ok(())
    }

    fn park(&mut self, backend: &mut dyn Backend, archive: &mut dyn Archive, index: usize) -> Result<()> {
        let conversation = self.idle.remove(index);
        let slot = conversation.slot;
        let parked = self.exchange(backend, archive, Some(conversation), None, slot, 0);
        self.free_slot(backend, slot).and(parked)
    }

    /// Parks the conversation that is `evicted` from a slot, and fills the slot with an `unparked` one's first
    /// `positions`. The two trade places a page at a time, so that the one is freed as fast as the other takes its room.
    pub(super) fn exchange(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        evicted: Option<Conversation>,
        mut unparked: Option<Unparked>,
        slot: usize,
        positions: usize,
    ) -> Result<()> {
        let mut evicted = evicted.map(|old| self.prepare_to_park(backend, archive, old)).transpose()?;
        let pages_in = unparked.as_ref().map_or(0, |_| positions.div_ceil(PAGE));
        let mut coming = Vec::from_iter(&evicted);
        if let Some(Unparked { parked, stays }) = &mut unparked {
            *stays &= self.parked.fits(evicted.iter().chain([&*parked]));
            if *stays {
                coming.push(parked);
            } else {
                parked.pages.truncate(pages_in);
            }
        }
        // The oldest go before any page is filled, so that the budget also holds meanwhile.
        let excess = self.parked.excess(&coming);
        self.export_parked(&self.parked.list[..excess]).try_for_each(|lost| archive.offer(lost, backend))?;
        self.parked.list.drain(..excess);

        let pages_out = evicted.as_mut().map_or(&mut [][..], |evicted| &mut evicted.pages);
        for page in 0..pages_in.max(pages_out.len()) {
            if let Some(saved) = pages_out.get_mut(page) {
                *saved = backend.read_pages(slot, page..page + 1)?;
            }
            if let Some(Unparked { parked, stays }) = unparked.as_mut().filter(|_| page < pages_in) {
                backend.write_pages(slot, page, &parked.pages[page])?;
                if !*stays {
                    parked.pages[page] = Vec::new();
                }
            }
        }
        let mut checkpoints = evicted.iter().flat_map(|evicted| &evicted.conversation.checkpoints);
        checkpoints.try_for_each(|checkpoint| checkpoint.download(backend))?;
        self.parked.list.extend(unparked.filter(|unparked| unparked.stays).map(|unparked| unparked.parked));
        self.parked.list.extend(evicted);
        Ok(())
    }

    /// As much of an idle conversation as is worth parking and fits in the budget. Its pages are yet to be filled.
    fn prepare_to_park(
        &self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        conversation: Conversation,
    ) -> Result<Parked> {
        let mut parked = Parked { pages: vec![Vec::new(); conversation.held.div_ceil(PAGE)], conversation };
        if parked.conversation.promising && !self.parked.fits([&parked]) {
            archive.offer(self.export(&parked.conversation), backend)?;
        }
        let checkpoints = std::mem::take(&mut parked.conversation.checkpoints);
        if !parked.conversation.promising || !self.parked.fits([&parked]) {
            parked.pages.clear();
            return Ok(parked);
        }
        let conversation = &mut parked.conversation;
        conversation.checkpoints = checkpoints;
        let gap = if conversation.is_suspended { 1 } else { self.gap };
        if self.recurrent && !self.chunking.reproducible && conversation.held >= conversation.last_checkpoint() + gap {
            let checkpoint = Checkpoint::in_ram(conversation.held, backend.checkpoint(conversation.slot)?);
            conversation.add_checkpoint(checkpoint, self.most_checkpoints);
        }
        while !self.parked.fits([&parked]) {
            parked.conversation.thin_checkpoints();
        }
        if self.recurrent && parked.conversation.checkpoints.is_empty() {
            parked.pages.clear();
        }
        Ok(parked)
    }
}

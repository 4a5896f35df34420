//! Prefix reuse: gives each prompt a slot that already holds as much of it as any earlier request of its
//! scope left.
//!
//! The KV cache can be cut back to any position, but recurrent state only to a checkpoint. Those are taken where
//! conversations branch: at the ends of the last two turns, and wherever a prompt parted from an earlier one.

mod eviction;
mod transfer;

use std::ops::Range;
use std::rc::Rc;

pub use self::eviction::Suspension;
use self::eviction::Unparked;
pub use self::transfer::{Archive, Export, Prefix};
use super::checkpoint::Checkpoint;
use super::chunking::Kernels;
use super::parked::{MOST_PARKED, ParkedList};
use super::{Chunking, Conversation, Prefill, Scope};
use crate::Result;
use crate::backend::{Backend, Footprint, MAX_TENTATIVE, PAGE};
use crate::config::Settings;

/// `prompt_cache = auto` gives a conversation as many checkpoints as fit in this many bytes.
const CHECKPOINT_BYTES: usize = 1 << 30;
/// A checkpoint must save the reading of one token for each so many of its bytes, up to `WIDEST_GAP` tokens.
const BYTES_PER_TOKEN_SAVED: usize = 256 << 10;
const WIDEST_GAP: usize = 384;
/// A long prompt gets a checkpoint after each so many tokens.
const LONG_STRETCH: usize = 16_384;
/// The most tokens that a chat template puts between the last turn and the answer.
const ANSWER_OPENING: usize = 32;
/// A prompt waits for another that is being read if that spares it this many tokens.
const WORTH_AWAITING: usize = 2 * PAGE;
/// The positions that a window and the drafts after it may write.
const LOOKAHEAD: usize = 2 * MAX_TENTATIVE;

/// What a request wants read.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub scope: Scope,
    pub tokens: &'a [u32],
    /// How many of the tokens may be skipped.
    pub reusable: usize,
    /// The positions after its end-of-turn tokens.
    pub turn_ends: &'a [usize],
}

impl Prompt<'_> {
    fn shared_with(&self, conversation: &Conversation) -> usize {
        conversation.shared_with(self.scope, &self.tokens[..self.reusable])
    }

    fn continues(&self, conversation: &Conversation) -> bool {
        self.shared_with(conversation) >= conversation.anchor.max(1)
    }
}

/// Where a conversation is. On a tie, the later kind is the cheaper to resume.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Parked(usize),
    Busy(usize),
    Idle(usize),
}

pub struct Cache {
    /// The conversations that have a slot and no request, the least recent first.
    idle: Vec<Conversation>,
    /// How many have both. Unless a first token would wait for it, no more than `parallel` have a slot.
    busy: usize,
    parallel: usize,
    pub(super) free_slots: Vec<usize>,
    /// The checkpoints that were given a slot, the oldest first.
    pub(super) in_slots: Vec<(usize, Rc<Checkpoint>)>,
    pub(super) parked: ParkedList,
    chunking: Chunking,
    context: usize,
    /// Whether the model has state that cannot be rewound.
    recurrent: bool,
    /// 0 turns all reuse off.
    pub(super) most_checkpoints: usize,
    /// The fewest tokens between two checkpoints.
    pub(super) gap: usize,
    /// On a GPU, copying state out is slow beside reading a prompt, so a raw prompt must first show that it returns.
    on_gpu: bool,
}

/// The most checkpoints of this size for a conversation, and the fewest tokens between two.
fn spacing(settings: &Settings, state_bytes: usize) -> (usize, usize) {
    let most = settings.prompt_cache.unwrap_or((CHECKPOINT_BYTES / state_bytes.max(1)).clamp(4, 64));
    (most, (state_bytes / BYTES_PER_TOKEN_SAVED).clamp(1, WIDEST_GAP))
}

impl Cache {
    pub fn new(settings: &Settings, chunking: Chunking, footprint: Footprint, context: usize, on_gpu: bool) -> Self {
        let (most_checkpoints, gap) = spacing(settings, footprint.checkpoint);
        Self {
            idle: Vec::new(),
            busy: 0,
            parallel: settings.parallel,
            free_slots: (0..Self::slots(settings, on_gpu)).rev().collect(),
            in_slots: Vec::new(),
            parked: ParkedList::new(settings.parked_mib << 20, footprint),
            chunking,
            context,
            recurrent: footprint.checkpoint > 0,
            most_checkpoints,
            gap,
            on_gpu,
        }
    }

    /// The slots that the backend must have. A GPU's spare ones are for checkpoints, and for a newcomer while the
    /// conversation that it displaces has yet to be parked.
    pub fn slots(settings: &Settings, on_gpu: bool) -> usize {
        if on_gpu { 2 * settings.parallel + 3 } else { settings.parallel }
    }

    /// The most RAM that checkpoints, parked conversations and the tokens of all conversations take at any moment.
    /// `page_bytes` is the KV cache of [`PAGE`] positions.
    pub fn most_bytes(settings: &Settings, context: usize, checkpoint_bytes: usize, page_bytes: usize) -> u64 {
        let (most_checkpoints, gap) = spacing(settings, checkpoint_bytes);
        let checkpoints = most_checkpoints.min(context / gap).saturating_mul(checkpoint_bytes);
        let most_parked = if most_checkpoints == 0 { 0 } else { MOST_PARKED };
        let conversation = context.div_ceil(PAGE).saturating_mul(page_bytes).saturating_add(checkpoints);
        let parked = conversation.saturating_mul(most_parked).min(settings.parked_mib << 20);
        // A list of tokens grows by doubling.
        let tokens = (2 * size_of::<u32>() * context).saturating_mul(settings.parallel + most_parked + 1);
        // A checkpoint is taken before another is dropped for it, and a page is copied before another is freed.
        let in_transit = checkpoint_bytes + page_bytes;
        let parts = [checkpoints.saturating_mul(settings.parallel), parked, tokens, in_transit];
        parts.into_iter().fold(0, usize::saturating_add) as u64
    }

    /// Gives a prompt a slot with memory for all of it, unless the `busy` conversations leave too little.
    pub fn begin(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        prompt: Prompt,
        busy: &[&Conversation],
    ) -> Result<Option<Prefill>> {
        let branch = self.places(busy).map(|place| prompt.shared_with(self.at(place, busy))).max().unwrap_or(0);
        let mut conversation = loop {
            let best = self.best(prompt, busy);
            if let Some(conversation) = self.place(backend, archive, prompt, best, busy)? {
                break conversation;
            }
            let source = match best {
                Some((_, Place::Idle(index))) => Some(self.idle[index].slot),
                Some((_, Place::Parked(index))) => {
                    // As the most recent, it is the last to make room for others.
                    self.parked.list[index..].rotate_left(1);
                    None
                }
                _ => None,
            };
            if !self.free_memory(backend, archive, source)? {
                return Ok(None);
            }
        };
        self.busy += 1;
        self.parked.list.retain(|parked| !prompt.continues(&parked.conversation));
        for earlier in Vec::from_iter(self.idle.extract_if(.., |idle| prompt.continues(idle))) {
            self.free_slot(backend, earlier.slot)?;
        }

        let Prompt { tokens, turn_ends, .. } = prompt;
        let last_turn = turn_ends.last().copied().filter(|end| (1..=ANSWER_OPENING).contains(&(tokens.len() - end)));
        conversation.anchor = last_turn.unwrap_or(tokens.len() - 1).max(1);
        conversation.promising = !self.on_gpu || last_turn.is_some() || branch >= self.gap;
        conversation.tokens = tokens.to_vec();
        let marks = self.marks(&conversation, branch, turn_ends);
        Ok(Some(Prefill::new(conversation, marks)))
    }

    /// The most tokens of a prompt that need no prefill, and who has them.
    fn best(&self, prompt: Prompt, busy: &[&Conversation]) -> Option<(usize, Place)> {
        let resumable = |place| (self.resumable(place, busy, prompt.shared_with(self.at(place, busy))), place);
        self.places(busy).map(resumable).max().filter(|&(cached, _)| cached > 0 && self.most_checkpoints > 0)
    }

    /// How many of a prompt's tokens would need no prefill.
    pub fn cached(&self, prompt: Prompt, busy: &[&Conversation]) -> usize {
        self.best(prompt, busy).map_or(0, |(cached, _)| cached)
    }

    /// Fills a slot with the `best` prefix of a prompt, if there is memory for the whole prompt.
    fn place(
        &mut self,
        backend: &mut dyn Backend,
        archive: &mut dyn Archive,
        prompt: Prompt,
        best: Option<(usize, Place)>,
        busy: &[&Conversation],
    ) -> Result<Option<Conversation>> {
        let end = self.lookahead(prompt.tokens.len()).end;
        let empty = Conversation { scope: prompt.scope, ..Conversation::default() };
        let Some((cached, source)) = best else {
            return Ok(self.take_slot(backend, None, 0..end)?.map(|slot| Conversation { slot, ..empty }));
        };
        let from = self.at(source, busy);
        let is_continued = prompt.continues(from);
        let from_slot = Some(from.slot).filter(|_| !matches!(source, Place::Parked(_)));
        // A slot's own state serves if that is where the prompt goes on.
        let state_slot = from_slot.filter(|_| from.held == cached);
        let mut conversation = Conversation {
            held: cached,
            aligned: from.aligned.min(cached),
            checkpoints: from.checkpoints.iter().filter(|saved| saved.position <= cached).cloned().collect(),
            ..empty
        };

        let written = from_slot.map_or(0, |_| cached)..end;
        let mut evicted = None;
        if let (Place::Idle(index), true) = (source, is_continued) {
            let Some(own) = self.take_idle(backend, index, written)? else { return Ok(None) };
            conversation.slot = own.slot;
        } else if let Some(slot) = self.take_slot(backend, from_slot, written.clone())? {
            conversation.slot = slot;
        } else {
            // Where there is no room for both, the prefix trades places with the least recent conversation.
            let can_trade = matches!(source, Place::Parked(_) | Place::Idle(0)) && !self.idle.is_empty();
            if can_trade && (self.free_slots.is_empty() || self.idle.len() == 1) {
                evicted = self.take_idle(backend, 0, written)?;
            }
            let Some(Conversation { slot, .. }) = evicted else { return Ok(None) };
            conversation.slot = slot;
        }

        let slot = conversation.slot;
        let unparked = match source {
            Place::Parked(index) => Some(Unparked { parked: self.parked.list.remove(index), stays: !is_continued }),
            Place::Busy(_) | Place::Idle(_) => None,
        };
        let is_traded = evicted.is_some();
        let fill = || {
            self.exchange(backend, archive, evicted, unparked, slot, cached)?;
            if is_traded {
                // The other pages are zeroed, as they may be another scope's.
                backend.truncate(slot, cached)?;
                backend.reserve(slot, cached..end)?;
            }
            match (state_slot, conversation.checkpoints.last()) {
                (Some(from), _) if from != slot => backend.copy_state(from, slot),
                (None, Some(checkpoint)) => checkpoint.restore(backend, slot),
                _ => Ok(()),
            }
        };
        match fill() {
            Ok(()) => Ok(Some(conversation)),
            Err(error) => self.free_slot(backend, slot).and(Err(error)),
        }
    }

    /// The positions that the next window of a conversation may write.
    fn lookahead(&self, held: usize) -> Range<usize> {
        held..self.context.min(held + LOOKAHEAD)
    }

    /// Tells whether a prompt should wait until `prefill` has read what the two have in common, of which only `cached`
    /// tokens are there now. If so, that prefix will get a checkpoint.
    pub fn awaits(&self, prompt: Prompt, cached: usize, prefill: &mut Prefill) -> bool {
        let common = prefill.conversation.common_with(prompt.scope, &prompt.tokens[..prompt.reusable]);
        let position = self.chunking.cut_before(common.min(prefill.prompt_tokens() - 1));
        let held = prefill.conversation.held;
        // What `prefill` has read meanwhile does not count, or every wait would end just short of its goal.
        let start = if cached <= held { cached.min(prefill.cached) } else { cached };
        let awaits = self.most_checkpoints > 0 && position > cached && position >= held.max(start + WORTH_AWAITING);
        if awaits
            && self.recurrent
            && let Err(index) = prefill.marks.binary_search_by(|mark| position.cmp(mark))
        {
            prefill.marks.insert(index, position);
        }
        awaits
    }

    /// Gives a prompt that is known to return the checkpoints that it would else have to earn.
    pub fn expect_return(&self, prefill: &mut Prefill, turn_ends: &[usize]) {
        if !std::mem::replace(&mut prefill.conversation.promising, true) {
            prefill.marks = self.marks(&prefill.conversation, 0, turn_ends);
        }
    }

    /// Takes a checkpoint if one is due where a prompt has got to. It comes before each [pass](super::Batch::pass).
    pub fn take_due_checkpoint(&mut self, backend: &mut dyn Backend, prefill: &mut Prefill) -> Result<()> {
        let Prefill { conversation, marks, .. } = prefill;
        let Some(position) = marks.pop_if(|mark| *mark == conversation.held) else { return Ok(()) };
        self.free_unused_slots(backend)?;
        let spare = if self.on_gpu { self.take_slot(backend, None, 0..0)? } else { None };
        let checkpoint = match spare {
            Some(slot) => {
                let checkpoint = Checkpoint::in_slot(position, slot);
                self.in_slots.push((slot, checkpoint.clone()));
                backend.copy_state(conversation.slot, slot).map(|()| checkpoint)?
            }
            None => Checkpoint::in_ram(position, backend.checkpoint(conversation.slot)?),
        };
        conversation.add_checkpoint(checkpoint, self.most_checkpoints);
        Ok(())
    }

    /// Makes a conversation sound again after a pass was given up, which leaves its recurrent state half written.
    pub fn rewind(&self, backend: &mut dyn Backend, conversation: &mut Conversation) -> Result<()> {
        if !self.recurrent {
            return Ok(());
        }
        conversation.held = conversation.last_checkpoint();
        conversation.aligned = conversation.aligned.min(conversation.held);
        conversation.checkpoints.last().map_or(Ok(()), |checkpoint| checkpoint.restore(backend, conversation.slot))
    }

    fn places(&self, busy: &[&Conversation]) -> impl Iterator<Item = Place> + use<> {
        let parked = (0..self.parked.list.len()).map(Place::Parked);
        parked.chain((0..busy.len()).map(Place::Busy)).chain((0..self.idle.len()).map(Place::Idle))
    }

    /// How many of the `shared` tokens may be resumed. With `reproducible`, only those that change no bit.
    fn exact_limit(&self, shared: usize, aligned: usize) -> usize {
        if self.chunking.reproducible { self.chunking.cut_before(shared.min(aligned)) } else { shared }
    }

    fn at<'a>(&'a self, place: Place, busy: &[&'a Conversation]) -> &'a Conversation {
        match place {
            Place::Parked(index) => &self.parked.list[index].conversation,
            Place::Busy(index) => busy[index],
            Place::Idle(index) => &self.idle[index],
        }
    }

    /// The furthest position, up to `shared`, from which a conversation can go on.
    fn resumable(&self, place: Place, busy: &[&Conversation], shared: usize) -> usize {
        let conversation = self.at(place, busy);
        let limit = self.exact_limit(shared, conversation.aligned);
        match place {
            Place::Parked(index) if self.parked.list[index].pages.is_empty() => 0,
            Place::Busy(_) | Place::Idle(_) if limit == conversation.held => limit,
            _ if self.recurrent => {
                let positions = conversation.checkpoints.iter().map(|checkpoint| checkpoint.position);
                positions.rev().find(|&position| position <= limit).unwrap_or(0)
            }
            _ => limit,
        }
    }

    /// Where the reading of a new prompt should stop for a checkpoint, the last first.
    fn marks(&self, conversation: &Conversation, branch: usize, turn_ends: &[usize]) -> Vec<usize> {
        if !self.recurrent || !conversation.promising || self.most_checkpoints == 0 {
            return Vec::new();
        }
        let Conversation { held, anchor, .. } = *conversation;
        let last_message = turn_ends.iter().copied().rev().find(|&end| end < anchor);
        let stretches = (held..anchor).step_by(LONG_STRETCH);
        let mut marks: Vec<_> = stretches.chain(last_message).chain([held, branch, anchor]).collect();
        // Marks follow from earlier prompts, so they must not change the bits of one that resumes none.
        let is_fresh_chunk = held == 0 && self.chunking.kernels(conversation.tokens.len()) != Kernels::Windows;
        if self.chunking.reproducible || (self.on_gpu && is_fresh_chunk) {
            marks.iter_mut().for_each(|mark| *mark = self.chunking.cut_before(*mark));
        }
        marks.sort_unstable();
        let mut previous = conversation.last_checkpoint();
        marks.retain(|&mark| {
            let pays = (held..conversation.tokens.len()).contains(&mark) && mark >= previous + self.gap;
            previous = if pays { mark } else { previous };
            pays
        });
        marks.reverse();
        marks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::tests::{FIXTURES, cpu, declare_within, fixture};
    use crate::prefill::Batch;
    use crate::prefill::tests::Nowhere;

    const END_OF_TURN: u32 = 297;
    /// The recurrent state of Qwen3.8-Flash-Next, whose checkpoints are far dearer than a fixture's.
    const REAL_STATE_BYTES: usize = 113_000_000;

    #[test]
    fn with_the_real_models_spacing_an_agent_rereads_at_most_512_old_tokens() {
        let settings = Settings { threads: Some(1), parallel: 1, ..cpu() };
        let model = declare_within(&settings, 8192, &fixture(FIXTURES[0], "model.gguf"), None).unwrap();
        let mut model = model.load(&|_, _| Ok(())).unwrap();
        let chunking = Chunking::new(&settings, model.backend().max_rows());
        let mut cache = Cache::new(&settings, chunking, model.backend().footprint(), 8192, true);
        cache.free_slots = vec![0];
        (cache.most_checkpoints, cache.gap) = spacing(&settings, REAL_STATE_BYTES);

        let mut random = fastrand::Rng::with_seed(1);
        let mut message =
            |tokens: usize| Vec::from_iter((0..tokens).map(|_| random.u32(100..290)).chain([END_OF_TURN]));
        let mut chats = [vec![message(700)], vec![message(600)]];
        let mut earlier = Vec::<Vec<u32>>::new();
        for turn in 1..=22 {
            let history = &mut chats[usize::from(turn % 8 == 0)];
            if turn == 13 {
                history.truncate(history.len() - 4);
            }
            history.push(message([20, 150, 40, 600, 60][turn % 5]));
            // The answer's opening and its reasoning are gone from the next prompt, as with Qwen's template.
            let prompt = [history.concat(), vec![60, 61]].concat();
            let ends = Vec::from_iter((1..=prompt.len()).filter(|&end| prompt[end - 1] == END_OF_TURN));
            let wanted =
                Prompt { scope: Scope::default(), tokens: &prompt, reusable: prompt.len() - 1, turn_ends: &ends };
            let mut prefill = cache.begin(model.backend(), &mut Nowhere, wanted, &[]).unwrap().unwrap();
            let shared = earlier.iter().map(|old| old.iter().zip(&prompt).take_while(|(a, b)| a == b).count()).max();
            let reread = shared.unwrap_or(0).saturating_sub(prefill.cached);
            assert!(reread <= 512, "turn {turn} read {reread} old tokens again");

            prefill.conversation.tokens.extend(message(30));
            while !prefill.is_done() {
                cache.take_due_checkpoint(model.backend(), &mut prefill).unwrap();
                Batch { prefills: vec![&mut prefill], chunking }.pass(&mut model, usize::MAX, None, None).unwrap();
            }
            cache.end(model.backend(), prefill.conversation).unwrap();
            earlier.push(prompt);
            history.push(message([30, 90][turn % 2]));
        }
    }
}

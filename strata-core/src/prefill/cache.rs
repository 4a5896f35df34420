//! Prefix reuse: gives each prompt a slot that already holds as much of it as any earlier request of its
//! scope left.
//!
//! The KV cache can be cut back to any position, but recurrent state only to a checkpoint. Those are taken where
//! conversations branch: at the ends of the last two turns, and wherever a prompt parted from an earlier one.

use super::chunking::Kernels;
use super::parked::{MOST_PARKED, Parked, ParkedList};
use super::residue::Residues;
use super::{Chunking, Conversation, Prefill, Scope};
use crate::Result;
use crate::backend::{Backend, PAGE};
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

/// Where a conversation is. On a tie, the later kind is the cheaper to resume.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Parked(usize),
    Busy(usize),
    Idle(usize),
}

/// Where the state of a reused prefix is copied from.
enum Origin {
    Slot {
        slot: usize,
        held: usize,
    },
    /// It `stays` parked if the prompt only branches off it.
    Parked {
        parked: Parked,
        stays: bool,
    },
}

impl Origin {
    fn move_page(&mut self, backend: &mut dyn Backend, target: usize, page: usize) -> Result<()> {
        match self {
            Self::Slot { slot, .. } if *slot == target => Ok(()),
            Self::Slot { slot, .. } => {
                backend.read_pages(*slot, page..page + 1).and_then(|bytes| backend.write_pages(target, page, &bytes))
            }
            Self::Parked { parked, stays: true } => backend.write_pages(target, page, &parked.pages[page]),
            Self::Parked { parked, .. } => backend.write_pages(target, page, &std::mem::take(&mut parked.pages[page])),
        }
    }
}

pub struct Cache {
    /// The conversations of the free slots, the least recent first.
    pub(super) idle: Vec<Conversation>,
    pub(super) parked: ParkedList,
    pub(super) residues: Residues,
    chunking: Chunking,
    /// Whether the model has state that cannot be rewound.
    pub(super) recurrent: bool,
    /// 0 turns all reuse off.
    pub(super) most_checkpoints: usize,
    /// The fewest tokens between two checkpoints.
    gap: usize,
    /// On a GPU, copying state out is slow beside reading a prompt, so a raw prompt must first show that it returns.
    on_gpu: bool,
}

/// The most checkpoints of this size for a conversation, and the fewest tokens between two.
fn spacing(settings: &Settings, state_bytes: usize) -> (usize, usize) {
    let most = settings.prompt_cache.unwrap_or((CHECKPOINT_BYTES / state_bytes.max(1)).clamp(4, 64));
    (most, (state_bytes / BYTES_PER_TOKEN_SAVED).clamp(1, WIDEST_GAP))
}

impl Cache {
    pub fn new(
        settings: &Settings,
        chunking: Chunking,
        backend: &mut dyn Backend,
        context: usize,
        on_gpu: bool,
    ) -> Result<Self> {
        let state_bytes = backend.checkpoint(0)?.len();
        let page_bytes = backend.read_pages(0, 0..1)?.len();
        let (most_checkpoints, gap) = spacing(settings, state_bytes);
        Ok(Self {
            idle: (0..settings.parallel).map(|slot| Conversation { slot, ..Conversation::default() }).collect(),
            parked: ParkedList::new(settings.parked_mib << 20, page_bytes),
            residues: Residues::new(settings.parallel, context, page_bytes, state_bytes),
            chunking,
            recurrent: state_bytes > 0,
            most_checkpoints,
            gap,
            on_gpu,
        })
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

    pub fn has_free_slot(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Takes a free slot for a prompt, of which at most `reusable` tokens may be skipped. `turn_ends` are the
    /// positions after its end-of-turn tokens; `busy` are the conversations in the other slots.
    pub fn begin(
        &mut self,
        backend: &mut dyn Backend,
        scope: Scope,
        (prompt, reusable): (Vec<u32>, usize),
        turn_ends: &[usize],
        busy: &[&Conversation],
    ) -> Result<Prefill> {
        let reusable = &prompt[..if self.most_checkpoints == 0 { 0 } else { reusable }];
        let mut cached = 0;
        let mut source = Place::Idle(0);
        let mut branch = 0;
        for place in self.places(busy) {
            let shared = self.at(place, busy).shared_with(scope, reusable);
            let position = self.resumable(place, busy, shared);
            if position > 0 && (position, place) > (cached, source) {
                (cached, source) = (position, place);
            }
            branch = branch.max(shared);
        }

        let continues = |conversation: &Conversation| conversation.shared_with(scope, &prompt) >= conversation.anchor;
        let target = match source {
            Place::Idle(index) if continues(&self.idle[index]) => index,
            _ => 0,
        };
        let from = self.at(source, busy);
        let mut conversation = Conversation {
            slot: self.idle[target].slot,
            scope,
            held: cached,
            aligned: from.aligned.min(cached),
            checkpoints: from.checkpoints.iter().filter(|saved| saved.position <= cached).cloned().collect(),
            ..Conversation::default()
        };
        let origin = match source {
            Place::Parked(index) => Origin::Parked { stays: !continues(from), parked: self.parked.list.remove(index) },
            Place::Busy(_) | Place::Idle(_) => Origin::Slot { slot: from.slot, held: from.held },
        };
        self.parked.list.retain(|parked| !continues(&parked.conversation));
        let evicted = Some(self.idle.remove(target)).filter(|old| !continues(old) && self.most_checkpoints > 0);
        let slot = conversation.slot;
        self.residues.begin_filling(slot, scope, cached);
        let filled = self.swap(backend, evicted, origin, &conversation);
        if let Err(error) = filled.and_then(|()| self.residues.end_filling(backend, slot, scope, cached)) {
            conversation.clear();
            self.end(conversation);
            return Err(error);
        }

        let last_turn = turn_ends.last().copied().filter(|end| (1..=ANSWER_OPENING).contains(&(prompt.len() - end)));
        conversation.anchor = last_turn.unwrap_or(prompt.len() - 1).max(1);
        conversation.promising = !self.on_gpu || last_turn.is_some() || branch >= self.gap;
        conversation.tokens = prompt;
        let marks = self.marks(&conversation, branch, turn_ends);
        Ok(Prefill { conversation, cached, marks, most_checkpoints: self.most_checkpoints })
    }

    /// How many of a prompt's tokens would need no prefill.
    pub fn cached(&self, scope: Scope, prompt: &[u32], busy: &[&Conversation]) -> usize {
        let resumable = |place| self.resumable(place, busy, self.at(place, busy).shared_with(scope, prompt));
        self.places(busy).map(resumable).max().unwrap_or(0)
    }

    /// Gives a prompt that is known to return the checkpoints that it would else have to earn.
    pub fn expect_return(&self, prefill: &mut Prefill, turn_ends: &[usize]) {
        if !std::mem::replace(&mut prefill.conversation.promising, true) {
            prefill.marks = self.marks(&prefill.conversation, 0, turn_ends);
        }
    }

    /// Frees a conversation's slot. What it holds stays until the slot is needed.
    pub fn end(&mut self, conversation: Conversation) {
        self.residues.note(conversation.slot, conversation.tokens.len().max(conversation.forgotten));
        self.idle.insert(if conversation.held == 0 { 0 } else { self.idle.len() }, conversation);
    }

    /// Makes a conversation sound again after a pass was given up, which leaves its recurrent state half written.
    pub fn rewind(&self, backend: &mut dyn Backend, conversation: &mut Conversation) -> Result<()> {
        if !self.recurrent {
            return Ok(());
        }
        conversation.held = conversation.last_checkpoint();
        conversation.aligned = conversation.aligned.min(conversation.held);
        conversation.checkpoints.last().map_or(Ok(()), |saved| backend.restore(conversation.slot, &saved.state))
    }

    /// Empties the free slots, and parks what they held.
    pub fn vacate(&mut self, backend: &mut dyn Backend) -> Result<()> {
        (0..self.idle.len()).try_for_each(|index| self.vacate_slot(backend, index))
    }

    pub(super) fn vacate_slot(&mut self, backend: &mut dyn Backend, index: usize) -> Result<()> {
        let slot = self.idle[index].slot;
        let empty = Conversation { slot, ..Conversation::default() };
        let evicted = std::mem::replace(&mut self.idle[index], empty.clone());
        if evicted.held > 0 && self.most_checkpoints > 0 {
            self.swap(backend, Some(evicted), Origin::Slot { slot, held: 0 }, &empty)?;
        }
        Ok(())
    }

    /// Drops all state that is not in use.
    pub fn clear(&mut self) {
        self.idle.iter_mut().for_each(Conversation::clear);
        self.parked.list.clear();
    }

    fn places(&self, busy: &[&Conversation]) -> impl Iterator<Item = Place> + use<> {
        let parked = (0..self.parked.list.len()).map(Place::Parked);
        parked.chain((0..busy.len()).map(Place::Busy)).chain((0..self.idle.len()).map(Place::Idle))
    }

    /// How many of the `shared` tokens may be resumed. With `reproducible`, only those that change no bit.
    pub(super) fn exact_limit(&self, shared: usize, aligned: usize) -> usize {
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

    /// Parks the conversation that is `evicted` from a slot, and fills the slot with the prefix that `incoming` holds.
    /// The two trade places a page at a time, so that a parked one is freed as fast as the other takes its room.
    fn swap(
        &mut self,
        backend: &mut dyn Backend,
        evicted: Option<Conversation>,
        mut origin: Origin,
        incoming: &Conversation,
    ) -> Result<()> {
        let Conversation { slot, held: position, .. } = *incoming;
        let mut evicted = evicted.map(|conversation| self.prepare_to_park(backend, conversation)).transpose()?;
        let pages_in = position.div_ceil(PAGE);
        let mut coming = Vec::from_iter(&evicted);
        if let Origin::Parked { parked, stays } = &mut origin {
            *stays &= self.parked.fits(evicted.iter().chain([&*parked]));
            if *stays {
                coming.push(parked);
            } else {
                parked.pages.truncate(pages_in);
            }
        }
        self.parked.make_room(&coming);

        let pages_out = evicted.as_mut().map_or(&mut [][..], |evicted| &mut evicted.pages);
        for page in 0..pages_in.max(pages_out.len()) {
            if let Some(saved) = pages_out.get_mut(page) {
                *saved = backend.read_pages(slot, page..page + 1)?;
            }
            if page < pages_in {
                origin.move_page(backend, slot, page)?;
            }
        }
        if self.recurrent && position > 0 {
            match (&origin, incoming.checkpoints.last().filter(|saved| saved.position == position)) {
                (&Origin::Slot { slot: from, held }, _) if from == slot && held == position => {}
                (_, Some(saved)) => backend.restore(slot, &saved.state)?,
                (&Origin::Slot { slot: from, .. }, None) => {
                    backend.checkpoint(from).and_then(|state| backend.restore(slot, &state))?;
                }
                (Origin::Parked { .. }, None) => unreachable!("a parked conversation resumes at a checkpoint"),
            }
        }

        if let Origin::Parked { parked, stays: true } = origin {
            self.parked.list.push(parked);
        }
        self.parked.list.extend(evicted);
        Ok(())
    }

    /// As much of an idle conversation as is worth parking and fits in the budget. Its pages are yet to be filled.
    fn prepare_to_park(&self, backend: &mut dyn Backend, mut conversation: Conversation) -> Result<Parked> {
        let checkpoints = std::mem::take(&mut conversation.checkpoints);
        let mut parked = Parked { pages: vec![Vec::new(); conversation.held.div_ceil(PAGE)], conversation };
        if !parked.conversation.promising || !self.parked.fits([&parked]) {
            parked.pages.clear();
            return Ok(parked);
        }
        let conversation = &mut parked.conversation;
        conversation.checkpoints = checkpoints;
        if self.recurrent
            && !self.chunking.reproducible
            && conversation.held >= conversation.last_checkpoint() + self.gap
        {
            conversation.take_checkpoint(backend, self.most_checkpoints)?;
        }
        while !self.parked.fits([&parked]) {
            parked.conversation.thin_checkpoints();
        }
        if self.recurrent && parked.conversation.checkpoints.is_empty() {
            parked.pages.clear();
        }
        Ok(parked)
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

    const END_OF_TURN: u32 = 297;
    /// The recurrent state of Qwen3.8-Flash-Next, whose checkpoints are far dearer than a fixture's.
    const REAL_STATE_BYTES: usize = 113_000_000;

    #[test]
    fn with_the_real_models_spacing_an_agent_rereads_at_most_512_old_tokens() {
        let settings = Settings { threads: Some(1), ..cpu() };
        let model = declare_within(&settings, 8192, &fixture(FIXTURES[0], "model.gguf"), None).unwrap();
        let mut model = model.load(&|_, _| Ok(())).unwrap();
        let chunking = Chunking::new(&settings, model.backend().max_rows());
        let mut cache = Cache::new(&settings, chunking, model.backend(), 8192, true).unwrap();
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
            let mut prefill =
                cache.begin(model.backend(), Scope::default(), (prompt.clone(), prompt.len() - 1), &ends, &[]).unwrap();
            let shared = earlier.iter().map(|old| old.iter().zip(&prompt).take_while(|(a, b)| a == b).count()).max();
            let reread = shared.unwrap_or(0).saturating_sub(prefill.cached);
            assert!(reread <= 512, "turn {turn} read {reread} old tokens again");

            prefill.conversation.tokens.extend(message(30));
            while !prefill.is_done() {
                prefill.pass(&mut model, chunking, usize::MAX, None).unwrap();
            }
            cache.end(prefill.conversation);
            earlier.push(prompt);
            history.push(message([30, 90][turn % 2]));
        }
    }
}

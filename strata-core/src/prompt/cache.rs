//! Prefix reuse: gives each prompt a slot that already holds as much of it as any earlier request left.
//!
//! Attention cells can be cut back to any position, but recurrent state only to a checkpoint. Those are taken where
//! conversations branch: at the ends of the last two turns, and wherever a prompt parted from an earlier one.

use super::{Chunking, Conversation, Reading};
use crate::Result;
use crate::backend::{Backend, PAGE};
use crate::config::Settings;

const MOST_PARKED: usize = 16;
/// `prompt_cache = auto` gives a conversation as many checkpoints as fit in this many bytes.
const CHECKPOINT_BYTES: usize = 1 << 30;
/// A checkpoint must save the reading of one token for each so many of its bytes, up to `WIDEST_GAP` tokens.
const BYTES_PER_TOKEN_SAVED: usize = 256 << 10;
const WIDEST_GAP: usize = 384;
/// A long prompt gets a checkpoint after each so many tokens.
const LONG_STRETCH: usize = 16_384;
/// The most tokens that a chat template puts between the last turn and the answer.
const ANSWER_OPENING: usize = 32;

/// A conversation that gave up its slot.
struct Parked {
    conversation: Conversation,
    /// Empty if only the tokens are remembered, to recognise the conversation should it return.
    pages: Vec<Vec<u8>>,
}

impl Parked {
    fn bytes(&self) -> usize {
        let states = self.conversation.checkpoints.iter().map(|checkpoint| checkpoint.state.len());
        states.chain(self.pages.iter().map(Vec::len)).sum()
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
    /// The conversations of the free slots, and those without a slot. In both, the least recent is first.
    idle: Vec<Conversation>,
    parked: Vec<Parked>,
    chunking: Chunking,
    /// Whether the model has state that cannot be rewound.
    recurrent: bool,
    /// 0 turns all reuse off.
    most_checkpoints: usize,
    /// The fewest tokens between two checkpoints.
    gap: usize,
    parked_budget: usize,
    /// On a GPU, copying state out is slow beside reading a prompt, so a raw prompt must first show that it returns.
    on_gpu: bool,
}

/// The most checkpoints of this size for a conversation, and the fewest tokens between two.
fn spacing(settings: &Settings, state_bytes: usize) -> (usize, usize) {
    let most = settings.prompt_cache.unwrap_or((CHECKPOINT_BYTES / state_bytes.max(1)).clamp(4, 64));
    (most, (state_bytes / BYTES_PER_TOKEN_SAVED).clamp(1, WIDEST_GAP))
}

impl Cache {
    pub fn new(settings: &Settings, chunking: Chunking, backend: &mut dyn Backend, on_gpu: bool) -> Result<Self> {
        let state_bytes = backend.checkpoint(0)?.len();
        let (most_checkpoints, gap) = spacing(settings, state_bytes);
        Ok(Self {
            idle: (0..settings.parallel).map(|slot| Conversation { slot, ..Conversation::default() }).collect(),
            parked: Vec::new(),
            chunking,
            recurrent: state_bytes > 0,
            most_checkpoints,
            gap,
            parked_budget: settings.parked_mib << 20,
            on_gpu,
        })
    }

    pub fn set_chunking(&mut self, chunking: Chunking) {
        if std::mem::replace(&mut self.chunking, chunking).most_rows != chunking.most_rows && chunking.aligned {
            self.clear();
        }
    }

    pub fn has_free_slot(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Takes a free slot for a prompt, of which at most `reusable` tokens may be skipped. `turn_ends` are the
    /// positions after its end-of-turn tokens; `busy` are the conversations in the other slots.
    pub fn begin(
        &mut self,
        backend: &mut dyn Backend,
        (prompt, reusable): (Vec<u32>, usize),
        turn_ends: &[usize],
        busy: &[&Conversation],
    ) -> Result<Reading> {
        let reusable = &prompt[..if self.most_checkpoints == 0 { 0 } else { reusable }];
        let places = (0..self.parked.len()).map(Place::Parked).chain((0..busy.len()).map(Place::Busy));
        let (mut cached, mut source, mut branch) = (0, Place::Idle(0), 0);
        for place in places.chain((0..self.idle.len()).map(Place::Idle)) {
            let shared = self.at(place, busy).shared_with(reusable);
            let position = self.resumable(place, busy, shared);
            if position > 0 && (position, place) > (cached, source) {
                (cached, source) = (position, place);
            }
            branch = branch.max(shared);
        }

        let continues = |conversation: &Conversation| conversation.shared_with(&prompt) >= conversation.anchor;
        let target = match source {
            Place::Idle(index) if continues(&self.idle[index]) => index,
            _ => 0,
        };
        let evicts = !continues(&self.idle[target]) && self.most_checkpoints > 0;
        let evicted = evicts.then(|| self.park(backend, &self.idle[target])).transpose()?;
        let resumed = self.resume(backend, source, busy, cached, target);
        let mut conversation = resumed.inspect_err(|_| self.idle[target].clear())?;
        self.idle.remove(target);
        self.parked.retain(|parked| !continues(&parked.conversation));
        evicted.into_iter().for_each(|parked| self.keep(parked));

        let last_turn = turn_ends.last().copied().filter(|end| (1..=ANSWER_OPENING).contains(&(prompt.len() - end)));
        conversation.anchor = last_turn.unwrap_or(prompt.len() - 1).max(1);
        conversation.promising = !self.on_gpu || last_turn.is_some() || branch >= self.gap;
        conversation.tokens = prompt;
        let marks = self.marks(&conversation, branch, turn_ends);
        Ok(Reading { conversation, cached, marks, most_checkpoints: self.most_checkpoints })
    }

    /// Frees a conversation's slot. What it holds stays until the slot is needed.
    pub fn end(&mut self, conversation: Conversation) {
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
        for index in 0..self.idle.len() {
            if self.idle[index].held > 0 && self.most_checkpoints > 0 {
                let parked = self.park(backend, &self.idle[index])?;
                self.keep(parked);
            }
            self.idle[index].clear();
        }
        Ok(())
    }

    /// Drops all state that is not in use.
    pub fn clear(&mut self) {
        self.idle.iter_mut().for_each(Conversation::clear);
        self.parked.clear();
    }

    /// Adds a parked conversation, and drops the oldest ones past the limits.
    fn keep(&mut self, parked: Parked) {
        self.parked.push(parked);
        while self.parked.len() > MOST_PARKED
            || self.parked.iter().map(Parked::bytes).sum::<usize>() > self.parked_budget
        {
            self.parked.remove(0);
        }
    }

    fn at<'a>(&'a self, place: Place, busy: &[&'a Conversation]) -> &'a Conversation {
        match place {
            Place::Parked(index) => &self.parked[index].conversation,
            Place::Busy(index) => busy[index],
            Place::Idle(index) => &self.idle[index],
        }
    }

    /// The furthest position, up to `shared`, from which a conversation can go on.
    fn resumable(&self, place: Place, busy: &[&Conversation], shared: usize) -> usize {
        let conversation = self.at(place, busy);
        let limit =
            if self.chunking.aligned { self.chunking.start_before(shared.min(conversation.aligned)) } else { shared };
        match place {
            Place::Parked(index) if self.parked[index].pages.is_empty() => 0,
            Place::Busy(_) | Place::Idle(_) if limit == conversation.held => limit,
            _ if self.recurrent => {
                let positions = conversation.checkpoints.iter().map(|checkpoint| checkpoint.position);
                positions.rev().find(|&position| position <= limit).unwrap_or(0)
            }
            _ => limit,
        }
    }

    /// Puts the first `position` tokens of `source` into the slot of idle conversation `target`.
    fn resume(
        &self,
        backend: &mut dyn Backend,
        source: Place,
        busy: &[&Conversation],
        position: usize,
        target: usize,
    ) -> Result<Conversation> {
        let (from, slot, in_place) = (self.at(source, busy), self.idle[target].slot, source == Place::Idle(target));
        let mut conversation =
            Conversation { slot, held: position, aligned: from.aligned.min(position), ..Conversation::default() };
        conversation.checkpoints.extend(from.checkpoints.iter().filter(|saved| saved.position <= position).cloned());
        for page in (0..position.div_ceil(PAGE)).filter(|_| !in_place) {
            if let Place::Parked(index) = source {
                backend.write_pages(slot, page, &self.parked[index].pages[page])?;
            } else {
                let cells = backend.read_pages(from.slot, page..page + 1)?;
                backend.write_pages(slot, page, &cells)?;
            }
        }
        if self.recurrent && position > 0 && !(in_place && position == from.held) {
            match conversation.checkpoints.last().filter(|saved| saved.position == position) {
                Some(saved) => backend.restore(slot, &saved.state)?,
                None => backend.checkpoint(from.slot).and_then(|state| backend.restore(slot, &state))?,
            }
        }
        Ok(conversation)
    }

    /// Copies an idle conversation out of its slot, as far as that pays and the budget allows.
    fn park(&self, backend: &mut dyn Backend, conversation: &Conversation) -> Result<Parked> {
        let mut parked = Parked { conversation: conversation.clone(), pages: Vec::new() };
        let pages = conversation.held.div_ceil(PAGE);
        if conversation.promising && pages > 0 {
            let first = backend.read_pages(conversation.slot, 0..1)?;
            if first.len() * pages <= self.parked_budget {
                parked.pages.push(first);
                for page in 1..pages {
                    parked.pages.push(backend.read_pages(conversation.slot, page..page + 1)?);
                }
            }
        }
        if parked.pages.is_empty() {
            parked.conversation.checkpoints.clear();
        } else if self.recurrent
            && !self.chunking.aligned
            && conversation.held >= conversation.last_checkpoint() + self.gap
        {
            parked.conversation.take_checkpoint(backend, self.most_checkpoints)?;
        }
        while parked.bytes() > self.parked_budget {
            parked.conversation.thin_checkpoints();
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
        marks.iter_mut().for_each(|mark| *mark = self.chunking.start_before(*mark));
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
    use crate::Log;
    use crate::backend::Capacity;
    use crate::cpu::CpuBackend;
    use crate::gguf::Gguf;
    use crate::model::Model;

    const END_OF_TURN: u32 = 297;
    /// The recurrent state of Qwen3.8-Flash-Next, whose checkpoints are far dearer than a fixture's.
    const REAL_STATE_BYTES: usize = 113_000_000;

    #[test]
    fn with_the_real_models_spacing_an_agent_rereads_at_most_512_old_tokens() {
        let (settings, log) = (Settings { threads: Some(1), ..Settings::default() }, Log::default());
        let gguf = Gguf::open(&strata_sim::repository().join("fixtures/qwen4exp-tiny/model.gguf")).unwrap();
        let backend = CpuBackend::new(&settings, Capacity { slots: 1, context: 8192 }, &log).unwrap();
        let mut model = Model::declare(&gguf, None, false, Box::new(backend), &log).unwrap();
        model.load(&|_, _| Ok(())).unwrap();
        let chunking = Chunking::new(&settings, model.backend().max_rows());
        let mut cache = Cache::new(&settings, chunking, model.backend(), true).unwrap();
        (cache.most_checkpoints, cache.gap) = spacing(&settings, REAL_STATE_BYTES);

        let mut random = fastrand::Rng::with_seed(1);
        let mut message =
            |tokens: usize| Vec::from_iter((0..tokens).map(|_| random.u32(100..290)).chain([END_OF_TURN]));
        let (mut chats, mut earlier) = ([vec![message(700)], vec![message(600)]], Vec::<Vec<u32>>::new());
        for turn in 1..=22 {
            let history = &mut chats[usize::from(turn % 8 == 0)];
            if turn == 13 {
                history.truncate(history.len() - 4);
            }
            history.push(message([20, 150, 40, 600, 60][turn % 5]));
            // The answer's opening and its reasoning are gone from the next prompt, as with Qwen's template.
            let prompt = [history.concat(), vec![60, 61]].concat();
            let ends = Vec::from_iter((1..=prompt.len()).filter(|&end| prompt[end - 1] == END_OF_TURN));
            let mut reading = cache.begin(model.backend(), (prompt.clone(), prompt.len() - 1), &ends, &[]).unwrap();
            let shared = earlier.iter().map(|old| old.iter().zip(&prompt).take_while(|(a, b)| a == b).count()).max();
            let reread = shared.unwrap_or(0).saturating_sub(reading.cached);
            assert!(reread <= 512, "turn {turn} read {reread} old tokens again");

            reading.conversation.tokens.extend(message(30));
            while !reading.is_done() {
                reading.pass(&mut model, chunking, usize::MAX, None).unwrap();
            }
            cache.end(reading.conversation);
            earlier.push(prompt);
            history.push(message([30, 90][turn % 2]));
        }
    }
}

//! Whose prompts take the next pass, for how long the answers wait for it, and what follows it.

use std::time::{Duration, Instant};

use super::Worker;
use crate::decode::{Sequence, Writer};
use crate::engine::answer::Answer;
use crate::engine::pooling::Embedding;
use crate::engine::queue::{Images, Job, Task, Transfer};
use crate::engine::saved;
use crate::prefill::{Batch, Chunking, Conversation, Prefill, Share, SharedChunk};
use crate::{ErrorKind, Result};

/// Prompts go first, so that requests that arrive together are decoded together. Before answers have stood still for
/// this long, they get a turn of `DECODE_SHARE` times as long. A chunk's look-ups, its draft layer and that turn's
/// first window add up to 80 ms, and the whole is to stay under 250.
const LONGEST_STALL: Duration = Duration::from_millis(150);
const DECODE_SHARE: f32 = 0.33;

impl Worker {
    /// One pass of the prompts whose turn it is, or as much of one as the answers can wait for.
    pub(super) fn prefill(&mut self) {
        let began = Instant::now();
        let others = !self.sequences.is_empty();
        if self.paused() == 0 {
            if let Err(error) = self.take_due_checkpoints() {
                return self.go_on(Err(error));
            }
            self.chunking = Chunking::new(&self.settings, self.model.backend().max_rows());
        }
        let count = self.gather();
        let shares = self.read(count, others.then(|| LONGEST_STALL.saturating_sub(self.stalled)));
        let least_time = self.prefills[0].0.least_time();
        self.queue.count(|totals| totals.images_encoded = self.model.images_encoded());
        self.may_admit = true;
        match shares {
            Ok(None) => {}
            Ok(Some(shares)) => self.follow_all(&shares),
            Err(error) => (0..count).for_each(|_| self.go_on(Err(error.clone()))),
        }

        let spent = began.elapsed();
        self.queue.count(|totals| totals.prompt_time += spent);
        self.stalled = if others { self.stalled + spent } else { Duration::ZERO };
        if others && self.stalled + least_time >= LONGEST_STALL {
            self.turn = std::mem::take(&mut self.stalled).mul_f32(DECODE_SHARE);
        }
    }

    /// They come before a pass is sized, as they take memory that it could use. A prompt that fails stands first.
    fn take_due_checkpoints(&mut self) -> Result<()> {
        (0..self.prefills.len()).try_for_each(|_| {
            let taken = self.cache.take_due_checkpoint(self.model.backend(), &mut self.prefills[0].0);
            taken.map(|()| self.prefills.rotate_left(1))
        })
    }

    /// The prompts of a chunk that is part of the way through the layers.
    pub(super) fn paused(&self) -> usize {
        self.prefills.iter().take_while(|(prefill, _)| prefill.is_paused()).count()
    }

    /// Brings the prompts that can share the first one's pass to the front, and counts them with it.
    fn gather(&mut self) -> usize {
        let mut chunk = SharedChunk::new(self.chunking);
        let mut joins = |(prefill, task): &(Prefill, Task)| wants_one_token(task) && chunk.admit(prefill);
        // The CPU would gain little, and its chunks are too slow to do without cancelling.
        if self.paused() > 0 || !self.on_gpu || !joins(&self.prefills[0]) {
            return self.paused().max(1);
        }
        let (joined, rest): (Vec<_>, Vec<_>) = self.prefills.drain(1..).partition(joins);
        self.prefills.extend(joined);
        // A draft pass overwrites what logits are made from, so those that need some come first.
        self.prefills.make_contiguous().sort_by_key(|(prefill, _)| !prefill.ends_in_next_pass(self.chunking));
        let count = self.prefills.len();
        self.prefills.extend(rest);
        count
    }

    /// Takes the first `count` prompts through a pass.
    fn read(&mut self, count: usize, time: Option<Duration>) -> Result<Option<Vec<Share>>> {
        let members = self.prefills.iter_mut().take(count);
        let (prefills, tasks): (Vec<_>, Vec<_>) = members.map(|(prefill, task)| (prefill, &*task)).unzip();
        let first_output = first_output(tasks[0], prefills[0].conversation.tokens.len());
        // Giving a chunk up would spoil the state of all its conversations.
        let cancelled = tasks[0].cancelled().filter(|_| count == 1);
        Batch { prefills, chunking: self.chunking }.pass(&mut self.model, first_output, cancelled, time)
    }

    /// Gives the first prompts what a pass has made of them. Those that it has ended get their first tokens, and then drafts.
    fn follow_all(&mut self, shares: &[Share]) {
        let earlier = self.sequences.len();
        for share in shares {
            let followed = self.follow(share);
            self.go_on(followed.map(|()| share));
        }
        for sequence in &mut self.sequences[earlier..] {
            if let Err(error) = self.decoder.begin(&mut self.model, sequence) {
                sequence.outcome = Err(error);
            }
        }
    }

    fn follow(&mut self, share: &Share) -> Result<()> {
        let (model, (prefill, task)) = (&mut self.model, &mut self.prefills[0]);
        let (tokens, positions) = (&prefill.conversation.tokens, share.positions.clone());
        match task {
            Task::Score(scoring) => scoring.follow(model, prefill, share),
            Task::Embed(embedding) => embedding.follow(model, tokens.len(), positions),
            Task::Save(_) | Task::Restore(_) => prefill.remember(model, share),
            Task::Answer(answer) => {
                answer.follow(model, tokens, positions)?;
                if !prefill.is_done() || answer.remaining() == 0 {
                    prefill.remember(model, share)
                } else if share.rows.start > 0 {
                    model.more_logits(share.rows.end - 1..share.rows.end)
                } else {
                    Ok(())
                }
            }
        }
    }

    /// Sends the first prompt to the back, or on to what its task does with it.
    fn go_on(&mut self, share: Result<&Share>) {
        let Some((prefill, task)) = self.prefills.pop_front() else { return };
        match (share, task) {
            (Err(error), task) if error.kind() == ErrorKind::Cancelled => self.give_up(prefill.conversation, task),
            (Err(error), task) => self.fail(Some(prefill.conversation), task, error),
            (Ok(_), task) if !prefill.is_done() => self.prefills.push_back((prefill, task)),
            (Ok(_), Task::Score(scoring)) => {
                self.release(prefill.conversation);
                scoring.end(Ok(()));
            }
            (Ok(_), Task::Embed(embedding)) => self.embed_next(prefill.conversation, embedding),
            (Ok(_), Task::Save(transfer)) => self.save(prefill.conversation, transfer),
            (Ok(_), Task::Restore(transfer)) => {
                let tokens = prefill.conversation.held;
                self.release(prefill.conversation);
                transfer.reply.send(Ok(tokens)).ok();
            }
            (Ok(share), Task::Answer(answer)) => self.begin_answer(prefill.conversation, *answer, share),
        }
    }

    fn begin_answer(&mut self, conversation: Conversation, mut answer: Answer, share: &Share) {
        let earlier = answer.suspended.take();
        if earlier.is_none() {
            answer.counters = self.model.backend().counters();
        }
        let sequence = self.sequences.push_mut(Sequence::new(conversation, answer));
        sequence.tally = earlier.map(|(_, tally)| tally).unwrap_or_default();
        if !sequence.has_ended() {
            sequence.write_first(self.model.backend(), share.rows.clone());
        }
    }

    fn save(&mut self, conversation: Conversation, Transfer { path, reply }: Transfer) {
        let export = self.cache.export(&conversation);
        let saved = saved::write(&path, &self.identity, &export, self.model.backend(), || Ok(()));
        self.release(conversation);
        let saved = saved.inspect_err(|error| self.contain(error));
        reply.send(saved.map(|()| export.prefix.tokens.len())).ok();
    }

    /// After each input of a batch, other requests get a turn.
    fn embed_next(&mut self, mut conversation: Conversation, mut embedding: Box<Embedding>) {
        let scope = conversation.scope;
        self.queue.count(|totals| totals.prompt_tokens += conversation.held as u64);
        conversation.clear();
        if let Some(prompt) = embedding.next_input() {
            self.end(conversation);
            self.may_admit = true;
            self.queue.push_again(Job {
                scope,
                prompt,
                images: Images::default(),
                turn_ends: Vec::new(),
                task: Task::Embed(embedding),
            });
        } else {
            self.release(conversation);
            embedding.end(Ok(()));
        }
    }

    /// Frees the slots of cancelled prompts. A paused chunk keeps its own for as long as one of them is wanted.
    pub(super) fn retire_prompts(&mut self) {
        let is_cancelled = |(_, task): &(Prefill, Task)| task.is_cancelled();
        let paused = self.paused();
        let kept = if self.prefills.range(..paused).all(is_cancelled) { 0 } else { paused };
        while let Some(index) = self.prefills.range(kept..).position(is_cancelled) {
            match self.prefills.remove(kept + index) {
                Some((prefill, task)) if prefill.is_paused() => self.give_up(prefill.conversation, task),
                Some((prefill, task)) => self.cancel(Some(prefill.conversation), task),
                None => {}
            }
        }
    }

    /// Ends a cancelled request in the middle of a chunk.
    fn give_up(&mut self, mut conversation: Conversation, task: Task) {
        match self.cache.rewind(self.model.backend(), &mut conversation) {
            Ok(()) => self.cancel(Some(conversation), task),
            Err(error) => self.fail(Some(conversation), task, error),
        }
    }
}

/// Whether a task needs no more of its prompt than the last row's logits.
fn wants_one_token(task: &Task) -> bool {
    matches!(task, Task::Answer(answer) if !answer.scores_prompt && answer.remaining() > 0)
}

/// The first position of a prompt whose logits the task needs.
pub(super) fn first_output(task: &Task, tokens: usize) -> usize {
    match task {
        Task::Answer(answer) if answer.scores_prompt => 0,
        Task::Answer(_) => tokens - 1,
        Task::Score(scoring) => scoring.options.first,
        Task::Embed(_) | Task::Save(_) | Task::Restore(_) => tokens,
    }
}

//! Who gets memory in the pool. A request begins once its whole prompt has some. If answers then outgrow the pool, the
//! latest is suspended, and goes on before any other request begins.

use std::collections::VecDeque;
use std::time::Instant;

use super::Worker;
use super::prompts::first_output;
use crate::Result;
use crate::backend::{VramGrant, pool_is_full};
use crate::decode::Sequence;
use crate::engine::answer::Answer;
use crate::engine::queue::{Images, Job, Task};
use crate::engine::saved::SavedFile;
use crate::prefill::{Cache, Conversation, Prefill, Prefix, Prompt};

enum Admission {
    Begun(Box<Prefill>),
    /// So many tokens are in the cache now.
    Restored(usize),
    /// Another prompt is about to read much of it.
    Deferred,
    /// Those after it wait too, or they would keep it out for ever.
    NoMemory,
}

fn busy<'a>(prefills: &'a VecDeque<(Prefill, Task)>, sequences: &'a [Sequence<Answer>]) -> Vec<&'a Conversation> {
    let prefilling = prefills.iter().map(|(prefill, _)| &prefill.conversation);
    prefilling.chain(sequences.iter().map(|sequence| &sequence.conversation)).collect()
}

impl Worker {
    /// Takes requests from the queue, and begins those that can.
    pub(super) fn admit_all(&mut self) {
        while self.waiting.len() + self.prefills.len() + self.sequences.len() < self.settings.parallel
            && let Some(job) = self.queue.pop()
        {
            self.track(&job);
            self.waiting.push_back(job);
            self.may_admit = true;
        }
        if self.paused() > 0 || !(std::mem::take(&mut self.may_admit) || self.is_empty()) {
            return;
        }
        let mut jobs = std::mem::take(&mut self.waiting);
        while let Some(mut job) = jobs.pop_front() {
            match (self.admit(&mut job), job) {
                (Ok(Admission::Begun(prefill)), job) => self.prefills.push_back((*prefill, job.task)),
                (Ok(Admission::Restored(tokens)), Job { task: Task::Restore(transfer), .. }) => {
                    self.leave();
                    transfer.reply.send(Ok(tokens)).ok();
                }
                (Ok(Admission::Restored(_)), _) => unreachable!("no other task restores a file"),
                (Ok(Admission::Deferred), job) => self.waiting.push_back(job),
                (Ok(Admission::NoMemory), job) if self.is_empty() => self.fail(None, job.task, pool_is_full()),
                (Ok(Admission::NoMemory), job) => self.waiting.extend([job].into_iter().chain(jobs.drain(..))),
                (Err(error), job) => self.fail(None, job.task, error),
            }
        }
    }

    fn admit(&mut self, job: &mut Job) -> Result<Admission> {
        let started = Instant::now();
        self.model.check_files()?;
        self.follow_vram_grant()?;
        self.set_vram_released(false)?;
        if let Task::Restore(transfer) = &job.task
            && job.prompt.is_empty()
        {
            let file = SavedFile::open(&transfer.path, &self.identity, self.bounds)?;
            if file.has_usable_state() {
                let tokens = file.prefix.tokens.len();
                let has_room = file.restore(&mut self.cache, self.model.backend(), &mut self.store, tokens)?;
                return Ok(if has_room { Admission::Restored(tokens) } else { Admission::NoMemory });
            }
            let Prefix { scope, tokens, anchor, .. } = file.prefix;
            job.turn_ends = Vec::from_iter((1..=tokens.len()).contains(&anchor).then_some(anchor));
            job.scope = scope;
            job.prompt = tokens;
        }

        let Job { scope, prompt: tokens, images, turn_ends, task } = job;
        let reusable = match task {
            // A pooled state needs every position, and must not depend on earlier requests.
            Task::Embed(_) => 0,
            _ => first_output(task, tokens.len()).min(tokens.len() - 1),
        };
        let prompt = Prompt { scope: *scope, tokens, reusable, turn_ends };
        let cached = self.cache.cached(prompt, &busy(&self.prefills, &self.sequences));
        if self.prefills.iter_mut().any(|(prefill, _)| self.cache.awaits(prompt, cached, prefill)) {
            return Ok(Admission::Deferred);
        }

        let backend = self.model.backend();
        if let Some(store) = &mut self.store {
            store.restore_best(&mut self.cache, backend, prompt, cached)?;
        }
        let busy = busy(&self.prefills, &self.sequences);
        let Some(mut prefill) = self.cache.begin(backend, &mut self.store, prompt, &busy)? else {
            return Ok(Admission::NoMemory);
        };
        self.replace_images(prefill.conversation.slot, std::mem::take(images));
        match task {
            Task::Answer(answer) => match answer.suspended {
                Some((suspension, _)) => suspension.resume(&mut prefill, answer.tokens()),
                None => answer.start(started, tokens.len(), prefill.cached),
            },
            Task::Save(_) | Task::Restore(_) => self.cache.expect_return(&mut prefill, turn_ends),
            Task::Score(_) | Task::Embed(_) => {}
        }
        Ok(Admission::Begun(Box::new(prefill)))
    }

    /// Between requests, gives the VRAM back if the system now grants another amount. It is then taken anew.
    fn follow_vram_grant(&mut self) -> Result<()> {
        if !self.is_empty() {
            return Ok(());
        }
        match self.model.backend().vram_grant() {
            VramGrant::Fits => {}
            VramGrant::Changed => {
                self.log.info("Windows has changed this program's share of VRAM, so the expert cache is filled anew");
                self.set_vram_released(true)?;
            }
            VramGrant::TooSmall => {
                self.log.warn("other programs have taken VRAM that the model needs, so Windows pages it, which is slow")
            }
        }
        Ok(())
    }

    /// Takes the memory for every answer's next window, and suspends the latest answers if there is too little.
    /// Tells whether a window can follow.
    pub(super) fn make_room(&mut self) -> bool {
        let mut ready = 0;
        while let Some(sequence) = self.sequences.get_mut(ready) {
            match self.cache.make_room(self.model.backend(), &mut self.store, &sequence.conversation) {
                Ok(true) => ready += 1,
                Ok(false) => self.suspend_latest(),
                Err(error) => {
                    sequence.outcome = Err(error);
                    return false;
                }
            }
        }
        ready > 0
    }

    fn suspend_latest(&mut self) {
        let Some(Sequence { mut conversation, writer: mut answer, tally, .. }) = self.sequences.pop() else { return };
        self.log.debug(format_args!("the KV pool is full, so an answer waits after {} tokens", answer.tokens()));
        answer.suspended = Some((Cache::suspend(&mut conversation), tally));
        answer.scores_prompt = false;
        let images = self.replace_images(conversation.slot, Images::default());
        self.waiting.push_front(Job {
            images,
            scope: conversation.scope,
            prompt: conversation.tokens.clone(),
            turn_ends: Vec::new(),
            task: Task::Answer(Box::new(answer)),
        });
        self.end(conversation);
    }
}

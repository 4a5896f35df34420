//! The thread that owns the model. It gives each request a slot and shares the passes among them.

mod admission;
mod prompts;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::answer::Answer;
use super::budget::Reservation;
use super::queue::{Images, Job, Order, Queue, Task};
use super::saved::{Bounds, Identity, Occasion, Store};
use super::stream::Channel;
use super::{Done, Plan, report};
use crate::config::Settings;
use crate::decode::{Decoder, Sequence};
use crate::error::ensure;
use crate::model::Model;
use crate::prefill::{Cache, Chunking, Conversation, Prefill};
use crate::{Error, ErrorKind, Log, Result};

/// Conversations are saved and parked after so long without a request, which lets an agent's quick turns pass.
const IDLE_BEFORE_SAVING: Duration = Duration::from_secs(2);

pub struct Worker {
    model: Model,
    queue: Arc<Queue>,
    settings: Settings,
    log: Log,
    cache: Cache,
    identity: Identity,
    bounds: Bounds,
    store: Option<Store>,
    /// Whether a request has ended since the engine was last idle for long, and may have left something to save or park.
    has_unsaved: bool,
    /// That of the latest pass of prompts.
    chunking: Chunking,
    on_gpu: bool,
    decoder: Decoder,
    /// Requests that have left the queue and wait for memory or for a prefix, and whether either may have come.
    waiting: VecDeque<Job>,
    may_admit: bool,
    /// Prompts take turns, a pass at a time. Those of a paused chunk stand first.
    prefills: VecDeque<(Prefill, Task)>,
    sequences: Vec<Sequence<Answer>>,
    /// For each slot, the RAM of the images that the model has for it.
    image_ram: HashMap<usize, Option<Reservation>>,
    /// The streams of the answers that were admitted. A panic may drop an answer that is in no list just then.
    channels: Vec<Weak<Channel>>,
    /// How long prompts have held up the answers, and what is left of the answers' turn.
    stalled: Duration,
    turn: Duration,
    pcie_share: Option<f32>,
    vram_released: bool,
}

impl Worker {
    /// `fingerprint` is that of the model's files.
    pub fn new(
        mut model: Model,
        fingerprint: u64,
        plan: &Plan,
        settings: Settings,
        queue: Arc<Queue>,
        log: Log,
    ) -> Result<Self> {
        let footprint = model.backend().footprint();
        let identity = Identity::new(fingerprint, plan, &settings, footprint);
        let bounds = Bounds { context: plan.context, vocabulary: plan.vocabulary };
        let limit = (settings.conversation_dir_mib as u64) << 20;
        let folder = settings.conversation_dir.as_deref().filter(|_| settings.prompt_cache != Some(0));
        let store =
            folder.map(|folder| Store::open(folder, limit, identity.clone(), bounds, log.clone())).transpose()?;
        let chunking = Chunking::new(&settings, model.backend().max_rows());
        Ok(Self {
            cache: Cache::new(&settings, chunking, footprint, plan.context, plan.on_gpu),
            decoder: Decoder::new(&settings),
            identity,
            bounds,
            store,
            has_unsaved: false,
            model,
            queue,
            settings,
            log,
            chunking,
            on_gpu: plan.on_gpu,
            waiting: VecDeque::new(),
            may_admit: false,
            prefills: VecDeque::new(),
            sequences: Vec::new(),
            image_ram: HashMap::new(),
            channels: Vec::new(),
            stalled: Duration::ZERO,
            turn: Duration::ZERO,
            pcie_share: None,
            vram_released: false,
        })
    }

    /// Works until the queue is closed, and returns why it was.
    pub fn serve(&mut self) -> Result<()> {
        loop {
            self.retire();
            let has_tidied = self.prefills.is_empty() && self.tidy();
            self.admit_all();
            if let Err(reason) = self.queue.check_open() {
                if reason.kind() == ErrorKind::Cancelled {
                    self.retire();
                    self.save_all(Occasion::Last);
                }
                return Err(reason);
            }
            let is_idle = self.is_empty() && self.waiting.is_empty() && !has_tidied;
            if is_idle || self.queue.monitor.is_due() {
                let answers = self.sequences.iter().map(|sequence| sequence.tally);
                self.queue.monitor.publish(self.queue.statistics(), answers, self.model.backend().occupancy());
            }
            if is_idle {
                self.idle();
            } else if !self.prefills.is_empty() && (self.sequences.is_empty() || self.turn.is_zero()) {
                self.prefill();
            } else if self.make_room() {
                self.decode();
            }
        }
    }

    /// Whether no request has a slot.
    fn is_empty(&self) -> bool {
        self.prefills.is_empty() && self.sequences.is_empty()
    }

    /// Makes one download that was put off, and tells whether there was one.
    fn tidy(&mut self) -> bool {
        let tidied = self.cache.tidy(self.model.backend(), &mut self.store);
        tidied.inspect_err(|error| self.contain(error)).unwrap_or(false)
    }

    /// Ends every request in progress with the error that has stopped the engine.
    pub fn abandon(&mut self, error: &Error) {
        self.queue.count(|totals| totals.failures += std::mem::take(&mut totals.active) as u64);
        self.waiting.drain(..).for_each(|job| job.task.fail(error.clone()));
        self.prefills.drain(..).for_each(|(_, task)| task.fail(error.clone()));
        self.channels.iter().filter_map(Weak::upgrade).for_each(|channel| channel.end(Err(error.clone())));
        if error.kind() != ErrorKind::Cancelled {
            self.log.warn(format_args!("the engine has stopped and fails every request: {error}"));
        }
    }

    /// Obeys an order, or sleeps until there is work or `release_after_s` has passed.
    fn idle(&mut self) {
        if let Some(Order { release, reply }) = self.queue.pop_order() {
            reply.send(self.set_vram_released(release)).ok();
            return;
        }
        if !self.vram_released {
            self.model.backend().rest();
        }
        if self.has_unsaved {
            if !self.queue.wait(IDLE_BEFORE_SAVING) {
                self.save_all(Occasion::Routine);
            }
            return;
        }
        let seconds = Some(self.settings.release_after_s).filter(|&seconds| seconds > 0 && !self.vram_released);
        if !self.queue.wait(seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds as u64)))
            && let Err(error) = self.set_vram_released(true)
        {
            self.log.warn(format_args!("cannot give the VRAM back: {error}"));
        }
    }

    /// Saves conversations in `conversation_dir`. An idle engine stops at once for a request.
    fn save_all(&mut self, occasion: Occasion) {
        let Some(store) = &mut self.store else {
            self.has_unsaved = false;
            return;
        };
        let go_on = || {
            let may_go_on = matches!(occasion, Occasion::Last) || !self.queue.wait(Duration::ZERO);
            ensure!(may_go_on, Cancelled, "a request has come");
            Ok(())
        };
        match store.save_all(self.cache.exports(), self.model.backend(), occasion, go_on) {
            Err(error) if error.kind() == ErrorKind::Cancelled => return,
            Err(error) => self.contain(&error),
            Ok(()) => {}
        }
        self.has_unsaved = false;
    }

    fn set_vram_released(&mut self, release: bool) -> Result<()> {
        if release == self.vram_released {
            return Ok(());
        }
        if release {
            self.save_all(Occasion::Last);
        }
        let backend = self.model.backend();
        let outcome = if release {
            self.cache.vacate(backend, &mut self.store).and_then(|()| backend.release_vram())
        } else {
            backend.reclaim_vram()
        };
        outcome.inspect_err(|error| self.contain(error))?;
        self.vram_released = release;
        self.pcie_share = None;
        self.queue.count(|totals| totals.vram_released = release);
        Ok(())
    }

    /// Notes a request that has left the queue.
    fn track(&mut self, Job { scope, task, .. }: &Job) {
        if let Task::Answer(answer) = task {
            self.channels.retain(|channel| channel.upgrade().is_some_and(|channel| !channel.has_ended()));
            self.channels.push(Arc::downgrade(&answer.channel));
        }
        self.queue.monitor.admit(*scope);
    }

    /// One window for all answers.
    fn decode(&mut self) {
        let began = Instant::now();
        let before = self.model.backend().counters();
        let pcie_share = self.sequences.iter().find_map(|sequence| sequence.writer.pcie_share);
        if std::mem::replace(&mut self.pcie_share, pcie_share) != pcie_share {
            self.model.backend().set_pcie_share(pcie_share);
        }
        if let Err(error) = self.decoder.window(&mut self.model, &mut self.sequences) {
            self.sequences.iter_mut().for_each(|sequence| sequence.outcome = Err(error.clone()));
        }
        let spent = began.elapsed();
        let after = self.model.backend().counters();
        self.queue.count(|totals| {
            totals.decode_time += spent;
            totals.experts_from_vram += after.routed_to_vram - before.routed_to_vram;
            totals.experts_from_link += after.routed_over_pcie - before.routed_over_pcie;
            totals.experts_from_cpu += after.routed_to_cpu - before.routed_to_cpu;
            totals.expert_swaps += after.swaps - before.swaps;
            totals.cpu_expert_time += Duration::from_secs_f64(after.cpu_expert_seconds - before.cpu_expert_seconds);
            totals.bytes_from_files += after.bytes_from_files - before.bytes_from_files;
        });
        self.stalled = Duration::ZERO;
        self.turn = self.turn.saturating_sub(spent);
    }

    /// Frees the slots of the requests that have ended or were cancelled.
    fn retire(&mut self) {
        self.retire_prompts();
        while let Some(index) = self.waiting.iter().position(|job| job.task.is_cancelled()) {
            self.waiting.remove(index).into_iter().for_each(|job| self.cancel(None, job.task));
        }
        let is_over = |sequence: &Sequence<Answer>| {
            sequence.has_ended() || sequence.writer.channel.cancelled().load(Ordering::Relaxed)
        };
        while let Some(index) = self.sequences.iter().position(is_over) {
            let Sequence { writer, tally, outcome, .. } = &mut self.sequences[index];
            let end = outcome.clone().map(|()| writer.finish(*tally));
            let Sequence { conversation, writer, .. } = self.sequences.remove(index);
            match end {
                Ok(done) => {
                    self.account(&done, &writer);
                    self.release(conversation);
                    writer.channel.end(Ok(done));
                }
                Err(error) => self.fail(Some(conversation), Task::Answer(Box::new(writer)), error),
            }
        }
    }

    /// Ends a cancelled request that is not being decoded.
    fn cancel(&mut self, conversation: Option<Conversation>, task: Task) {
        conversation.into_iter().for_each(|conversation| self.end(conversation));
        self.leave();
        if let Task::Answer(mut answer) = task
            && let Some((_, tally)) = answer.suspended
        {
            let done = answer.finish(tally);
            self.account(&done, &answer);
            answer.channel.end(Ok(done));
        }
    }

    /// Gives the model a slot's images, and takes back those that it had.
    fn replace_images(&mut self, slot: usize, Images { list, reservation }: Images) -> Images {
        let reservation = self.image_ram.insert(slot, reservation).flatten();
        Images { list: self.model.replace_images(slot, list), reservation }
    }

    fn end(&mut self, conversation: Conversation) {
        self.replace_images(conversation.slot, Images::default());
        if let Err(error) = self.cache.end(self.model.backend(), conversation) {
            self.contain(&error);
        }
        self.has_unsaved |= self.store.is_some() || self.model.backend().is_crowded();
    }

    fn leave(&mut self) {
        self.may_admit = true;
        self.queue.count(|totals| totals.active -= 1);
    }

    fn release(&mut self, conversation: Conversation) {
        self.end(conversation);
        self.leave();
    }

    fn fail(&mut self, conversation: Option<Conversation>, task: Task, error: Error) {
        self.contain(&error);
        if let Some(mut conversation) = conversation {
            conversation.clear();
            self.end(conversation);
        }
        self.may_admit = true;
        self.queue.count(|totals| {
            totals.active -= 1;
            totals.failures += u64::from(error.kind() != ErrorKind::Cancelled);
        });
        task.fail(error);
    }

    /// Keeps an error's damage from later requests, or stops the engine where that cannot be done.
    fn contain(&mut self, error: &Error) {
        if let Err(cause) = self.model.check_files() {
            self.queue.close(&cause);
        }
        match error.kind() {
            // Nobody knows how far back it goes.
            ErrorKind::Numeric => {
                if let Err(error) = self.cache.clear(self.model.backend()) {
                    self.contain(&error);
                }
            }
            ErrorKind::Device => self.queue.close(error),
            _ => {}
        }
    }

    fn account(&mut self, done: &Done, answer: &Answer) {
        self.queue.count(|totals| {
            totals.answers += 1;
            totals.prompt_tokens += done.usage.prompt_tokens as u64;
            totals.cached_tokens += done.usage.cached_tokens as u64;
            totals.completion_tokens += done.usage.completion_tokens as u64;
            totals.drafts_offered += done.timings.drafts_offered as u64;
            totals.drafts_accepted += done.timings.drafts_accepted as u64;
        });
        if self.settings.prefill_timing {
            self.log.info(report::prompt(done));
        }
        if self.settings.decode_timing {
            self.log.info(report::decode(done, &answer.counters, &self.model.backend().counters()));
        }
    }
}

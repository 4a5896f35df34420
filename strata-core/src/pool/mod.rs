//! The worker threads, and how a job's tasks are shared among them.
//!
//! Each thread starts on its own consecutive share of the tasks, so that it streams through memory, and then takes
//! from the others' shares. A job never waits for a worker that has not begun one of its tasks, so workers that are
//! asleep or short of a core cost little.

mod disjoint;

use std::any::Any;
use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

pub use self::disjoint::Disjoint;
use crate::error::error;
use crate::{Result, os};

pub const CACHE_LINE: usize = 64;

const MAX_STAGES: usize = 4;
/// A waiting thread keeps its core for this long, and then offers it to others between looks.
const HOLD: Duration = Duration::from_micros(300);
/// A worker sleeps when no job has come for this long: more than the gap between two windows on a GPU.
const AWAKE: Duration = Duration::from_millis(10);
/// The most bytes that a thread prefetches while it waits for a stage; a part of the smallest second-level cache.
const WARM_BYTES: usize = 96 << 10;

// The gate holds the number of the latest job, whether workers may still join it, and how many are inside.
const JOB: u64 = 1 << 32;
const OPEN: u64 = 1 << 31;
const INSIDE: u64 = OPEN - 1;

/// Threads that compute together with the caller's.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

/// Tasks that may run at once, after all those of the stage before.
#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub tasks: usize,
    /// Takes the task's number and the thread's.
    pub work: &'a (dyn Fn(usize, usize) + Sync),
    /// The memory that a task and its successors will read. Threads prefetch it while they wait for earlier stages.
    pub reads: Option<&'a (dyn Fn(usize) -> &'a [u8] + Sync)>,
}

#[derive(Default)]
struct Shared {
    gate: CachePadded<AtomicU64>,
    /// Points to the caller's `&[Stage]` while the gate is open or anyone is inside.
    job: AtomicPtr<()>,
    /// For each thread and stage, the tasks claimed from that thread's share.
    claimed: Vec<CachePadded<[AtomicUsize; MAX_STAGES]>>,
    finished: CachePadded<[AtomicUsize; MAX_STAGES]>,
    flags: CachePadded<Flags>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// What is read often and seldom written.
#[derive(Default)]
struct Flags {
    hold: Duration,
    sleepers: AtomicUsize,
    resting: AtomicBool,
    failed: AtomicBool,
    closing: AtomicBool,
}

impl Pool {
    /// A pool of `threads`, counting the caller's; by default one for each physical core that the process may use.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let mut cores = os::physical_cores();
        let allowed = os::allowed_threads();
        let threads = threads.unwrap_or(cores.len().min(allowed)).max(1);
        // With cores to spare, the scheduler knows better than we do which are free.
        if threads != cores.len() {
            cores.clear();
        }
        cores.sort_by_key(|core| !core.is_current());

        let shared = Arc::new(Shared {
            claimed: (0..threads).map(|_| CachePadded::default()).collect(),
            flags: CachePadded::new(Flags {
                hold: if threads > allowed { Duration::ZERO } else { HOLD },
                ..Flags::default()
            }),
            ..Shared::default()
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let core = cores.get(index).cloned();
            let worker = thread::Builder::new().name(format!("strata-cpu-{index}")).spawn(move || {
                os::forbid_throttling();
                core.inspect(os::Core::pin_this_thread);
                shared.serve(index);
            });
            pool.workers.push(worker.map_err(|cause| error!(Config, "threads: cannot start {threads}: {cause}"))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `work(task, thread)` once for each task. A panic in any of them continues in the caller.
    pub fn for_each(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        self.run(&[Stage { tasks, work: &work, reads: None }]);
    }

    /// Calls `work(index, chunk)` for each `len` values; the last chunk may be shorter.
    pub fn for_each_chunk<T: Send + Sync>(
        &mut self,
        values: &mut [T],
        len: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let total = values.len();
        let values = Disjoint::new(values);
        self.for_each(total.div_ceil(len), |index, _| {
            // SAFETY: each task has its own chunk.
            work(index, unsafe { values.write(index * len, len.min(total - index * len)) });
        });
    }

    /// The same for work that may fail. It gives the first error, once every chunk has had its turn.
    pub fn try_for_each_chunk<T: Send + Sync>(
        &mut self,
        values: &mut [T],
        len: usize,
        work: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.for_each_chunk(values, len, |index, chunk| {
            if let Err(error) = work(index, chunk) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs the stages in order, as one job.
    pub fn run(&mut self, stages: &[Stage]) {
        self.run_polling(stages, &mut || ());
    }

    /// The same for a caller that has more to attend to. It calls `poll` before each of its tasks and while it waits.
    pub fn run_polling(&mut self, stages: &[Stage], poll: &mut dyn FnMut()) {
        assert!(stages.len() <= MAX_STAGES);
        if self.workers.is_empty() || stages.iter().all(|stage| stage.tasks <= 1) {
            for (stage, task) in stages.iter().flat_map(|stage| (0..stage.tasks).map(move |task| (stage, task))) {
                poll();
                (stage.work)(task, 0);
            }
            return;
        }
        let shared = &*self.shared;
        for counters in shared.claimed.iter().chain([&shared.finished]) {
            counters.iter().for_each(|counter| counter.store(0, Relaxed));
        }
        shared.job.store((&raw const stages).cast_mut().cast(), Relaxed);
        shared.gate.fetch_add(JOB + OPEN, SeqCst);
        self.wake();
        shared.take_part(stages, 0, poll);
        shared.gate.fetch_sub(OPEN, Release);
        let since = Instant::now();
        while shared.gate.load(Acquire) & INSIDE != 0 {
            shared.pause(since);
        }
        if shared.flags.failed.load(Relaxed) {
            shared.flags.failed.store(false, Relaxed);
            let payload = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
            panic::resume_unwind(payload.expect("a failed job leaves its panic"));
        }
    }

    /// Has the workers spin, for a job that is about to come.
    pub fn wake(&self) {
        let flags = &self.shared.flags;
        if flags.resting.load(Relaxed) {
            flags.resting.store(false, Relaxed);
        }
        if flags.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }

    /// Lets the workers sleep at once, until the next job.
    pub fn rest(&self) {
        self.shared.flags.resting.store(true, Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.flags.closing.store(true, SeqCst);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            // Workers catch every panic.
            let _ = worker.join();
        }
    }
}

impl Shared {
    /// A worker's life.
    fn serve(&self, thread: usize) {
        let mut latest = 0;
        let mut since = Instant::now();
        while !self.flags.closing.load(Acquire) {
            let gate = self.gate.load(Relaxed);
            if gate / JOB != latest {
                latest = gate / JOB;
                if gate & OPEN != 0 {
                    self.join(thread);
                }
                since = Instant::now();
            } else if self.flags.resting.load(Relaxed) || self.pause(since) > AWAKE {
                self.flags.sleepers.fetch_add(1, SeqCst);
                if self.gate.load(SeqCst) / JOB == latest {
                    thread::park();
                }
                self.flags.sleepers.fetch_sub(1, SeqCst);
                since = Instant::now();
            }
        }
    }

    fn join(&self, thread: usize) {
        if self.gate.fetch_add(1, Acquire) & OPEN != 0 {
            // SAFETY: the gate was open as this thread entered, so `run` keeps the stages alive until it leaves.
            self.take_part(unsafe { *self.job.load(Relaxed).cast::<&[Stage]>() }, thread, &mut || ());
        }
        self.gate.fetch_sub(1, Release);
    }

    /// Works until no task is left to claim, or one has panicked.
    fn take_part(&self, stages: &[Stage], thread: usize, poll: &mut dyn FnMut()) {
        let threads = self.claimed.len();
        let result = panic::catch_unwind(AssertUnwindSafe(|| {
            let share = |stage: &Stage, owner: usize| (stage.tasks * owner).div_ceil(threads);
            let mut unread: &[u8] = &[];
            for (index, stage) in stages.iter().enumerate() {
                if index == 0 || stages[index - 1].reads.is_some() {
                    let reader = stages[index..].iter().find_map(|stage| Some((stage, stage.reads?)));
                    let reader = reader.filter(|(stage, _)| share(stage, thread) < stage.tasks);
                    unread = reader.map_or(&[], |(stage, reads)| reads(share(stage, thread)));
                    unread = &unread[..unread.len().min(WARM_BYTES)];
                }
                if index > 0 && !self.wait(index - 1, stages[index - 1].tasks, &mut unread, poll) {
                    return;
                }
                let mut done = 0;
                for owner in (thread..threads).chain(0..thread) {
                    let claimed = &self.claimed[owner][index];
                    let first = share(stage, owner);
                    let end = share(stage, owner + 1);
                    // A poll may take long, so no task is claimed meanwhile.
                    while first + claimed.load(Relaxed) < end
                        && let () = poll()
                        && let task = first + claimed.fetch_add(1, Relaxed)
                        && task < end
                    {
                        (stage.work)(task, thread);
                        done += 1;
                    }
                }
                if index + 1 < stages.len() {
                    // A thread with nothing to report still passes on what it saw of the stage before.
                    self.finished[index].fetch_add(done, Release);
                }
            }
        }));
        if let Err(payload) = result {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            self.flags.failed.store(true, Relaxed);
        }
    }

    /// Waits for a stage's tasks, prefetching from `unread` meanwhile. Returns false if they will never finish.
    fn wait(&self, stage: usize, tasks: usize, unread: &mut &[u8], poll: &mut dyn FnMut()) -> bool {
        let since = Instant::now();
        while self.finished[stage].load(Acquire) < tasks {
            if self.flags.failed.load(Relaxed) {
                return false;
            }
            poll();
            match unread.split_off(..16 * CACHE_LINE) {
                Some(bytes) => bytes.chunks(CACHE_LINE).for_each(|line| prefetch(line.as_ptr())),
                None => drop(self.pause(since)),
            }
        }
        true
    }

    /// One step of a wait. Returns how long it has lasted.
    fn pause(&self, since: Instant) -> Duration {
        let waited = since.elapsed();
        if waited < self.flags.hold {
            std::hint::spin_loop();
        } else {
            thread::yield_now();
        }
        waited
    }
}

/// Starts to bring a cache line into the second-level cache. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}

/// The same, into the first-level cache.
#[inline(always)]
pub fn prefetch_near(address: *const u8) {
    // SAFETY: as above.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_after_the_stage_before() {
        for threads in [1, 2, 7] {
            let mut pool = Pool::new(Some(threads)).unwrap();
            for job in 0..300 {
                let tasks = [job % 5, job % 23, job % 3];
                let runs: Vec<_> = (0..tasks.iter().sum()).map(|_| AtomicUsize::new(0)).collect();
                let work = [0, tasks[0], tasks[0] + tasks[1]].map(|first| {
                    let runs = &runs;
                    move |task: usize, thread: usize| {
                        assert!(thread < threads && runs[..first].iter().all(|runs| runs.load(Relaxed) == 1));
                        thread::yield_now();
                        runs[first + task].fetch_add(1, Relaxed);
                    }
                });
                pool.run(&[0, 1, 2].map(|stage| Stage { tasks: tasks[stage], work: &work[stage], reads: None }));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
                if job % 7 == 0 {
                    pool.rest();
                }
            }
        }
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_and_the_pool_lives_on() {
        let mut pool = Pool::new(Some(2)).unwrap();
        let both = std::sync::Barrier::new(2);
        let fail = |_, thread| {
            both.wait();
            assert!(thread == 0, "a worker fails");
        };
        let never = |_, _| unreachable!("a later stage runs");
        let stages = [Stage { tasks: 2, work: &fail, reads: None }, Stage { tasks: 2, work: &never, reads: None }];
        let payload = panic::catch_unwind(AssertUnwindSafe(|| pool.run(&stages))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"a worker fails"));
        let mut values = [0; 5];
        pool.for_each_chunk(&mut values, 2, |index, chunk| chunk.fill(index));
        assert_eq!(values, [0, 0, 1, 1, 2]);
    }

    #[test]
    fn workers_finish_a_job_while_the_caller_polls() {
        let done = AtomicUsize::new(0);
        let work = |_, _| _ = done.fetch_add(1, Relaxed);
        let mut await_all = || {
            while done.load(Relaxed) < 20 {
                thread::yield_now();
            }
        };
        Pool::new(Some(2)).unwrap().run_polling(&[Stage { tasks: 20, work: &work, reads: None }], &mut await_all);
        assert_eq!(done.into_inner(), 20);
    }

    #[test]
    fn idle_workers_go_to_sleep() {
        let mut pool = Pool::new(Some(3)).unwrap();
        pool.for_each(10, |_, _| {});
        let deadline = Instant::now() + Duration::from_secs(60);
        while pool.shared.flags.sleepers.load(SeqCst) < 2 {
            assert!(Instant::now() < deadline);
            thread::sleep(AWAKE);
        }
    }
}

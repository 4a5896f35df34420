//! The life of an engine's thread: it loads the model, serves, and turns any panic into an error.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::budget::Budget;
use super::plan::{self, Files, Plan};
use super::queue::Queue;
use super::worker::Worker;
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::{Log, Result, os};

/// The least time between two reports of progress, but for the last.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

enum News {
    Progress(u64, u64),
    /// With the RAM for requests, which the plan may have lowered.
    Loaded(Result<(Plan, Arc<Budget>)>),
}

/// Dropping it stops the thread and frees the model.
pub struct Thread {
    pub queue: Arc<Queue>,
    cancelled: Arc<AtomicBool>,
    handle: Option<JoinHandle<()>>,
}

/// A load in progress.
pub struct Loading {
    thread: Thread,
    news: Receiver<News>,
}

impl Loading {
    pub fn start(files: Arc<Files>, mut settings: Settings, log: Log) -> Result<Self> {
        let queue = Arc::new(Queue::new(settings.parallel + settings.max_queue));
        let mut thread = Thread { queue: queue.clone(), cancelled: Arc::default(), handle: None };
        let (cancelled, (tell, news)) = (thread.cancelled.clone(), channel());
        let run = move || {
            os::stay_loaded();
            os::forbid_throttling();
            let progress = |done, total| {
                let is_awaited = tell.send(News::Progress(done, total)).is_ok();
                ensure!(is_awaited && !cancelled.load(Ordering::Relaxed), Cancelled, "the load was cancelled");
                Ok(())
            };
            let loaded = guard(|| {
                let (model, plan) = plan::load(&files, &mut settings, &log, &progress)?;
                Ok((Worker::new(model, files.fingerprint(), &plan, settings.clone(), queue.clone(), log)?, plan))
            });
            drop(files);
            let plan = loaded.as_ref().map(|(_, plan)| plan.clone()).map_err(Clone::clone);
            tell.send(News::Loaded(plan.map(|plan| (plan, Budget::new(settings.request_memory_mib << 20))))).ok();
            if let Ok((mut worker, _)) = loaded
                && let Err(reason) = guard(|| worker.serve())
            {
                queue.close(&reason);
                worker.abandon(&reason);
            }
        };
        let spawned = thread::Builder::new().name("strata".into()).spawn(run);
        thread.handle = Some(spawned.map_err(|cause| error!(Internal, "cannot start the engine's thread: {cause}"))?);
        Ok(Self { thread, news })
    }

    /// Waits for the load, and tells `progress` of it on this thread. If that returns false, the load is cancelled.
    pub fn finish(self, progress: &mut dyn FnMut(u64, u64) -> bool) -> Result<(Thread, Plan, Arc<Budget>)> {
        let mut report = |(done, total)| {
            ensure!(progress(done, total), Cancelled, "the load was cancelled");
            Ok(())
        };
        let mut next_report = Instant::now();
        let mut unreported = None;
        for news in &self.news {
            match news {
                News::Progress(done, total) => unreported = Some((done, total)),
                News::Loaded(loaded) => {
                    let (plan, budget) = loaded?;
                    unreported.map_or(Ok(()), report)?;
                    return Ok((self.thread, plan, budget));
                }
            }
            if Instant::now() >= next_report {
                unreported.take().map_or(Ok(()), &mut report)?;
                next_report = Instant::now() + PROGRESS_INTERVAL;
            }
        }
        Err(error!(Internal, "the engine's thread ended during the load"))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.cancelled.store(true, Ordering::Relaxed);
        self.queue.close(&error!(Cancelled, "the engine was closed"));
        // The thread cannot wait for itself, should one of its callbacks hold the last handle.
        if let Some(handle) = self.handle.take().filter(|handle| handle.thread().id() != thread::current().id()) {
            handle.join().ok();
        }
    }
}

fn guard<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Err(error!(Internal, "the engine stopped on a bug in Strata: {}", message.unwrap_or("a panic")))
    })
}

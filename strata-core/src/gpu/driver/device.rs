//! An open GPU, shared by everything made on it, and the rule that no wait on it is endless.

use std::collections::BTreeMap;
use std::mem::{ManuallyDrop, take};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::{Address, Device, Driver, Handle, Kind};
use crate::Result;
use crate::error::{ensure, error};
use crate::os::{self, Adapter, Budget, Segment};

/// A wait polls for this long, which covers a decode window, and then sleeps between polls.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);
/// A longer gap between two polls means that this process was stopped, which says nothing about the GPU.
const LONGEST_GAP: Duration = Duration::from_millis(100);
/// Between two polls of a GPU that has hung.
const HUNG_NAP: Duration = Duration::from_millis(50);
/// The RAM that an APU leaves to the rest of the engine.
const HOST_SHARE: u64 = 6 << 30;
/// One part in this many of Windows's budget for pinned memory is left to the driver's own buffers.
const PINNING_SPARE: usize = 32;

/// An open GPU. It closes when the last clone, and the last object made on it, is gone.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    driver: Arc<Driver>,
    adapter: Option<Adapter>,
    timeout: Duration,
    hung: AtomicBool,
    /// Every stream that has not been released.
    streams: Mutex<Vec<Handle>>,
    /// The size of each allocation of VRAM, by its address.
    allocations: Mutex<BTreeMap<Address, usize>>,
    /// What was dropped since a wait timed out, in order. The GPU may still use it.
    deferred: Mutex<Vec<Resource>>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub(super) fn new(driver: Driver, timeout: Duration) -> Self {
        Self(Arc::new(Shared {
            adapter: Adapter::open(driver.device.luid),
            driver: Arc::new(driver),
            timeout,
            hung: AtomicBool::new(false),
            streams: Mutex::default(),
            allocations: Mutex::default(),
            deferred: Mutex::default(),
        }))
    }

    pub fn device(&self) -> &Device {
        &self.0.driver.device
    }

    pub fn free_bytes(&self) -> Result<usize> {
        // An APU's driver counts what it may map, whether or not other programs have that RAM.
        let ram = self.device().integrated.then(os::available_memory).flatten();
        let share = ram.map_or(usize::MAX, |ram| (ram - HOST_SHARE.min(ram / 4)) as usize);
        let budgeted = self.vram_budget().map_or(usize::MAX, Budget::left);
        Ok(self.0.driver.free_bytes()?.min(share).min(budgeted))
    }

    /// What Windows lets this process keep in VRAM just now.
    pub fn vram_budget(&self) -> Option<Budget> {
        self.0.adapter.as_ref()?.budget(Segment::Vram)
    }

    /// Refuses to pin what Windows has no budget for.
    pub(super) fn check_pinning(&self, bytes: usize) -> Result<()> {
        let Some(budget) = self.0.adapter.as_ref().and_then(|adapter| adapter.budget(Segment::Pinned)) else {
            return Ok(());
        };
        let fits = bytes + budget.limit / PINNING_SPARE <= budget.left();
        ensure!(fits, OutOfMemory, "Windows lets the GPU reach only {} MiB of RAM", budget.limit >> 20);
        Ok(())
    }

    /// Whether a wait has timed out.
    pub fn is_hung(&self) -> bool {
        self.0.hung.load(Ordering::Relaxed)
    }

    pub(super) fn driver(&self) -> &Driver {
        &self.0.driver
    }

    pub(super) fn own(&self, kind: Kind, handle: Handle) -> Owned {
        if matches!(kind, Kind::Stream) {
            lock(&self.0.streams).push(handle);
        }
        Owned { gpu: self.clone(), kind, handle }
    }

    pub(super) fn allocations(&self) -> MutexGuard<'_, BTreeMap<Address, usize>> {
        lock(&self.0.allocations)
    }

    /// Refuses a range that is not within one allocation of VRAM. The host's memory shares its address space.
    pub(super) fn check_vram(&self, start: Address, bytes: usize) -> Result<()> {
        let end = self.allocations().range(..=start).next_back().map_or(0, |(&first, &size)| first + size as Address);
        let is_within = bytes as Address <= end.saturating_sub(start);
        ensure!(is_within, Internal, "{bytes} bytes at {start:#x} are not in one allocation of VRAM");
        Ok(())
    }

    /// Polls until `is_done`, for at most `gpu_timeout_ms`.
    pub fn wait_until(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let mut waited = Duration::ZERO;
        let mut last_poll = Instant::now();
        while !is_done()? {
            if waited > self.0.timeout {
                self.0.hung.store(true, Ordering::Relaxed);
                let limit = self.0.timeout.as_millis();
                return Err(error!(Device, "the GPU did not finish within {limit} ms (gpu_timeout_ms)"));
            }
            if waited < EAGER {
                thread::yield_now()
            } else {
                thread::sleep(NAP)
            }
            let now = Instant::now();
            waited += (now - last_poll).min(LONGEST_GAP);
            last_poll = now;
        }
        Ok(())
    }

    /// Releases a resource once no queued work can use it: after a bounded wait, or else after the GPU has closed.
    pub(super) fn release(&self, resource: Resource) {
        // The runtimes keep an event themselves for as long as a stream refers to it.
        if !matches!(resource, Resource::Object(Kind::Event, _)) && !self.is_hung() {
            // A timeout shows in `is_hung`.
            let _ = self.wait_until(|| Ok(are_idle(self.driver(), &lock(&self.0.streams))));
        }
        if self.is_hung() {
            return lock(&self.0.deferred).push(resource);
        }
        if let Resource::Object(Kind::Stream, handle) = resource {
            lock(&self.0.streams).retain(|&stream| stream != handle);
        }
        resource.release(self.driver());
    }
}

impl Drop for Shared {
    /// Work that has timed out has not ended: it may run on at any time. So a hung GPU's resources go to a thread,
    /// which releases them in order when that work ends or the GPU is reset.
    fn drop(&mut self) {
        let deferred = take(&mut *lock(&self.deferred));
        if deferred.is_empty() {
            return;
        }
        let driver = Arc::clone(&self.driver);
        let streams = take(&mut *lock(&self.streams));
        // Without a thread they leak, which is better than a caller that never returns.
        let _ = thread::Builder::new().name("strata-release".into()).spawn(move || {
            while !are_idle(&driver, &streams) {
                thread::sleep(HUNG_NAP);
            }
            deferred.into_iter().for_each(|resource| resource.release(&driver));
        });
    }
}

/// Whether none of the streams will run anything more. One that reports a fault will not.
fn are_idle(driver: &Driver, streams: &[Handle]) -> bool {
    streams.iter().all(|&stream| driver.stream_is_idle(stream).unwrap_or(true))
}

/// Something that queued work may use. One that is dropped and not released leaks, which is always sound.
pub(super) enum Resource {
    Object(Kind, Handle),
    /// The owner of some host memory.
    Host(ManuallyDrop<Box<dyn Send>>),
}

impl Resource {
    fn release(self, driver: &Driver) {
        match self {
            // This fails only after a fault that an earlier call has reported.
            Self::Object(kind, handle) => drop(driver.release(kind, handle)),
            Self::Host(owner) => drop(ManuallyDrop::into_inner(owner)),
        }
    }
}

/// A driver's object that is released on drop, though never while queued work may use it.
pub(super) struct Owned {
    pub gpu: Gpu,
    kind: Kind,
    pub handle: Handle,
}

impl Owned {
    pub fn driver(&self) -> &Driver {
        self.gpu.driver()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.gpu.release(Resource::Object(self.kind, self.handle));
    }
}

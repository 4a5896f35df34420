//! An open GPU, shared by everything made on it, and the rule that no wait on it is endless.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::{Device, Driver, Handle, Kind};
use crate::Result;
use crate::error::error;

/// A wait polls for this long, which covers a decode window, and then sleeps between polls.
const EAGER: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

/// An open GPU. It closes when the last clone, and the last object made on it, is gone.
#[derive(Clone)]
pub struct Gpu(Arc<Shared>);

struct Shared {
    driver: Arc<dyn Driver>,
    timeout: Duration,
    hung: AtomicBool,
    /// Objects dropped since a wait timed out. Releasing one would block for as long as the GPU does.
    abandoned: Mutex<Vec<(Kind, Handle)>>,
}

impl Gpu {
    pub(super) fn new(driver: Arc<dyn Driver>, timeout: Duration) -> Self {
        Self(Arc::new(Shared { driver, timeout, hung: AtomicBool::new(false), abandoned: Mutex::default() }))
    }

    pub fn device(&self) -> &Device {
        self.0.driver.device()
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.0.driver.free_bytes()
    }

    /// Whether a wait has timed out.
    pub fn is_hung(&self) -> bool {
        self.0.hung.load(Ordering::Relaxed)
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(super) fn own(&self, kind: Kind, handle: Handle) -> Owned {
        Owned { gpu: self.clone(), kind, handle }
    }

    /// Polls until `is_done`, for at most `gpu_timeout_ms`.
    pub fn wait_until(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_done()? {
            match start.elapsed() {
                waited if waited > self.0.timeout => {
                    self.0.hung.store(true, Ordering::Relaxed);
                    let limit = self.0.timeout.as_millis();
                    return Err(error!(Device, "the GPU did not finish within {limit} ms (gpu_timeout_ms)"));
                }
                waited if waited < EAGER => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
        }
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let abandoned = std::mem::take(self.abandoned.get_mut().unwrap_or_else(PoisonError::into_inner));
        if !abandoned.is_empty() {
            let driver = Arc::clone(&self.driver);
            // Without a thread the objects leak, which is better than a caller that never returns.
            let _ = std::thread::Builder::new().name("strata-release".into()).spawn(move || {
                for (kind, handle) in abandoned {
                    let _ = driver.release(kind, handle);
                }
            });
        }
    }
}

/// A driver's object that is released on drop.
pub(super) struct Owned {
    pub gpu: Gpu,
    kind: Kind,
    pub handle: Handle,
}

impl Owned {
    pub fn driver(&self) -> &dyn Driver {
        self.gpu.driver()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.gpu.is_hung() {
            self.gpu.0.abandoned.lock().unwrap_or_else(PoisonError::into_inner).push((self.kind, self.handle));
        } else {
            // This fails only after a fault that an earlier call has reported.
            let _ = self.driver().release(self.kind, self.handle);
        }
    }
}

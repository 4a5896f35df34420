//! Queues of GPU work, the events that order them, and graphs recorded from them.

use std::time::Duration;

use super::device::Owned;
use super::{Address, Function, Gpu, Handle, Kind, Launch, Transfer};
use crate::Result;

/// Work that runs in order, and beside that of other streams. Dropping it waits for the work.
pub struct Stream(Owned);

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self(gpu.own(Kind::Stream, gpu.driver().create_stream()?)))
    }

    pub(super) fn handle(&self) -> Handle {
        self.0.handle
    }

    pub fn is_idle(&self) -> Result<bool> {
        self.0.driver().stream_is_idle(self.0.handle)
    }

    /// Waits for all queued work, for at most `gpu_timeout_ms`.
    pub fn synchronize(&self) -> Result<()> {
        self.0.gpu.wait_until(|| self.is_idle())
    }

    /// Copies after all queued work, and waits for the copy.
    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // A driver may block in a copy of unpinned memory, so the bounded wait comes first.
        self.synchronize()?;
        // SAFETY: `from` is borrowed until the stream is idle again.
        unsafe { self.copy_to_device(to, from.as_ptr(), from.len()) }?;
        self.synchronize()
    }

    /// Copies after all queued work, and waits for the copy.
    pub fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.synchronize()?;
        // SAFETY: `to` is borrowed until the stream is idle again.
        unsafe { self.copy_to_host(to.as_mut_ptr(), from, to.len()) }?;
        self.synchronize()
    }

    /// Queues a copy. It overlaps with the caller only if the host's range is pinned.
    ///
    /// # Safety
    /// The host's range stays valid and unchanged until the stream has passed the copy.
    pub unsafe fn copy_to_device(&self, to: Address, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.driver().copy(self.0.handle, Transfer::ToDevice(to, from), bytes) }
    }

    /// Queues a copy. It overlaps with the caller only if the host's range is pinned.
    ///
    /// # Safety
    /// The host's range stays valid and unused until the stream has passed the copy.
    pub unsafe fn copy_to_host(&self, to: *mut u8, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.driver().copy(self.0.handle, Transfer::ToHost(to, from), bytes) }
    }

    pub fn fill(&self, to: Address, value: u8, bytes: usize) -> Result<()> {
        self.0.driver().fill(self.0.handle, to, value, bytes)
    }

    /// Queues a kernel. An empty grid does nothing.
    ///
    /// # Safety
    /// `arguments` are the bytes of the kernel's struct. The function's [`Kernels`](super::Kernels), and the memory
    /// that the kernel touches, live until it has run, which under capture means in every launch of the graph.
    pub unsafe fn launch(&self, function: Function, launch: Launch, arguments: &[u8]) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.driver().launch(self.0.handle, function.0, launch, arguments) }
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.0.driver().record(self.0.handle, event.0.handle)
    }

    /// Holds later work back until the work that `event` now stands for is done.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.0.driver().wait(self.0.handle, event.0.handle)
    }

    /// Records what `queue` puts on this stream, instead of running it. Another stream forks off by waiting for an
    /// event recorded here, and must be joined in the same way. `queue` may not allocate, free or synchronise.
    pub fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.0.driver().begin_capture(self.0.handle)?;
        let queued = queue();
        let graph = self.0.driver().end_capture(self.0.handle).map(|graph| Graph(self.0.gpu.own(Kind::Graph, graph)));
        queued.and(graph)
    }

    pub fn launch_graph(&self, graph: &Graph) -> Result<()> {
        self.0.driver().launch_graph(self.0.handle, graph.0.handle)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.0.gpu.is_hung() {
            // A failure here leaves nothing more to wait for.
            let _ = self.synchronize();
        }
    }
}

/// A point in a stream's work. One that was never recorded counts as done.
pub struct Event(Owned);

impl Event {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self(gpu.own(Kind::Event, gpu.driver().create_event(false)?)))
    }

    /// A slower event that [`Event::since`] accepts, when recorded outside a capture.
    pub fn timed(gpu: &Gpu) -> Result<Self> {
        Ok(Self(gpu.own(Kind::Event, gpu.driver().create_event(true)?)))
    }

    pub fn is_done(&self) -> Result<bool> {
        self.0.driver().event_is_done(self.0.handle)
    }

    /// Waits for at most `gpu_timeout_ms`.
    pub fn synchronize(&self) -> Result<()> {
        self.0.gpu.wait_until(|| self.is_done())
    }

    /// The time between two timed events that are done.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let milliseconds = self.0.driver().elapsed_milliseconds(start.0.handle, self.0.handle)?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

/// Captured work, ready to be launched any number of times.
pub struct Graph(Owned);

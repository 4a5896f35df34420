//! Queues of GPU work, the events that order them, and graphs recorded from them.

use std::sync::Mutex;
use std::time::Duration;

use super::device::Owned;
use super::{Address, Function, Gpu, Handle, Kind, Launch, PinnedMemory, Transfer};
use crate::Result;

/// Work that runs in order, and beside that of other streams. Dropping it waits for the work.
pub struct Stream {
    owned: Owned,
    pub(super) staging: Mutex<Option<PinnedMemory>>,
}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { owned: gpu.own(Kind::Stream, gpu.driver().create_stream()?), staging: Mutex::default() })
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.owned.gpu
    }

    pub(super) fn handle(&self) -> Handle {
        self.owned.handle
    }

    pub fn is_idle(&self) -> Result<bool> {
        self.owned.driver().stream_is_idle(self.owned.handle)
    }

    /// Waits for all queued work, for at most `gpu_timeout_ms`.
    pub fn synchronize(&self) -> Result<()> {
        self.owned.gpu.wait_until(|| self.is_idle())
    }

    /// Starts the work that is queued. Windows and WSL hold it back until the host asks about the stream.
    pub fn flush(&self) -> Result<()> {
        self.is_idle().map(drop)
    }

    /// Queues a copy. It overlaps with the caller only if the host's range is pinned.
    ///
    /// # Safety
    /// `to` is in VRAM. The host's range is in a [`PinnedMemory`] or a [`HostMemory`](super::HostMemory), which outlive
    /// even a copy that times out, and stays unchanged until the stream has passed the copy.
    pub unsafe fn copy_to_device(&self, to: Address, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.owned.driver().copy(self.owned.handle, Transfer::ToDevice(to, from), bytes) }
    }

    /// Queues a copy. It overlaps with the caller only if the host's range is pinned.
    ///
    /// # Safety
    /// `from` is in VRAM. The host's range is in a [`PinnedMemory`] or a [`HostMemory`](super::HostMemory), which
    /// outlive even a copy that times out, and stays unused until the stream has passed the copy.
    pub unsafe fn copy_to_host(&self, to: *mut u8, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.owned.driver().copy(self.owned.handle, Transfer::ToHost(to, from), bytes) }
    }

    pub fn fill(&self, to: Address, value: u8, bytes: usize) -> Result<()> {
        self.gpu().check_vram(to, bytes)?;
        self.owned.driver().fill(self.owned.handle, to, value, bytes)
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
        unsafe { self.owned.driver().launch(self.owned.handle, function.0, launch, arguments) }
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        self.owned.driver().record(self.owned.handle, event.0.handle)
    }

    /// Holds later work back until the work that `event` now stands for is done.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.owned.driver().wait(self.owned.handle, event.0.handle)
    }

    /// Records what `queue` puts on this stream, instead of running it. `queue` may not allocate, free or synchronise.
    /// Nor may it use events, as HIP is slow to run a graph that forks.
    pub fn capture(&self, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.owned.driver().begin_capture(self.owned.handle)?;
        let queued = queue();
        let graph = self
            .owned
            .driver()
            .end_capture(self.owned.handle)
            .map(|graph| Graph(self.owned.gpu.own(Kind::Graph, graph)));
        queued.and(graph)
    }

    /// Starts the graph, so that the caller may wait for it by polling memory alone.
    pub fn launch_graph(&self, graph: &Graph) -> Result<()> {
        self.owned.driver().launch_graph(self.owned.handle, graph.0.handle)?;
        self.flush()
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

//! The RAM tier as the GPU sees it: pinned where the driver allows that, and copied to and from VRAM.

use std::ops::{Deref, DerefMut};
use std::sync::mpsc::channel;
use std::thread;

use crate::error::error;
use crate::experts::{HeldRam, RamBudget, RamMode, RamTier, VramTier, read_packed};
use crate::gpu::Context;
use crate::gpu::args::RepeatArgs;
use crate::gpu::driver::{Gpu, HostMemory, Registration, Stream};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::weights::Uploader;
use crate::{Log, Result, os};

/// Pins one layer's experts after another, until the driver refuses.
pub struct Pinner<'a> {
    gpu: &'a Gpu,
    log: &'a Log,
    is_refused: bool,
}

impl<'a> Pinner<'a> {
    pub fn new(Context { gpu, log, .. }: &'a Context) -> Self {
        Self { gpu, log, is_refused: false }
    }

    pub fn pin(&mut self, ram: &mut PinnedRam) {
        let blobs = ram.tier.blobs_mut();
        if self.is_refused || blobs.is_empty() || ram.pinned.is_some() {
            return;
        }
        // SAFETY: the tier is a `HostMemory`, which is dropped after the registration.
        match unsafe { Registration::new(self.gpu, blobs.as_mut_ptr(), blobs.len()) } {
            Ok(registration) => ram.pinned = Some(registration),
            Err(error) => {
                self.log.warn(format_args!("some experts stay unpinned, which is slower: {error}"));
                self.is_refused = true;
            }
        }
    }
}

/// One layer's RAM tier.
pub struct PinnedRam {
    /// Without it the GPU cannot read the experts by itself, and copies are slower.
    pinned: Option<Registration>,
    tier: HostMemory<RamTier>,
}

impl Deref for PinnedRam {
    type Target = RamTier;

    fn deref(&self) -> &RamTier {
        &self.tier
    }
}

impl DerefMut for PinnedRam {
    fn deref_mut(&mut self) -> &mut RamTier {
        &mut self.tier
    }
}

impl HeldRam for PinnedRam {
    fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }
}

impl PinnedRam {
    /// Reads every layer, and pins each while the next is read. One of several cards leaves the pinning until all
    /// have loaded.
    pub fn load_all(
        context: &Context,
        budget: &RamBudget,
        vram: &VramTier,
        uploader: &mut Uploader,
    ) -> Result<Vec<Self>> {
        let Context { gpu, declared, log, .. } = context;
        if budget.mode != RamMode::All {
            log.info(budget);
        }
        let (send, receive) = channel::<Self>();
        let mut pinner = context.expert_ram.get().is_none().then(|| Pinner::new(context));
        let pin_all = move || {
            let pin = |mut ram: Self| {
                pinner.iter_mut().for_each(|pinner| pinner.pin(&mut ram));
                ram
            };
            receive.into_iter().map(pin).collect()
        };
        thread::scope(|scope| {
            let pinner = thread::Builder::new().name("strata-pin".into()).spawn_scoped(scope, pin_all);
            let pinner = pinner.map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
            let mut layers = declared.expert_layers.iter().zip(vram.ram_order()).enumerate();
            let read = layers.try_for_each(move |(index, (layer, wanted))| {
                let mut tier = budget.tier(index, layer.sources.clone(), wanted.into_iter())?;
                if gpu.device().integrated {
                    // Linux moves huge pages although they are registered, and an AMD APU may be reset when it does.
                    os::forbid_huge_pages(tier.blobs_mut());
                }
                read_packed(uploader.pool, tier.matrices_to_load(), &mut *uploader.advance)?;
                let is_unread = |&expert: &usize| tier.offset(expert).or(vram.offset(index, expert)).is_none();
                let file_bytes: usize = layer.shape().matrices().iter().map(|matrix| matrix.bytes()).sum();
                (uploader.advance)(((0..tier.experts()).filter(is_unread).count() * file_bytes) as u64)?;
                // The receiver is gone only after a panic, which `join` passes on.
                send.send(Self { pinned: None, tier: HostMemory::new(gpu, tier) }).ok();
                Ok(())
            });
            let layers = pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            read.map(|()| layers)
        })
    }

    /// Where kernels find an offset among the blobs, or null.
    fn address(&self, offset: usize) -> Ptr<u8> {
        self.pinned.as_ref().map_or(Ptr::NULL, |pinned| Ptr::at(pinned.address()).skip(offset))
    }

    /// Where kernels find an expert, or null.
    pub fn mapped(&self, expert: usize) -> Ptr<u8> {
        self.offset(expert).map_or(Ptr::NULL, |offset| self.address(offset))
    }

    /// Queues copies to VRAM of those experts that are held, each to its place, and returns the others.
    ///
    /// # Safety
    /// The places are in VRAM, and none of the experts loses its place in RAM until the copies have ended.
    pub unsafe fn send(&self, stream: &Stream, experts: &[(usize, Ptr<u8>)]) -> Result<Vec<(usize, Ptr<u8>)>> {
        let size = self.layout.bytes;
        let mut unheld = Vec::new();
        let mut runs = Vec::<(usize, usize, Ptr<u8>)>::new();
        for &(expert, to) in experts {
            match (self.offset(expert), runs.last_mut()) {
                (None, _) => unheld.push((expert, to)),
                (Some(offset), Some((first, bytes, start)))
                    if *first + *bytes == offset && start.skip(*bytes).address() == to.address() =>
                {
                    *bytes += size
                }
                (Some(offset), _) => runs.push((offset, size, to)),
            }
        }
        for (offset, bytes, to) in runs {
            // SAFETY: the tier is a `HostMemory`, and the rest is the caller's promise.
            unsafe { stream.copy_to_device(to.address(), self.blobs()[offset..].as_ptr(), bytes) }?;
        }
        Ok(unheld)
    }

    /// Queues a copy beside the passes, by a kernel if the settings ask for one and it can be.
    ///
    /// # Safety
    /// `to` is a slot in VRAM, and the expert at `offset` keeps its place until the copy has ended.
    pub unsafe fn swap_in(&self, context: &Context, offset: usize, to: Ptr<u8>) -> Result<()> {
        if context.settings.hip_adapt_kernel_copy && self.is_pinned() {
            return self.swap_by_kernel(context, to, self.address(offset));
        }
        // SAFETY: the tier is a `HostMemory`, and the rest is the caller's promise.
        unsafe { context.copies.copy_to_device(to.address(), self.blobs()[offset..].as_ptr(), self.layout.bytes) }
    }

    /// The reverse of [`Self::swap_in`], for a pinned tier.
    ///
    /// # Safety
    /// `from` is a slot in VRAM, and nothing uses the place at `offset` until the copy has ended.
    pub unsafe fn swap_out(&mut self, context: &Context, from: Ptr<u8>, offset: usize) -> Result<()> {
        if context.settings.hip_adapt_kernel_copy {
            return self.swap_by_kernel(context, self.address(offset), from);
        }
        let to = self.blobs_mut()[offset..].as_mut_ptr();
        // SAFETY: the tier is a `HostMemory`, and the rest is the caller's promise.
        unsafe { context.copies.copy_to_host(to, from.address(), self.layout.bytes) }
    }

    fn swap_by_kernel(&self, context: &Context, to: Ptr<u8>, from: Ptr<u8>) -> Result<()> {
        context.copy_by_kernel(&context.copies, to.cast(), from.cast(), self.layout.bytes / size_of::<f32>())
    }
}

impl Context {
    /// Queues a copy of some floats, a multiple of four, that does not wait its turn behind the copy engine's.
    pub fn copy_by_kernel(&self, stream: &Stream, out: Ptr<f32>, from: Ptr<f32>, floats: usize) -> Result<()> {
        let args = RepeatArgs { out, from, width: floats as i32, from_width: floats as i32, gap: 0 };
        self.kernels.repeat.launch(stream, Grid::over(floats / 4, 1), &args)
    }
}

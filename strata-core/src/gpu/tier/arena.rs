//! The experts in RAM, packed, and pinned where the driver allows it.

use std::sync::mpsc::channel;
use std::thread;

use super::swap::is_spare;
use crate::Result;
use crate::backend::ExpertRows;
use crate::cpu::{Demand, ExpertLayout, ExpertStore, Mode, Ration};
use crate::error::error;
use crate::experts::Tier;
use crate::gpu::Context;
use crate::gpu::args::RepeatArgs;
use crate::gpu::declared::ExpertLayer;
use crate::gpu::driver::Registration;
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::weights::Uploader;
use crate::os;

/// How many of each layer's experts RAM would hold now, beside `slots` that prompts borrow from an offset on.
pub fn plan_shelves(context: &Context, slots: &Tier, lendable_from: usize) -> Ration {
    let demand = |(index, layer): (_, &ExpertLayer)| {
        let experts = layer.sources.len();
        let lacking = (0..experts).filter(|&expert| !is_spare(slots, lendable_from, index, expert)).count();
        Demand { experts, lacking, expert_bytes: layer.layout().bytes }
    };
    let demands: Vec<_> = context.declared.expert_layers.iter().enumerate().map(demand).collect();
    Ration::new(&context.settings, &demands, os::available_memory().unwrap_or(u64::MAX))
}

/// One layer's experts: side by side, or as many as there is RAM for.
pub struct Shelf {
    /// Without it the GPU cannot read them by itself, and copies are slower.
    pinned: Option<Registration>,
    pub store: ExpertStore,
    pub layout: ExpertLayout,
}

impl Shelf {
    /// Reads every layer, and pins each while the next is read.
    pub fn load_all(
        context: &Context,
        slots: &Tier,
        lendable_from: usize,
        uploader: &mut Uploader,
    ) -> Result<Vec<Self>> {
        let (layers, ration) = (&context.declared.expert_layers, plan_shelves(context, slots, lendable_from));
        if ration.mode != Mode::All {
            context.log.info(&ration);
        }
        let (ranking, mut first) = (slots.profile().ranking(), 0);
        let (send, receive) = channel::<Self>();
        let (gpu, log) = (&context.gpu, &context.log);
        let pin_all = move || {
            let mut refused = false;
            let pin = |mut shelf: Self| {
                let blobs = shelf.store.blobs();
                if !refused && !blobs.is_empty() {
                    // SAFETY: the shelf drops the registration before the pages, and the backend ends its work first.
                    match unsafe { Registration::new(gpu, blobs.as_ptr().cast_mut(), blobs.len()) } {
                        Ok(registration) => shelf.pinned = Some(registration),
                        Err(error) => {
                            log.warn(format_args!("some experts stay unpinned, which is slower: {error}"));
                            refused = true;
                        }
                    }
                }
                shelf
            };
            receive.into_iter().map(pin).collect()
        };
        thread::scope(|scope| {
            let pinner = thread::Builder::new().name("strata-pin".into()).spawn_scoped(scope, pin_all);
            let pinner = pinner.map_err(|cause| error!(Internal, "cannot start a thread: {cause}"))?;
            let read = layers.iter().enumerate().try_for_each(move |(index, layer)| {
                let start = first;
                first += layer.sources.len();
                let ranked = ranking.iter().filter(|own| (start..first).contains(own)).map(|own| own - start);
                // Room that is left over goes to the experts that VRAM will give up first.
                let (spare, lacking): (Vec<_>, Vec<_>) =
                    ranked.partition(|&expert| is_spare(slots, lendable_from, index, expert));
                let mut store =
                    ration.store(index, layer.sources.clone(), lacking.into_iter().chain(spare.into_iter().rev()))?;
                uploader.pool.load(store.matrices_to_load(), &mut *uploader.advance)?;
                let is_unread = |&expert: &usize| store.offset(expert).or(slots.offset(index, expert)).is_none();
                let ExpertRows { gate, up, down } = layer.shape();
                let unread =
                    (0..store.experts()).filter(is_unread).count() * (gate.bytes() + up.bytes() + down.bytes());
                (uploader.advance)(unread as u64)?;
                // The receiver is gone only after a panic, which `join` passes on.
                send.send(Self { pinned: None, layout: store.layout, store }).ok();
                Ok(())
            });
            let shelves = pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            read.map(|()| shelves)
        })
    }

    pub fn experts(&self) -> usize {
        self.store.experts()
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    /// Where kernels find an offset among the blobs, or null.
    fn address(&self, offset: usize) -> Ptr<u8> {
        self.pinned.as_ref().map_or(Ptr::NULL, |pinned| Ptr::at(pinned.address()).skip(offset))
    }

    /// Where kernels find an expert, or null.
    pub fn mapped(&self, expert: usize) -> Ptr<u8> {
        self.store.offset(expert).map_or(Ptr::NULL, |offset| self.address(offset))
    }

    /// Queues copies to VRAM of those experts that are held, each to its place, and returns the others.
    /// No expert may lose its place in RAM until the copies have ended.
    pub fn send(&self, context: &Context, experts: &[(usize, Ptr<u8>)]) -> Result<Vec<(usize, Ptr<u8>)>> {
        let (size, mut unheld) = (self.layout.bytes, Vec::new());
        let mut runs = Vec::<(usize, usize, Ptr<u8>)>::new();
        for &(expert, to) in experts {
            match (self.store.offset(expert), runs.last_mut()) {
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
            // SAFETY: the caller keeps the bytes as they are, and the backend ends its work before it drops a shelf.
            unsafe { context.copies.copy_to_device(to.address(), self.store.blobs()[offset..].as_ptr(), bytes) }?;
        }
        Ok(unheld)
    }

    /// Queues a copy beside the passes from a locked place, by a kernel if the settings ask for one and it can be.
    pub fn swap_in(&self, context: &Context, offset: usize, to: Ptr<u8>) -> Result<()> {
        if context.settings.hip_adapt_kernel_copy && self.is_pinned() {
            return self.copy_by_kernel(context, to, self.address(offset));
        }
        // SAFETY: the place is locked until the copy has ended.
        unsafe { context.copies.copy_to_device(to.address(), self.store.blobs()[offset..].as_ptr(), self.layout.bytes) }
    }

    /// The reverse of [`Self::swap_in`], into a reserved place of a pinned shelf.
    pub fn swap_out(&mut self, context: &Context, from: Ptr<u8>, offset: usize) -> Result<()> {
        if context.settings.hip_adapt_kernel_copy {
            return self.copy_by_kernel(context, self.address(offset), from);
        }
        let to = self.store.blobs_mut()[offset..].as_mut_ptr();
        // SAFETY: nothing uses a reserved place until the copy has ended.
        unsafe { context.copies.copy_to_host(to, from.address(), self.layout.bytes) }
    }

    fn copy_by_kernel(&self, context: &Context, to: Ptr<u8>, from: Ptr<u8>) -> Result<()> {
        let floats = self.layout.bytes / size_of::<f32>();
        let args = RepeatArgs { out: to.cast(), from: from.cast(), width: floats as i32, from_width: floats as i32 };
        context.kernels.repeat.launch(&context.copies, Grid::over(floats / 4, 1), &args)
    }
}

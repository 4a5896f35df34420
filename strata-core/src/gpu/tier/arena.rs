//! The experts in RAM, packed, and pinned where the driver allows it.

use std::ops::Range;
use std::sync::mpsc::channel;
use std::thread;

use crate::Result;
use crate::cpu::{ExpertLayout, ExpertStore, Pool, share_in_ram};
use crate::error::error;
use crate::experts::Tier;
use crate::gpu::Context;
use crate::gpu::args::RepeatArgs;
use crate::gpu::driver::{Address, Registration, Stream};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::weights::Uploader;
use crate::os;

/// How many of each layer's experts RAM would hold now, beside those `slots`, and their bytes.
pub fn plan_shelves(context: &Context, slots: &Tier) -> (Vec<usize>, u64) {
    let (layers, settings) = (&context.declared.expert_layers, &context.settings);
    let all: usize = layers.iter().map(|layer| layer.sources.len() * layer.layout().bytes).sum();
    let mut share = share_in_ram(settings, all as u64, os::available_memory().unwrap_or(u64::MAX));
    if settings.resident_experts {
        let in_vram: usize = slots.residents().map(|load| layers[load.layer].layout().bytes).sum();
        share = share.min(1.0 - in_vram as f64 / all as f64);
    }
    let counts: Vec<_> =
        layers.iter().map(|layer| ExpertStore::capacity_for(share, layer.sources.len(), layer.used)).collect();
    let bytes = layers.iter().zip(&counts).map(|(layer, count)| (count * layer.layout().bytes) as u64).sum();
    (counts, bytes)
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
    pub fn load_all(context: &Context, slots: &Tier, uploader: &mut Uploader) -> Result<Vec<Self>> {
        let (layers, (capacities, bytes)) = (&context.declared.expert_layers, plan_shelves(context, slots));
        if layers.iter().zip(&capacities).any(|(layer, &capacity)| capacity < layer.sources.len()) {
            context.log.info(format_args!("RAM holds {} MiB of experts; the rest are read when needed", bytes >> 20));
        }
        let (send, receive) = channel::<Self>();
        let (gpu, log) = (&context.gpu, &context.log);
        let pin_all = move || {
            let mut refused = false;
            let pin = |mut shelf: Self| {
                if !refused {
                    let blobs = shelf.store.blobs();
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
            let read = layers.iter().zip(capacities).try_for_each(move |(layer, capacity)| {
                let mut store = ExpertStore::new(layer.sources.clone(), capacity)?;
                uploader.pool.load(store.matrices_to_load(), &mut *uploader.advance)?;
                if !store.holds_all() {
                    let matrices = layer.sources.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]);
                    (uploader.advance)(matrices.map(|matrix| matrix.bytes() as u64).sum())?;
                }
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

    /// Where kernels find the first expert, or null.
    pub fn mapped(&self) -> Ptr<u8> {
        self.pinned.as_ref().filter(|_| self.store.holds_all()).map_or(Ptr::NULL, |pinned| Ptr::at(pinned.address()))
    }

    /// Queues a copy of some experts to VRAM. A shelf that does not hold all reads those it lacks, and waits for the copy.
    pub fn send(&mut self, stream: &Stream, pool: &mut Pool, experts: Range<usize>, to: Address) -> Result<()> {
        let (store, size) = (&mut self.store, self.layout.bytes);
        if store.holds_all() {
            let bytes = &store.blobs()[experts.start * size..experts.end * size];
            // SAFETY: such a shelf never changes, and the backend ends its streams' work before it drops one.
            return unsafe { stream.copy_to_device(to, bytes.as_ptr(), bytes.len()) };
        }
        for first in experts.clone().step_by(store.capacity()) {
            let mut turn = first..experts.end.min(first + store.capacity());
            store.fetch(pool, turn.clone())?;
            let place = |expert| to + ((expert - experts.start) * size) as Address;
            // SAFETY: the copies end before the next fetch.
            let queued = turn.try_for_each(|expert| unsafe {
                stream.copy_to_device(place(expert), store.blob(expert).as_ptr(), size)
            });
            queued.and(stream.synchronize())?;
        }
        Ok(())
    }

    /// Queues a copy of one expert beside the passes, by a kernel if the settings ask for one and it can read the shelf.
    pub fn swap_in(&mut self, context: &Context, pool: &mut Pool, expert: usize, to: Ptr<u8>) -> Result<()> {
        let from = self.mapped().skip(expert * self.layout.bytes);
        if !context.settings.hip_adapt_kernel_copy || self.mapped().is_null() {
            return self.send(&context.copies, pool, expert..expert + 1, to.address());
        }
        let floats = self.layout.bytes / size_of::<f32>();
        let args = RepeatArgs { out: to.cast(), from: from.cast(), width: floats as i32, from_width: floats as i32 };
        context.kernels.repeat.launch(&context.copies, Grid::over(floats / 4, 1), &args)
    }
}

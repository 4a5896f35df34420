//! Every expert in RAM, packed, and pinned where the driver allows it.

use std::ops::Range;
use std::sync::mpsc::channel;
use std::thread;

use crate::Result;
use crate::cpu::ExpertLayout;
use crate::error::error;
use crate::gpu::Context;
use crate::gpu::args::RepeatArgs;
use crate::gpu::driver::{Address, Registration, Stream};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::weights::Uploader;
use crate::os::Pages;

/// One layer's experts, side by side.
pub struct Shelf {
    /// Without it the GPU cannot read them by itself, and copies are slower.
    pinned: Option<Registration>,
    bytes: Pages<u8>,
    pub layout: ExpertLayout,
}

impl Shelf {
    /// Reads every layer, and pins each while the next is read.
    pub fn load_all(context: &Context, uploader: &mut Uploader) -> Result<Vec<Self>> {
        let (send, receive) = channel::<Self>();
        let (gpu, log) = (&context.gpu, &context.log);
        let pin_all = move || {
            let mut refused = false;
            let pin = |mut shelf: Self| {
                if !refused {
                    // SAFETY: the shelf drops the registration before the pages, and the backend ends its work first.
                    match unsafe { Registration::new(gpu, shelf.bytes.as_mut_ptr(), shelf.bytes.len()) } {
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
            let read = context.declared.expert_layers.iter().try_for_each(move |layer| {
                let layout = layer.layout();
                let mut bytes = Pages::new(layer.sources.len() * layout.bytes)?;
                let blobs = layer.sources.iter().zip(bytes.chunks_mut(layout.bytes));
                uploader
                    .pool
                    .load(blobs.flat_map(|(source, blob)| layout.places(source, blob)), &mut *uploader.advance)?;
                // The receiver is gone only after a panic, which `join` passes on.
                send.send(Self { pinned: None, bytes, layout }).ok();
                Ok(())
            });
            let shelves = pinner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            read.map(|()| shelves)
        })
    }

    pub fn experts(&self) -> usize {
        self.bytes.len() / self.layout.bytes
    }

    pub fn blob(&self, expert: usize) -> &[u8] {
        &self.bytes[expert * self.layout.bytes..][..self.layout.bytes]
    }

    /// Where kernels find the first expert, or null.
    pub fn mapped(&self) -> Ptr<u8> {
        self.pinned.as_ref().map_or(Ptr::NULL, |pinned| Ptr::at(pinned.address()))
    }

    /// Queues a copy of some experts to VRAM.
    pub fn send(&self, stream: &Stream, experts: Range<usize>, to: Address) -> Result<()> {
        let bytes = &self.bytes[experts.start * self.layout.bytes..experts.end * self.layout.bytes];
        // SAFETY: a shelf never changes, and the backend ends its streams' work before it drops one.
        unsafe { stream.copy_to_device(to, bytes.as_ptr(), bytes.len()) }
    }

    /// Queues a copy of one expert beside the passes, by a kernel if the settings ask for one and it can read the shelf.
    pub fn swap_in(&self, context: &Context, expert: usize, to: Ptr<u8>) -> Result<()> {
        let from = self.mapped().skip(expert * self.layout.bytes);
        if !context.settings.hip_adapt_kernel_copy || from.is_null() {
            return self.send(&context.copies, expert..expert + 1, to.address());
        }
        let floats = self.layout.bytes / size_of::<f32>();
        let args = RepeatArgs { out: to.cast(), from: from.cast(), width: floats as i32, from_width: floats as i32 };
        context.kernels.repeat.launch(&context.copies, Grid::over(floats / 4, 1), &args)
    }
}

//! Host memory that kernels use too, reached from the host through the kernels' own pointers.

use std::sync::atomic::AtomicU32;

use bytemuck::Pod;

use super::driver::{Gpu, PinnedMemory};
use super::pointer::{Cursor, Ptr};
use crate::Result;

pub struct Mapped(PinnedMemory);

impl Mapped {
    /// Allocates what `lay_out` takes, and gives its pointers.
    pub fn new<T>(gpu: &Gpu, lay_out: impl Fn(&mut Cursor) -> T) -> Result<(Self, T)> {
        let memory = PinnedMemory::new(gpu, Cursor::measure(&lay_out))?;
        let pointers = lay_out(&mut Cursor::at(memory.address()));
        Ok((Self(memory), pointers))
    }

    pub fn contains<T>(&self, pointer: Ptr<T>) -> bool {
        pointer.address().checked_sub(self.0.address()).is_some_and(|offset| (offset as usize) < self.0.len())
    }

    /// The host's view of `count` items.
    pub fn host<T>(&self, first: Ptr<T>, count: usize) -> *mut [T] {
        let offset = (first.address() - self.0.address()) as usize;
        assert!(offset + count * size_of::<T>() <= self.0.len());
        std::ptr::slice_from_raw_parts_mut(self.0.as_ptr().wrapping_add(offset).cast(), count)
    }

    pub fn atomic(&self, word: Ptr<u32>) -> &AtomicU32 {
        &self.0.words()[(word.address() - self.0.address()) as usize / size_of::<u32>()]
    }

    /// # Safety
    /// No kernel writes these items while the slice lives.
    pub unsafe fn slice<T: Pod>(&self, first: Ptr<T>, count: usize) -> &[T] {
        // SAFETY: `host` checks the bounds, a cursor aligns its arrays, and any bytes are a `T`.
        unsafe { &*self.host(first, count) }
    }

    /// # Safety
    /// Nothing else, on the host or the GPU, uses these items while the slice lives.
    #[expect(clippy::mut_from_ref, reason = "the caller and the GPU agree on who owns which array")]
    pub unsafe fn slice_mut<T: Pod>(&self, first: Ptr<T>, count: usize) -> &mut [T] {
        // SAFETY: as in `slice`.
        unsafe { &mut *self.host(first, count) }
    }
}

//! Large allocations, straight from the kernel.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytemuck::Pod;

use super::system::{self, Allocation};
use crate::Result;
use crate::error::error;

/// Zeroed values on page-aligned memory, in huge pages where there are any.
pub struct Pages<T: Pod> {
    /// They lie in the allocation. Inner loops index them, so their place is worked out only once.
    values: NonNull<[T]>,
    _allocation: Option<Allocation>,
}

// SAFETY: the allocation is owned as a `Box` owns its memory, and holds plain data.
unsafe impl<T: Pod> Send for Pages<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Pages<T> {}

impl<T: Pod> Pages<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        if bytes == 0 {
            return Ok(Self::default());
        }
        let (start, allocation) = system::allocate(bytes)
            .map_err(|cause| error!(OutOfMemory, "cannot allocate {} MiB of RAM: {cause}", bytes.div_ceil(1 << 20)))?;
        Ok(Self { values: NonNull::slice_from_raw_parts(start.cast(), len), _allocation: Some(allocation) })
    }

    /// The first `len` values of a scratch buffer, which is replaced by a larger one if it has fewer.
    pub fn scratch(&mut self, len: usize) -> Result<&mut [T]> {
        if self.len() < len {
            *self = Self::new(len)?;
        }
        Ok(&mut self[..len])
    }
}

impl<T: Pod> Default for Pages<T> {
    fn default() -> Self {
        Self { values: NonNull::from(&mut [][..]), _allocation: None }
    }
}

impl<T: Pod> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the values are mapped while `self` lives, and any bytes are valid for `T`.
        unsafe { self.values.as_ref() }
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { self.values.as_mut() }
    }
}

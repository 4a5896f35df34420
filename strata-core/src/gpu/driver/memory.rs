//! Memory that a GPU can reach: its own, and the host's. None of it is freed while queued work may use it.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU32;

use super::device::{Owned, Resource};
use super::{Address, Gpu, Handle, Kind};
use crate::Result;

/// VRAM, aligned to 256 bytes. Its first contents are arbitrary.
pub struct DeviceMemory {
    owned: Owned,
    bytes: usize,
}

impl DeviceMemory {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let handle = gpu.driver().allocate(bytes.max(1));
        let handle = handle.map_err(|error| error.about(format_args!("{bytes} bytes of VRAM")))?;
        gpu.allocations().insert(handle.0 as Address, bytes);
        Ok(Self { owned: gpu.own(Kind::Memory, handle), bytes })
    }

    pub fn address(&self) -> Address {
        self.owned.handle.0 as Address
    }

    pub fn len(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.owned.gpu.allocations().remove(&self.address());
    }
}

/// Zeroed host memory that the host and a running kernel may use at once.
pub struct PinnedMemory {
    owned: Owned,
    address: Address,
    bytes: usize,
}

impl PinnedMemory {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let handle = gpu.driver().allocate_pinned(bytes.max(1));
        let handle = handle.map_err(|error| error.about(format_args!("{bytes} bytes of pinned memory")))?;
        let owned = gpu.own(Kind::Pinned, handle);
        // SAFETY: the driver has just allocated these bytes for us alone.
        unsafe { handle.pointer::<u8>().write_bytes(0, bytes) };
        Ok(Self { address: gpu.driver().mapped_address(handle)?, owned, bytes })
    }

    /// Where kernels find it.
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.owned.handle.pointer()
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    /// The memory as words that a kernel may change at any time.
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the memory is initialised, aligned to at least 256 bytes, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.bytes / size_of::<u32>()) }
    }
}

/// The owner of ordinary host memory that queued work uses. It is dropped only when that work has ended.
pub struct HostMemory<T: Send + 'static> {
    gpu: Gpu,
    owner: ManuallyDrop<Box<T>>,
}

impl<T: Send> HostMemory<T> {
    pub fn new(gpu: &Gpu, owner: T) -> Self {
        Self { gpu: gpu.clone(), owner: ManuallyDrop::new(Box::new(owner)) }
    }
}

impl<T: Send> Deref for HostMemory<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: Send> DerefMut for HostMemory<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.owner
    }
}

impl<T: Send> Drop for HostMemory<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let owner: Box<dyn Send> = unsafe { ManuallyDrop::<Box<T>>::take(&mut self.owner) };
        self.gpu.release(Resource::Host(ManuallyDrop::new(owner)));
    }
}

/// Our own host memory, pinned and mapped for as long as this lives.
pub struct Registration {
    _owned: Owned,
    address: Address,
}

impl Registration {
    /// # Safety
    /// The range is writable, and in a [`HostMemory`] that is dropped after the registration.
    pub unsafe fn new(gpu: &Gpu, start: *mut u8, bytes: usize) -> Result<Self> {
        let host = Handle::new(start);
        gpu.check_pinning(bytes)?;
        gpu.driver().register(host, bytes).map_err(|error| error.about(format_args!("pinning {bytes} bytes")))?;
        let owned = gpu.own(Kind::Registration, host);
        Ok(Self { address: gpu.driver().mapped_address(host)?, _owned: owned })
    }

    /// Where kernels find it.
    pub fn address(&self) -> Address {
        self.address
    }
}

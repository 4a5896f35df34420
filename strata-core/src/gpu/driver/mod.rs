//! The seam between the GPU backend and a vendor's runtime: its calls, and owned handles on top of them.

mod calls;
mod cuda;
mod device;
mod hip;
mod kernels;
mod memory;
mod rocblas;
mod staging;
mod stamp;
mod stream;
mod tensile;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::time::Duration;

pub use device::Gpu;
pub use kernels::{Function, Kernels};
pub use memory::{DeviceMemory, HostMemory, PinnedMemory, Registration};
pub use rocblas::{Matmul, Rocblas, Shape, Solution};
pub use stamp::Stamp;
pub use stream::{Event, Graph, Stream};

use self::calls::{Driver, Runtime};
use crate::config::{BackendChoice, Settings};
use crate::error::error;
use crate::os::Luid;
use crate::{Error, ErrorKind, Result};

/// A place in the GPU's address space, which is what a kernel's pointers hold.
pub type Address = u64;

/// What a GPU is.
#[derive(Debug, Clone)]
pub struct Device {
    pub name: String,
    /// Such as `sm_90` or `gfx1201`.
    pub arch: String,
    pub multiprocessors: u32,
    /// The most shared memory that one block may use.
    pub shared_bytes: u32,
    /// Lanes in a warp or wave.
    pub wave_size: u32,
    pub total_bytes: usize,
    /// Whether it is part of the processor.
    pub is_apu: bool,
    /// Whether its memory is the host's RAM. An APU's is not, if the BIOS has set that memory aside for it.
    pub integrated: bool,
    /// Whether a display's watchdog resets it when work runs for long: after 2 seconds under Windows and WSL.
    pub has_watchdog: bool,
    /// Zeros unless Windows drives it.
    pub luid: Luid,
}

/// The shape of one launch.
#[derive(Debug, Clone, Copy)]
pub struct Launch {
    pub grid: [u32; 3],
    pub threads: u32,
    /// The size of `dynamic_shared`.
    pub shared_bytes: u32,
    /// Whether the kernel may start before the one ahead of it has ended. See [`Kernels::can_start_early`].
    pub starts_early: bool,
}

/// Opens the GPU that `backend` and `gpu` name. With `auto`, an error gives each vendor's reason.
pub fn open(settings: &Settings) -> Result<Gpu> {
    let cuda = || cuda::open(settings.gpu[0]).map(|(cuda, device)| (Runtime::Cuda(cuda), device));
    let hip =
        || hip::open(settings.gpu[0], &settings.library_dirs).map(|(hip, device)| (Runtime::Hip(hip.into()), device));
    let (runtime, device) = match settings.backend {
        BackendChoice::Cuda => cuda(),
        BackendChoice::Hip => hip(),
        BackendChoice::Auto => cuda().or_else(|cuda| hip().map_err(|hip| error!(Config, "{cuda}; {hip}"))),
        BackendChoice::Cpu => Err(error!(Config, "backend is cpu")),
    }?;
    Ok(Gpu::new(Driver { device, runtime }, Duration::from_millis(settings.gpu_timeout_ms as u64)))
}

/// One vendor's GPUs, without opening any.
pub fn list(vendor: BackendChoice, library_dirs: &[std::path::PathBuf]) -> Result<Vec<Device>> {
    if vendor == BackendChoice::Hip { hip::list(library_dirs) } else { cuda::start() }
}

/// Takes device `index` from a vendor's list. An error lists what there is.
fn choose(vendor: &str, mut devices: Vec<Device>, index: usize) -> Result<Device> {
    if index < devices.len() {
        return Ok(devices.swap_remove(index));
    }
    let list: Vec<_> = devices.iter().enumerate().map(|(index, device)| format!("{index} ({})", device.name)).collect();
    Err(match list.as_slice() {
        [] => error!(Config, "no {vendor} GPU: the driver finds no device"),
        list => error!(Config, "gpu is {index}, but the {vendor} GPUs are {}", list.join(", ")),
    })
}

/// A driver's object. Only the driver that made one is ever given it, and never after its release.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Handle(usize);

impl Handle {
    fn new<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Where a runtime writes a new one, as a pointer or an [`Address`].
    fn place<T>(&mut self) -> *mut T {
        const { assert!(size_of::<T>() == size_of::<usize>()) };
        (&raw mut self.0).cast()
    }
}

/// The kinds of object that must be released.
#[derive(Debug, Clone, Copy)]
enum Kind {
    Memory,
    Pinned,
    Registration,
    Stream,
    Event,
    Module,
    Graph,
}

/// One copy's direction, destination and source.
#[derive(Clone, Copy)]
enum Transfer {
    ToDevice(Address, *const u8),
    ToHost(*mut u8, Address),
}

/// What a runtime's function returned. CUDA and HIP agree on the codes that are told apart here.
struct Outcome {
    call: &'static str,
    code: u32,
    /// The runtime's text for a code other than 0.
    message: String,
}

impl Outcome {
    const OUT_OF_MEMORY: u32 = 2;
    const NOT_FOUND: u32 = 500;
    const NOT_READY: u32 = 600;

    fn check(self) -> Result<()> {
        let kind = match self.code {
            0 => return Ok(()),
            Self::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        Err(Error::new(kind, format!("{} failed: {} ({})", self.call, self.message, self.code)))
    }

    /// For a question, to which `code` means no.
    fn unless(self, code: u32) -> Result<bool> {
        if self.code == code { Ok(false) } else { self.check().map(|()| true) }
    }
}

/// The text in a C array.
fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
}

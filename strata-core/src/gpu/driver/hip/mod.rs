//! AMD's GPUs, on ROCm 6 or later.

pub mod api;

use std::ffi::{CStr, c_int};
use std::path::PathBuf;
use std::ptr::{null_mut, without_provenance_mut};

use api::{Api, Object, Properties};

use super::{Address, Device, Handle, Launch, Outcome, choose, text};
use crate::config::Architecture;
use crate::error::error;
use crate::{Result, os};

/// Calls the runtime: `api.name(..)` as the thread is, `hip, name(..)` with that GPU current.
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: handles are live (see `Handle`), and each pointer is to a local of the size that the function
        // expects or is vouched for by the caller of an unsafe method.
        $crate::gpu::driver::hip::outcome($api, stringify!($name), unsafe { ($api.$name)($($argument),*) })
    };
    ($hip:expr, $($call:tt)+) => {{
        let _current = $hip.enter()?;
        let api = &$hip.api;
        $crate::gpu::driver::hip::call!(api.$($call)+)
    }};
}
pub(super) use call;

pub(super) fn outcome(api: &Api, call: &'static str, code: u32) -> Outcome {
    let message = match code {
        0 | Outcome::NOT_READY => String::new(),
        // SAFETY: neither call takes a pointer, and every code has a static text.
        _ => unsafe {
            // Otherwise the host's own HIP code would find our error as its last one.
            (api.hipGetLastError)();
            CStr::from_ptr((api.hipGetErrorString)(code)).to_string_lossy().into_owned()
        },
    };
    Outcome { call, code, message }
}

pub(super) fn open(index: usize, library_dirs: &[PathBuf]) -> Result<(Hip, Device)> {
    let no_gpu = |cause| error!(Config, "no AMD GPU: {cause}");
    let api = Api::open(library_dirs).map_err(no_gpu)?;
    let device = choose("AMD", start(&api).map_err(no_gpu)?, index)?;
    Architecture(&device.arch).check().map_err(|error| error.about(&device.name))?;
    Ok((Hip { api, ordinal: index as c_int }, device))
}

pub fn list(library_dirs: &[PathBuf]) -> Result<Vec<Device>> {
    start(&Api::open(library_dirs)?)
}

/// Starts the runtime and lists its GPUs.
fn start(api: &Api) -> Result<Vec<Device>> {
    let mut count = 0;
    call!(api.hipInit(0)).check()?;
    call!(api.hipGetDeviceCount(&mut count)).check()?;
    (0..count).map(|ordinal| describe(api, ordinal)).collect()
}

fn describe(api: &Api, ordinal: c_int) -> Result<Device> {
    let mut properties: Properties = bytemuck::Zeroable::zeroed();
    call!(api.hipGetDevicePropertiesR0600(&mut properties, ordinal)).check()?;
    let Properties { pci_domain, pci_bus, pci_device, .. } = properties;
    let pci_address = format!("{pci_domain:04x}:{pci_bus:02x}:{pci_device:02x}.0");
    let is_apu = properties.integrated != 0;
    Ok(Device {
        name: text(&properties.name),
        // Features follow a colon, as in `gfx90a:sramecc+:xnack-`.
        arch: text(&properties.arch).chars().take_while(|&letter| letter != ':').collect(),
        multiprocessors: properties.multiprocessors as u32,
        shared_bytes: properties.shared_bytes as u32,
        wave_size: properties.wave_size as u32,
        total_bytes: properties.total_bytes,
        is_apu,
        integrated: is_apu && !os::is_carve_out(properties.total_bytes, &pci_address),
        // HIP reports none under Windows and WSL.
        has_watchdog: properties.kernel_timeout != 0 || os::is_wddm(),
        luid: properties.luid,
    })
}

pub(super) struct Hip {
    pub api: Api,
    ordinal: c_int,
}

/// Gives the thread its earlier device back on drop.
pub(super) struct Current<'a>(&'a Api, c_int);

impl Hip {
    pub fn major_version(&self) -> Result<c_int> {
        let mut version = 0;
        call!(self, hipRuntimeGetVersion(&mut version)).check().map(|()| version / 10_000_000)
    }

    pub fn enter(&self) -> Result<Option<Current<'_>>> {
        let api = &self.api;
        let mut earlier = 0;
        call!(api.hipGetDevice(&mut earlier)).check()?;
        if earlier == self.ordinal {
            return Ok(None);
        }
        call!(api.hipSetDevice(self.ordinal)).check().map(|()| Some(Current(api, earlier)))
    }

    /// # Safety
    /// See [`Stream::launch`](super::Stream::launch).
    pub unsafe fn launch(&self, stream: Handle, function: Handle, launch: Launch, arguments: &[u8]) -> Result<()> {
        let Launch { grid: [x, y, z], threads, shared_bytes, .. } = launch;
        let function = function.pointer();
        let stream = stream.pointer();
        let mut bytes = arguments.len();
        let mut extra: [Object; 5] = [
            without_provenance_mut(api::LAUNCH_BUFFER),
            arguments.as_ptr().cast_mut().cast(),
            without_provenance_mut(api::LAUNCH_BUFFER_SIZE),
            (&raw mut bytes).cast(),
            without_provenance_mut(api::LAUNCH_END),
        ];
        let extra = extra.as_mut_ptr();
        call!(self, hipModuleLaunchKernel(function, x, y, z, threads, 1, 1, shared_bytes, stream, null_mut(), extra))
            .check()
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        let Self(api, earlier) = *self;
        call!(api.hipSetDevice(earlier));
    }
}

pub fn on_device(address: Address) -> Object {
    Handle(address as usize).pointer()
}

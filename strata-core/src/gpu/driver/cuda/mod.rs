//! NVIDIA's GPUs, on a driver that is opened at run time.

pub mod api;

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*};

use super::{Device, Handle, Launch, Outcome, choose, text};
use crate::error::{ensure, error};
use crate::{Result, os};

/// The first whose graphs have the edges that let a kernel start early.
const EARLY_START_VERSION: i32 = 12_030;

/// Calls the driver. With a [`Cuda`] first, that GPU's context is current during the call.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        {
            let function = $crate::gpu::driver::cuda::api::opened().$name;
            // SAFETY: handles are live (see `Handle`), and each pointer is to a local of the size that the function
            // expects or is vouched for by the caller of an unsafe method.
            $crate::gpu::driver::cuda::outcome(stringify!($name), unsafe { function($($argument),*) })
        }
    };
    ($cuda:expr, $($call:tt)+) => {{
        let _current = $cuda.enter()?;
        $crate::gpu::driver::cuda::call!($($call)+)
    }};
}
pub(super) use call;

pub(super) fn outcome(call: &'static str, code: u32) -> Outcome {
    let mut text = null();
    let message = match code {
        0 | Outcome::NOT_READY => c"",
        // SAFETY: the pointer is to a local, which on success points to a static text.
        _ => unsafe {
            if (api::opened().cuGetErrorString)(code, &mut text) == 0 { CStr::from_ptr(text) } else { c"unknown error" }
        },
    };
    Outcome { call, code, message: message.to_string_lossy().into() }
}

pub(super) fn open(index: usize) -> Result<(Cuda, Device)> {
    let devices = start().map_err(|cause| error!(Config, "no NVIDIA GPU: {cause}"))?;
    let device = choose("NVIDIA", devices, index)?;
    let mut ordinal = 0;
    let mut context = Handle(0);
    call!(cuDeviceGet(&mut ordinal, index as i32)).check()?;
    call!(cuDevicePrimaryCtxRetain(context.place(), ordinal)).check()?;
    Ok((Cuda { ordinal, context, version: driver_version()? }, device))
}

/// Starts the driver and lists its GPUs.
pub fn start() -> Result<Vec<Device>> {
    api::open()?;
    let mut count = 0;
    call!(cuInit(0)).check()?;
    call!(cuDeviceGetCount(&mut count)).check()?;
    (0..count).map(describe).collect()
}

/// The newest CUDA that the driver runs: 12,040 for 12.4.
fn driver_version() -> Result<i32> {
    let mut version = 0;
    call!(cuDriverGetVersion(&mut version)).check().map(|()| version)
}

fn describe(index: i32) -> Result<Device> {
    let mut ordinal = 0;
    let mut name = [0u8; 256];
    let mut total_bytes = 0;
    call!(cuDeviceGet(&mut ordinal, index)).check()?;
    call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, ordinal)).check()?;
    call!(cuDeviceTotalMem_v2(&mut total_bytes, ordinal)).check()?;
    let mut luid = [0; 8];
    if let Some(get_luid) = api::opened().cuDeviceGetLuid.filter(|_| os::is_wddm()) {
        // SAFETY: the pointers are to locals of the size that it expects. It fails for a card in TCC mode.
        unsafe { get_luid(&mut luid, &mut 0, ordinal) };
    }
    let attribute = |which| {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, which, ordinal)).check().map(|()| value as u32)
    };
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    Ok(Device {
        name: text(&name),
        arch: format!("sm_{major}{minor}"),
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        wave_size: attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
        total_bytes,
        is_apu: integrated,
        integrated,
        has_watchdog: attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0 || os::is_wddm(),
        luid,
    })
}

/// A GPU's primary context, which other CUDA users in the process share.
pub(super) struct Cuda {
    ordinal: sys::CUdevice,
    context: Handle,
    version: i32,
}

/// Gives the thread its earlier context back on drop.
pub(super) struct Current;

impl Cuda {
    pub fn enter(&self) -> Result<Current> {
        call!(cuCtxPushCurrent_v2(self.context.pointer())).check().map(|()| Current)
    }

    /// Refuses kernels from a later major version of CUDA than the driver's, which it would fail to load.
    pub fn check_compiler(&self, version: &str) -> Result<()> {
        let own = self.version / 1000;
        let is_later = version.split('.').next().and_then(|major| major.parse().ok()).is_some_and(|it: i32| it > own);
        ensure!(!is_later, Config, "these kernels were built with CUDA {version}, and the driver runs only CUDA {own}");
        Ok(())
    }

    /// Lets a function have what its fixed shared memory leaves of `bytes`.
    pub fn allow_shared_memory(&self, function: Handle, bytes: u32) -> Result<()> {
        let function = function.pointer();
        let mut fixed = 0;
        call!(self, cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)).check()?;
        let dynamic = bytes as i32 - fixed;
        call!(self, cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)).check()
    }

    /// # Safety
    /// See [`Stream::launch`](super::Stream::launch).
    pub unsafe fn launch(&self, stream: Handle, function: Handle, launch: Launch, arguments: &[u8]) -> Result<()> {
        let Launch { grid: [x, y, z], threads, shared_bytes, starts_early } = launch;
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: stream.pointer(),
            attrs: &mut early,
            numAttrs: (starts_early && self.version >= EARLY_START_VERSION).into(),
        };
        let parameters = &mut arguments.as_ptr().cast_mut().cast();
        call!(self, cuLaunchKernelEx(&config, function.pointer(), parameters, null_mut())).check()
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        call!(cuCtxPopCurrent_v2(&mut null_mut()));
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        call!(cuDevicePrimaryCtxRelease_v2(self.ordinal));
    }
}

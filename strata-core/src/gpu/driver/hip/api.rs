//! The part of `libamdhip64` that Strata calls.
//!
//! Signatures, constants and offsets were compared with the bindings that `cubecl-hip-sys` 7.14 publishes for
//! HIP 6.2 and 7.14. Status codes and enums are plain integers, because newer runtimes add values.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::PathBuf;

use crate::Result;
#[cfg(not(feature = "hip-linked"))]
use crate::os::{GpuLibrary, Library};

pub type Object = *mut c_void;

pub const HOST_COHERENT: c_uint = 0x4000_0000;
pub const COPY_TO_DEVICE: c_uint = 1;
pub const COPY_TO_HOST: c_uint = 2;
pub const CAPTURE_THREAD_LOCAL: c_uint = 1;
/// The keys of a launch's `extra` list: `HIP_LAUNCH_PARAM_*` in `hip_runtime_api.h`.
pub const LAUNCH_BUFFER: usize = 1;
pub const LAUNCH_BUFFER_SIZE: usize = 2;
pub const LAUNCH_END: usize = 3;

/// `hipDeviceProp_tR0600`, with the fields that Strata reads.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Properties {
    pub name: [u8; 256],
    _uuid: [u8; 16],
    pub luid: [u8; 8],
    _node_mask: [u32; 2],
    pub total_bytes: usize,
    pub shared_bytes: usize,
    _registers: c_int,
    pub wave_size: c_int,
    _limits: [u32; 19],
    pub multiprocessors: c_int,
    pub kernel_timeout: c_int,
    pub integrated: c_int,
    _textures: [[u32; 23]; 2],
    pub pci_bus: c_int,
    pub pci_device: c_int,
    pub pci_domain: c_int,
    _features: [[u32; 20]; 7],
    _last_feature: u32,
    pub arch: [u8; 256],
    _more: [u32; 14],
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Properties>() == 1472 && offset_of!(Properties, total_bytes) == 288);
    assert!(offset_of!(Properties, wave_size) == 308 && offset_of!(Properties, multiprocessors) == 388);
    assert!(offset_of!(Properties, integrated) == 396 && offset_of!(Properties, arch) == 1160);
    assert!(offset_of!(Properties, pci_bus) == 584 && offset_of!(Properties, luid) == 272);
};

macro_rules! api {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        impl Api {
            #[cfg(not(feature = "hip-linked"))]
            pub fn open(folders: &[PathBuf]) -> Result<Self> {
                let library = Library::open(GpuLibrary::Hip, folders)?;
                // SAFETY: each type is the function's published signature.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)+ }) }
            }

            #[cfg(feature = "hip-linked")]
            pub fn open(_folders: &[PathBuf]) -> Result<Self> {
                Ok(Self {
                    // SAFETY: the signatures differ only in that ours have integers for enums and no pointee types.
                    $($name: unsafe {
                        std::mem::transmute::<*const (), unsafe extern "C" fn($($parameter),*) -> $result>(
                            linked::$name as *const ()
                        )
                    },)+
                })
            }
        }
    };
}

api! {
    hipInit(c_uint) -> c_uint;
    hipRuntimeGetVersion(*mut c_int) -> c_uint;
    hipGetErrorString(c_uint) -> *const c_char;
    hipGetLastError() -> c_uint;
    hipGetDeviceCount(*mut c_int) -> c_uint;
    hipGetDevicePropertiesR0600(*mut Properties, c_int) -> c_uint;
    hipGetDevice(*mut c_int) -> c_uint;
    hipSetDevice(c_int) -> c_uint;
    hipMemGetInfo(*mut usize, *mut usize) -> c_uint;
    hipMalloc(*mut Object, usize) -> c_uint;
    hipFree(Object) -> c_uint;
    hipHostMalloc(*mut Object, usize, c_uint) -> c_uint;
    hipHostFree(Object) -> c_uint;
    hipHostRegister(Object, usize, c_uint) -> c_uint;
    hipHostUnregister(Object) -> c_uint;
    hipHostGetDevicePointer(*mut Object, Object, c_uint) -> c_uint;
    hipMemcpyAsync(Object, *const c_void, usize, c_uint, Object) -> c_uint;
    hipMemsetAsync(Object, c_int, usize, Object) -> c_uint;
    hipStreamCreateWithFlags(*mut Object, c_uint) -> c_uint;
    hipStreamDestroy(Object) -> c_uint;
    hipStreamQuery(Object) -> c_uint;
    hipStreamWaitEvent(Object, Object, c_uint) -> c_uint;
    hipEventCreateWithFlags(*mut Object, c_uint) -> c_uint;
    hipEventDestroy(Object) -> c_uint;
    hipEventRecord(Object, Object) -> c_uint;
    hipEventQuery(Object) -> c_uint;
    hipEventElapsedTime(*mut f32, Object, Object) -> c_uint;
    hipModuleLoadData(*mut Object, *const c_void) -> c_uint;
    hipModuleUnload(Object) -> c_uint;
    hipModuleGetFunction(*mut Object, Object, *const c_char) -> c_uint;
    hipModuleLaunchKernel(
        Object, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Object, *mut Object, *mut Object
    ) -> c_uint;
    hipStreamBeginCapture(Object, c_uint) -> c_uint;
    hipStreamEndCapture(Object, *mut Object) -> c_uint;
    hipGraphInstantiateWithFlags(*mut Object, Object, u64) -> c_uint;
    hipGraphDestroy(Object) -> c_uint;
    hipGraphExecDestroy(Object) -> c_uint;
    hipGraphLaunch(Object, Object) -> c_uint;
}

#[cfg(feature = "hip-linked")]
mod linked {
    pub use hip_sys::hiprt::*;

    // The crate's bindings are those of HIP 5, whose properties have another layout.
    unsafe extern "C" {
        pub fn hipGetDevicePropertiesR0600(properties: *mut super::Properties, ordinal: i32) -> u32;
    }
}

//! The part of NVIDIA's driver that Strata calls.
//!
//! The types are cudarc's. Its own loader is not used, as on Windows that takes any `cuda.dll` along `PATH`.

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ulonglong, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, *};

use crate::Result;
use crate::error::{ensure, error};
use crate::os::{GpuLibrary, Library, Luid};

/// The bindings are those of CUDA 12.0.
const OLDEST_VERSION: c_int = 12_000;

static API: OnceLock<Api> = OnceLock::new();

macro_rules! api {
    ($($name:ident($($parameter:ty),*);)+) => {
        /// A status is a plain integer, because newer drivers add values.
        #[allow(non_snake_case)]
        pub struct Api {
            pub cuGetErrorString: unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint,
            /// Only Windows needs it.
            pub cuDeviceGetLuid: Option<unsafe extern "C" fn(*mut Luid, *mut c_uint, CUdevice) -> c_uint>,
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_uint,)+
        }

        $(const _: unsafe fn($($parameter),*) -> CUresult = sys::$name;)+

        fn look_up(library: &Library) -> Result<Api> {
            // SAFETY: each type is the function's published signature, as the constants above check.
            unsafe {
                Ok(Api {
                    cuGetErrorString: library.function("cuGetErrorString")?,
                    cuDeviceGetLuid: library.function("cuDeviceGetLuid").ok(),
                    $($name: library.function(stringify!($name))?,)+
                })
            }
        }
    };
}

api! {
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuFuncGetAttribute(*mut c_int, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemFreeHost(*mut c_void);
    cuMemHostUnregister(*mut c_void);
    cuStreamDestroy_v2(CUstream);
    cuEventDestroy_v2(CUevent);
    cuModuleUnload(CUmodule);
    cuGraphExecDestroy(CUgraphExec);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, c_uchar, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamQuery(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventQuery(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, c_ulonglong);
    cuGraphDestroy(CUgraph);
    cuGraphLaunch(CUgraphExec, CUstream);
}

/// Loads the driver, unless that has been done.
pub fn open() -> Result<()> {
    if API.get().is_none() {
        let name = GpuLibrary::Cuda.file_names()[0];
        let library = Library::open(GpuLibrary::Cuda, &[]);
        let library = library.map_err(|_| error!(Config, "the driver ({name}) is not installed"))?;
        let mut version = 0;
        // SAFETY: this is the function's published signature, and the pointer is to a local.
        unsafe { library.function::<unsafe extern "C" fn(*mut c_int) -> c_uint>("cuDriverGetVersion")?(&mut version) };
        let major = version / 1000;
        let minor = version % 1000 / 10;
        ensure!(version >= OLDEST_VERSION, Config, "the driver runs CUDA {major}.{minor}; update it to 525 or later");
        API.set(look_up(&library)?).ok();
    }
    Ok(())
}

pub fn opened() -> &'static Api {
    API.get().expect("the driver is opened before it is called")
}

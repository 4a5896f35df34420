//! The calls to a vendor's runtime. HIP mirrors CUDA's driver API, so most are written once, with both names.

use std::ffi::CStr;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;

use super::cuda::{self, Cuda};
use super::hip::{self, Hip, api, on_device};
use super::{Address, Device, Handle, Kind, Launch, Outcome, Transfer};
use crate::Result;

// The two agree on these flags.
const NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const HOST_PORTABLE_MAPPED: u32 = 1 | 2;

/// `call!(driver, cuName | hipName(..))`, or `call!(driver, cuName(..) | hipName(..))` where the arguments differ.
macro_rules! call {
    ($driver:expr, $cuda:ident | $hip:ident $arguments:tt) => {
        call!($driver, $cuda $arguments | $hip $arguments)
    };
    ($driver:expr, $cuda:ident $for_cuda:tt | $hip:ident $for_hip:tt) => {
        match &$driver.runtime {
            Runtime::Cuda(cuda) => cuda::call!(cuda, $cuda $for_cuda),
            Runtime::Hip(hip) => hip::call!(hip, $hip $for_hip),
        }
    };
}

/// A [`call`] that writes a new handle to its first argument, which is left out. It gives that handle.
macro_rules! create {
    ($driver:expr, $cuda:ident | $hip:ident($($argument:expr),*)) => {{
        let mut handle = Handle(0);
        call!($driver, $cuda | $hip(handle.place(), $($argument),*)).check().map(|()| handle)
    }};
}

pub(super) enum Runtime {
    Cuda(Cuda),
    Hip(Box<Hip>),
}

/// One open GPU. Any thread may call it, and finds its own current device unchanged afterwards.
pub(super) struct Driver {
    pub device: Device,
    pub runtime: Runtime,
}

impl Driver {
    pub fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        call!(self, cuMemGetInfo_v2 | hipMemGetInfo(&mut free, &mut 0)).check().map(|()| free)
    }

    pub fn release(&self, kind: Kind, handle: Handle) -> Result<()> {
        match kind {
            Kind::Memory => call!(self, cuMemFree_v2(handle.0 as Address) | hipFree(handle.pointer())),
            Kind::Pinned => call!(self, cuMemFreeHost | hipHostFree(handle.pointer())),
            Kind::Registration => call!(self, cuMemHostUnregister | hipHostUnregister(handle.pointer())),
            Kind::Stream => call!(self, cuStreamDestroy_v2 | hipStreamDestroy(handle.pointer())),
            Kind::Event => call!(self, cuEventDestroy_v2 | hipEventDestroy(handle.pointer())),
            Kind::Module => call!(self, cuModuleUnload | hipModuleUnload(handle.pointer())),
            Kind::Graph => call!(self, cuGraphExecDestroy | hipGraphExecDestroy(handle.pointer())),
        }
        .check()
    }

    pub fn allocate(&self, bytes: usize) -> Result<Handle> {
        create!(self, cuMemAlloc_v2 | hipMalloc(bytes))
    }

    /// Host memory that is mapped, and coherent with a running kernel.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<Handle> {
        let flags = HOST_PORTABLE_MAPPED | if let Runtime::Hip(_) = self.runtime { api::HOST_COHERENT } else { 0 };
        create!(self, cuMemHostAlloc | hipHostMalloc(bytes, flags))
    }

    pub fn register(&self, host: Handle, bytes: usize) -> Result<()> {
        call!(self, cuMemHostRegister_v2 | hipHostRegister(host.pointer(), bytes, HOST_PORTABLE_MAPPED)).check()
    }

    pub fn mapped_address(&self, host: Handle) -> Result<Address> {
        Ok(create!(self, cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(host.pointer(), 0))?.0 as Address)
    }

    /// # Safety
    /// Both ranges stay valid until the stream has passed the copy.
    pub unsafe fn copy(&self, stream: Handle, transfer: Transfer, bytes: usize) -> Result<()> {
        match transfer {
            Transfer::ToDevice(to, from) => call!(
                self,
                cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream.pointer())
                    | hipMemcpyAsync(on_device(to), from.cast(), bytes, api::COPY_TO_DEVICE, stream.pointer())
            ),
            Transfer::ToHost(to, from) => call!(
                self,
                cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream.pointer())
                    | hipMemcpyAsync(to.cast(), on_device(from), bytes, api::COPY_TO_HOST, stream.pointer())
            ),
        }
        .check()
    }

    pub fn fill(&self, stream: Handle, to: Address, value: u8, bytes: usize) -> Result<()> {
        call!(
            self,
            cuMemsetD8Async(to, value, bytes, stream.pointer())
                | hipMemsetAsync(on_device(to), value.into(), bytes, stream.pointer())
        )
        .check()
    }

    pub fn create_stream(&self) -> Result<Handle> {
        create!(self, cuStreamCreate | hipStreamCreateWithFlags(NON_BLOCKING))
    }

    pub fn stream_is_idle(&self, stream: Handle) -> Result<bool> {
        call!(self, cuStreamQuery | hipStreamQuery(stream.pointer())).unless(Outcome::NOT_READY)
    }

    pub fn create_event(&self, timed: bool) -> Result<Handle> {
        let flags = if timed { 0 } else { EVENT_DISABLE_TIMING };
        create!(self, cuEventCreate | hipEventCreateWithFlags(flags))
    }

    pub fn record(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self, cuEventRecord | hipEventRecord(event.pointer(), stream.pointer())).check()
    }

    pub fn wait(&self, stream: Handle, event: Handle) -> Result<()> {
        call!(self, cuStreamWaitEvent | hipStreamWaitEvent(stream.pointer(), event.pointer(), 0)).check()
    }

    pub fn event_is_done(&self, event: Handle) -> Result<bool> {
        call!(self, cuEventQuery | hipEventQuery(event.pointer())).unless(Outcome::NOT_READY)
    }

    pub fn elapsed_milliseconds(&self, start: Handle, end: Handle) -> Result<f32> {
        let mut elapsed = 0.0;
        call!(self, cuEventElapsedTime | hipEventElapsedTime(&mut elapsed, start.pointer(), end.pointer())).check()?;
        Ok(elapsed)
    }

    pub fn load_module(&self, image: &[u8]) -> Result<Handle> {
        create!(self, cuModuleLoadData | hipModuleLoadData(image.as_ptr().cast()))
    }

    /// The function is allowed all the dynamic shared memory that the device has room for.
    pub fn function(&self, module: Handle, name: &CStr) -> Result<Option<Handle>> {
        let mut function = Handle(0);
        let outcome =
            call!(self, cuModuleGetFunction | hipModuleGetFunction(function.place(), module.pointer(), name.as_ptr()));
        let is_found = outcome.unless(Outcome::NOT_FOUND)?;
        if is_found && let Runtime::Cuda(cuda) = &self.runtime {
            cuda.allow_shared_memory(function, self.device.shared_bytes)?;
        }
        Ok(is_found.then_some(function))
    }

    /// # Safety
    /// See [`Stream::launch`](super::Stream::launch).
    pub unsafe fn launch(&self, stream: Handle, function: Handle, launch: Launch, arguments: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.runtime {
                Runtime::Cuda(cuda) => cuda.launch(stream, function, launch, arguments),
                Runtime::Hip(hip) => hip.launch(stream, function, launch, arguments),
            }
        }
    }

    /// The capture is local to this thread.
    pub fn begin_capture(&self, stream: Handle) -> Result<()> {
        call!(
            self,
            cuStreamBeginCapture_v2(stream.pointer(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
                | hipStreamBeginCapture(stream.pointer(), api::CAPTURE_THREAD_LOCAL)
        )
        .check()
    }

    /// Returns a graph that is ready to launch.
    pub fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let mut graph = Handle(0);
        call!(self, cuStreamEndCapture | hipStreamEndCapture(stream.pointer(), graph.place())).check()?;
        let ready = create!(self, cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(graph.pointer(), 0));
        call!(self, cuGraphDestroy | hipGraphDestroy(graph.pointer()));
        ready
    }

    pub fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        call!(self, cuGraphLaunch | hipGraphLaunch(graph.pointer(), stream.pointer())).check()
    }
}

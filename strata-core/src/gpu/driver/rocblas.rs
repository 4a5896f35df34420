//! The part of rocBLAS that Strata calls: one matmul in FP16, and the kernels that can compute it.
//!
//! Signatures and constants were compared with `rocblas-types.h` and `rocblas-beta.h`, and with published bindings
//! of `rocblas_gemm_ex`.

use std::ffi::{c_int, c_uint};
use std::path::PathBuf;
use std::ptr::null_mut;

use super::calls::Runtime;
use super::hip::api::Object;
use super::hip::{Hip, on_device};
use super::{Address, Gpu, Handle, Stream, tensile, text};
use crate::Result;
use crate::error::{ensure, error};
use crate::os::{GpuLibrary, Library};

const AS_IS: c_uint = 111;
const TRANSPOSED: c_uint = 112;
const F16: c_uint = 150;
const F32: c_uint = 151;
const ALGORITHM_STANDARD: c_uint = 0;
const ALGORITHM_BY_INDEX: c_uint = 1;

/// The type of a function that starts with the description of a matmul, and a call of one.
macro_rules! gemm {
    (fn(.., $($rest:ty),+)) => {
        unsafe extern "C" fn(
            Object, c_uint, c_uint, c_int, c_int, c_int, *const f32, Object, c_uint, c_int, Object, c_uint, c_int,
            *const f32, Object, c_uint, c_int, Object, c_uint, c_int, c_uint, $($rest),+
        ) -> c_uint
    };
    ($function:expr, $handle:expr, $matmul:expr, $($rest:expr),+) => {{
        let Matmul { shape: Shape { rows, columns, stride }, vectors, weights, x, out } = $matmul;
        let [n, k, t, ldc] = [rows, columns, vectors, 2 * stride].map(|size| size as c_int);
        let [weights, x, out] = [weights, x, out].map(on_device);
        $function(
            $handle.pointer(), TRANSPOSED, AS_IS, n, t, k, &1.0, weights, F16, k, x, F16, k,
            &0.0, out, F16, ldc, out, F16, ldc, F32, $($rest),+
        )
    }};
}

/// A weight matrix's size, and the distance between outputs: N, K and ldy in a tuning table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

/// `out = weights · x` for several vectors, all in FP16. Each output starts a row of `stride` floats, so that it can
/// be widened in place.
#[derive(Debug, Clone, Copy)]
pub struct Matmul {
    pub shape: Shape,
    pub vectors: usize,
    pub weights: Address,
    pub x: Address,
    pub out: Address,
}

/// The index of one of rocBLAS's kernels. It holds only for one architecture and one build of the library.
pub type Solution = i32;

/// rocBLAS on one GPU.
pub struct Rocblas {
    gpu: Gpu,
    handle: Handle,
    version: String,
    destroy_handle: unsafe extern "C" fn(Object) -> c_uint,
    set_stream: unsafe extern "C" fn(Object, Object) -> c_uint,
    gemm: gemm!(fn(.., c_uint, Solution, u32)),
    library: Library,
}

impl Rocblas {
    pub fn open(gpu: &Gpu, folders: &[PathBuf]) -> Result<Self> {
        let hip = hip(gpu)?;
        let library = Library::open(GpuLibrary::Rocblas(hip.major_version()?), folders)?;
        tensile::check(&library.path("rocblas_create_handle")?, &gpu.device().arch)?;
        let _current = hip.enter()?;
        let mut version = [0; 256];
        let mut handle = Handle(0);
        // SAFETY: each type is the function's published signature, and each pointer is to a local of the right size.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut u8, usize) -> c_uint =
                library.function("rocblas_get_version_string")?;
            let create_handle: unsafe extern "C" fn(*mut Object) -> c_uint =
                library.function("rocblas_create_handle")?;
            let destroy_handle = library.function("rocblas_destroy_handle")?;
            let set_stream = library.function("rocblas_set_stream")?;
            let gemm = library.function("rocblas_gemm_ex")?;
            check("rocblas_get_version_string", get_version(version.as_mut_ptr(), version.len()))?;
            check("rocblas_create_handle", create_handle(handle.place()))?;
            Ok(Self { gpu: gpu.clone(), handle, version: text(&version), destroy_handle, set_stream, gemm, library })
        }
    }

    /// With the build's hash, as in `5.6.0.8d1ae90e`.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Queues a matmul, on rocBLAS's own choice of kernel if none is given. An error leaves nothing queued.
    ///
    /// # Safety
    /// The matmul's three ranges are VRAM that lives until the stream has passed it.
    pub unsafe fn multiply(&mut self, stream: &Stream, matmul: Matmul, solution: Option<Solution>) -> Result<()> {
        let _current = hip(&self.gpu)?.enter()?;
        let algorithm = if solution.is_some() { ALGORITHM_BY_INDEX } else { ALGORITHM_STANDARD };
        // SAFETY: the handles are live, the scalars are read during the call, and the rest is the caller's promise.
        unsafe {
            check("rocblas_set_stream", (self.set_stream)(self.handle.pointer(), stream.handle().pointer()))?;
            check("rocblas_gemm_ex", gemm!(self.gemm, self.handle, matmul, algorithm, solution.unwrap_or(0), 0))
        }
    }

    /// The kernels that offer to compute a matmul.
    pub fn solutions(&mut self, matmul: Matmul) -> Result<Vec<Solution>> {
        const NAME: &str = "rocblas_gemm_ex_get_solutions";
        let _current = hip(&self.gpu)?.enter()?;
        let mut count = 0;
        // SAFETY: this is the published signature. It touches no VRAM, and writes at most `count` solutions.
        unsafe {
            let list: gemm!(fn(.., c_uint, u32, *mut Solution, *mut c_int)) = self.library.function(NAME)?;
            check(NAME, gemm!(list, self.handle, matmul, ALGORITHM_BY_INDEX, 0, null_mut(), &mut count))?;
            let mut solutions = vec![0; count.max(0) as usize];
            check(NAME, gemm!(list, self.handle, matmul, ALGORITHM_BY_INDEX, 0, solutions.as_mut_ptr(), &mut count))?;
            Ok(solutions)
        }
    }
}

impl Drop for Rocblas {
    fn drop(&mut self) {
        // It frees VRAM, which would block for as long as a hung GPU does.
        if !self.gpu.is_hung() {
            // SAFETY: the handle is live, and is not used again.
            unsafe { (self.destroy_handle)(self.handle.pointer()) };
        }
    }
}

fn hip(gpu: &Gpu) -> Result<&Hip> {
    let Runtime::Hip(hip) = &gpu.driver().runtime else { return Err(error!(Config, "rocBLAS needs an AMD GPU")) };
    Ok(hip)
}

fn check(call: &str, status: c_uint) -> Result<()> {
    ensure!(status == 0, Device, "{call} failed with status {status}");
    Ok(())
}

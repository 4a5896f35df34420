//! Where the vendors' libraries are, and how they are loaded.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};
use libloading::{Error, Library};

/// Finds a library only if the process has it already.
const RTLD_NOLOAD: i32 = 4;

unsafe extern "C" {
    /// Fills a `Dl_info`, which is four pointers. The first is to the name of the file.
    fn dladdr(address: *const c_void, info: &mut [*const c_char; 4]) -> c_int;
}

#[derive(Clone, Copy)]
pub enum GpuLibrary {
    Cuda,
    #[cfg_attr(feature = "hip-linked", expect(dead_code))]
    Hip,
    /// The one for this major version of HIP. Another would bring its own runtime, which knows nothing of our memory.
    Rocblas(i32),
}

impl GpuLibrary {
    pub fn file_names(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["libcuda.so.1", "libcuda.so"],
            Self::Hip => &["libamdhip64.so.7", "libamdhip64.so.6"],
            Self::Rocblas(..7) => &["librocblas.so.4"],
            Self::Rocblas(_) => &["librocblas.so.5"],
        }
    }

    pub fn vendor_folder(self) -> Option<PathBuf> {
        (!matches!(self, Self::Cuda)).then(|| "/opt/rocm/lib".into())
    }
}

fn load(path: &Path, flags: i32) -> Result<Library, Error> {
    // SAFETY: the initialisers of the vendors' libraries ask nothing of us.
    unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) }.map(Library::from)
}

pub fn load_from_host(name: &str) -> Option<Library> {
    load(name.as_ref(), RTLD_NOLOAD).ok()
}

pub fn load_from_system(name: &str) -> Option<Library> {
    load(name.as_ref(), 0).ok()
}

pub fn load_file(path: &Path) -> Result<Library, Error> {
    load(path, 0)
}

/// The name that was given to load the library at this address, which is never unloaded.
pub fn library_path(address: *const c_void) -> Option<PathBuf> {
    let mut info = [null(); 4];
    // SAFETY: the address is only looked up, and the name lives as long as the library.
    let name = unsafe { (dladdr(address, &mut info) != 0).then(|| CStr::from_ptr(info[0])) }?;
    Some(OsStr::from_bytes(name.to_bytes()).into())
}

/// The shared library is linked with `-z nodelete`, so `dlclose` never unmaps it under threads that still run.
pub fn stay_loaded() {}

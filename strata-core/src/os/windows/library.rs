//! Where the vendors' DLLs are, and how they are loaded.
//!
//! Windows would look in the working folder and along `PATH`, where anyone may have put a file of the same name. So a
//! DLL comes only from System32 or by a full path, and so do those that it needs.

use std::env;
use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};
use std::ptr::null_mut;

use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, LOAD_LIBRARY_SEARCH_SYSTEM32};
use libloading::{Error, Library};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleFileNameW, GetModuleHandleExW,
};

const LONGEST_PATH: usize = 1 << 15;

#[derive(Clone, Copy)]
pub enum GpuLibrary {
    Cuda,
    Hip,
    /// The one for this major version of HIP. Another would bring its own runtime, which knows nothing of our memory.
    Rocblas(i32),
}

impl GpuLibrary {
    pub fn file_names(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["nvcuda.dll"],
            Self::Hip => &["amdhip64_7.dll", "amdhip64_6.dll"],
            Self::Rocblas(_) => &["rocblas.dll"],
        }
    }

    /// The HIP SDK's, which its installer puts into `HIP_PATH`.
    pub fn vendor_folder(self) -> Option<PathBuf> {
        let folder = Path::new(&env::var_os("HIP_PATH")?).join("bin");
        let is_wanted = match self {
            Self::Cuda => false,
            Self::Hip => true,
            Self::Rocblas(version) => folder.join(format!("amdhip64_{version}.dll")).exists(),
        };
        (is_wanted && folder.is_absolute()).then_some(folder)
    }
}

fn load(path: &Path, flags: u32) -> Result<Library, Error> {
    // SAFETY: the initialisers of the system's and the vendors' libraries ask nothing of us.
    unsafe { windows::Library::load_with_flags(path, LOAD_LIBRARY_SEARCH_SYSTEM32 | flags) }.map(Library::from)
}

/// [`load_from_system`] already takes the host's copy, if there is one.
pub fn load_from_host(_name: &str) -> Option<Library> {
    None
}

pub fn load_from_system(name: &str) -> Option<Library> {
    load(name.as_ref(), 0).ok()
}

pub fn load_file(path: &Path) -> Result<Library, Error> {
    // Its folder is searched only if the path has nothing but backslashes.
    load(&path::absolute(path).unwrap_or_else(|_| path.into()), LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR)
}

/// The file of the DLL or program at this address, which from now on stays loaded.
pub fn library_path(address: *const c_void) -> Option<PathBuf> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    let mut module = null_mut();
    let mut name = vec![0; LONGEST_PATH];
    // SAFETY: the address is only looked up, and the name has the room that is claimed.
    let length = unsafe {
        (GetModuleHandleExW(flags, address.cast(), &mut module) != 0)
            .then(|| GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH as u32))
    }?;
    (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
}

/// Keeps `FreeLibrary` from unmapping this code under threads that still run, as `-z nodelete` does on Linux.
pub fn stay_loaded() {
    library_path(stay_loaded as *const _);
}

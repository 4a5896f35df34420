//! Finds ROCm's libraries at run time.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::Result;
use crate::error::error;

/// Finds a library only if the process has it already.
const RTLD_NOLOAD: i32 = 4;

unsafe extern "C" {
    /// Fills a `Dl_info`, which is four pointers. The first is to the name of the file.
    fn dladdr(address: *const c_void, info: &mut [*const c_char; 4]) -> c_int;
}

/// A GPU's libraries leave threads behind, so they are never unloaded.
pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// Takes the copy that the host has loaded, else the first in `folders`, else the system's.
    pub fn open(names: &[&str], folders: &[PathBuf]) -> Result<Self> {
        // SAFETY: the initialisers of ROCm's libraries ask nothing of us.
        let open = |path: &Path, flags| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | flags) };
        let by_name = |flags| names.iter().find_map(|name| open(Path::new(name), flags).ok());
        let in_folder = |folder: &Path| {
            let path = names.iter().map(|name| folder.join(name)).find(|path| path.exists())?;
            Some(open(&path, 0).map_err(|cause| error!(Config, "{}", cause.source().unwrap_or(&cause))))
        };
        by_name(RTLD_NOLOAD)
            .map(Ok)
            .or_else(|| folders.iter().find_map(|folder| in_folder(folder)))
            .or_else(|| by_name(0).map(Ok))
            .or_else(|| in_folder(Path::new("/opt/rocm/lib")))
            .unwrap_or_else(|| Err(error!(Config, "{} is not installed or in library_dirs", names.join(" or "))))
            .map(|library| Self(ManuallyDrop::new(library)))
    }

    /// The path by which it was first opened, with no link followed. `export` is one of its functions.
    pub fn path(&self, export: &str) -> Result<PathBuf> {
        let mut info = [null(); 4];
        // SAFETY: the address is only looked up, and the name lives as long as the library, which is never closed.
        let name = unsafe { (dladdr(self.function(export)?, &mut info) != 0).then(|| CStr::from_ptr(info[0])) };
        Ok(OsStr::from_bytes(name.ok_or_else(|| error!(Internal, "no file holds {export}"))?.to_bytes()).into())
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise, and the library is never closed.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| error!(Config, "this ROCm lacks {name}; it must be ROCm 6 or later"))
    }
}

//! The vendors' libraries, which are opened at run time.

use std::error::Error;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use super::system::{self, GpuLibrary};
use crate::Result;
use crate::error::error;

/// A GPU's libraries leave threads behind, so they are never unloaded.
pub struct Library(ManuallyDrop<libloading::Library>);

impl Library {
    /// Takes the first in `folders`, else the system's, else the one in the vendor's own folder. On Linux, a copy that
    /// the host has loaded goes before all.
    pub fn open(which: GpuLibrary, folders: &[PathBuf]) -> Result<Self> {
        let names = which.file_names();
        let in_folder = |folder: &Path| {
            let path = names.iter().map(|name| folder.join(name)).find(|path| path.exists())?;
            Some(system::load_file(&path).map_err(|cause| {
                error!(Config, "cannot load {}: {}", path.display(), cause.source().unwrap_or(&cause))
            }))
        };
        (names.iter().find_map(|name| system::load_from_host(name)).map(Ok))
            .or_else(|| folders.iter().find_map(|folder| in_folder(folder)))
            .or_else(|| names.iter().find_map(|name| system::load_from_system(name)).map(Ok))
            .or_else(|| in_folder(&which.vendor_folder()?))
            .unwrap_or_else(|| Err(error!(Config, "{} is not installed or in library_dirs", names.join(" or "))))
            .map(|library| Self(ManuallyDrop::new(library)))
    }

    /// The path by which it was first opened, with no link followed. `export` is one of its functions.
    pub fn path(&self, export: &str) -> Result<PathBuf> {
        // SAFETY: the address is only looked up.
        let address = unsafe { self.function(export) }?;
        system::library_path(address).ok_or_else(|| error!(Internal, "no file holds {export}"))
    }

    /// # Safety
    /// `F` is the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller's promise, and the library is never closed.
        let symbol = unsafe { self.0.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| error!(Config, "its library is too old to have {name}"))
    }
}

//! Windows 10 and later.

mod amd;
pub mod detect;
mod files;
pub mod service;
pub mod shell;
pub mod toolkits;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use libloading::Library;
use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, LOAD_LIBRARY_SEARCH_SYSTEM32};
use windows_sys::Win32::System::Console::GetConsoleProcessList;

pub use self::files::*;
use crate::platform::Platform;

pub const PLATFORM: Platform = Platform::Windows;
/// Between the paths of a list.
pub const PATH_SEPARATOR: &str = ";";
pub const HOME_VARIABLE: &str = "USERPROFILE and LOCALAPPDATA";
/// Those that name the folder of temporary files, in the order in which they count.
pub const TEMP_VARIABLES: &[&str] = &["TMP", "TEMP"];
/// The default prefix, as a person would type it.
pub const DEFAULT_PREFIX: &str = r"%LOCALAPPDATA%\Programs\Strata";
/// Setup's own folder in the user's cache. The one above it also holds what the `strata` command keeps.
pub const CACHE: &str = r"Strata\cache";
/// Ollama is no service here, so its models are always the user's.
pub const OLLAMA_FOLDERS: &[&str] = &[];

/// Each program of this name on the `PATH`. An entry such as `.` would lead to the working folder, and does not count.
pub fn find_programs(name: &str) -> impl Iterator<Item = PathBuf> {
    which::which_in_global(name, env::var_os("PATH")).into_iter().flatten().filter(|path| path.is_absolute())
}

/// The DLLs that it needs come from its own folder or from System32.
///
/// # Safety
/// Its initialisers ask nothing of us.
pub unsafe fn load_library(path: &Path) -> Result<Library> {
    let flags = LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32;
    // The real path is absolute, has only backslashes, and is in the verbatim form if it is long.
    let path = crate::files::real_path(&std::path::absolute(path)?);
    // SAFETY: the caller's promise.
    Ok(unsafe { windows::Library::load_with_flags(path, flags) }?.into())
}

/// Has a child process look in `folder` for a library that is opened by its bare name.
pub fn add_library_folder(command: &mut Command, folder: &Path) {
    let others = env::var_os("PATH").unwrap_or_default();
    let folders = [folder.to_owned()].into_iter().chain(env::split_paths(&others));
    command.envs(env::join_paths(folders).map(|list| ("PATH", list)));
}

/// Whether the console goes when this process ends, and takes what it shows along, as after a double click.
pub fn is_console_own() -> bool {
    // SAFETY: the list has the room that is claimed.
    unsafe { GetConsoleProcessList(&mut 0, 1) == 1 }
}

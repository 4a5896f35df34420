//! Linux and WSL.

mod amd;
pub mod detect;
mod files;
pub mod service;
pub mod shell;
pub mod toolkits;
mod wsl;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use libloading::Library;

pub use self::files::*;
use crate::platform::Platform;

pub const PLATFORM: Platform = Platform::Linux;
/// Between the paths of a list.
pub const PATH_SEPARATOR: &str = ":";
pub const HOME_VARIABLE: &str = "HOME";
/// Those that name the folder of temporary files, in the order in which they count.
pub const TEMP_VARIABLES: &[&str] = &["TMPDIR"];
/// The default prefix, as a person would type it.
pub const DEFAULT_PREFIX: &str = "~/.local/share/strata";
/// Setup's own folder in the user's cache.
pub const CACHE: &str = "strata";
/// Where Ollama keeps its models when it runs as a service.
pub const OLLAMA_FOLDERS: &[&str] = &["/usr/share/ollama/.ollama/models"];

/// Each program of this name on the `PATH`.
pub fn find_programs(name: &str) -> impl Iterator<Item = PathBuf> {
    which::which_all(name).into_iter().flatten()
}

/// # Safety
/// Its initialisers ask nothing of us.
pub unsafe fn load_library(path: &Path) -> Result<Library> {
    // SAFETY: the caller's promise.
    Ok(unsafe { Library::new(path) }?)
}

/// Has a child process look in `folder` for a library that is opened by its bare name.
pub fn add_library_folder(command: &mut Command, folder: &Path) {
    command.env("LD_LIBRARY_PATH", folder);
}

/// Whether the terminal goes when this process ends, and takes what it shows along.
pub fn is_console_own() -> bool {
    false
}

//! Variables that outlive what they name. Setup does without one where it can, and otherwise names it as the cause.

use std::env;
use std::path::Path;

use crate::files::{text_variable, variable};
use crate::os;

/// Programs that cargo, nvcc or the linker would otherwise find by themselves. A value may go on with arguments.
const PROGRAMS: [&str; 7] = ["CC", "CXX", "AR", "CARGO", "RUSTC", "RUSTC_WRAPPER", "NVCC_CCBIN"];
/// Folders that hold too much for setup to choose others.
const FOLDERS: [&str; 8] = [
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_HOME",
    "XDG_CACHE_HOME",
    "XDG_DATA_HOME",
    "CARGO_TARGET_DIR",
    "CARGO_HOME",
    "LOCALAPPDATA",
];
const NETWORK: [&str; 9] = [
    "HF_ENDPOINT",
    "ALL_PROXY",
    "all_proxy",
    "HTTPS_PROXY",
    "https_proxy",
    "HTTP_PROXY",
    "http_proxy",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

/// Unsets each variable that names a missing program or an unusable temporary folder, here and for child processes.
///
/// # Safety
/// No other thread runs.
pub unsafe fn unset_stale() {
    let is_found = |value: &str| [value].into_iter().chain(value.split(' ').take(1)).any(|it| which::which(it).is_ok());
    let is_missing = |name: &&str| text_variable(name).is_some_and(|value| !is_found(&value));
    let programs = PROGRAMS.into_iter().filter(is_missing).map(|name| (name, "is no program"));
    let is_unusable = |name: &&str| env::var_os(name).is_some_and(|folder| tempfile::tempdir_in(folder).is_err());
    let folders = os::TEMP_VARIABLES.iter().copied().filter(is_unusable);
    for (name, fault) in programs.chain(folders.map(|name| (name, "is no folder that can be written to"))) {
        eprintln!("note: {name} is {}, which {fault}, so it is ignored.", text_variable(name).unwrap_or_default());
        // SAFETY: the caller's promise.
        unsafe { env::remove_var(name) };
    }
}

/// The variable that has led to a path in an error message, if its folder is not there or cannot be written to.
pub fn blame(message: &str) -> Option<String> {
    FOLDERS.iter().find_map(|name| {
        let folder = crate::files::typed_path(Path::new(&variable(name)?)).ok()?;
        let is_cause = message.contains(folder.to_str()?) && crate::files::require_writable(&folder).is_err();
        is_cause.then(|| format!("{name} is {}; correct or unset it", folder.display()))
    })
}

/// Those that bear on a connection, to follow an address. A proxy's value may hold a password, so none is shown.
pub fn network_variables() -> String {
    // Windows would find one variable under both its spellings.
    let is_set = |name: &&str| env::vars_os().any(|(own, value)| own == *name && !value.is_empty());
    let names = Vec::from_iter(NETWORK.into_iter().filter(is_set));
    if names.is_empty() { String::new() } else { format!(" (with {} set)", names.join(", ")) }
}

//! What is particular to Linux or Windows: memory and its limits, files, the cores, libraries and the usual paths.
//!
//! `linux` and `windows` have the same items, and the modules beside them hold what both systems do alike.

mod files;
mod library;
#[cfg(unix)]
mod linux;
mod pages;
mod paths;
#[cfg(test)]
mod tests;
mod wddm;
#[cfg(windows)]
mod windows;

pub use files::{At, Mapping};
pub use library::Library;
pub use pages::Pages;
pub use paths::{expand_home, installed_prefix, link_chain};
pub use system::{Core, allowed_threads, forbid_throttling, physical_cores};
pub use system::{GpuLibrary, is_carve_out, is_wddm, stay_loaded};
pub use system::{PATH_SEPARATOR, TEMP_VARIABLE, default_prefix, is_same_name};
pub use system::{available_memory, cgroup_memory_limit, forbid_huge_pages};
pub use system::{change_time, memory_file, open_model, reopen, will_read};
pub use system::{create_private_folder, is_own, lock, open_private, replace, replaced, try_lock};
pub use wddm::{Adapter, Budget, Luid, Segment};

#[cfg(unix)]
use linux as system;
#[cfg(windows)]
use windows as system;

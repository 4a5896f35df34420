//! What is particular to Linux: memory from the kernel, its limits, the file cache, the cores and the usual paths.

mod cores;
mod files;
mod limits;
mod pages;
mod paths;

pub use cores::{Core, physical_cores};
pub use files::{Mapping, read_text, will_read};
pub use limits::{available_memory, cgroup_memory_limit};
pub use pages::{Pages, forbid_huge_pages};
pub use paths::{default_prefix, expand_home, installed_prefix, link_chain};

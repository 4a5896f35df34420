//! What is particular to Linux: memory from the kernel, its limits, and the cores.

mod cores;
mod environment;
mod limits;
mod pages;

pub use cores::{Core, physical_cores};
pub use limits::available_memory;
pub use pages::Pages;

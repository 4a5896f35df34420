//! Linux, and WSL.

mod cores;
mod files;
mod gpu;
mod library;
mod limits;
mod memory;
mod paths;

pub use cores::*;
pub use files::*;
pub use gpu::*;
pub use library::*;
pub use limits::*;
pub use memory::*;
pub use paths::*;

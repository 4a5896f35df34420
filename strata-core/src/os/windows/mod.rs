//! Windows 10 and later.

mod cores;
mod files;
mod gpu;
mod library;
mod limits;
mod memory;
mod paths;
mod private;

pub use cores::*;
pub use files::*;
pub use gpu::*;
pub use library::*;
pub use limits::*;
pub use memory::*;
pub use paths::*;
pub use private::*;

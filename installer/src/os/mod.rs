//! What is particular to Linux or Windows: files, the facts of the machine, the places of toolkits, the `PATH` and
//! the service. `linux` and `windows` have the same items.

#[cfg(unix)]
mod linux;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use linux::*;
#[cfg(windows)]
pub use windows::*;

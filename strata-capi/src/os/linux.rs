use std::ffi::{OsStr, c_int};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::Utf8Error;

use rustix::event::{EventfdFlags, eventfd};

/// A path is any bytes.
pub fn path(bytes: &[u8]) -> Result<&Path, Utf8Error> {
    Ok(Path::new(OsStr::from_bytes(bytes)))
}

/// A flag for which an event loop can wait: an eventfd.
pub struct Signal(OwnedFd);

impl Signal {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn raise(&self) {
        // This fails only if the count is too high to rise.
        rustix::io::write(&self.0, &1_u64.to_ne_bytes()).ok();
    }

    pub fn clear(&self) {
        // This fails only if the count is 0 already.
        rustix::io::read(&self.0, &mut [0; 8]).ok();
    }

    pub fn descriptor(&self) -> c_int {
        self.0.as_raw_fd()
    }
}

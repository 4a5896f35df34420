use std::ffi::c_int;
use std::io;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::path::Path;
use std::ptr::null;
use std::str::Utf8Error;

use windows_sys::Win32::System::Threading::{CreateEventW, ResetEvent, SetEvent};

/// A path is UTF-8, whatever the code page.
pub fn path(bytes: &[u8]) -> Result<&Path, Utf8Error> {
    str::from_utf8(bytes).map(Path::new)
}

/// A flag for which an event loop can wait: an event that stays set until it is cleared.
pub struct Signal(OwnedHandle);

impl Signal {
    pub fn new() -> io::Result<Self> {
        // SAFETY: no pointer is passed, and the new handle is ours to close.
        let event = unsafe { HandleOrNull::from_raw_handle(CreateEventW(null(), 1, 0, null())) };
        event.try_into().map(Self).map_err(|_| io::Error::last_os_error())
    }

    pub fn raise(&self) {
        // SAFETY: the handle is an open event.
        unsafe { SetEvent(self.0.as_raw_handle()) };
    }

    pub fn clear(&self) {
        // SAFETY: the handle is an open event.
        unsafe { ResetEvent(self.0.as_raw_handle()) };
    }

    /// Windows keeps every handle within 32 bits.
    pub fn descriptor(&self) -> c_int {
        self.0.as_raw_handle().addr() as c_int
    }
}

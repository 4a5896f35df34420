use std::ffi::OsString;
use std::os::windows::ffi::OsStringExt;
use std::os::windows::io::{AsRawHandle, HandleOrNull, OwnedHandle};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
use tokio_io_timeout::TimeoutWriter;
use windows_sys::Win32::System::Console::{CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Pipes::GetNamedPipeServerProcessId;
use windows_sys::Win32::System::Threading::{
    OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION, QueryFullProcessImageNameW,
};

/// How to run a command with nothing on standard input.
pub const NO_INPUT: &str = "< NUL";

const SHELLS: [&str; 8] = ["cmd", "powershell", "pwsh", "bash", "sh", "zsh", "fish", "nu"];

/// Where programs keep what is neither a setting nor a cache.
pub fn state_folder() -> Option<PathBuf> {
    Some(Path::new(&env::var_os("LOCALAPPDATA")?).join("Strata"))
}

/// Has the console obey escape sequences, and tells whether it does.
pub fn enable_escapes() -> bool {
    anstyle_query::windows::enable_ansi_colors() == Some(true) || env::var_os("TERM").is_some()
}

/// From now on, Ctrl-C only sets this flag.
pub fn set_at_ctrl_c(flag: Arc<AtomicBool>) -> io::Result<()> {
    static FLAG: OnceLock<Arc<AtomicBool>> = OnceLock::new();
    extern "system" fn handle(event: u32) -> i32 {
        FLAG.get().filter(|_| event == CTRL_C_EVENT).map(|flag| flag.store(true, Ordering::SeqCst)).is_some().into()
    }
    FLAG.get_or_init(|| flag);
    // SAFETY: the handler may run on any thread, at any time.
    if unsafe { SetConsoleCtrlHandler(Some(handle), 1) } != 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Ends at Ctrl-C or Ctrl-Break, when the console is closed, and at shutdown.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = ctrl_c()?;
    let mut terminate = ctrl_break()?;
    let mut close = ctrl_close()?;
    let mut shutdown = ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = close.recv() => {}
            _ = shutdown.recv() => {}
        }
    })
}

/// The socket, which fails once its client has read nothing for this long.
pub fn with_stall_limit(socket: &mut TcpStream, limit: Duration) -> impl AsyncRead + AsyncWrite + Unpin {
    let mut limited = TimeoutWriter::new(socket);
    limited.set_timeout(Some(limit));
    Box::pin(limited)
}

/// The heap of Windows gives freed memory back by itself.
pub fn return_freed_memory() {}

/// Whether a shell has made the pipe on standard input. If its maker cannot be found, it may have been one.
pub fn is_from_pipeline() -> bool {
    let is_shell = |program: PathBuf| {
        SHELLS.iter().any(|shell| program.file_stem().is_some_and(|name| name.eq_ignore_ascii_case(shell)))
    };
    maker_of_input().is_none_or(is_shell)
}

fn maker_of_input() -> Option<PathBuf> {
    let mut id = 0;
    let mut name = vec![0; 1 << 15];
    let mut length = name.len() as u32;
    // SAFETY: each pointer is to a local with the room that is claimed, and the process's handle is ours to close.
    unsafe {
        (GetNamedPipeServerProcessId(io::stdin().as_raw_handle(), &mut id) != 0).then_some(())?;
        let process = HandleOrNull::from_raw_handle(OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, id));
        let process = OwnedHandle::try_from(process).ok()?;
        (QueryFullProcessImageNameW(process.as_raw_handle(), 0, name.as_mut_ptr(), &mut length) != 0).then_some(())?;
    }
    Some(OsString::from_wide(&name[..length as usize]).into())
}

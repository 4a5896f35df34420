use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{env, fs, io};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};

/// How to run a command with nothing on standard input.
pub const NO_INPUT: &str = "< /dev/null";

/// Where programs keep what is neither a setting nor a cache.
pub fn state_folder() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("strata"))
}

/// A terminal always obeys escape sequences.
pub fn enable_escapes() -> bool {
    true
}

/// From now on, Ctrl-C only sets this flag.
pub fn set_at_ctrl_c(flag: Arc<AtomicBool>) -> io::Result<()> {
    signal_hook::flag::register(signal_hook::consts::SIGINT, flag).map(drop)
}

/// Ends at SIGTERM or SIGINT.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The socket, which fails once its client has read nothing for this long.
pub fn with_stall_limit(socket: &mut TcpStream, limit: Duration) -> impl AsyncRead + AsyncWrite + Unpin {
    SockRef::from(&*socket).set_tcp_user_timeout(Some(limit)).ok();
    socket
}

/// glibc keeps what a thread has freed for that thread, so in time each would hold as much as its largest request.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and any thread may call it at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A shell keeps neither end of a pipeline's pipe, whereas a program that makes one for its child keeps the other.
pub fn is_from_pipeline() -> bool {
    let input = |process: &str| fs::read_link(format!("/proc/{process}/fd/0")).ok();
    let Some(pipe) = input("self").filter(|link| link.to_string_lossy().starts_with("pipe:")) else { return false };
    // Wrappers such as `timeout` only pass the pipe on.
    let mut ancestors = std::iter::successors(parent("self"), |process| parent(process));
    let maker = ancestors.find(|process| input(process).as_ref() != Some(&pipe));
    maker.is_some_and(|maker| holds(&maker, &pipe) == Some(false))
}

fn parent(process: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
}

fn holds(process: &str, pipe: &Path) -> Option<bool> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).ok()?;
    Some(descriptors.flatten().any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|link| link == pipe)))
}

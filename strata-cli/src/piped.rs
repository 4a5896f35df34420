//! Text that is piped to a command which could also do without it.
//!
//! A shell's pipeline must be waited for, however slow its producer is. But programs such as ssh and CI runners hand
//! their children a pipe that they never write to or close.

use std::io::{self, BufRead, IsTerminal};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use strata_core::Result;

use crate::console;
use crate::os::{NO_INPUT, is_from_pipeline};

/// How long a pipe that is no shell's may stay silent.
const PATIENCE: Duration = Duration::from_secs(5);

/// All of standard input, or nothing if it is a terminal.
pub fn read() -> Result<String> {
    if io::stdin().is_terminal() {
        return Ok(String::new());
    }
    console::read("-".as_ref())
}

/// As [`read`], but gives up on an inherited pipe that has said nothing since `start`.
pub fn read_if_any(start: Instant) -> Result<String> {
    if io::stdin().is_terminal() || stirs_before(start + PATIENCE) {
        return read();
    }
    if is_from_pipeline() {
        console::note("waiting for standard input");
        return read();
    }
    console::warn(&format!(
        "standard input is open but silent, so the prompt is answered alone; {NO_INPUT} saves the wait"
    ));
    Ok(String::new())
}

/// Whether input, or its end, arrives in time. What arrives stays in the buffer of standard input.
fn stirs_before(deadline: Instant) -> bool {
    /// Enough for the thread to see what is there already.
    const LEAST_WAIT: Duration = Duration::from_secs(1);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(io::stdin().lock().fill_buf().is_ok()));
    receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()).max(LEAST_WAIT)).is_ok()
}

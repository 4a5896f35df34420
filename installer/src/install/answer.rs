//! Asks the installed C library a question, just as a frontend would. `answer.c` makes the calls.

use std::ffi::{CStr, CString, c_char, c_void};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use libloading::os::unix::Library;
use serde_json::json;

use crate::build::library::SONAME;
use crate::error::refusal;
use crate::progress::{Audience, Progress};

#[expect(improper_ctypes, reason = "C only passes the state back")]
unsafe extern "C" {
    fn setup_ask(
        library: *mut c_void,
        config_path: *const c_char,
        request: *const c_char,
        progress: extern "C" fn(&mut Loading, u64, u64) -> bool,
        loaded: extern "C" fn(&mut Loading),
        state: &mut Loading,
        is_user_error: &mut bool,
    ) -> *const c_char;
}

struct Loading {
    question: String,
    progress: Option<Progress>,
}

extern "C" fn progress(state: &mut Loading, done: u64, total: u64) -> bool {
    state.progress.iter_mut().for_each(|progress| progress.bytes(done, total));
    true
}

extern "C" fn loaded(state: &mut Loading) {
    state.progress = None;
    writeln!(io::stderr(), "\n> {}", state.question).ok();
}

/// Loads the library, which stays for the life of the process, and returns its handle.
pub fn open_library(prefix: &Path) -> Result<*mut c_void> {
    let path = prefix.join("lib").join(SONAME);
    // SAFETY: it is our own library, whose initialisers ask nothing of us.
    unsafe { Library::new(&path) }.map(Library::into_raw).with_context(|| format!("cannot load {}", path.display()))
}

/// Streams the answer to stdout. A model without a chat template continues the question instead.
pub fn stream(prefix: &Path, config_path: &Path, question: &str, chat: bool, max_tokens: usize) -> Result<()> {
    let mut request = json!({"max_tokens": max_tokens, "temperature": 0});
    if chat {
        request["messages"] = json!([{"role": "user", "content": question}]);
        request["enable_thinking"] = false.into();
    } else {
        request["prompt"] = question.into();
    }
    let request = CString::new(request.to_string())?;
    let path = CString::new(config_path.as_os_str().as_bytes())?;
    let library = open_library(prefix)?;
    let bar = Progress::new(Audience::Person, "Loading", "the model");
    let mut state = Loading { question: question.into(), progress: Some(bar) };
    let mut is_users = false;
    // SAFETY: setup has just installed this library, so it has every function of the header. The strings outlive the
    // call, and this is the only thread of ours, so nothing else uses the environment.
    let error =
        unsafe { setup_ask(library, path.as_ptr(), request.as_ptr(), progress, loaded, &mut state, &mut is_users) };
    if error.is_null() {
        // If the answer could not be written, neither can this.
        return Ok(writeln!(io::stdout())?);
    }
    // SAFETY: it is a C string that nobody frees.
    let message = unsafe { CStr::from_ptr(error) }.to_string_lossy();
    Err(if is_users { refusal!("{message}") } else { anyhow!("{message}") })
}

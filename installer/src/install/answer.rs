//! Asks the installed C library a question, just as a frontend would.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use serde_json::json;

use self::header::*;
use crate::build::library::shared_library;
use crate::error::refusal;
use crate::progress::{Audience, Progress};
use crate::{files, os};

#[allow(dead_code, reason = "it has every enum of strata.h")]
mod header {
    include!(concat!(env!("OUT_DIR"), "/header.rs"));
}

const USER_ERRORS: [c_int; 4] = [INVALID_ARGUMENT, BAD_CONFIG, BAD_FILE, CONTEXT_FULL];

type Handle = *mut c_void;
type Text = *const c_char;
type OnLog = extern "C" fn(Handle, c_int, Text);
type OnProgress = extern "C" fn(&mut Progress, u64, u64) -> bool;

/// Calls a function of the library. Each argument is given with its type.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        // SAFETY: the types are those of strata.h, and each pointer is live or is a null that the function takes.
        let function = unsafe { $library.get::<extern "C" fn($($type),*) -> $result>(stringify!($name)) }?;
        function($($argument),*)
    }};
}

/// The same for one that can fail, less its last argument.
macro_rules! attempt {
    ($library:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        let mut error = null_mut();
        let status = call!($library.$name($($argument => $type,)* &mut error => &mut Handle) -> c_int);
        if status != OK {
            let message = text(call!($library.strata_error_message(error => Handle) -> Text));
            call!($library.strata_error_free(error => Handle) -> ());
            return Err(if USER_ERRORS.contains(&status) { refusal!("{message}") } else { anyhow!("{message}") });
        }
    }};
}

fn text(pointer: Text) -> String {
    // SAFETY: the library gives C strings, never a null, which last until its next call.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

extern "C" fn on_log(_: Handle, level: c_int, message: Text) {
    if level >= LOG_INFO {
        writeln!(io::stderr(), "{}{}", if level == LOG_WARNING { "warning: " } else { "" }, text(message)).ok();
    }
}

extern "C" fn on_progress(progress: &mut Progress, done: u64, total: u64) -> bool {
    progress.bytes(done, total);
    true
}

/// Loads the library, which stays for the life of the process.
pub fn open_library(prefix: &Path) -> Result<ManuallyDrop<Library>> {
    let path = files::join(prefix, shared_library(os::PLATFORM));
    // SAFETY: it is our own library, whose initialisers ask nothing of us.
    unsafe { os::load_library(&path) }.map(ManuallyDrop::new).with_context(|| format!("cannot load {}", path.display()))
}

/// The handles of one answer. Each is null until it is made.
struct Handles {
    config: Handle,
    engine: Handle,
    stream: Handle,
}

/// Streams the answer to stdout. A model without a chat template continues the question instead.
/// This must be the only thread, as the config's variables are set.
pub fn stream(prefix: &Path, config_path: &Path, question: &str, chat: bool, max_tokens: usize) -> Result<()> {
    let mut request = json!({"max_tokens": max_tokens, "temperature": 0});
    if chat {
        request["messages"] = json!([{"role": "user", "content": question}]);
        request["enable_thinking"] = false.into();
    } else {
        request["prompt"] = question.into();
    }
    let library = open_library(prefix)?;
    let mut handles = Handles { config: null_mut(), engine: null_mut(), stream: null_mut() };
    let outcome = handles.open(&library, config_path).and_then(|()| {
        writeln!(io::stderr(), "\n> {question}").ok();
        handles.ask(&library, &request.to_string())
    });
    call!(library.strata_stream_free(handles.stream => Handle) -> ());
    call!(library.strata_engine_free(handles.engine => Handle) -> ());
    call!(library.strata_config_free(handles.config => Handle) -> ());
    outcome
}

impl Handles {
    fn open(&mut self, library: &Library, config_path: &Path) -> Result<()> {
        let path = CString::new(config_path.as_os_str().as_encoded_bytes())?;
        let mut progress = Progress::new(Audience::Person, "Loading", "the model");
        attempt!(library.strata_config_load(path.as_ptr() => Text, &mut self.config => &mut Handle));
        let config = self.config;
        attempt!(library.strata_config_apply_environment(config => Handle));
        attempt!(library.strata_config_set_log(config => Handle, on_log => OnLog, null_mut() => Handle));
        let progress = (&raw mut progress).cast();
        attempt!(library.strata_config_set_progress(config => Handle, on_progress => OnProgress, progress => Handle));
        attempt!(library.strata_engine_open(config => Handle, &mut self.engine => &mut Handle));
        Ok(())
    }

    fn ask(&mut self, library: &Library, request: &str) -> Result<()> {
        let request = CString::new(request)?;
        let (engine, request) = (self.engine, request.as_ptr());
        attempt!(library.strata_engine_submit_json(engine => Handle, request => Text, &mut self.stream => &mut Handle));
        loop {
            let mut event = null_mut();
            attempt!(library.strata_stream_next(self.stream => Handle, -1 => c_int, &mut event => &mut Handle));
            let out: &mut dyn Write = match call!(library.strata_event_kind(event => Handle) -> c_int) {
                EVENT_DONE => return Ok(writeln!(io::stdout())?),
                EVENT_TEXT => &mut io::stdout(),
                EVENT_REASONING => &mut io::stderr(),
                _ => continue,
            };
            let piece = text(call!(library.strata_event_text(event => Handle, null_mut() => *mut usize) -> Text));
            out.write_all(piece.as_bytes()).and_then(|()| out.flush())?;
        }
    }
}

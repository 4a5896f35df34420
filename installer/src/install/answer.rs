//! Asks the installed C library a question, just as a frontend would.

use std::ffi::{CStr, CString, c_char, c_void};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use serde_json::json;

use self::header::*;
use crate::build::library::shared_library;
use crate::error::refusal;
use crate::progress::{Audience, Progress};
use crate::{files, os};

#[allow(dead_code, non_camel_case_types, reason = "it is all of strata.h")]
mod header {
    use std::ffi::{c_char, c_float, c_int, c_void};

    include!(concat!(env!("OUT_DIR"), "/header.rs"));
}

const USER_ERRORS: [strata_status; 4] = [INVALID_ARGUMENT, BAD_CONFIG, BAD_FILE, CONTEXT_FULL];

/// Calls a function of the library.
macro_rules! call {
    ($library:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: the type is that of strata.h, and each pointer is live or is a null that the function takes.
        unsafe { $library.get::<$name>(stringify!($name))?($($argument),*) }
    };
}

/// The same for one that can fail, less its last argument.
macro_rules! attempt {
    ($library:ident.$name:ident($($argument:expr),*)) => {{
        let mut error = null_mut();
        let status = call!($library.$name($($argument,)* &mut error));
        if status != OK {
            let message = text(call!($library.strata_error_message(error)));
            call!($library.strata_error_free(error));
            return Err(if USER_ERRORS.contains(&status) { refusal!("{message}") } else { anyhow!("{message}") });
        }
    }};
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: the library gives C strings, never a null, which last until its next call.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

extern "C" fn on_log(_: *mut c_void, level: strata_log_level, message: *const c_char) {
    if level >= LOG_INFO {
        writeln!(io::stderr(), "{}{}", if level == LOG_WARNING { "warning: " } else { "" }, text(message)).ok();
    }
}

unsafe extern "C" fn on_progress(progress: *mut c_void, done: u64, total: u64) -> bool {
    // SAFETY: it is the progress that `Handles::open` gave, which nothing else uses during the load.
    unsafe { &mut *progress.cast::<Progress>() }.bytes(done, total);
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
    config: *mut strata_config,
    engine: *mut strata_engine,
    stream: *mut strata_stream,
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
    call!(library.strata_stream_free(handles.stream));
    call!(library.strata_engine_free(handles.engine));
    call!(library.strata_config_free(handles.config));
    outcome
}

impl Handles {
    fn open(&mut self, library: &Library, config_path: &Path) -> Result<()> {
        let path = CString::new(config_path.as_os_str().as_encoded_bytes())?;
        let mut progress = Progress::new(Audience::Person, "Loading", "the model");
        attempt!(library.strata_config_load(path.as_ptr(), &mut self.config));
        let config = self.config;
        attempt!(library.strata_config_apply_environment(config));
        attempt!(library.strata_config_set_log(config, on_log, null_mut()));
        attempt!(library.strata_config_set_progress(config, on_progress, (&raw mut progress).cast()));
        attempt!(library.strata_engine_open(config, &mut self.engine));
        Ok(())
    }

    fn ask(&mut self, library: &Library, request: &str) -> Result<()> {
        let request = CString::new(request)?;
        attempt!(library.strata_engine_submit_json(self.engine, request.as_ptr(), &mut self.stream));
        loop {
            let mut event = null();
            attempt!(library.strata_stream_next(self.stream, -1, &mut event));
            let out: &mut dyn Write = match call!(library.strata_event_kind(event)) {
                EVENT_DONE => return Ok(writeln!(io::stdout())?),
                EVENT_TEXT => &mut io::stdout(),
                EVENT_REASONING => &mut io::stderr(),
                _ => continue,
            };
            let piece = text(call!(library.strata_event_text(event, null_mut())));
            out.write_all(piece.as_bytes()).and_then(|()| out.flush())?;
        }
    }
}

//! Asks the installed C library a question, just as a frontend would.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use serde_json::json;

use crate::build::library::SONAME;
use crate::error::refusal;
use crate::progress::{Audience, Progress};

type Handle = *mut c_void;
type Text = *const c_char;

// Numbers from strata.h, where they are fixed for ever.
const USERS_ERRORS: std::ops::RangeInclusive<c_int> = 2..=5;
const EVENT_REASONING: c_int = 2;
const EVENT_TEXT: c_int = 3;
const EVENT_DONE: c_int = 6;
const LOG_INFO: c_int = 1;
const LOG_WARNING: c_int = 2;

/// Loads the library, which stays for the life of the process.
pub fn open_library(prefix: &Path) -> Result<ManuallyDrop<Library>> {
    let path = prefix.join("lib").join(SONAME);
    // SAFETY: it is our own library, whose initialisers ask nothing of us.
    unsafe { Library::new(&path) }.map(ManuallyDrop::new).with_context(|| format!("cannot load {}", path.display()))
}

extern "C" fn log(_: *mut c_void, level: c_int, message: Text) {
    // SAFETY: the library passes a C string that lives through the call.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    if level >= LOG_INFO {
        writeln!(io::stderr(), "{}{message}", if level == LOG_WARNING { "warning: " } else { "" }).ok();
    }
}

extern "C" fn load_progress(progress: &mut Progress, loaded: u64, total: u64) -> bool {
    progress.bytes(loaded, total);
    true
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
    let (request, path) = (CString::new(request.to_string())?, CString::new(config_path.as_os_str().as_bytes())?);
    let library = open_library(prefix)?;

    /// Calls a function of strata.h, whose type is spelled out beside the arguments.
    macro_rules! call {
        ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {
            // SAFETY: the types are the header's. Handles are live, strings outlive the call, and this is the only
            // thread of ours, so nothing else uses the environment.
            unsafe {
                library.get::<unsafe extern "C" fn($($type),*) $(-> $result)?>(stringify!($name))?($($argument),*)
            }
        };
    }
    let read = |text: Text| {
        // SAFETY: the library returns C strings that live as long as the object they belong to.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    };
    /// The same for a function that returns a status, with its error argument added.
    macro_rules! check {
        ($name:ident($($argument:expr => $type:ty),*)) => {{
            let mut error = null_mut();
            let status = call!($name($($argument => $type,)* &mut error => *mut Handle) -> c_int);
            if status != 0 {
                let message = read(call!(strata_error_message(error => Handle) -> Text));
                return Err(if USERS_ERRORS.contains(&status) { refusal!("{message}") } else { anyhow!(message) });
            }
        }};
    }

    let [mut config, mut engine, mut stream, mut event] = [null_mut(); 4];
    let mut progress = Progress::new(Audience::Person, "Loading", "the model");
    check!(strata_config_load(path.as_ptr() => Text, &mut config => *mut Handle));
    check!(strata_config_apply_environment(config => Handle));
    check!(strata_config_set_log(config => Handle, log as *const c_void => *const c_void, null() => *const c_void));
    let callback = load_progress as *const c_void;
    check!(strata_config_set_progress(config => Handle, callback => *const c_void, &mut progress => *mut Progress));
    check!(strata_engine_open(config => Handle, &mut engine => *mut Handle));
    call!(strata_config_free(config => Handle));
    drop(progress);

    eprintln!("\n> {question}");
    check!(strata_engine_submit_json(engine => Handle, request.as_ptr() => Text, &mut stream => *mut Handle));
    loop {
        check!(strata_stream_next(stream => Handle, -1 => c_int, &mut event => *mut Handle));
        let mut out: Box<dyn Write> = match call!(strata_event_kind(event => Handle) -> c_int) {
            EVENT_DONE => break,
            EVENT_TEXT => Box::new(io::stdout()),
            EVENT_REASONING => Box::new(io::stderr()),
            _ => continue,
        };
        out.write_all(read(call!(strata_event_text(event => Handle, null_mut() => *mut usize) -> Text)).as_bytes())?;
        out.flush()?;
    }
    call!(strata_stream_free(stream => Handle));
    call!(strata_engine_free(engine => Handle));
    Ok(writeln!(io::stdout())?)
}

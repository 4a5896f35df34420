//! Compiles one module with NVRTC or hiprtc, which have the same calls under two prefixes.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use fs_err as fs;

use crate::{files, os};

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// The body of the `compile` step. The process ends with it, so nothing is freed.
pub fn compile(library: &Path, source: &Path, output: &Path, flags: &[String]) -> Result<()> {
    let (prefix, kind) = match output.extension().and_then(|extension| extension.to_str()) {
        Some("cubin") => ("nvrtc", "CUBIN"),
        Some("ptx") => ("nvrtc", "PTX"),
        _ => ("hiprtc", "Code"),
    };
    let text = CString::new(fs::read(source)?)?;
    let name = CString::new(files::file_name(source))?;
    // On Windows NVRTC may read a path in the local code page, which need not spell the temporary folder's name.
    let folder = source.parent().unwrap_or(source);
    let include = format!("-I{}", folder.strip_prefix(std::env::current_dir()?).unwrap_or(folder).display());
    let flags =
        flags.iter().chain([&include]).map(|flag| CString::new(flag.as_str())).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();

    // SAFETY: the types are those of nvrtc.h and hiprtc.h, every string outlives the call that reads it, and each
    // buffer has the size that the library has just asked for.
    let (status, log, mut code) = unsafe {
        let library = ManuallyDrop::new(os::load_library(library)?);
        let mut program = null_mut();
        let create = library.get::<Create>(&format!("{prefix}CreateProgram"))?;
        let status = create(&mut program, text.as_ptr(), name.as_ptr(), 0, null(), null());
        ensure!(status == 0, "{prefix}CreateProgram gave status {status}");
        let compile = library.get::<Compile>(&format!("{prefix}CompileProgram"))?;
        let status = compile(program, pointers.len() as c_int, pointers.as_ptr());
        let read = |what: &str| {
            let mut size = 0;
            library.get::<GetSize>(&format!("{prefix}Get{what}Size"))?(program, &mut size);
            // hiprtc does not count a text's terminator.
            let mut bytes = vec![0; size + 1];
            library.get::<Get>(&format!("{prefix}Get{what}"))?(program, bytes.as_mut_ptr());
            bytes.truncate(size);
            anyhow::Ok(bytes)
        };
        (status, read("ProgramLog")?, if status == 0 { read(kind)? } else { Vec::new() })
    };
    eprint!("{}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
    ensure!(!code.is_empty(), "{prefix}CompileProgram gave status {status}");
    code.pop_if(|last| kind == "PTX" && *last == 0);
    Ok(fs::write(output, code)?)
}

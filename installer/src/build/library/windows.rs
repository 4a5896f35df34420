//! `strata.dll` and its import library. There is no static library, as nothing can hide a COFF archive's symbols.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use fs_err as fs;

use crate::error::refusal;
use crate::platform::Platform;
use crate::{files, process};

/// Windows finds a DLL beside the program, or on the `PATH`.
pub const SHARED: &str = "bin/strata.dll";
pub const FOR_LINKERS: &[&str] = &["lib/strata.lib"];
pub const TEMPLATES: &[(&str, &str)] =
    &[("lib/cmake/Strata/StrataConfig.cmake", include_str!("../../../templates/windows/StrataConfig.cmake"))];

/// Cargo's own setting, such as `lld-link`, which takes the folders of the libraries from `LIB`.
const LINKER_VARIABLE: &str = "CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_LINKER";
/// What `rustc --print native-static-libs` names for the archive.
const SYSTEM_LIBRARIES: &str = "kernel32.lib ntdll.lib userenv.lib ws2_32.lib dbghelp.lib /defaultlib:libcmt";
/// The last has Windows take the DLLs that this one needs from System32 alone.
const OPTIONS: &str = "/nologo /dll /machine:x64 /opt:ref,icf /incremental:no /Brepro /dependentloadflag:0x800";

pub fn linker() -> Result<Command> {
    let of_visual_studio = || cc::windows_registry::find(Platform::Windows.triple(), "link.exe");
    let found = files::variable(LINKER_VARIABLE).map(Command::new).or_else(of_visual_studio);
    let hint = format!("install Visual Studio's Build Tools for C++, or set {LINKER_VARIABLE}");
    found.ok_or_else(|| refusal!("the library must be linked, and link.exe was not found\nhint: {hint}"))
}

pub fn link(raw_archive: &Path, exports: &BTreeSet<&str>, scratch: &Path, prefix: &Path) -> Result<()> {
    let names: String = exports.iter().map(|name| format!("    {name}\n")).collect();
    fs::write(scratch.join("strata.def"), format!("LIBRARY strata.dll\nEXPORTS\n{names}"))?;
    let mut command = linker()?;
    command.current_dir(scratch).args(OPTIONS.split(' ')).args([
        "/def:strata.def",
        "/out:strata.dll",
        "/implib:strata.lib",
    ]);
    process::output(command.arg(raw_archive).args(SYSTEM_LIBRARIES.split(' ')))?;
    [SHARED].iter().chain(FOR_LINKERS).try_for_each(|name| {
        let linked = scratch.join(files::file_name(name.as_ref()));
        files::publish(&prefix.join(name), |output| files::copy(&linked, output))
    })
}

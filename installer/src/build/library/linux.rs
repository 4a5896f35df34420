//! `libstrata.so` and `libstrata.a`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use fs_err as fs;

use crate::error::require;
use crate::platform::Platform;
use crate::{files, process};

pub const SONAME: &str = concat!("libstrata.so.", env!("CARGO_PKG_VERSION_MAJOR"));
pub const SHARED: &str = concat!("lib/libstrata.so.", env!("CARGO_PKG_VERSION_MAJOR"));
pub const FOR_LINKERS: &[&str] = &["lib/libstrata.so", "lib/libstrata.a"];
pub const SYSTEM_LIBRARIES: &str = "-lm -ldl -lpthread";
pub const TEMPLATES: &[(&str, &str)] = &[
    ("lib/pkgconfig/strata.pc", include_str!("../../../templates/linux/strata.pc")),
    ("lib/cmake/Strata/StrataConfig.cmake", include_str!("../../../templates/linux/StrataConfig.cmake")),
];

pub fn link(raw_archive: &Path, exports: &BTreeSet<&str>, scratch: &Path, prefix: &Path) -> Result<()> {
    files::publish(&prefix.join(SHARED), |output| link_shared(raw_archive, exports, scratch, output))?;
    files::put_link(&prefix.join("lib/libstrata.so"), SONAME.as_ref())?;
    files::publish(&prefix.join("lib/libstrata.a"), |output| link_static(raw_archive, exports, scratch, output))
}

pub fn require_tools() -> Result<()> {
    for (variable, tool) in [(Some("CC"), "cc"), (Some("AR"), "ar"), (None, "objcopy")] {
        let is_there = variable.and_then(files::variable).is_some() || process::find(tool).is_some();
        require!(
            is_there,
            "the library must be linked, and {tool} was not found\nhint: install a C compiler and binutils"
        );
    }
    Ok(())
}

fn tools() -> cc::Build {
    let mut build = cc::Build::new();
    let triple = Platform::Linux.triple();
    build.target(triple).host(triple).opt_level(2).debug(false).warnings(false);
    build.cargo_metadata(false).cargo_warnings(false).emit_rerun_if_env_changed(false);
    build
}

/// The C compiler, set to link `raw_archive` as far as the exports reach. It fails if one is missing.
fn linker(raw_archive: &Path, exports: &BTreeSet<&str>, scratch: &Path) -> Result<Command> {
    let mut command = tools().out_dir(scratch).try_get_compiler()?.to_command();
    command.current_dir(scratch).args(exports.iter().map(|name| format!("-Wl,--require-defined={name}")));
    command.arg(raw_archive).arg("-Wl,--gc-sections");
    Ok(command)
}

fn link_shared(raw_archive: &Path, exports: &BTreeSet<&str>, scratch: &Path, output: &Path) -> Result<()> {
    let names: String = exports.iter().map(|name| format!("{name}; ")).collect();
    fs::write(scratch.join("exports.map"), format!("{{ global: {names}local: *; }};"))?;
    // `nodelete`: `dlclose` must not unmap code under threads that are still running.
    let options =
        format!("-Wl,--version-script=exports.map,-soname,{SONAME},--no-undefined,-z,nodelete,-z,noexecstack");
    let mut command = linker(raw_archive, exports, scratch)?;
    command.args(["-shared", "-s", &options]).args(SYSTEM_LIBRARIES.split(' ')).arg("-o").arg(output);
    process::output(&mut command).map(drop)
}

fn link_static(raw_archive: &Path, exports: &BTreeSet<&str>, scratch: &Path, output: &Path) -> Result<()> {
    process::output(linker(raw_archive, exports, scratch)?.args(["-r", "-nostdlib", "-Wl,-S", "-o", "strata.o"]))?;
    let mut objcopy = Command::new("objcopy");
    objcopy.current_dir(scratch).args(exports.iter().map(|name| format!("--keep-global-symbol={name}")));
    // With its section groups left in, the linker would still merge this copy of Rust's runtime with another.
    process::output(objcopy.args(["-R", ".group", "-R", ".llvmbc", "-R", ".llvmcmd", "--strip-unneeded", "strata.o"]))?;
    process::output(tools().try_get_archiver()?.current_dir(scratch).arg("rcsD").arg(output).arg("strata.o")).map(drop)
}

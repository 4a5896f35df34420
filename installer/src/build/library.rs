//! Makes the C library's files from the raw archive that rustc writes.
//!
//! rustc's own shared library would export its dependencies' C symbols, and its archive clashes with any other Rust
//! library in the same program. Both are linked again here, so that they show the header's functions alone.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use fs_err as fs;

use crate::error::require;
use crate::{TARGET, files, process};

pub const SONAME: &str = concat!("libstrata.so.", env!("CARGO_PKG_VERSION_MAJOR"));
const SYSTEM_LIBRARIES: &str = "-lm -ldl -lpthread";

const TEMPLATES: [(&str, &str); 3] = [
    ("lib/pkgconfig/strata.pc", include_str!("../../templates/strata.pc")),
    ("lib/cmake/Strata/StrataConfig.cmake", include_str!("../../templates/StrataConfig.cmake")),
    ("lib/cmake/Strata/StrataConfigVersion.cmake", include_str!("../../templates/StrataConfigVersion.cmake")),
];

/// What [`lay_out_library`] makes, relative to the prefix.
pub(crate) fn files() -> impl Iterator<Item = String> {
    let fixed = ["include/strata.h", "include/strata.hpp", "lib/libstrata.so", "lib/libstrata.a"];
    fixed.into_iter().chain(TEMPLATES.map(|(path, _)| path)).map(String::from).chain([format!("lib/{SONAME}")])
}

/// Fills `prefix` with all that a C program builds against: the headers of the folder `include`, both libraries made
/// from `raw_archive` (cargo's `libstrata_capi.a`), the pkg-config file and the CMake package.
pub fn lay_out_library(raw_archive: &Path, include: &Path, prefix: &Path) -> Result<()> {
    let header = files::read_text(&include.join("strata.h"))?;
    let exports = exports(&header);
    ensure!(!exports.is_empty(), "{}/strata.h declares no function", include.display());
    for name in files::walk(include) {
        files::put(&prefix.join("include").join(&name), &fs::read(include.join(name))?, 0o644)?;
    }

    let raw_archive = std::path::absolute(raw_archive)?;
    let lib = std::path::absolute(prefix)?.join("lib");
    let scratch = files::plain_scratch()?;
    files::publish(&lib.join(SONAME), |output| link_shared(&raw_archive, &exports, scratch.path(), output))?;
    files::put_link(&lib.join("libstrata.so"), SONAME.as_ref())?;
    files::publish(&lib.join("libstrata.a"), |output| link_static(&raw_archive, &exports, scratch.path(), output))?;

    for (path, template) in TEMPLATES {
        let text = (template.replace("@VERSION@", env!("CARGO_PKG_VERSION")))
            .replace("@MAJOR@", env!("CARGO_PKG_VERSION_MAJOR"))
            .replace("@SONAME@", SONAME)
            .replace("@SYSTEM_LIBRARIES@", SYSTEM_LIBRARIES);
        files::put(&prefix.join(path), text.as_bytes(), 0o644)?;
    }
    Ok(())
}

/// The functions that a cbindgen header declares: each name stands before a `(`, outside comments and macros.
fn exports(header: &str) -> BTreeSet<&str> {
    let code = header.lines().map(str::trim_start).filter(|line| !line.starts_with(['/', '*', '#']));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    names.filter(|name| name.starts_with("strata_")).collect()
}

/// Refuses a machine that lacks what [`lay_out_library`] runs.
pub(crate) fn require_tools() -> Result<()> {
    for (variable, tool) in [(Some("CC"), "cc"), (Some("AR"), "ar"), (None, "objcopy")] {
        let is_there = variable.and_then(files::variable).is_some() || which::which(tool).is_ok();
        require!(
            is_there,
            "the library must be linked, and {tool} was not found\nhint: install a C compiler and binutils"
        );
    }
    Ok(())
}

fn tools() -> cc::Build {
    let mut build = cc::Build::new();
    build.target(TARGET).host(TARGET).opt_level(2).debug(false).warnings(false);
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

#[cfg(test)]
mod tests {
    #[test]
    fn exports_are_the_declared_functions() {
        let header = "/**\n * Call strata_gone() first.\n */\n#define strata_macro(x) x\n// strata_old(void)\n\
            typedef void (*strata_callback)(void *data);\nconst char *strata_version(void);\n\
            strata_status strata_open(const strata_config *config,\n    void (*strata_done)(int));\n";
        assert_eq!(Vec::from_iter(super::exports(header)), ["strata_open", "strata_version"]);
    }
}

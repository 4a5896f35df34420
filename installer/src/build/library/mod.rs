//! Makes the C library's files from the raw archive that rustc writes.
//!
//! rustc's own shared library would export its dependencies' C symbols, and its archive clashes with any other Rust
//! library in the same program. It is linked again here, so that it shows the header's functions alone.

mod linux;
mod windows;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use fs_err as fs;

use crate::files;
use crate::platform::Platform;

const CMAKE_VERSION: (&str, &str) =
    ("lib/cmake/Strata/StrataConfigVersion.cmake", include_str!("../../../templates/StrataConfigVersion.cmake"));

/// The library that a program loads, relative to the prefix.
pub(crate) fn shared_library(platform: Platform) -> &'static str {
    if platform == Platform::Windows { windows::SHARED } else { linux::SHARED }
}

/// The place and the text of each file that describes the library.
fn templates(platform: Platform) -> impl Iterator<Item = (&'static str, &'static str)> {
    let own = if platform == Platform::Windows { windows::TEMPLATES } else { linux::TEMPLATES };
    own.iter().copied().chain([CMAKE_VERSION])
}

/// What [`lay_out_library`] makes, relative to the prefix.
pub(crate) fn files(platform: Platform) -> impl Iterator<Item = String> {
    let for_linkers = if platform == Platform::Windows { windows::FOR_LINKERS } else { linux::FOR_LINKERS };
    let made = ["include/strata.h", "include/strata.hpp", shared_library(platform)].into_iter();
    made.chain(for_linkers.iter().copied()).chain(templates(platform).map(|(path, _)| path)).map(String::from)
}

/// Fills `prefix` with all that a C program builds against: the headers of the folder `include`, the libraries made
/// from `raw_archive`, and the files that describe them to CMake and pkg-config.
///
/// The archive is cargo's `libstrata_capi.a` for Linux, or its `strata_capi.lib` for Windows.
pub fn lay_out_library(raw_archive: &Path, include: &Path, prefix: &Path) -> Result<()> {
    let header = files::read_text(&include.join("strata.h"))?;
    let exports = exports(&header);
    ensure!(!exports.is_empty(), "{}/strata.h declares no function", include.display());
    for name in files::walk(include) {
        files::put(&prefix.join("include").join(&name), &fs::read(include.join(name))?)?;
    }

    let is_for_windows = raw_archive.extension().is_some_and(|ending| ending == "lib");
    let link = if is_for_windows { windows::link } else { linux::link };
    link(&std::path::absolute(raw_archive)?, &exports, files::plain_scratch()?.path(), &std::path::absolute(prefix)?)?;

    for (path, template) in templates(if is_for_windows { Platform::Windows } else { Platform::Linux }) {
        let text = (template.replace("@VERSION@", env!("CARGO_PKG_VERSION")))
            .replace("@MAJOR@", env!("CARGO_PKG_VERSION_MAJOR"))
            .replace("@SONAME@", linux::SONAME)
            .replace("@SYSTEM_LIBRARIES@", linux::SYSTEM_LIBRARIES);
        files::put(&prefix.join(path), text.as_bytes())?;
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
pub(crate) fn require_tools(platform: Platform) -> Result<()> {
    match platform {
        Platform::Linux => linux::require_tools(),
        Platform::Windows => windows::linker().map(drop),
    }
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

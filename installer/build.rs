//! Packs the project's source into the installer, so that it can build the engine and the kernels anywhere.
//!
//! It also gives the installer, which calls the library that it has built, the declarations of the C header.

#[path = "build/header.rs"]
mod header;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use walkdir::WalkDir;

const CRATES: [&str; 4] = ["strata-core", "strata-capi", "strata-cli", "installer"];
const CRATE_PARTS: [&str; 7] = ["Cargo.toml", "build.rs", "build", "src", "data", "page", "templates"];
const OTHER_PARTS: [&str; 6] = [".cargo", "Cargo.toml", "Cargo.lock", "LICENSE", "include", "kernels"];

fn main() -> io::Result<()> {
    // Without a manifest, Windows treats a program with "setup" in its name as an old installer.
    if env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|tools| tools == "msvc") {
        let manifest = env::current_dir()?.join("data/setup.manifest");
        println!("cargo::rustc-link-arg-bins=/manifest:embed");
        println!("cargo::rustc-link-arg-bins=/manifestuac:no");
        println!("cargo::rustc-link-arg-bins=/manifestinput:{}", manifest.display());
    }

    let output = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let header = header::translate(&fs::read_to_string("../include/strata.h")?).map_err(io::Error::other)?;
    fs::write(output.join("header.rs"), header)?;

    let mut archive = tar::Builder::new(File::create(output.join("source.tar"))?);
    archive.mode(tar::HeaderMode::Deterministic);
    let in_crates = CRATES.iter().flat_map(|name| CRATE_PARTS.map(|part| Path::new(name).join(part)));
    for part in in_crates.chain(OTHER_PARTS.map(PathBuf::from)).filter(|part| Path::new("..").join(part).exists()) {
        println!("cargo::rerun-if-changed=../{}", part.display());
        // In order, so that the same source always makes the same bytes.
        for entry in WalkDir::new(Path::new("..").join(part)).follow_links(true).sort_by_file_name() {
            let path = entry?.into_path();
            if path.is_file() {
                archive.append_path_with_name(&path, path.strip_prefix("..").expect("the walk starts there"))?;
            }
        }
    }
    archive.finish()
}

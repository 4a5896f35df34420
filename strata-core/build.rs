//! Hashes the kernels' source, so that the engine can refuse stale modules. strata-setup stamps its builds with this
//! hash. Only a build by CMake alone, which may have no Rust, works it out again in `kernels/stamp.cmake`.
//!
//! It also hashes the code that computes and lays out a conversation's state, so that none is restored by other code.

#[path = "build/args.rs"]
mod args;

use std::path::{MAIN_SEPARATOR, Path};
use std::{env, fs, io};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

fn main() -> io::Result<()> {
    let root = Path::new("../kernels");
    let mut names = Vec::new();
    for entry in WalkDir::new(root).max_depth(2) {
        names.push(entry?.relative_path().display().to_string().replace(MAIN_SEPARATOR, "/"));
    }
    names.retain(|name| !name.starts_with("sim/") && !name.starts_with("tests/"));
    names.retain(|name| [".cu", ".cuh", ".h"].iter().any(|extension| name.ends_with(extension)));
    names.sort();
    let hash = |bytes: &[u8]| hex::encode(Sha256::digest(bytes));
    let mut listing = String::new();
    for name in names {
        // A new file matters only once one of these, or the engine's list of kernels, names it.
        println!("cargo::rerun-if-changed={}", root.join(&name).display());
        listing += &format!("{} {name}\n", hash(&fs::read(root.join(&name))?));
    }
    println!("cargo::rustc-env=KERNEL_SOURCE_HASH={}", hash(listing.as_bytes()));
    let mut state_source = Sha256::new();
    for folder in ["src/backend", "src/cpu", "src/gpu", "src/model"] {
        println!("cargo::rerun-if-changed={folder}");
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let path = entry?.into_path();
            if path.extension().is_some_and(|extension| extension == "rs") {
                state_source.update(fs::read(path)?);
            }
        }
    }
    println!("cargo::rustc-env=STATE_SOURCE_HASH={}", hex::encode(state_source.finalize()));
    let args = args::translate(&fs::read_to_string(root.join("common/args.h"))?).map_err(io::Error::other)?;
    fs::write(Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("args.rs"), args)
}

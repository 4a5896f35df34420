//! Hashes the kernels' source as `kernels/CMakeLists.txt` does, so that the engine can refuse stale modules.

use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

fn main() -> io::Result<()> {
    let root = Path::new("../kernels");
    let mut names = Vec::new();
    for folder in ["", "platform/"] {
        for entry in fs::read_dir(root.join(folder))? {
            names.push(format!("{folder}{}", entry?.file_name().display()));
        }
    }
    names.retain(|name| [".cu", ".cuh", ".h"].iter().any(|extension| name.ends_with(extension)));
    names.sort();
    let mut listing = String::new();
    for name in names {
        listing += &format!("{} {name}\n", hash(&fs::read(root.join(&name))?));
    }
    println!("cargo::rerun-if-changed={}", root.display());
    println!("cargo::rustc-env=KERNEL_SOURCE_HASH={}", hash(listing.as_bytes()));
    Ok(())
}

fn hash(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

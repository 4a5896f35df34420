//! Where CUDA and ROCm are kept, and what their files are called.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::detect::System;
use crate::detect::toolkits::{Kind, Root, Tool, compiler, rocm_version, usual};
use crate::{files, process};

/// The folder of a ROCm's shared libraries.
pub const ROCM_LIBRARIES: &str = "lib";
pub const NVRTC_FOLDERS: &[&str] = &["lib64", "lib"];
/// The SHA-256 of the wheels of NVRTC 12 and 13.
pub const NVRTC_HASHES: [&str; 2] = [
    "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
    "ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575",
];
/// nvcc refuses a GCC newer than it knows, so older ones that are installed beside the default are tried too.
pub const NVCC_HOSTS: &[&str] = &["g++-15", "g++-14", "g++-13", "g++-12", "g++-11"];
/// Each program that CMake can build with, and its generator.
pub const GENERATORS: &[(&str, &str)] = &[("ninja", "Ninja"), ("make", "Unix Makefiles")];

/// Where a distribution's own packages put libraries.
const SYSTEM_LIBRARIES: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
const HIP_RUNTIMES: [&str; 2] = ["libamdhip64.so.7", "libamdhip64.so.6"];

/// Whether a wheel's file is for this system.
pub fn is_own_wheel(name: &str) -> bool {
    name.contains("linux") && name.ends_with("x86_64.whl")
}

/// Whether nvcc is worth a probe.
pub fn may_run_nvcc() -> bool {
    true
}

pub fn cuda_roots(system: &System, _notes: &mut Vec<String>) -> Vec<Root> {
    ["/usr/local", "/opt"].into_iter().flat_map(|folder| usual(system, folder, "cuda")).collect()
}

pub fn rocm_roots(system: &System) -> Vec<Root> {
    [usual(system, "/opt", "rocm"), usual(system, "/opt/rocm", "core")].concat()
}

/// Those of the active virtual environment, and the user's own.
pub fn site_packages(system: &System) -> Vec<PathBuf> {
    let homes =
        [files::variable("VIRTUAL_ENV").map(PathBuf::from), std::env::home_dir().map(|home| home.join(".local"))];
    let pythons = homes.into_iter().flatten().flat_map(|home| system.entries(home.join("lib"), "python3"));
    pythons.map(|python| python.join("site-packages")).collect()
}

/// What lies in none of the usual roots.
pub fn others(system: &System, _library_dirs: &[PathBuf]) -> Vec<Tool> {
    let mut tools = Vec::new();
    for (tool, arguments) in [("rocm-sdk", &["path", "--root"][..]), ("hipconfig", &["--rocmpath"])] {
        if let Ok(root) = process::output(Command::new(tool).args(arguments)).map(|root| system.path(root.trim())) {
            tools.extend(rocm(&root, &root.join(ROCM_LIBRARIES), tool));
        }
    }
    for folder in SYSTEM_LIBRARIES.map(|folder| system.path(folder)) {
        tools.extend(rocm(&folder, &folder, "the system's libraries"));
        tools.extend(library(Kind::Nvrtc, &folder, "the system's libraries"));
    }
    tools
}

/// What one ROCm holds. TheRock keeps clang in `lib/llvm`, and classic ROCm in `llvm`.
pub fn rocm(root: &Path, libraries: &Path, source: &str) -> Vec<Tool> {
    let clangs = ["lib/llvm/bin/clang", "llvm/bin/clang"].map(|path| root.join(path));
    let mut tools = Vec::from_iter(clangs.into_iter().find_map(|path| compiler(Kind::Clang, path, source)));
    if let Some(path) = HIP_RUNTIMES.iter().map(|name| libraries.join(name)).find(|path| path.exists()) {
        // The file itself is named for HIP's version, as in `libamdhip64.so.6.4.43484`.
        let of_file = || files::file_name(&files::real_path(&path)).replace("libamdhip64.so.", "");
        let version = rocm_version(root).unwrap_or_else(of_file);
        tools.extend(library(Kind::Hiprtc, libraries, source).map(|tool| Tool { version: version.clone(), ..tool }));
        tools.push(Tool { kind: Kind::Rocm, path, version, source: source.into() });
    }
    tools
}

/// The NVRTC or hiprtc in `folder`, whose name ends in its version.
pub fn library(kind: Kind, folder: &Path, source: &str) -> Option<Tool> {
    let start = format!("lib{kind}.so.").to_lowercase();
    let path = files::entries(folder).into_iter().rfind(|entry| files::file_name(entry).starts_with(&start))?;
    Some(Tool { kind, version: files::file_name(&path)[start.len()..].to_owned(), path, source: source.into() })
}

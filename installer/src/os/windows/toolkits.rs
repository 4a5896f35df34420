//! Where CUDA and the HIP SDK are kept, and what their files are called.

use std::path::{Path, PathBuf};

use super::detect::system32;
use super::find_programs;
use crate::detect::System;
use crate::detect::toolkits::{DRIVER, Kind, Root, Tool, compiler, named_by, rocm_version, usual};
use crate::files;

/// The folder of a ROCm's DLLs.
pub const ROCM_LIBRARIES: &str = "bin";
/// Those of CUDA 13's toolkit, of its wheel, and of CUDA 12.
pub const NVRTC_FOLDERS: &[&str] = &["bin/x64", "bin/x86_64", "bin"];
/// The SHA-256 of the wheels of NVRTC 12 and 13.
pub const NVRTC_HASHES: [&str; 2] = [
    "72972ebdcf504d69462d3bcd67e7b81edd25d0fb85a2c46d3ea3517666636349",
    "6bcd4e7f8e205cbe644f5a98f2f799bef9556fefc89dd786e79a16312ce49872",
];
/// nvcc works only with MSVC here.
pub const NVCC_HOSTS: &[&str] = &[];
/// CMake would need MSVC too, and builds nothing that setup cannot.
pub const GENERATORS: &[(&str, &str)] = &[];

const HIP_VERSIONS: [&str; 2] = ["7", "6"];

/// Whether a wheel's file is for this system.
pub fn is_own_wheel(name: &str) -> bool {
    name.ends_with("win_amd64.whl")
}

/// Whether nvcc is worth a probe. It finds MSVC only in Visual Studio's own prompt.
pub fn may_run_nvcc() -> bool {
    find_programs("cl").next().is_some()
}

fn program_files(system: &System, folder: &str) -> Vec<Root> {
    let all = files::variable("ProgramFiles").unwrap_or(r"C:\Program Files".into());
    usual(system, &Path::new(&all).join(folder).to_string_lossy(), "")
}

/// Each toolkit's installer also sets a variable such as `CUDA_PATH_V12_9`, wherever it has put it.
pub fn cuda_roots(system: &System, notes: &mut Vec<String>) -> Vec<Root> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let names = Vec::from_iter(names.filter(|name| name.starts_with("CUDA_PATH_V")));
    let mut roots = named_by(system, &Vec::from_iter(names.iter().map(String::as_str)), notes);
    let conda = named_by(system, &["CONDA_PREFIX"], &mut Vec::new());
    roots.extend(conda.into_iter().map(|(root, source)| (root.join("Library"), source)));
    roots.extend(program_files(system, r"NVIDIA GPU Computing Toolkit\CUDA"));
    roots
}

pub fn rocm_roots(system: &System) -> Vec<Root> {
    program_files(system, r"AMD\ROCm")
}

/// Those of the active virtual environment.
pub fn site_packages(system: &System) -> Vec<PathBuf> {
    Vec::from_iter(files::variable("VIRTUAL_ENV").map(|home| system.path(home).join(r"Lib\site-packages")))
}

/// What lies in none of the usual roots. AMD's driver brings a HIP runtime, but no compiler.
pub fn others(system: &System, library_dirs: &[PathBuf]) -> Vec<Tool> {
    let named = library_dirs.iter().filter_map(|folder| runtime(folder, "library_dirs"));
    runtime(&system.path(system32()), DRIVER).into_iter().chain(named).collect()
}

/// The one that the engine would load from `folder`. Its name tells only its major version.
fn runtime(folder: &Path, source: &str) -> Option<Tool> {
    HIP_VERSIONS.into_iter().find_map(|version| {
        let path = Some(folder.join(format!("amdhip64_{version}.dll"))).filter(|path| path.exists())?;
        Some(Tool { kind: Kind::Rocm, path, version: version.into(), source: source.into() })
    })
}

/// What one ROCm holds. TheRock keeps clang in `lib\llvm`, and the HIP SDK in `bin`.
pub fn rocm(root: &Path, libraries: &Path, source: &str) -> Vec<Tool> {
    let clangs = [r"lib\llvm\bin\clang.exe", r"bin\clang.exe"].map(|path| root.join(path));
    let clang = clangs.into_iter().find_map(|path| compiler(Kind::Clang, path, source));
    let hiprtc = library(Kind::Hiprtc, libraries, source);
    let version = rocm_version(root).or_else(|| Some(hiprtc.as_ref()?.version.clone()));
    let with_version = |tool: Tool| Tool { version: version.clone().unwrap_or(tool.version), ..tool };
    clang.into_iter().chain(hiprtc.into_iter().chain(runtime(libraries, source)).map(with_version)).collect()
}

/// NVRTC 12.9 is `nvrtc64_120_0.dll` beside `nvrtc-builtins64_129.dll`, and hiprtc 6.4 is `hiprtc0604.dll`.
pub fn library(kind: Kind, folder: &Path, source: &str) -> Option<Tool> {
    let numbered = |start: &str, end: &str| {
        files::entries(folder).into_iter().rev().find_map(|path| {
            let number: u32 = files::file_name(&path).strip_prefix(start)?.strip_suffix(end)?.parse().ok()?;
            Some((path, number))
        })
    };
    let (path, version) = if kind == Kind::Nvrtc {
        let (_, number) = numbered("nvrtc-builtins64_", ".dll")?;
        (numbered("nvrtc64_", "_0.dll")?.0, format!("{}.{}", number / 10, number % 10))
    } else {
        numbered("hiprtc", ".dll").map(|(path, number)| (path, format!("{}.{}", number / 100, number % 100)))?
    };
    Some(Tool { kind, path, version, source: source.into() })
}

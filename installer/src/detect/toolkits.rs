//! Every CUDA toolkit, ROCm and clang, the newest first. Whether one works is for a probe to say.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;
use derive_more::Display;

use super::{System, version_numbers};
use crate::progress::Line;
use crate::{files, process};

/// Where a distribution's own packages put libraries.
const SYSTEM_LIBRARIES: [&str; 3] = ["/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib"];
const HIP_RUNTIMES: [&str; 2] = ["libamdhip64.so.7", "libamdhip64.so.6"];
/// Where the wheels of CUDA 13 and of CUDA 12's NVRTC unpack to.
pub const CUDA_PACKAGES: [&str; 2] = ["nvidia/cu13", "nvidia/cuda_nvrtc"];
pub const OWN_COPY: &str = "setup's own copy";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Display, ValueEnum)]
#[display(rename_all = "lowercase")]
pub enum Kind {
    Nvcc,
    #[display("NVRTC")]
    Nvrtc,
    // Its `libamdhip64`, which is no compiler.
    #[display("ROCm")]
    #[value(skip)]
    Rocm,
    Clang,
    Hiprtc,
}

/// A compiler or a library.
#[derive(Debug, Clone, Display)]
#[display("{kind} {version} at {}", path.display())]
pub struct Tool {
    pub kind: Kind,
    pub path: PathBuf,
    pub version: String,
    /// What led to it.
    pub source: String,
}

impl Tool {
    pub(super) fn line(&self) -> Line {
        Line::new(&self.kind.to_string(), format!("{} at {}", self.version, self.path.display()), &self.source)
    }
}

/// A folder that may hold a toolkit, and what led to it.
type Root = (PathBuf, String);

/// `with_own` adds the copies of ROCm that setup has fetched.
pub fn detect(system: &System, library_dirs: &[PathBuf], with_own: bool, notes: &mut Vec<String>) -> Vec<Tool> {
    let mut tools = cuda(system, notes);
    let named = library_dirs.iter().filter_map(|folder| Some((folder.parent()?.to_owned(), "library_dirs".into())));
    let own = files::toolchains().into_iter().filter(|_| with_own).flat_map(|folder| files::entries(&folder));
    let own = own.map(|wheel| (wheel.join("_rocm_sdk_core"), OWN_COPY.into()));
    for (root, source) in named.chain(rocm_roots(system, notes)).chain(own) {
        tools.extend(rocm(&root, &root.join("lib"), &source));
    }
    for folder in SYSTEM_LIBRARIES.map(|folder| system.path(folder)) {
        tools.extend(rocm(&folder, &folder, "the system's libraries"));
        tools.extend(library(Kind::Nvrtc, &folder, "the system's libraries"));
    }
    let clangs = (17..=23).map(|version| format!("clang-{version}")).chain(["clang".into(), "amdclang".into()]);
    tools.extend(clangs.filter_map(|name| compiler(Kind::Clang, which::which(name).ok()?, "PATH")));
    let mut seen = HashSet::new();
    tools.retain(|tool| seen.insert(tool.path.canonicalize().ok()));
    let is_named = |tool: &Tool| ["STRATA_NVCC", "library_dirs", "ROCM_PATH"].contains(&tool.source.as_str());
    tools.sort_by_cached_key(|tool| (tool.kind, Reverse((is_named(tool), version_numbers(&tool.version)))));
    tools
}

fn cuda(system: &System, notes: &mut Vec<String>) -> Vec<Tool> {
    let mut compilers = named_by(system, &["STRATA_NVCC"], notes);
    compilers.extend(which::which_all("nvcc").into_iter().flatten().map(|path| (path, "PATH".into())));
    let mut roots = named_by(system, &["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"], notes);
    roots.extend(["/usr/local", "/opt"].into_iter().flat_map(|folder| usual(system, folder, "cuda")));
    roots.extend(CUDA_PACKAGES.iter().flat_map(|package| python_packages(system, package)));
    compilers.extend(roots.into_iter().map(|(root, source)| (root.join("bin/nvcc"), source)));
    let mut tools = Vec::new();
    for (path, source) in compilers {
        let path = path.canonicalize().unwrap_or(path);
        let Some(root) = path.parent().and_then(Path::parent) else { continue };
        let mut nvrtc = ["lib64", "lib"].iter().find_map(|lib| library(Kind::Nvrtc, &root.join(lib), &source));
        let nvcc = compiler(Kind::Nvcc, path, &source);
        // A wheel's NVRTC has only its major version in its name.
        if let (Some(nvrtc), Some(nvcc)) = (nvrtc.as_mut().filter(|nvrtc| !nvrtc.version.contains('.')), &nvcc) {
            nvrtc.version.clone_from(&nvcc.version);
        }
        tools.extend(nvrtc.into_iter().chain(nvcc));
    }
    tools
}

/// What one ROCm holds. TheRock keeps clang in `lib/llvm`, and classic ROCm in `llvm`.
pub fn rocm(root: &Path, libraries: &Path, source: &str) -> Vec<Tool> {
    let clangs = ["lib/llvm/bin/clang", "llvm/bin/clang"].map(|path| root.join(path));
    let mut tools = Vec::from_iter(clangs.into_iter().find_map(|path| compiler(Kind::Clang, path, source)));
    if let Some(path) = HIP_RUNTIMES.iter().map(|name| libraries.join(name)).find(|path| path.exists()) {
        // The file itself is named for HIP's version, as in `libamdhip64.so.6.4.43484`.
        let of_file = || files::file_name(&path.canonicalize().unwrap_or(path.clone())).replace("libamdhip64.so.", "");
        let version = rocm_version(root).unwrap_or_else(of_file);
        tools.extend(library(Kind::Hiprtc, libraries, source).map(|tool| Tool { version: version.clone(), ..tool }));
        tools.push(Tool { kind: Kind::Rocm, path, version, source: source.into() });
    }
    tools
}

fn named_by(system: &System, variables: &[&str], notes: &mut Vec<String>) -> Vec<Root> {
    let mut roots = Vec::new();
    for (name, value) in variables.iter().filter_map(|name| Some((name, files::variable(name)?))) {
        match system.path(&value) {
            path if path.exists() => roots.push((path, (*name).to_owned())),
            _ => notes.push(format!("{name} is {}, which does not exist, so it is ignored.", value.display())),
        }
    }
    roots
}

fn usual(system: &System, folder: &str, start: &str) -> Vec<Root> {
    system.entries(folder, start).into_iter().map(|root| (root, format!("{folder}/{start}*"))).collect()
}

/// A folder that a wheel has left in the active virtual environment or among the user's packages.
fn python_packages(system: &System, package: &str) -> Vec<Root> {
    let homes =
        [files::variable("VIRTUAL_ENV").map(PathBuf::from), std::env::home_dir().map(|home| home.join(".local"))];
    let pythons = homes.into_iter().flatten().flat_map(|home| system.entries(home.join("lib"), "python3"));
    pythons.map(|python| (python.join("site-packages").join(package), "a Python package".into())).collect()
}

fn rocm_roots(system: &System, notes: &mut Vec<String>) -> Vec<Root> {
    let mut roots = named_by(system, &["ROCM_PATH", "HIP_PATH", "ROCM_HOME"], notes);
    roots.extend(named_by(system, &["CONDA_PREFIX"], &mut Vec::new()));
    roots.extend([usual(system, "/opt", "rocm"), usual(system, "/opt/rocm", "core")].concat());
    roots.extend(python_packages(system, "_rocm_sdk_core"));
    for (tool, arguments) in [("rocm-sdk", &["path", "--root"][..]), ("hipconfig", &["--rocmpath"])] {
        let answer = process::output(Command::new(tool).args(arguments));
        roots.extend(answer.ok().map(|root| (system.path(root.trim()), tool.to_owned())));
    }
    roots
}

/// A wheel's version is in the name of its `.dist-info`; `.info/version` holds one such as `7.2.1-81`.
fn rocm_version(root: &Path) -> Option<String> {
    let of_wheel = |entry: &PathBuf| {
        Some(files::file_name(entry).strip_prefix("rocm_sdk_core-")?.strip_suffix(".dist-info")?.to_owned())
    };
    let of_info = || Some(files::read_text(&root.join(".info/version")).ok()?.trim().split('-').next()?.to_owned());
    files::entries(root.parent()?).iter().find_map(of_wheel).or_else(of_info)
}

/// The NVRTC or hiprtc in `folder`, whose name ends in its version.
pub fn library(kind: Kind, folder: &Path, source: &str) -> Option<Tool> {
    let start = format!("lib{kind}.so.").to_lowercase();
    let path = files::entries(folder).into_iter().rfind(|entry| files::file_name(entry).starts_with(&start))?;
    Some(Tool { kind, version: files::file_name(&path)[start.len()..].to_owned(), path, source: source.into() })
}

/// `--version` prints `Cuda compilation tools, release 13.0, V13.0.88` or `clang version 19.1.7`.
fn compiler(kind: Kind, path: PathBuf, source: &str) -> Option<Tool> {
    let banner = process::output(Command::new(&path).arg("--version")).ok()?;
    let (_, rest) = banner.split_once(if kind == Kind::Nvcc { ", V" } else { "clang version " })?;
    Some(Tool { kind, path, version: rest.split_whitespace().next()?.to_owned(), source: source.into() })
}

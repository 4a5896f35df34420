//! Every CUDA toolkit, ROCm and clang, the newest first. Whether one works is for a probe to say.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;
use derive_more::Display;

use super::{System, version_numbers};
use crate::os::toolkits::{self as places, ROCM_LIBRARIES};
use crate::progress::Line;
use crate::{files, os, process};

/// Where the wheels of CUDA 13 and of CUDA 12's NVRTC unpack to.
pub const CUDA_PACKAGES: [&str; 2] = ["nvidia/cu13", "nvidia/cuda_nvrtc"];
pub const OWN_COPY: &str = "setup's own copy";
/// The source of a HIP runtime that has come without any other part of ROCm.
pub const DRIVER: &str = "AMD's driver";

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
pub type Root = (PathBuf, String);

/// `with_own` adds the copies of ROCm that setup has fetched.
pub fn detect(system: &System, library_dirs: &[PathBuf], with_own: bool, notes: &mut Vec<String>) -> Vec<Tool> {
    let mut tools = cuda(system, notes);
    let named = library_dirs.iter().filter_map(|folder| Some((folder.parent()?.to_owned(), "library_dirs".into())));
    for (root, source) in named.chain(rocm_roots(system, notes)) {
        tools.extend(rocm(&root, &source));
    }
    tools.extend(places::others(system, library_dirs));
    let own = files::toolchains().into_iter().filter(|_| with_own).flat_map(|folder| files::entries(&folder));
    tools.extend(own.flat_map(|wheel| rocm(&wheel.join("_rocm_sdk_core"), OWN_COPY)));
    let clangs = (17..=23).map(|version| format!("clang-{version}")).chain(["clang".into(), "amdclang".into()]);
    tools.extend(clangs.filter_map(|name| compiler(Kind::Clang, process::find(&name)?, "PATH")));
    let mut seen = HashSet::new();
    tools.retain(|tool| seen.insert(tool.path.canonicalize().ok()));
    let is_named = |tool: &Tool| ["STRATA_NVCC", "library_dirs", "ROCM_PATH"].contains(&tool.source.as_str());
    tools.sort_by_cached_key(|tool| (tool.kind, Reverse((is_named(tool), version_numbers(&tool.version)))));
    tools
}

fn cuda(system: &System, notes: &mut Vec<String>) -> Vec<Tool> {
    let mut compilers = named_by(system, &["STRATA_NVCC"], notes);
    compilers.extend(os::find_programs("nvcc").map(|path| (path, "PATH".into())));
    let mut roots = named_by(system, &["CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"], notes);
    roots.extend(places::cuda_roots(system, notes));
    roots.extend(CUDA_PACKAGES.iter().flat_map(|package| python_packages(system, package)));
    compilers
        .extend(roots.into_iter().map(|(root, source)| (files::join(&root, &os::PLATFORM.command("nvcc")), source)));
    let mut tools = Vec::new();
    for (path, source) in compilers {
        let path = files::real_path(&path);
        let Some(root) = path.parent().and_then(Path::parent) else { continue };
        let mut nvrtc = nvrtc(root, &source);
        let nvcc = compiler(Kind::Nvcc, path, &source);
        // The name of a wheel's NVRTC, and of any on Windows, has only the start of its version.
        if let (Some(nvrtc), Some(nvcc)) = (&mut nvrtc, &nvcc)
            && nvcc.version.starts_with(&nvrtc.version)
        {
            nvrtc.version.clone_from(&nvcc.version);
        }
        tools.extend(nvrtc.into_iter().chain(nvcc.filter(|_| source == "STRATA_NVCC" || places::may_run_nvcc())));
    }
    tools
}

/// The NVRTC of a toolkit or a wheel.
pub fn nvrtc(root: &Path, source: &str) -> Option<Tool> {
    places::NVRTC_FOLDERS.iter().find_map(|folder| places::library(Kind::Nvrtc, &files::join(root, folder), source))
}

/// What one ROCm holds.
pub fn rocm(root: &Path, source: &str) -> Vec<Tool> {
    places::rocm(root, &root.join(ROCM_LIBRARIES), source)
}

/// The folders that these variables name.
pub fn named_by(system: &System, variables: &[&str], notes: &mut Vec<String>) -> Vec<Root> {
    let mut roots = Vec::new();
    for (name, value) in variables.iter().filter_map(|name| Some((name, files::variable(name)?))) {
        match system.path(&value) {
            path if path.exists() => roots.push((path, (*name).to_owned())),
            _ => notes.push(format!("{name} is {}, which does not exist, so it is ignored.", value.display())),
        }
    }
    roots
}

/// The entries of a folder whose names start with `start`.
pub fn usual(system: &System, folder: &str, start: &str) -> Vec<Root> {
    let pattern = Path::new(folder).join(format!("{start}*")).display().to_string();
    system.entries(folder, start).into_iter().map(|root| (root, pattern.clone())).collect()
}

/// A folder that a wheel has left among Python's packages.
fn python_packages(system: &System, package: &str) -> Vec<Root> {
    places::site_packages(system).iter().map(|all| (files::join(all, package), "a Python package".into())).collect()
}

fn rocm_roots(system: &System, notes: &mut Vec<String>) -> Vec<Root> {
    let mut roots = named_by(system, &["ROCM_PATH", "HIP_PATH", "ROCM_HOME"], notes);
    roots.extend(named_by(system, &["CONDA_PREFIX"], &mut Vec::new()));
    roots.extend(places::rocm_roots(system));
    roots.extend(python_packages(system, "_rocm_sdk_core"));
    roots
}

/// A wheel's version is in the name of its `.dist-info`; `.info/version` holds one such as `7.2.1-81`.
pub fn rocm_version(root: &Path) -> Option<String> {
    let of_wheel = |entry: &PathBuf| {
        Some(files::file_name(entry).strip_prefix("rocm_sdk_core-")?.strip_suffix(".dist-info")?.to_owned())
    };
    let of_info = || Some(files::read_text(&root.join(".info/version")).ok()?.trim().split('-').next()?.to_owned());
    files::entries(root.parent()?).iter().find_map(of_wheel).or_else(of_info)
}

/// `--version` prints `Cuda compilation tools, release 13.0, V13.0.88` or `clang version 19.1.7`.
pub fn compiler(kind: Kind, path: PathBuf, source: &str) -> Option<Tool> {
    let banner = process::output(Command::new(&path).arg("--version")).ok()?;
    let (_, rest) = banner.split_once(if kind == Kind::Nvcc { ", V" } else { "clang version " })?;
    Some(Tool { kind, path, version: rest.split_whitespace().next()?.to_owned(), source: source.into() })
}

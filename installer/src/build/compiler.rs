//! The ways to compile the kernels: a compiler under CMake or by itself, or a vendor's run-time compiler.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;
use strata_core::Architecture;

use crate::arch::{BuildOptions, build_options};
use crate::detect::toolkits::{Kind, Tool};
use crate::{files, os, process};

/// `kernels/flags.json`, which CMake reads too.
#[derive(Deserialize)]
struct Flags {
    all: String,
    nvidia: String,
    nvcc: String,
    amd: String,
    clang: String,
}

#[derive(Debug, Clone)]
pub struct Compiler {
    pub tool: Tool,
    /// nvcc's host compiler, unless that is the default one.
    host: Option<PathBuf>,
    /// CMake's generator, if CMake drives the build.
    pub generator: Option<&'static str>,
}

impl Display for Compiler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.tool)?;
        self.host.iter().try_for_each(|host| write!(formatter, " with {}", files::file_name(host)))?;
        self.generator.iter().try_for_each(|_| write!(formatter, " under CMake"))
    }
}

fn generator() -> Option<&'static str> {
    process::find("cmake")?;
    os::toolkits::GENERATORS.iter().find_map(|&(tool, generator)| process::find(tool).map(|_| generator))
}

impl Compiler {
    /// Everything that might build for `arch`, in the order to try.
    pub fn candidates(arch: &str, tools: &[Tool]) -> Vec<Self> {
        let is_nvidia = Architecture(arch).capability().is_some();
        let [program, library] = if is_nvidia { [Kind::Nvcc, Kind::Nvrtc] } else { [Kind::Clang, Kind::Hiprtc] };
        let of_kind = |kind| tools.iter().filter(move |tool| tool.kind == kind);
        let generators: Vec<_> = generator().map(Some).into_iter().chain([None]).collect();
        let older = os::toolkits::NVCC_HOSTS.iter().filter(|_| is_nvidia).filter_map(|name| process::find(name));
        let hosts: Vec<_> = [None].into_iter().chain(older.map(Some)).collect();
        let mut all = Vec::new();
        for (tool, host) in of_kind(program).flat_map(|tool| hosts.iter().map(move |host| (tool, host))) {
            all.extend(generators.iter().map(|&generator| Self { tool: tool.clone(), host: host.clone(), generator }));
        }
        all.extend(of_kind(library).map(|tool| Self { tool: tool.clone(), host: None, generator: None }));
        all
    }

    /// The same compiler at a plain path, through a link in `scratch` if need be. nvcc hands its own path to a shell.
    pub fn at_plain_path(&self, scratch: &Path) -> Result<Self> {
        let mut plain = self.clone();
        if let Some(root) = self.tool.path.ancestors().nth(2).filter(|_| !os::is_plain(&self.tool.path)) {
            os::symlink(root, scratch.join("toolkit"))?;
            plain.tool.path = scratch.join("toolkit").join(self.tool.path.strip_prefix(root)?);
        }
        Ok(plain)
    }

    /// Compiles one module by itself.
    pub fn command(&self, arch: &str, options: BuildOptions, source: &Path, output: &Path) -> Result<Command> {
        let mut command = Command::new(&self.tool.path);
        let target = Architecture(arch).compiler_target();
        let Flags { all, nvidia, nvcc, amd, clang } =
            serde_json::from_str(include_str!("../../../kernels/flags.json"))?;
        let flags = match self.tool.kind {
            Kind::Nvcc => {
                command.args(self.host.iter().flat_map(|host| [Path::new("-ccbin"), host]));
                format!("-{} -arch={target} {nvcc} {nvidia} {all}", extension(arch))
            }
            Kind::Clang => format!("--offload-arch={arch} {clang} {amd} {all}"),
            Kind::Nvrtc => format!("-arch={target} -default-device {nvidia} {all}"),
            Kind::Hiprtc | Kind::Rocm => format!("--offload-arch={arch} {amd} {all}"),
        };
        if matches!(self.tool.kind, Kind::Nvrtc | Kind::Hiprtc) {
            command = process::own_step("compile")?;
            // Each opens a sibling by its bare name.
            os::add_library_folder(&mut command, self.tool.path.parent().unwrap_or(source));
            command.args([&self.tool.path, source, output]).arg("--");
        } else {
            command.arg(source).arg("-o").arg(output);
        }
        command.args(flags.split_whitespace());
        command.args(options.map(|(name, on)| format!("-D{name}={}", u8::from(on))));
        Ok(command)
    }

    /// Builds all of `source` into `scratch/<arch>` through CMake.
    pub fn cmake_command(&self, generator: &str, arch: &str, source: &Path, scratch: &Path) -> Result<Command> {
        let mut command = process::own_step("cmake")?;
        command.env("NUM_JOBS", super::kernels::jobs().to_string()).env_remove("CARGO_MAKEFLAGS");
        command.arg(generator).args([source, scratch]).arg(format!("ARCHS={arch}"));
        let compiler = if self.tool.kind == Kind::Nvcc { "NVCC" } else { "CLANG" };
        let paths =
            [("KERNEL_DIR", Some(scratch)), (compiler, Some(&self.tool.path)), ("NVCC_HOST", self.host.as_deref())];
        command.args(paths.iter().filter_map(|(name, path)| Some(format!("{name}={}", (*path)?.display()))));
        command.args(build_options(arch).map(|(name, on)| format!("{name}={}", if on { "ON" } else { "OFF" })));
        Ok(command)
    }
}

/// The ending of an architecture's modules.
pub fn extension(arch: &str) -> &'static str {
    match arch.split('_').next() {
        Some("sm") => "cubin",
        Some("compute") => "ptx",
        _ => "hsaco",
    }
}

/// The body of the `cmake` step. The crate prints to stdout and panics on failure, so it has a process to itself.
pub fn run_cmake(generator: &str, source: &Path, scratch: &Path, definitions: &[String]) {
    let mut tools = cc::Build::new();
    tools.cargo_metadata(false).cargo_warnings(false);
    let mut config = cmake::Config::new(source);
    let triple = os::PLATFORM.triple();
    config.target(triple).host(triple).profile("Release").out_dir(scratch).generator(generator).no_build_target(true);
    config.init_c_cfg(tools.clone()).init_cxx_cfg(tools).configure_arg("--no-warn-unused-cli");
    for (name, value) in definitions.iter().filter_map(|definition| definition.split_once('=')) {
        config.define(name, value);
    }
    config.build();
}

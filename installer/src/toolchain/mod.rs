//! Finds a compiler that works for each architecture, and for AMD a runtime, and fetches what is missing.

mod wheel;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::wheel::Wheel;
use crate::arch::{self, Backend};
use crate::build::compiler::Compiler;
use crate::build::kernels;
use crate::detect::Machine;
use crate::detect::toolkits::{Kind, Tool};
use crate::error::refusal;
use crate::files;
use crate::network::{Network, Remote};
use crate::plan::Tooling;
use crate::progress::Line;

/// Where compilers may come from.
#[derive(Debug, Clone, Default, clap::Args)]
pub struct ToolchainOptions {
    /// Build the kernels with this kind of compiler, even if built ones are at hand
    #[arg(long, global = true, ignore_case = true)]
    compiler: Option<Kind>,
    /// A Python package index to take NVRTC or ROCm from, in place of NVIDIA's or AMD's site
    #[arg(long, global = true, value_name = "URL")]
    wheel_index: Option<String>,
}

/// How one architecture's kernels will be got.
enum Supply {
    /// They lie built in this folder.
    Ready(PathBuf),
    /// The first of these has compiled the probe, and the others follow if it fails later.
    Build(Vec<Compiler>),
    /// By a compiler from the architecture's wheel.
    Fetch,
}

pub struct Toolchains<'a> {
    machine: &'a Machine,
    options: &'a ToolchainOptions,
    supplies: Vec<(String, Supply)>,
    /// The wheels that are needed, each with the command that does the same by hand.
    wheels: Vec<(Wheel, &'a str)>,
    located: Vec<(Wheel, Remote)>,
    pub report: Tooling,
}

impl<'a> Toolchains<'a> {
    pub fn new(machine: &'a Machine, options: &'a ToolchainOptions) -> Self {
        let report = Tooling::default();
        Self { machine, options, supplies: Vec::new(), wheels: Vec::new(), located: Vec::new(), report }
    }

    fn wheel(&self, arch: &str) -> Result<Wheel> {
        let mirror = self.options.wheel_index.as_deref();
        match arch::check(arch)? {
            Backend::Hip => Wheel::rocm(arch, wanted_rocm().as_deref(), mirror),
            _ => Wheel::nvrtc(mirror),
        }
    }

    fn compiler_advice(&self, arch: &str) -> Result<&'a str> {
        let advice = &self.machine.host.advice;
        Ok(if arch::check(arch)? == Backend::Hip { &advice.clang } else { &advice.cuda })
    }

    /// The ROCm that will run kernels of this architecture, unless its wheel has yet to be installed.
    fn runtime(&self, arch: &str) -> Result<Option<Tool>> {
        let is_wanted = |tool: &&Tool| wanted_rocm().is_none_or(|version| tool.version.starts_with(&version));
        let mut tools = self.machine.tools.iter().filter(is_wanted).cloned().chain(self.wheel(arch)?.tools());
        Ok(tools.find(|tool| tool.kind == Kind::Rocm))
    }

    pub fn add_runtime(&mut self, arch: &str) -> Result<()> {
        if let Some(tool) = self.runtime(arch)? {
            self.report.lines.push(Line::new("Runtime", tool.to_string(), tool.source));
        } else {
            let wheel = self.wheel(arch)?;
            let why = wanted_rocm().map_or("no ROCm 6 or 7 was found", |_| "STRATA_ROCM_VERSION asks for it");
            self.report.lines.push(Line::new("Runtime", format!("a private copy of ROCm {}", wheel.version), why));
            self.wheels.push((wheel, &self.machine.host.advice.rocm));
        }
        Ok(())
    }

    /// The folder that holds the HIP runtime, once everything is installed.
    pub fn runtime_folder(&self, arch: &str) -> Result<PathBuf> {
        let library = self.runtime(arch)?.map(|tool| tool.path);
        Ok(library.as_deref().and_then(Path::parent).context("the ROCm wheel holds no libamdhip64")?.to_owned())
    }

    /// Chooses how to get an architecture's kernels. `built` are folders that may hold them already.
    /// For a card that is here, PTX among them will do where no compiler works.
    pub fn add_kernels(&mut self, arch: &str, built: &[PathBuf], is_here: bool) -> Result<()> {
        let built = if self.options.compiler.is_none() { built } else { &[] };
        let (text, reason, supply) = self.choose_supply(arch, built, is_here)?;
        self.report.lines.push(Line::new("Kernels", format!("{arch}: {text}"), reason));
        self.supplies.push((arch.into(), supply));
        Ok(())
    }

    /// Returns the choice in words, its reason, and the choice.
    fn choose_supply(&mut self, arch: &str, built: &[PathBuf], is_here: bool) -> Result<(String, &'a str, Supply)> {
        let ready = |folder: PathBuf, reason| Ok((format!("from {}", folder.display()), reason, Supply::Ready(folder)));
        if let Some(folder) = built.iter().map(|root| root.join(arch)).find(|own| kernels::is_built_in(own, arch)) {
            return ready(folder, "already built from this source");
        }
        let wheel = self.wheel(arch)?;
        let mut compilers = self.candidates(arch, [self.machine.tools.clone(), wheel.tools()].concat());
        self.report.notes.extend(skip_failing(arch, &mut compilers));
        if let Some(first) = compilers.first() {
            return Ok((format!("built by {first}"), "it compiles a probe for this card", Supply::Build(compilers)));
        }
        if let Some(folder) = built.iter().find_map(|root| kernels::usable_in(root, arch)).filter(|_| is_here) {
            return ready(folder, "no compiler here builds for this card, but its driver compiles this PTX");
        }
        let text = format!("built by a private copy of {} {}", wheel.title, wheel.version);
        self.wheels.push((wheel, self.compiler_advice(arch)?));
        Ok((text, "no compiler here builds for this card", Supply::Fetch))
    }

    fn candidates(&self, arch: &str, mut tools: Vec<Tool>) -> Vec<Compiler> {
        tools.retain(|tool| self.options.compiler.is_none_or(|kind| kind == tool.kind));
        Compiler::candidates(arch, &tools)
    }

    /// Looks up the size of each wheel, so that the plan can show it.
    pub fn locate_wheels(&mut self, network: &Network) -> Result<()> {
        for (wheel, advice) in &self.wheels {
            if !wheel.folder.exists() && self.located.iter().all(|(other, _)| other != wheel) {
                let cannot = |why| refusal!("{} is needed and cannot be fetched: {why:#}\nhint: {advice}", wheel.title);
                self.located.push((wheel.clone(), wheel.locate(network).map_err(cannot)?));
            }
        }
        self.report.download_bytes = self.located.iter().map(|(_, remote)| remote.bytes).sum();
        Ok(())
    }

    /// Installs the wheels that [`Self::locate_wheels`] found and builds. Returns each architecture's folder.
    pub fn build(&self, network: &Network) -> Result<Vec<PathBuf>> {
        self.located.iter().try_for_each(|(wheel, remote)| wheel.install(remote, network))?;
        let build = |(arch, supply): &(String, Supply)| match supply {
            Supply::Ready(folder) => Ok(folder.clone()),
            Supply::Build(compilers) => self.build_with(arch, compilers.clone()),
            Supply::Fetch => {
                let mut compilers = self.candidates(arch, self.wheel(arch)?.tools());
                skip_failing(arch, &mut compilers).iter().for_each(|note| eprintln!("warning: {note}"));
                self.build_with(arch, compilers)
            }
        };
        self.supplies.iter().map(build).collect()
    }

    fn build_with(&self, arch: &str, mut compilers: Vec<Compiler>) -> Result<PathBuf> {
        let advice = self.compiler_advice(arch)?;
        let first = compilers.first().cloned();
        let first = first.ok_or_else(|| refusal!("no compiler builds the kernels for {arch}\nhint: {advice}"))?;
        kernels::build(arch, &first).or_else(|error| {
            compilers.retain(|other| other.tool.path != first.tool.path);
            skip_failing(arch, &mut compilers);
            if compilers.is_empty() {
                return Err(error);
            }
            eprintln!("warning: {error:#}\nTrying the next compiler");
            self.build_with(arch, compilers)
        })
    }
}

fn wanted_rocm() -> Option<String> {
    files::text_variable("STRATA_ROCM_VERSION")
}

/// Drops compilers until the first compiles the probe, and says why for each tool that is left out.
fn skip_failing(arch: &str, compilers: &mut Vec<Compiler>) -> Vec<String> {
    let mut failures = Vec::new();
    while let Some(Err(error)) = compilers.first().map(|compiler| kernels::probe(arch, compiler)) {
        failures.push((compilers.remove(0), error));
    }
    failures.dedup_by_key(|(compiler, _)| compiler.tool.path.clone());
    failures.iter().map(|(compiler, error)| format!("{compiler} cannot build for {arch}: {error:#}")).collect()
}

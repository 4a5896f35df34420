//! Finds a compiler that works for each architecture, and for AMD a runtime, and fetches what is missing.

mod objection;
mod wheel;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use strata_core::Stamp;

use self::wheel::Wheel;
use crate::arch::{self, Backend};
use crate::build::compiler::Compiler;
use crate::build::kernels;
use crate::detect::toolkits::{DRIVER, Kind, Tool};
use crate::detect::{Machine, version_numbers};
use crate::error::refusal;
use crate::files;
use crate::network::{Network, Remote};
use crate::os::toolkits::ROCM_LIBRARIES;
use crate::plan::Tooling;
use crate::progress::Line;

/// Where compilers may come from.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Compilers")]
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
    located: Vec<(Wheel, Vec<Remote>)>,
    /// Whether the kernels are for other machines, and so had better load under every driver.
    pub is_for_release: bool,
    /// Whether a private ROCm is to have rocBLAS.
    pub needs_rocblas: bool,
    pub report: Tooling,
}

impl<'a> Toolchains<'a> {
    pub fn new(machine: &'a Machine, options: &'a ToolchainOptions) -> Self {
        Self {
            machine,
            options,
            supplies: Vec::new(),
            wheels: Vec::new(),
            located: Vec::new(),
            is_for_release: false,
            needs_rocblas: false,
            report: Tooling::default(),
        }
    }

    fn wheel(&self, arch: &str) -> Result<Wheel> {
        let mirror = self.options.wheel_index.as_deref();
        match arch::check(arch)? {
            Backend::Hip => Wheel::rocm(self.needs_rocblas.then_some(arch), wanted_rocm().as_deref(), mirror),
            _ => Wheel::nvrtc(self.is_for_release || self.machine.cuda_12_driver().is_some(), mirror),
        }
    }

    /// Fetches the ROCm that serves every card, if the user `agrees` to its size.
    pub fn fetch_rocm(&self, network: &Network, agrees: impl FnOnce(u64) -> Result<bool>) -> Result<()> {
        let wheel = Wheel::rocm(None, wanted_rocm().as_deref(), self.options.wheel_index.as_deref())?;
        if wheel.folder.exists() {
            return Ok(());
        }
        let remotes = wheel.locate(network)?;
        let is_agreed = agrees(remotes.iter().map(|remote| remote.bytes).sum())?;
        if is_agreed { wheel.install(&remotes, network) } else { Ok(()) }
    }

    fn compiler_advice(&self, arch: &str) -> Result<&'a str> {
        let advice = &self.machine.host.advice;
        Ok(if arch::check(arch)? == Backend::Hip { &advice.clang } else { &advice.cuda })
    }

    /// The ROCm that will run kernels of this architecture, unless its wheel has yet to be installed.
    fn runtime(&self, arch: &str) -> Result<Option<Tool>> {
        let wheel = self.wheel(arch)?;
        let own_copies = files::toolchains()?;
        let will_do = |tool: &&Tool| {
            let lacks_rocblas = self.needs_rocblas && (tool.path.starts_with(&own_copies) || tool.source == DRIVER);
            let is_wanted = wanted_rocm().map(|version| tool.version.starts_with(&version));
            !lacks_rocblas && is_wanted.unwrap_or_else(|| objection::to_rocm(arch, &tool.version).is_none())
        };
        let mut tools = self.machine.tools.iter().filter(will_do).cloned().chain(wheel.tools());
        Ok(tools.find(|tool| tool.kind == Kind::Rocm))
    }

    pub fn add_runtime(&mut self, arch: &str) -> Result<()> {
        let found = Vec::from_iter(self.machine.tools.iter().filter(|tool| tool.kind == Kind::Rocm));
        let runtime = self.runtime(arch)?;
        let skipped = found.iter().take_while(|tool| runtime.as_ref().is_none_or(|own| own.path != tool.path));
        let note = |tool: &&Tool| Some(format!("{tool} is passed over: {}.", objection::to_rocm(arch, &tool.version)?));
        self.report.notes.extend(skipped.filter_map(note));
        if let Some(tool) = runtime {
            self.report.lines.push(Line::new("Runtime", tool.to_string(), tool.source));
            return Ok(());
        }
        let wheel = self.wheel(arch)?;
        let lack = if found.is_empty() { "no ROCm was found" } else { "no ROCm here suits this card" };
        let why = wanted_rocm().map_or(lack, |_| "STRATA_ROCM_VERSION asks for it");
        let rocblas = if self.needs_rocblas { ", with rocBLAS" } else { "" };
        self.report.lines.push(Line::new("Runtime", format!("a private copy of ROCm {}{rocblas}", wheel.version), why));
        self.wheels.push((wheel, &self.machine.host.advice.rocm));
        Ok(())
    }

    /// The folders that hold the HIP runtime and rocBLAS, once everything is installed.
    pub fn runtime_folders(&self, arch: &str) -> Result<Vec<PathBuf>> {
        let library = self.runtime(arch)?.map(|tool| tool.path);
        let folder = library.as_deref().and_then(Path::parent).context("the ROCm wheel holds no HIP runtime")?;
        // Wheels keep rocBLAS in a package beside the runtime's.
        let packages =
            folder.parent().filter(|root| root.ends_with("_rocm_sdk_core")).and_then(Path::parent).map(files::entries);
        let beside =
            packages.into_iter().flatten().filter(|it| files::file_name(it).starts_with("_rocm_sdk_libraries"));
        Ok([folder.to_owned()].into_iter().chain(beside.map(|package| package.join(ROCM_LIBRARIES))).collect())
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
        let machine = self.machine;
        let will_do = |folder: &PathBuf| {
            let arch = files::file_name(folder);
            let is_sound = |stamp: Stamp| objection::to_compiler(&arch, stamp.compiler_version(), machine).is_none();
            kernels::is_built_in(folder, &arch) && Stamp::read(folder, &arch).is_ok_and(is_sound)
        };
        if let Some(folder) = built.iter().map(|root| root.join(arch)).find(will_do) {
            return ready(folder, "already built from this source");
        }
        let wheel = self.wheel(arch)?;
        let tools = self.without_bad_compilers(arch);
        let mut compilers = self.candidates(arch, [tools, wheel.tools()].concat());
        self.report.notes.extend(skip_failing(arch, &mut compilers));
        if let Some(first) = compilers.first() {
            return Ok((format!("built by {first}"), "it compiles a probe for this card", Supply::Build(compilers)));
        }
        if let Some(folder) =
            built.iter().filter_map(|root| kernels::usable_in(root, arch)).find(|it| is_here && will_do(it))
        {
            return ready(folder, "no compiler here builds for this card, but its driver compiles this PTX");
        }
        let text = format!("built by a private copy of {} {}", wheel.title, wheel.version);
        self.wheels.push((wheel, self.compiler_advice(arch)?));
        Ok((text, "no compiler here builds for this card", Supply::Fetch))
    }

    fn candidates(&self, arch: &str, mut tools: Vec<Tool>) -> Vec<Compiler> {
        tools.retain(|tool| self.options.compiler.is_none_or(|kind| kind == tool.kind));
        let mut compilers = Compiler::candidates(arch, &tools);
        let is_cuda_12 =
            |tool: &Tool| tool.source == "STRATA_NVCC" || version_numbers(&tool.version).first() == Some(&12);
        compilers.sort_by_key(|compiler| self.is_for_release && !is_cuda_12(&compiler.tool));
        compilers
    }

    /// The machine's tools, with a note for each that is left out. One that the user has named stays.
    fn without_bad_compilers(&mut self, arch: &str) -> Vec<Tool> {
        let mut tools = self.machine.tools.clone();
        tools.retain(|tool| {
            let is_cuda = matches!(tool.kind, Kind::Nvcc | Kind::Nvrtc);
            let Some(why) = objection::to_compiler(arch, &tool.version, self.machine).filter(|_| is_cuda) else {
                return true;
            };
            let is_named = tool.source == "STRATA_NVCC";
            let verdict = if is_named { "is used as STRATA_NVCC asks, but" } else { "is passed over:" };
            self.report.notes.push(format!("{tool} {verdict} {why}."));
            is_named
        });
        tools
    }

    /// Looks up the size of each wheel, so that the plan can show it.
    pub fn locate_wheels(&mut self, network: &Network) -> Result<()> {
        for (wheel, advice) in &self.wheels {
            if !wheel.folder.exists() && self.located.iter().all(|(other, _)| other != wheel) {
                let cannot = |why| refusal!("{} is needed and cannot be fetched: {why:#}\nhint: {advice}", wheel.title);
                self.located.push((wheel.clone(), wheel.locate(network).map_err(cannot)?));
            }
        }
        if !self.located.is_empty() || self.supplies.iter().any(|(_, supply)| !matches!(supply, Supply::Ready(_))) {
            files::require_writable(&files::cache()?)?;
        }
        self.report.download_bytes = self.located.iter().flat_map(|(_, all)| all).map(|remote| remote.bytes).sum();
        Ok(())
    }

    /// Installs the wheels that [`Self::locate_wheels`] found and builds. Returns each architecture's folder.
    pub fn build(&self, network: &Network) -> Result<Vec<PathBuf>> {
        self.located.iter().try_for_each(|(wheel, remotes)| wheel.install(remotes, network))?;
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

//! Builds one architecture's modules and their stamp.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::thread;

use anyhow::{Result, anyhow};
use fs_err as fs;
use rayon::ThreadPoolBuilder;
use rayon::iter::{ParallelBridge, ParallelIterator};
use strata_core::{Architecture, Stamp};

use super::ARCHIVE;
use super::compiler::{Compiler, extension};
use crate::arch::{BuildOptions, build_options};
use crate::progress::{Audience, Progress};
use crate::{files, process};

const PROBE: &str = include_str!("../../data/probe.cu");

/// Each file's name and text.
type Sources = BTreeMap<String, String>;

/// The folder `kernels`, less the simulator and the tests, as it was when the engine in this program was built.
static SOURCES: LazyLock<Sources> = LazyLock::new(|| {
    let read = |entry: tar::Entry<_>| {
        let name = entry.path().ok()?.to_str()?.strip_prefix("kernels/")?.to_owned();
        (!name.starts_with("sim/") && !name.starts_with("tests/")).then_some((name, io::read_to_string(entry).ok()?))
    };
    tar::Archive::new(ARCHIVE).entries().expect("build.rs wrote the archive").flatten().filter_map(read).collect()
});

pub fn jobs() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// Whether `folder` holds whole modules of this source for `arch`.
pub fn is_built_in(folder: &Path, arch: &str) -> bool {
    Stamp::read(folder, arch).is_ok_and(|stamp| {
        let size = |name: &String| folder.join(name).metadata().ok().map(|file| file.len());
        stamp.options == stamped_options(arch) && stamp.modules.iter().all(|(name, &bytes)| size(name) == Some(bytes))
    })
}

/// The folder of `root` that the engine would load for a card of `arch`, if it is whole and of this source.
pub fn usable_in(root: &Path, arch: &str) -> Option<PathBuf> {
    let arch = Stamp::choose_arch(root, arch)?;
    Some(root.join(&arch)).filter(|folder| is_built_in(folder, &arch))
}

fn cache_folder(arch: &str, compiler: &Compiler) -> Result<PathBuf> {
    let recipe = format!("{arch} {:?} {compiler}", build_options(arch));
    Ok(files::cache()?.join("kernels").join(files::cache_key(SOURCES.keys().chain(SOURCES.values()).chain([&recipe]))))
}

/// Builds a small kernel in just the way that the real ones would be built, and leaves nothing behind.
pub fn probe(arch: &str, compiler: &Compiler) -> Result<()> {
    if cache_folder(arch, compiler)?.exists() {
        return Ok(());
    }
    let mut sources = SOURCES.clone();
    sources.retain(|name, _| !name.ends_with(".cu"));
    sources.insert("probe.cu".into(), PROBE.into());
    let scratch = files::plain_scratch()?;
    compile(&sources, arch, compiler, scratch.path(), &scratch.path().join("log"), &|| ()).map_err(|error| {
        // The first of the relevant lines is enough to say why a compiler is passed over.
        let text = format!("{error:#}").replace(&*scratch.path().join("").to_string_lossy(), "");
        anyhow!("{}", text.trim().lines().next().unwrap_or_default().trim_start_matches([' ', '|']))
    })
}

/// Returns the folder of the modules, which is named `arch`.
pub fn build(arch: &str, compiler: &Compiler) -> Result<PathBuf> {
    let cached = cache_folder(arch, compiler)?;
    if cached.exists() && !is_built_in(&cached.join(arch), arch) {
        files::remove(&cached)?;
    }
    files::make_once(&cached, |folder| {
        let scratch = files::plain_scratch()?;
        let log = cached.with_added_extension("log");
        let progress = Mutex::new(Progress::new(Audience::Person, "Compiling", format!("kernels for {arch}")));
        let total = modules(&SOURCES, arch).len();
        let done = AtomicUsize::new(0);
        let advance = || progress.lock().expect("no reporter panics").count(done.fetch_add(1, Relaxed), total);
        advance();
        compile(&SOURCES, arch, compiler, scratch.path(), &log, &advance).map_err(|error| {
            anyhow!("{compiler} failed to build for {arch}:{error:#}\nThe whole log is {}", log.display())
        })?;
        for module in files::entries(&scratch.path().join(arch)) {
            files::put(&folder.join(arch).join(files::file_name(&module)), &fs::read(&module)?)?;
        }
        Ok(())
    })?;
    Ok(cached.join(arch))
}

/// Each module's name, source and options: every source once without WMMA, and again with it if it multiplies tiles.
fn modules<'a>(sources: &'a Sources, arch: &str) -> Vec<(String, &'a str, BuildOptions)> {
    let without_wmma = build_options(arch).map(|(name, on)| (name, on && name != "WMMA"));
    let mut modules = Vec::new();
    for (source, text) in sources {
        let Some(stem) = source.strip_suffix(".cu").filter(|stem| !stem.contains('/')) else { continue };
        modules.push((format!("{stem}.{}", extension(arch)), &**source, without_wmma));
        let mut includes = text.lines().filter(|line| line.starts_with("#include "));
        if Architecture(arch).has_wmma() && includes.any(|line| line.contains("/tiles.h") || line.contains("/gemm.h")) {
            modules.push((format!("{stem}.wmma.{}", extension(arch)), source, build_options(arch)));
        }
    }
    modules
}

/// Builds into `scratch/<arch>`, from a copy of the source, since the user's own paths may hold any character.
/// It calls `advance` once for each module.
fn compile(
    sources: &Sources,
    arch: &str,
    compiler: &Compiler,
    scratch: &Path,
    log: &Path,
    advance: &(dyn Fn() + Sync),
) -> Result<()> {
    let copy = scratch.join("source");
    for (name, text) in sources {
        files::create_parent(&copy.join(name))?;
        fs::write(copy.join(name), text)?;
    }
    let compiler = compiler.at_plain_path(scratch)?;
    let log = fs::File::create(log)?;
    let run = |mut command: Command, watch: &dyn Fn(&str)| {
        command.current_dir(scratch).env("TMPDIR", scratch);
        process::run_logged(command, &log, watch)
    };
    if let Some(generator) = compiler.generator {
        let watch = |line: &str| _ = line.contains("] Compiling ").then(advance);
        return run(compiler.cmake_command(generator, arch, &copy, scratch)?, &watch);
    }

    let output = scratch.join(arch);
    fs::create_dir(&output)?;
    let build = |(name, source, options): (String, &str, BuildOptions)| {
        let module = output.join(&name);
        run(compiler.command(arch, options, &copy.join(source), &module)?, &|_| ())?;
        advance();
        Ok((name, fs::metadata(module)?.len()))
    };
    let build_all = || modules(sources, arch).into_iter().par_bridge().map(build).collect::<Result<_>>();
    // A scoped pool leaves no thread behind, and setup may yet change the environment.
    let sizes = ThreadPoolBuilder::new().build_scoped(|thread| thread.run(), |pool| pool.install(build_all))??;
    let name = format!("{} {}", compiler.tool.kind, compiler.tool.version);
    let stamp = Stamp::new(arch, name, stamped_options(arch), sizes);
    Ok(fs::write(output.join(Stamp::FILE), serde_json::to_string_pretty(&stamp)?)?)
}

fn stamped_options(arch: &str) -> BTreeMap<String, bool> {
    build_options(arch).map(|(name, on)| (name.to_owned(), on)).into()
}

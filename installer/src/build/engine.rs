//! The commands and the C library: taken from beside this program, or built by cargo.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use fs_err as fs;

use super::library::{self, lay_out_library};
use super::{Workspace, package, workspace};
use crate::error::{refusal, require};
use crate::os::PLATFORM;
use crate::platform::Platform;
use crate::progress::Line;
use crate::tree::Tree;
use crate::{files, process};

/// The licences, and in a release archive its own README.
pub const DOCUMENTS: &str = "share/doc/strata";

/// The files of the `strata` command and the library, relative to the prefix.
fn engine_files() -> impl Iterator<Item = String> {
    library::files(PLATFORM).chain([PLATFORM.command("strata")])
}

/// The unpacked release archive or the prefix whose `bin` holds this program, if it is whole.
pub fn prebuilt() -> Option<PathBuf> {
    let root = std::env::current_exe().ok()?.parent()?.parent()?.to_owned();
    let is_whole = engine_files().all(|file| root.join(file).exists());
    is_whole.then_some(root)
}

/// Where the engine will come from, or why it cannot.
pub fn describe() -> Result<Line> {
    if let Some(root) = prebuilt() {
        return Ok(Line::new("Engine", format!("from {}", root.display()), "it lies built beside this program"));
    }
    cargo()?;
    library::require_tools(PLATFORM)?;
    files::require_writable(&files::cache()?)?;
    Ok(Line::new("Engine", "built by cargo, which takes some minutes", "no built library lies beside this program"))
}

/// Refuses a folder that [`tree_of`] could not use.
pub fn require_built(binaries: &Path) -> Result<()> {
    let platform = Platform::of_binaries(binaries);
    let built = [platform.raw_archive(), &platform.program("strata")].map(|name| binaries.join(name));
    for file in built.into_iter().chain([setup_for(platform, binaries)?]) {
        require!(file.is_file(), "{} is missing\nhint: run `cargo build --release --workspace`", file.display());
    }
    library::require_tools(platform)
}

/// This program, or for the other system the one among its `binaries`.
fn setup_for(platform: Platform, binaries: &Path) -> Result<PathBuf> {
    Ok(if platform == PLATFORM { std::env::current_exe()? } else { binaries.join(platform.program("strata-setup")) })
}

pub fn cargo() -> Result<Command> {
    let in_home =
        || Some(std::env::home_dir()?.join(".cargo").join(PLATFORM.command("cargo"))).filter(|path| path.exists());
    let found = files::variable("CARGO").map(PathBuf::from).or_else(|| process::find("cargo")).or_else(in_home);
    let hint = "install Rust, or run the strata-setup in an unpacked release archive";
    let mut command = Command::new(found.ok_or_else(|| refusal!("cargo was not found\nhint: {hint}"))?);
    // `cargo run` sets these for us. Build scripts watch them, and would take them for a change.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    Ok(command)
}

/// Every file of an install but the kernels and the run config.
pub fn tree(offline: bool) -> Result<Tree> {
    let Some(root) = prebuilt() else {
        let mut tree = tree_of(&compile(offline)?)?;
        // Only cargo can list them, and `package` may be run from the install where there is none.
        match cached_licences(offline) {
            Ok(folder) => tree.add_folder(DOCUMENTS, &folder),
            Err(error) => eprintln!("warning: the install will lack the licences of its crates: {error:#}"),
        }
        return Ok(tree);
    };
    let mut tree = Tree::default();
    for file in engine_files() {
        tree.insert(file.clone(), files::join(&root, &file));
    }
    tree.insert(PLATFORM.command("strata-setup"), std::env::current_exe()?);
    tree.add_folder(DOCUMENTS, &files::join(&root, DOCUMENTS));
    Ok(tree)
}

fn cached_licences(offline: bool) -> Result<PathBuf> {
    let folder =
        files::cache()?.join("licences").join(files::cache_key([fs::read(workspace()?.root.join("Cargo.lock"))?]));
    let name = files::file_name(package::LICENCES.as_ref());
    files::make_once(&folder, |folder| Ok(fs::write(folder.join(name), package::licences(PLATFORM, offline)?)?))?;
    Ok(folder)
}

/// The same from `binaries`, the folder where cargo has left `strata` and the raw archive.
pub fn tree_of(binaries: &Path) -> Result<Tree> {
    let platform = Platform::of_binaries(binaries);
    let raw_archive = binaries.join(platform.raw_archive());
    let include = workspace()?.root.join("include");
    let version = |file: &Path| anyhow::Ok(format!("{file:?} {:?}", fs::metadata(file)?.modified()?).into_bytes());
    let mut inputs = vec![version(&raw_archive)?, version(&std::env::current_exe()?)?];
    for header in files::walk(&include) {
        inputs.push(fs::read(include.join(header))?);
    }
    let linked = files::cache()?.join("library").join(files::cache_key(inputs));
    files::make_once(&linked, |folder| lay_out_library(&raw_archive, &include, folder))?;

    let mut tree = Tree::default();
    tree.add_folder("", &linked);
    tree.insert(platform.command("strata"), binaries.join(platform.program("strata")));
    tree.insert(platform.command("strata-setup"), setup_for(platform, binaries)?);
    Ok(tree)
}

/// Runs cargo, which shows its own progress, and returns the folder of its output.
fn compile(offline: bool) -> Result<PathBuf> {
    let Workspace { root, target, is_own } = workspace()?;
    let mut command = cargo()?;
    command.current_dir(root).args(["build", "--release", "--locked", "-p", "strata-capi", "-p", "strata-cli"]);
    // Selecting this package too keeps the features that its own build chose, so that cargo can reuse that build.
    command.args(is_own.then_some(concat!("--package=", env!("CARGO_PKG_NAME")))).args(["--lib", "--bin", "strata"]);
    command.args(offline.then_some("--offline")).arg("--target-dir").arg(std::path::absolute(target)?);
    eprintln!("Building the engine");
    let output = command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output();
    let output = output.context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo could not build the engine; its messages are above");
    // A cargo config that names a target moves the output.
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let command = messages.map_while(Result::ok).find_map(|message| message["executable"].as_str().map(PathBuf::from));
    Ok(command.as_deref().and_then(Path::parent).context("cargo built no command")?.to_owned())
}

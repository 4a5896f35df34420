//! The release archive: an install without a run config, which needs no Rust and no compiler.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use fs_err as fs;
use serde::Deserialize;
use serde_json::from_str;
use strata_core::files::check_output;
use strata_core::{Architecture, Stamp};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::engine::{DOCUMENTS, cargo};
use crate::detect::version_numbers;
use crate::platform::Platform;
use crate::tree::{self, Tree};
use crate::{files, process};

pub const LICENCES: &str = "share/doc/strata/LICENSES.txt";

/// Writes a tree into a file, below a folder of this name.
type Archiver = fn(&Tree, &str, fs::File) -> Result<()>;

/// The one for an output's name, unless that is a folder's.
fn archiver(output: &Path) -> Option<Archiver> {
    let known: [(_, Archiver); 3] = [(".tar.gz", write_tar), (".tgz", write_tar), (".zip", write_zip)];
    known.into_iter().find(|(ending, _)| files::file_name(output).ends_with(ending)).map(|(_, archiver)| archiver)
}

fn write_tar(tree: &Tree, title: &str, file: fs::File) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.follow_symlinks(false);
    tree.iter().try_for_each(|(name, from)| archive.append_path_with_name(from, Path::new(title).join(name)))?;
    Ok(archive.into_inner()?.finish().map(drop)?)
}

fn write_zip(tree: &Tree, title: &str, file: fs::File) -> Result<()> {
    let mut archive = ZipWriter::new(BufWriter::new(file));
    for (name, from) in tree.iter() {
        let options = SimpleFileOptions::default().unix_permissions(tree::mode(name));
        if let Ok(target) = fs::read_link(from) {
            archive.add_symlink(format!("{title}/{name}"), files::slashed(&target), options)?;
        } else {
            archive.start_file(format!("{title}/{name}"), options)?;
            io::copy(&mut fs::File::open(from)?, &mut archive)?;
        }
    }
    Ok(archive.finish()?.flush()?)
}

pub fn require_writable(output: &Path) -> Result<()> {
    if archiver(output).is_some() { files::require_writable_beside(output) } else { files::require_writable(output) }
}

/// Writes `tree` and its documents to an archive, or else into a folder. `kernels` are the folders that it holds.
pub fn write(
    mut tree: Tree,
    platform: Platform,
    kernels: &[PathBuf],
    licences: Option<String>,
    output: &Path,
) -> Result<()> {
    let scratch = files::plain_scratch()?;
    let (about, system) = match platform {
        Platform::Linux => {
            (include_str!("../../templates/linux/README.txt"), format!("glibc {}", needed_glibc(&tree)?))
        }
        Platform::Windows => (include_str!("../../templates/windows/README.txt"), "Windows 10".into()),
    };
    let driver = needed_driver(kernels);
    let title = platform.release();
    let archs = Vec::from_iter(kernels.iter().map(|folder| files::file_name(folder))).join(", ");
    let archs = if archs.is_empty() { "none; strata-setup builds them" } else { &archs };
    let about = about.replace("@NAME@", &title).replace("@KERNELS@", archs);
    fs::write(scratch.path().join("README.txt"), about.replace("@SYSTEM@", &system).replace("@DRIVER@", driver))?;
    if let Some(licences) = licences {
        fs::write(scratch.path().join(files::file_name(LICENCES.as_ref())), licences)?;
    }
    tree.add_folder(DOCUMENTS, scratch.path());

    if let Some(archiver) = archiver(output) {
        check_output(output, &Vec::from_iter(tree.values().cloned()))?;
        files::publish_file(output, |path| archiver(&tree, &title, fs::File::create(path)?))?;
    } else {
        let _lock = files::lock(output)?;
        tree.copy_to(output)?;
    }
    eprintln!("It needs {system} or later, and on NVIDIA driver {driver} or later");
    Ok(())
}

/// The first of NVIDIA's drivers that loads all these kernels.
fn needed_driver(kernels: &[PathBuf]) -> &'static str {
    let stamps = kernels.iter().filter_map(|folder| Stamp::read(folder, &files::file_name(folder)).ok());
    let mut of_nvidia = stamps.filter(|stamp| Architecture(&stamp.arch).capability().is_some());
    if of_nvidia.any(|stamp| version_numbers(stamp.compiler_version()).first() > Some(&12)) { "580" } else { "525" }
}

/// The newest of glibc's symbol versions that the commands and the library name.
fn needed_glibc(tree: &Tree) -> Result<String> {
    let mut newest = Vec::new();
    for (_, path) in tree.iter().filter(|(name, _)| name.starts_with("bin/") || name.contains(".so.")) {
        let bytes = fs::read(path)?;
        let names = bytes.split(|&byte| byte == 0).filter_map(|name| name.strip_prefix(b"GLIBC_"));
        newest = names.map(|version| version_numbers(&String::from_utf8_lossy(version))).fold(newest, Ord::max);
    }
    Ok(newest.iter().map(u64::to_string).collect::<Vec<_>>().join("."))
}

/// What `cargo metadata` says.
#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    license: Option<String>,
    /// `None` for Strata's own.
    source: Option<String>,
    manifest_path: PathBuf,
}

/// The licence texts of Strata, of every crate that is linked into it and of its page's libraries, each text once.
pub fn licences(platform: Platform, offline: bool) -> Result<String> {
    cargo().context("the licences of the crates must be listed")?;
    let root = super::workspace()?.root;
    let ask_cargo = |words: String| {
        let words = words.split(' ').chain(["--locked"]).chain(offline.then_some("--offline"));
        process::output(cargo()?.current_dir(&root).args(words))
    };
    let triple = platform.triple();
    let shipped = "-p strata-capi -p strata-cli -p strata-setup";
    let linked = ask_cargo(format!("tree {shipped} --edges=normal --prefix=none --color=never --target={triple}"))?;
    let metadata = ask_cargo(format!("metadata --format-version=1 --filter-platform={triple}"))?;
    let is_licence = |path: &PathBuf| {
        ["LICEN", "COPYING", "NOTICE"].iter().any(|start| files::file_name(path).to_uppercase().starts_with(start))
    };

    let mut users = BTreeMap::<String, Vec<String>>::new();
    for Package { name, version, license, source, manifest_path } in from_str::<Metadata>(&metadata)?.packages {
        if !linked.lines().any(|line| line.split(' ').take(2).eq([&name, &format!("v{version}")])) {
            continue;
        }
        let folder = source.and(manifest_path.parent()).unwrap_or(&root);
        let paths = files::entries(folder).into_iter().filter(is_licence);
        let mut texts = Vec::from_iter(paths.filter_map(|path| files::read_text(&path).ok()));
        if texts.is_empty() {
            texts.push("Published under the licence named above, with no text of its own.".into());
        }
        let user = format!("{name} {version} ({})", license.unwrap_or_default());
        texts.into_iter().for_each(|text| users.entry(text).or_default().push(user.clone()));
    }
    let texts = users.iter().map(|(text, crates)| format!("==== {}\n\n{}\n\n", crates.join("\n==== "), text.trim()));
    Ok(texts.chain([files::read_text(&root.join("strata-cli/page/vendor/LICENSES.txt"))?]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zip_for_windows_holds_its_files_and_a_readme_in_one_folder() {
        let folder = tempfile::tempdir().unwrap();
        let [built, output] =
            ["built".into(), Platform::Windows.release_archive()].map(|name| folder.path().join(name));
        files::put(&built.join("bin/strata.exe"), b"a program").unwrap();
        let mut tree = Tree::default();
        tree.add_folder("", &built);
        write(tree, Platform::Windows, &[], None, &output).unwrap();

        let mut archive = zip::ZipArchive::new(fs::File::open(output).unwrap()).unwrap();
        assert_eq!(archive.len(), 2);
        let title = concat!("strata-", env!("CARGO_PKG_VERSION"), "-windows-x86_64");
        let mut read = |name| io::read_to_string(archive.by_name(&format!("{title}/{name}")).unwrap()).unwrap();
        assert_eq!(read("bin/strata.exe"), "a program");
        assert!(read("share/doc/strata/README.txt").contains("Needs     Windows 10 or later"));
    }
}

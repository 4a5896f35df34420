//! The release archive: an install without a run config, which needs no Rust and no compiler.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use fs_err as fs;
use serde::Deserialize;
use serde_json::from_str;
use strata_core::files::check_output;

use super::engine::{DOCUMENTS, cargo};
use crate::detect::version_numbers;
use crate::tree::Tree;
use crate::{TARGET, files, process};

pub const ARCHIVE: &str = concat!("strata-", env!("CARGO_PKG_VERSION"), "-linux-x86_64.tar.gz");

/// Writes `tree` and its documents to a `.tar.gz` file, or else into a folder.
pub fn write(mut tree: Tree, archs: &[String], offline: bool, output: &Path) -> Result<()> {
    let scratch = files::plain_scratch()?;
    let glibc = needed_glibc(&tree)?;
    let title = ARCHIVE.trim_end_matches(".tar.gz");
    let kernels = if archs.is_empty() { "none; strata-setup builds them".into() } else { archs.join(", ") };
    let about = include_str!("../../templates/README.txt").replace("@NAME@", title).replace("@KERNELS@", &kernels);
    fs::write(scratch.path().join("README.txt"), about.replace("@GLIBC@", &glibc))?;
    if !tree.contains_key(&format!("{DOCUMENTS}/LICENSES.txt")) {
        fs::write(scratch.path().join("LICENSES.txt"), licences(offline)?)?;
    }
    tree.add_folder(DOCUMENTS, scratch.path());

    if [".tar.gz", ".tgz"].iter().any(|ending| files::file_name(output).ends_with(ending)) {
        check_output(output, &Vec::from_iter(tree.values().cloned()))?;
        files::publish_file(output, |path| {
            let mut archive = tar::Builder::new(GzEncoder::new(fs::File::create(path)?, Compression::default()));
            archive.mode(tar::HeaderMode::Deterministic);
            archive.follow_symlinks(false);
            tree.iter()
                .try_for_each(|(name, from)| archive.append_path_with_name(from, Path::new(title).join(name)))?;
            Ok(archive.into_inner()?.finish().map(drop)?)
        })?;
    } else {
        let _lock = files::lock(output)?;
        tree.copy_to(output)?;
    }
    eprintln!("It needs glibc {glibc} or later");
    Ok(())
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
fn licences(offline: bool) -> Result<String> {
    let root = super::workspace()?.root;
    let ask_cargo = |words: String| {
        let words = words.split(' ').chain(["--locked"]).chain(offline.then_some("--offline"));
        process::output(cargo()?.current_dir(&root).args(words))
    };
    let shipped = "-p strata-capi -p strata-cli -p strata-setup";
    let linked = ask_cargo(format!("tree {shipped} --edges=normal --prefix=none --color=never --target={TARGET}"))?;
    let metadata = ask_cargo(format!("metadata --format-version=1 --filter-platform={TARGET}"))?;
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

//! The commands that build for other machines: `kernels` and `package`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::Architecture;

use super::Request;
use crate::build::{engine, kernels, package};
use crate::detect::{Machine, System, Variables};
use crate::error::require;
use crate::network::Network;
use crate::platform::Platform;
use crate::toolchain::Toolchains;
use crate::tree::{KERNELS, Tree};
use crate::{files, os};

/// The kernels that lie beside this program.
fn own_kernels() -> Option<PathBuf> {
    engine::prebuilt().map(|root| files::join(&root, KERNELS))
}

/// Finds a way to each architecture's kernels, and builds none yet.
fn plan<'a>(
    request: &'a Request,
    machine: &'a Machine,
    is_for_release: bool,
    network: &Network,
) -> Result<Toolchains<'a>> {
    let mut toolchains = Toolchains::new(machine, &request.toolchain);
    toolchains.is_for_release = is_for_release;
    let built = Vec::from_iter(own_kernels());
    request.archs.iter().try_for_each(|arch| toolchains.add_kernels(arch, &built, false))?;
    toolchains.report.notes.iter().for_each(|note| eprintln!("note: {note}"));
    toolchains.report.lines.iter().for_each(|line| eprintln!("{}", line.text));
    toolchains.locate_wheels(network)?;
    Ok(toolchains)
}

/// Returns the folder of each architecture.
pub fn kernels(request: &Request, out: &Path, system: &System, network: &Network) -> Result<Vec<PathBuf>> {
    require!(!request.archs.is_empty(), "--arch is missing\nhint: name an architecture such as sm_89 or gfx1201");
    files::require_writable(out)?;
    let machine = Machine::detect(system, &[], &Variables::default());
    let folders = plan(request, &machine, false, network)?.build(network)?;
    let _lock = files::lock(out)?;
    let copy = |folder: PathBuf| {
        let mut tree = Tree::default();
        let destination = out.join(files::file_name(&folder));
        tree.add_folder("", &folder);
        tree.copy_to(&destination).map(|_| destination)
    };
    folders.into_iter().map(copy).collect()
}

/// With no `--arch`, an installed setup packs the kernels that it has. Returns the path of what it has written.
pub fn package(
    mut request: Request,
    out: Option<PathBuf>,
    built: Option<&Path>,
    system: &System,
    network: &Network,
) -> Result<PathBuf> {
    let platform = built.map_or(os::PLATFORM, Platform::of_binaries);
    let out = out.map_or_else(|| files::typed_path(platform.release_archive().as_ref()), Ok)?;
    package::require_writable(&out)?;
    match built {
        Some(folder) => engine::require_built(folder)?,
        None => drop(engine::describe()?),
    }
    let has_licences = built.is_none() && engine::prebuilt().is_some_and(|root| root.join(package::LICENCES).exists());
    let licences = (!has_licences).then(|| package::licences(platform, network.is_offline())).transpose()?;

    // A card newer than all of these compiles the PTX itself.
    let newest = request.archs.iter().filter_map(|arch| Architecture(arch).capability()).max();
    let ptx = newest.map(|capability| format!("compute_{capability}"));
    request.archs.extend(ptx.filter(|ptx| !request.archs.contains(ptx)));
    let machine = Machine::detect(system, &[], &Variables::default());
    let mut folders = plan(&request, &machine, true, network)?.build(network)?;
    if request.archs.is_empty() {
        folders.extend(own_kernels().iter().flat_map(|root| files::entries(root)));
        folders.retain(|folder| kernels::is_built_in(folder, &files::file_name(folder)));
    }

    let mut tree = built.map_or_else(|| engine::tree(network.is_offline()), engine::tree_of)?;
    tree.add_kernels(&folders);
    package::write(tree, platform, &folders, licences, &out).map(|()| out)
}

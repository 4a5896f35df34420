//! The built kernels for one GPU: finding them, checking their stamp, and looking functions up.

use std::ffi::CString;
use std::path::Path;

use super::calls::Runtime;
use super::device::Owned;
use super::{Device, Gpu, Handle, Kind, Stamp};
use crate::Result;
use crate::config::{Architecture, Settings};
use crate::error::{ensure, error};
use crate::os::installed_prefix;

/// A kernel, valid for as long as the [`Kernels`] that it came from.
#[derive(Debug, Clone, Copy)]
pub struct Function(pub(super) Handle);

/// Every module that was built for a GPU's architecture.
pub struct Kernels {
    stamp: Stamp,
    modules: Vec<Owned>,
}

impl Kernels {
    pub fn load(gpu: &Gpu, settings: &Settings) -> Result<Self> {
        let root = settings.kernel_dir.clone().or_else(|| Some(installed_prefix()?.join("lib/strata/kernels")));
        let root = root.ok_or_else(|| error!(Config, "cannot tell where Strata is installed; set kernel_dir"))?;
        let arch = Stamp::choose_arch(&root, &gpu.device().arch);
        let folder = root.join(arch.as_ref().unwrap_or(&gpu.device().arch));
        let with_remedy =
            |error| error!(Config, "{}: {error}; run strata-setup to build the kernels", folder.display());
        let stamp = read_stamp(&folder, arch.as_deref(), gpu.device()).map_err(with_remedy)?;
        if let Runtime::Cuda(cuda) = &gpu.driver().runtime {
            cuda.check_compiler(stamp.compiler_version()).map_err(with_remedy)?;
        }
        let load = |(name, &bytes): (&String, &u64)| {
            let image = read_module(&folder, name, bytes).map_err(with_remedy)?;
            let module = gpu.driver().load_module(&image).map_err(|error| error.about(folder.join(name).display()))?;
            Ok(gpu.own(Kind::Module, module))
        };
        let wanted = stamp.modules.iter().filter(|(name, _)| is_wanted(&stamp, name, settings.hip_wmma != Some(false)));
        Ok(Self { modules: wanted.map(load).collect::<Result<_>>()?, stamp })
    }

    /// Whether a build option, such as `WMMA`, was on.
    pub fn has_option(&self, name: &str) -> bool {
        self.stamp.options.get(name) == Some(&true)
    }

    /// Whether they were built with the instructions that let a kernel wait for the one ahead of it: from sm_90 on.
    pub fn can_start_early(&self) -> bool {
        Architecture(&self.stamp.arch).capability() >= Some(90)
    }

    /// The name and version of what built them.
    pub fn compiler(&self) -> &str {
        &self.stamp.compiler
    }

    /// The kernel of this name, if any module has one. The driver may load its code now, and may wait for running
    /// kernels to do so, so look up everything before any kernel waits for the host.
    pub fn find(&self, name: &str) -> Result<Option<Function>> {
        let Ok(symbol) = CString::new(name) else { return Ok(None) };
        let mut found = self.modules.iter().map(|module| module.driver().function(module.handle, &symbol));
        Ok(found.find_map(Result::transpose).transpose()?.map(Function))
    }

    /// [`Kernels::find`] for a kernel that every build has.
    pub fn function(&self, name: &str) -> Result<Function> {
        self.find(name)?.ok_or_else(|| error!(Internal, "no module has the kernel {name}"))
    }
}

/// A module `NAME.wmma.*` has the same kernels as `NAME.*`, and only one of the two is loaded.
fn is_wanted(stamp: &Stamp, module: &str, wmma: bool) -> bool {
    match module.contains(".wmma.") {
        true => wmma,
        false => !(wmma && stamp.modules.contains_key(&module.replacen('.', ".wmma.", 1))),
    }
}

fn read_stamp(folder: &Path, arch: Option<&str>, device: &Device) -> Result<Stamp> {
    let arch = arch.ok_or_else(|| error!(Config, "there are no kernels for the {} ({})", device.name, device.arch))?;
    let stamp = Stamp::read(folder, arch)?;
    let built = stamp.wave_size;
    let actual = device.wave_size;
    ensure!(built == actual, Config, "these kernels need waves of {built} lanes, and the GPU's have {actual}");
    Ok(stamp)
}

fn read_module(folder: &Path, name: &str, bytes: u64) -> Result<Vec<u8>> {
    let mut image = std::fs::read(folder.join(name)).map_err(|cause| error!(Config, "cannot read {name}: {cause}"))?;
    ensure!(image.len() as u64 == bytes, Config, "{name} has {} bytes, but was built with {bytes}", image.len());
    // PTX is text, which the driver reads up to a NUL.
    image.push(0);
    Ok(image)
}

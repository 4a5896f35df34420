//! The facts of the machine, from calls to Windows. A made-up machine has them in the file `machine.toml` of its root.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use windows_sys::Win32::Devices::DeviceAndDriverInstallation::{
    CM_GETIDLIST_FILTER_CLASS, CM_GETIDLIST_FILTER_PRESENT, CM_Get_Device_ID_ListW,
};
use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
use windows_sys::w;
use winreg::RegKey;
use winreg::enums::HKEY_CURRENT_USER;

use crate::detect::{Advice, Host, Machine, System, Variables, toolkits};
use crate::files;

/// HIP runs on the driver's own layer here, which knows none of ROCr's variables.
pub const HAS_ROCR: bool = false;
const MADE_UP: &str = "machine.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Facts {
    cores: usize,
    avx2: bool,
    avx512_vnni: bool,
    ram_bytes: Option<u64>,
    /// The ID of each display adapter that is plugged in, such as `PCI\VEN_10DE&DEV_2504&SUBSYS_397D1462&REV_A1\4&1`.
    adapters: Vec<String>,
    /// The key below `HKEY_CURRENT_USER` that stands for it.
    user_key: Option<String>,
}

impl Facts {
    fn of(system: &System) -> Result<Self> {
        if system.root.is_some() {
            let text = system.text(MADE_UP).with_context(|| format!("{MADE_UP} cannot be read."))?;
            return Ok(toml::from_str(&text)?);
        }
        Ok(Self {
            cores: num_cpus::get_physical(),
            avx2: is_x86_feature_detected!("avx2"),
            avx512_vnni: is_x86_feature_detected!("avx512vnni"),
            ram_bytes: ram_bytes(),
            adapters: adapters(),
            user_key: None,
        })
    }
}

fn ram_bytes() -> Option<u64> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the struct states its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status.ullTotalPhys)
}

/// The device manager is asked, since the registry also lists cards that have been taken out.
fn adapters() -> Vec<String> {
    let display_class = w!("{4d36e968-e325-11ce-bfc1-08002be10318}");
    let flags = CM_GETIDLIST_FILTER_CLASS | CM_GETIDLIST_FILTER_PRESENT;
    // An ID has at most 200 characters.
    let mut list = vec![0; 1 << 15];
    // SAFETY: the class ends in a zero, and the list has the room that is claimed. After a failure it is empty.
    unsafe { CM_Get_Device_ID_ListW(display_class, list.as_mut_ptr(), list.len() as u32, flags) };
    list.split(|&unit| unit == 0).take_while(|id| !id.is_empty()).map(String::from_utf16_lossy).collect()
}

pub fn host(system: &System, notes: &mut Vec<String>) -> Host {
    let facts = Facts::of(system).map_err(|error| notes.push(format!("{error:#}"))).unwrap_or_default();
    let vendor = |id: &String| u16::from_str_radix(id.strip_prefix(r"PCI\VEN_")?.get(..4)?, 16).ok();
    Host {
        cores: facts.cores,
        has_avx2: facts.avx2,
        has_avx512_vnni: facts.avx512_vnni,
        total_ram: facts.ram_bytes,
        sources: ["Windows"; 2],
        ram_limit: None,
        disk: system.download_disk(),
        card_vendors: facts.adapters.iter().filter_map(vendor).collect(),
        advice: Advice::of(["windows"]),
        is_wsl: false,
        is_wddm: true,
    }
}

/// Opens one of the user's keys in the registry for reading and writing, or makes it.
pub(super) fn create_user_key(system: &System, name: &str) -> Result<RegKey> {
    let (key, _) = RegKey::predef(HKEY_CURRENT_USER).create_subkey(user_key_path(system, name)?)?;
    Ok(key)
}

/// The path of such a key below `HKEY_CURRENT_USER`. A made-up machine never reaches the real ones.
pub(super) fn user_key_path(system: &System, name: &str) -> Result<String> {
    if system.root.is_none() {
        return Ok(name.into());
    }
    Ok(format!(r"{}\{name}", Facts::of(system)?.user_key.context("the made-up machine has no user_key")?))
}

pub(super) fn system32() -> PathBuf {
    Path::new(&files::variable("SystemRoot").unwrap_or(r"C:\Windows".into())).join("System32")
}

/// Where it is if not on the `PATH`.
pub fn nvidia_smi(system: &System) -> PathBuf {
    system.path(system32()).join("nvidia-smi.exe")
}

pub fn add_radeons_and_tools(machine: &mut Machine, system: &System, library_dirs: &[PathBuf], variables: &Variables) {
    machine.tools = toolkits::detect(system, library_dirs, true, &mut machine.notes);
    machine.add_radeons(variables);
}

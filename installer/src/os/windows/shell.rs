//! Puts an install's commands on the user's `PATH`, and the install among the apps that Settings lists.

use std::ffi::OsString;
use std::io;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result};
use windows_sys::Win32::UI::WindowsAndMessaging::{
    HWND_BROADCAST, SMTO_ABORTIFHUNG, SendMessageTimeoutW, WM_SETTINGCHANGE,
};
use windows_sys::w;
use winreg::RegKey;
use winreg::enums::{HKEY_CURRENT_USER, REG_EXPAND_SZ, RegType};
use winreg::types::{FromRegValue, ToRegValue};

use super::detect::{create_user_key, user_key_path};
use crate::detect::System;
use crate::error::require;
use crate::files;
use crate::install::{command_in, is_on_path};

pub const QUESTION: &str = "Add the commands to your PATH, and Strata to the installed apps?";
const ENVIRONMENT: &str = "Environment";
const APP: &str = r"Software\Microsoft\Windows\CurrentVersion\Uninstall\Strata";
const BROADCAST_TIMEOUT_MS: u32 = 1000;

/// The user's own part of the `PATH`, with its variables unexpanded.
struct UserPath {
    entries: Vec<OsString>,
    kind: RegType,
}

impl UserPath {
    fn read(system: &System) -> Result<Self> {
        match open(system, ENVIRONMENT)?.and_then(|key| key.get_raw_value("Path")) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Self { entries: Vec::new(), kind: REG_EXPAND_SZ })
            }
            value => {
                let value = value?;
                let units = Vec::from_iter(OsString::from_reg_value(&value)?.encode_wide());
                let entries = units.split(|&unit| unit == u16::from(b';')).map(OsString::from_wide).collect();
                Ok(Self { entries, kind: value.vtype })
            }
        }
    }

    fn place_of(&self, prefix: &Path) -> Option<usize> {
        self.entries.iter().position(|entry| is_same_folder(entry.as_ref(), &prefix.join("bin")))
    }

    fn write(self, system: &System) -> Result<()> {
        let key = create_user_key(system, ENVIRONMENT)?;
        let text = self.entries.join(";".as_ref() as &std::ffi::OsStr);
        let mut value = text.to_reg_value();
        value.vtype = self.kind;
        if self.entries.is_empty() { key.delete_value("Path") } else { key.set_raw_value("Path", &value) }?;
        // Explorer hears this, and hands the new value to the terminals that it starts.
        // SAFETY: the text is static and ends in a zero.
        unsafe {
            let (flags, name) = (SMTO_ABORTIFHUNG, w!("Environment") as isize);
            SendMessageTimeoutW(HWND_BROADCAST, WM_SETTINGCHANGE, 0, name, flags, BROADCAST_TIMEOUT_MS, null_mut())
        };
        Ok(())
    }
}

/// One of the user's keys, for reading.
pub(super) fn open(system: &System, name: &str) -> Result<io::Result<RegKey>> {
    Ok(RegKey::predef(HKEY_CURRENT_USER).open_subkey(user_key_path(system, name)?))
}

/// By their names alone, as an entry may lead to a network drive that takes minutes to answer.
fn is_same_folder(first: &Path, second: &Path) -> bool {
    let lowercase = |path: &Path| path.to_string_lossy().to_lowercase();
    Path::new(&lowercase(first)) == Path::new(&lowercase(second))
}

/// Whether the commands have yet to be added.
pub fn is_missing(system: &System, prefix: &Path) -> bool {
    !is_on_path(prefix) && UserPath::read(system).is_ok_and(|path| path.place_of(prefix).is_none())
}

/// They go last, and so take the place of nothing.
pub fn add(system: &System, prefix: &Path) -> Result<()> {
    let bin = files::path_text(&prefix.join("bin"))?;
    require!(!bin.contains(';'), "{bin} cannot be on the PATH, as it holds a semicolon");
    let mut path = UserPath::read(system)?;
    // Many a `PATH` ends in a semicolon, which is to be there after `remove` as well.
    let end = path.entries.iter().rposition(|entry| !entry.is_empty()).map_or(0, |last| last + 1);
    path.entries.insert(end, bin.into());
    path.write(system).context("cannot change the PATH")?;

    let app = create_user_key(system, APP)?;
    let uninstall = format!("\"{}\" uninstall", command_in(prefix, "strata-setup").display());
    let place = files::path_text(prefix)?;
    for (name, text) in [("DisplayName", "Strata"), ("InstallLocation", &place), ("UninstallString", &uninstall)] {
        app.set_value(name, &text)?;
    }
    Ok(["NoModify", "NoRepair"].iter().try_for_each(|name| app.set_value(name, &1_u32))?)
}

pub fn remove(system: &System, prefix: &Path) -> Result<()> {
    let mut path = UserPath::read(system)?;
    if let Some(place) = path.place_of(prefix) {
        path.entries.remove(place);
        path.write(system).context("cannot change the PATH")?;
    }
    let listed = open(system, APP)?.and_then(|app| app.get_value::<OsString, _>("InstallLocation"));
    if listed.is_ok_and(|listed| is_same_folder(listed.as_ref(), prefix)) {
        RegKey::predef(HKEY_CURRENT_USER).delete_subkey(user_key_path(system, APP)?)?;
    }
    Ok(())
}

/// What to type in this PowerShell to talk to the model.
pub fn next_steps(system: &System, prefix: &Path) -> String {
    if is_on_path(prefix) {
        return "  strata chat".into();
    }
    // PowerShell ends a string at a typographic quote too.
    let doubled = |letter| [Some(letter), Some(letter).filter(|letter| "'‘’‚‛".contains(*letter))];
    let bin = String::from_iter(prefix.join("bin").to_string_lossy().chars().flat_map(doubled).flatten());
    let remark = if is_missing(system, prefix) { "" } else { "  # a new terminal has it already" };
    format!("  $env:Path = '{bin};' + $env:Path{remark}\n  strata chat")
}

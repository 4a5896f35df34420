//! The release, the tools, the variables and the registry of a sandbox on Windows.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use strata_sim::{Simulator, provided};
use winreg::RegKey;
use winreg::enums::HKEY_CURRENT_USER;

use super::{Sandbox, inventory, write};

pub const PREFIX: &str = r"AppData\Local\Programs\Strata";
pub const GEFORCE: &str = r"PCI\VEN_10DE&DEV_2786&SUBSYS_51361462&REV_A1\4&1";
pub const RADEON: &str = r"PCI\VEN_1002&DEV_744C&SUBSYS_0E3B1002&REV_C8\6&2";

/// A folder that `package` has made, without kernels. Under Wine, no linker could make one.
pub fn provided_release() -> Option<PathBuf> {
    provided("TEST_WINDOWS_RELEASE").map(|folder| std::path::absolute(folder).unwrap())
}

/// Links the files of a folder into another, or copies them if that is on another drive.
pub fn mirror(from: &Path, to: &Path) {
    for file in inventory(from).into_keys() {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::hard_link(&file, &copy).or_else(|_| fs::copy(&file, &copy).map(drop)).unwrap();
    }
}

/// What a sandbox has for `HKEY_CURRENT_USER`, until this is dropped.
pub struct UserKey(String);

impl UserKey {
    pub fn key(&self, name: &str) -> RegKey {
        RegKey::predef(HKEY_CURRENT_USER).create_subkey(format!(r"{}\{name}", self.0)).unwrap().0
    }
}

impl Drop for UserKey {
    fn drop(&mut self) {
        RegKey::predef(HKEY_CURRENT_USER).delete_subkey_all(&self.0).ok();
    }
}

impl Sandbox {
    pub(super) fn furnish(&self) {
        fs::create_dir(self.path("temp")).unwrap();
        self.host(64, &[]);
    }

    pub(super) fn usual_variables(&self) -> [(&str, OsString); 6] {
        [
            ("USERPROFILE", self.home.clone().into()),
            ("LOCALAPPDATA", self.home.join(r"AppData\Local").into()),
            ("TMP", self.path("temp").into()),
            // A careless entry, which must not lead setup to the working folder.
            ("PATH", env::join_paths([".".into(), self.path("bin")]).unwrap()),
            ("PATHEXT", ".EXE;.CMD".into()),
            ("SystemRoot", env::var_os("SystemRoot").unwrap()),
        ]
    }

    fn user_key_path(&self) -> String {
        format!(r"Software\strata-test{}", self.folder.path().file_name().unwrap().display())
    }

    pub fn registry(&self) -> UserKey {
        UserKey(self.user_key_path())
    }

    pub fn host(&self, ram_gib: u64, adapters: &[&str]) {
        let (ram, key) = ((ram_gib << 30) * 49 / 50, self.user_key_path());
        let facts = format!("cores = 6\navx2 = true\nram_bytes = {ram}\nadapters = {adapters:?}\nuser_key = {key:?}\n");
        self.system_file("machine.toml", &facts);
    }

    /// Makes `folder` hold an `nvidia-smi` with this line of index, name, MiB, capability and driver.
    pub fn nvidia_in(&self, folder: &Path, card: &str) {
        write(&folder.join("nvidia-smi.cmd"), format!("@echo {card}\r\n"));
    }

    /// Makes a simulator the HIP runtime in a folder of the machine's. Returns the folder of its kernels.
    pub fn hip_runtime(&self, simulator: &Simulator, folder: &str) -> PathBuf {
        let setting = |key| PathBuf::from(simulator.settings().into_iter().find(|(name, _)| *name == key).unwrap().1);
        mirror(&setting("library_dirs"), &self.path("root").join(folder));
        setting("kernel_dir")
    }

    pub fn redact(&self, text: &str) -> String {
        let folder = self.folder.path().display();
        text.replace(&format!(r"{folder}\root"), "C:").replace(r"C:\windows", r"C:\Windows")
    }
}

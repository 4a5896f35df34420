//! The systems that Strata is built for. One can be packaged on the other, so this is apart from `os`.

use std::path::Path;

use derive_more::Display;

use crate::os;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Display)]
#[display(rename_all = "lowercase")]
pub enum Platform {
    Linux,
    Windows,
}

impl Platform {
    /// The one that cargo has built for in this folder. With no build there, the one that this program runs on.
    pub fn of_binaries(folder: &Path) -> Self {
        let is_built = |platform: &Self| folder.join(platform.raw_archive()).exists();
        [Self::Linux, Self::Windows].into_iter().find(is_built).unwrap_or(os::PLATFORM)
    }

    pub fn triple(self) -> &'static str {
        match self {
            Self::Linux => "x86_64-unknown-linux-gnu",
            Self::Windows => "x86_64-pc-windows-msvc",
        }
    }

    /// The name of a program's file.
    pub fn program(self, name: &str) -> String {
        match self {
            Self::Linux => name.into(),
            Self::Windows => format!("{name}.exe"),
        }
    }

    /// Where one of the commands lies in a prefix.
    pub fn command(self, name: &str) -> String {
        format!("bin/{}", self.program(name))
    }

    /// The static library that rustc makes of the C API.
    pub fn raw_archive(self) -> &'static str {
        match self {
            Self::Linux => "libstrata_capi.a",
            Self::Windows => "strata_capi.lib",
        }
    }

    /// The name of the folder in a release archive.
    pub fn release(self) -> String {
        format!("strata-{}-{self}-x86_64", env!("CARGO_PKG_VERSION"))
    }

    pub fn release_archive(self) -> String {
        self.release() + if self == Self::Windows { ".zip" } else { ".tar.gz" }
    }
}

//! The release, the tools and the variables of a sandbox on Linux.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Ran, SETUP, Sandbox, run, write};

pub const PREFIX: &str = ".local/share/strata";

/// Where cargo has left the engine. `cargo test` alone does not build all of it.
pub fn binaries() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(SETUP).parent().unwrap();
        if !["strata", "libstrata_capi.a"].iter().all(|file| folder.join(file).exists()) {
            let mut cargo = Command::new(env!("CARGO"));
            cargo.args(["build", "--workspace", "--lib", "--bin", "strata"]);
            run(cargo.args(folder.ends_with("release").then_some("--release"))).succeeds();
        }
        folder.to_owned()
    });
    &FOLDER
}

/// Runs `package` for what cargo has built.
pub fn package(out: &Path, cache: &Path) -> Ran {
    let mut command = Command::new(SETUP);
    command.env("XDG_CACHE_HOME", cache).arg("package").arg("--binaries").arg(binaries()).arg("--out").arg(out);
    run(&mut command).succeeds()
}

/// An unpacked release without kernels, which tests share and leave as it is.
pub fn release() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("release");
        package(&folder, tempfile::tempdir().unwrap().path());
        folder
    });
    &FOLDER
}

/// A child process writes the script. Written here, another test's fork could hold it open, and it would not run.
pub fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let writer = r#"rm -f "$0" && printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    run(Command::new("sh").args(["-c", writer]).arg(path).arg(body)).succeeds();
}

pub fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    run(Command::new("cp").arg("-a").args([from, to])).succeeds();
}

impl Sandbox {
    /// Runs the one in an unpacked release.
    pub fn with_release() -> Self {
        Self { program: release().join("bin/strata-setup"), ..Self::new() }
    }

    pub(super) fn furnish(&self) {
        self.host("debian", 64);
    }

    pub(super) fn usual_variables(&self) -> [(&str, PathBuf); 2] {
        [("HOME", self.home.clone()), ("PATH", self.path("bin"))]
    }

    /// Puts real programs on the `PATH`.
    pub fn link_tools(&self, tools: &[&str]) {
        for tool in tools {
            let real = which::which(tool).unwrap_or_else(|_| panic!("{tool} is missing; scripts/test installs it"));
            symlink(real, self.path("bin").join(tool)).unwrap();
        }
    }

    /// The same on a terminal at which `keys` are typed. All that it prints is in `stdout`.
    pub fn run_typing(&self, words: &str, keys: &str) -> Ran {
        self.on_terminal(&self.command(words), keys)
    }

    pub fn on_terminal(&self, command: &Command, keys: &str) -> Ran {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = Vec::from_iter(words.map(|word| format!("'{}'", word.display()))).join(" ");
        write(&self.path("keys"), keys);
        let mut terminal = self.command_of(which::which("script").expect("util-linux has it"));
        run(terminal.args(["-qec", &line, "/dev/null"]).stdin(fs::File::open(self.path("keys")).unwrap()))
    }

    pub fn redact(&self, text: &str) -> String {
        let folder = self.folder.path().display();
        text.replace(&format!("{folder}/root"), "").replace(&folder.to_string(), "")
    }
}

//! A machine of one's own for each test: its home, its system files and the only tools on its `PATH`.

pub mod checkpoint;
pub mod machine;
pub mod server;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::SystemTime;
use std::{env, fs};

use walkdir::WalkDir;

pub const SETUP: &str = env!("CARGO_BIN_EXE_strata-setup");

pub fn tiny_model() -> PathBuf {
    strata_sim::repository().join("fixtures/qwen4exp-tiny/model.gguf")
}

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

/// Every file below `folder`, with its size and when it was written.
pub fn inventory(folder: &Path) -> BTreeMap<PathBuf, (u64, SystemTime)> {
    // A running setup may rename a file between the listing and the look at it.
    let files = WalkDir::new(folder).into_iter().flatten().filter_map(|entry| {
        let file = entry.path().symlink_metadata().ok().filter(|file| !file.is_dir())?;
        Some((entry.into_path(), (file.len(), file.modified().unwrap())))
    });
    files.collect()
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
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

pub fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let Self { stdout, stderr, .. } = &self;
        assert!(stdout.contains(text) || stderr.contains(text), "no {text:?} in\n{stdout}\n{stderr}");
        self
    }
}

pub struct Sandbox {
    folder: tempfile::TempDir,
    pub home: PathBuf,
    pub program: PathBuf,
    variables: BTreeMap<&'static str, OsString>,
    /// Without a server of the test's own, every run is given `--offline`.
    server: Option<String>,
}

impl Sandbox {
    /// Runs the `strata-setup` that cargo has built.
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().join("home");
        let sandbox = Self { home, folder, program: SETUP.into(), variables: BTreeMap::new(), server: None };
        ["bin", "root", "home"].iter().for_each(|name| fs::create_dir(sandbox.path(name)).unwrap());
        sandbox.host("debian", 64);
        sandbox
    }

    /// Runs the one in an unpacked release.
    pub fn with_release() -> Self {
        Self { program: release().join("bin/strata-setup"), ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The default prefix.
    pub fn prefix(&self) -> PathBuf {
        self.home.join(".local/share/strata")
    }

    pub fn config(&self) -> String {
        fs::read_to_string(self.prefix().join("etc/strata.toml")).unwrap()
    }

    #[track_caller]
    pub fn assert_config_has(&self, text: &str) {
        assert!(self.config().contains(text), "no {text:?} in\n{}", self.config());
    }

    pub fn edit_config(&self, from: &str, to: &str) {
        self.assert_config_has(from);
        write(&self.prefix().join("etc/strata.toml"), self.config().replacen(from, to, 1));
    }

    pub fn set(&mut self, name: &'static str, value: impl AsRef<OsStr>) {
        self.variables.insert(name, value.as_ref().into());
    }

    /// Makes a server the hub and the index of wheels.
    pub fn connect(&mut self, server: &server::Server) {
        self.set("HF_ENDPOINT", &server.address);
        self.server = Some(server.address.clone());
    }

    /// Puts real programs on the `PATH`.
    pub fn link_tools(&self, tools: &[&str]) {
        for tool in tools {
            let real = which::which(tool).unwrap_or_else(|_| panic!("{tool} is missing; scripts/test installs it"));
            symlink(real, self.path("bin").join(tool)).unwrap();
        }
    }

    /// Any program, on this machine and in its home folder.
    pub fn command_of(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("HOME", &self.home).env("PATH", self.path("bin")).envs(&self.variables);
        command.current_dir(&self.home).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// `strata-setup` with these words.
    pub fn command(&self, words: &str) -> Command {
        let mut command = self.command_of(&self.program);
        command.arg("--sysroot").arg(self.path("root"));
        match &self.server {
            Some(address) => command.args(["--wheel-index", address]),
            None => command.arg("--offline"),
        };
        command.args(words.split_whitespace());
        command
    }

    pub fn run(&self, words: &str) -> Ran {
        run(&mut self.command(words))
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

    /// Installs the tiny model.
    pub fn install(&self, words: &str) -> Ran {
        run(self.command(words).args(["--yes", "--model"]).arg(tiny_model()))
    }

    /// Returns the path of a model's file.
    #[track_caller]
    pub fn download(&self, words: &str) -> PathBuf {
        self.run(&format!("download {words}")).succeeds().stdout.trim().into()
    }

    pub fn redact(&self, text: &str) -> String {
        let folder = self.folder.path().display();
        text.replace(&format!("{folder}/root"), "").replace(&folder.to_string(), "")
    }
}

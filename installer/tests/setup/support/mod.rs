//! A machine of one's own for each test: its home, its system files and the only tools on its `PATH`.

#![cfg_attr(windows, allow(dead_code, reason = "the tests of Windows are fewer"))]

pub mod checkpoint;
#[cfg(unix)]
pub mod machine;
pub mod server;
#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::SystemTime;
use std::{env, fs};

use walkdir::WalkDir;

pub use self::system::*;

pub const SETUP: &str = env!("CARGO_BIN_EXE_strata-setup");

pub fn tiny_model() -> PathBuf {
    strata_sim::repository().join("fixtures/qwen4exp-tiny/model.gguf")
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
        sandbox.furnish();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn system_file(&self, path: &str, content: &str) {
        write(&self.path("root").join(path), content);
    }

    /// The default prefix.
    pub fn prefix(&self) -> PathBuf {
        self.home.join(PREFIX)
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

    /// Any program, on this machine and in its home folder.
    pub fn command_of(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.usual_variables()).envs(&self.variables);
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

    /// Installs the tiny model.
    pub fn install(&self, words: &str) -> Ran {
        run(self.command(words).args(["--yes", "--model"]).arg(tiny_model()))
    }

    /// Returns the path of a model's file.
    #[track_caller]
    pub fn download(&self, words: &str) -> PathBuf {
        self.run(&format!("download {words}")).succeeds().stdout.trim().into()
    }

    /// Compares the plan with its snapshot, which `UPDATE_SNAPSHOTS=1` rewrites.
    pub fn assert_plan_is(&self, name: &str) {
        let text = self.redact(&self.run("plan").succeeds().stdout);
        let file = strata_sim::repository().join(format!("installer/tests/snapshots/{name}.txt"));
        if env::var_os("UPDATE_SNAPSHOTS").is_some() {
            write(&file, &text);
        }
        assert!(text == fs::read_to_string(&file).unwrap(), "{} differs from\n{text}", file.display());
        // The made-up compilers keep their own log there.
        assert!(inventory(&self.home).keys().all(|file| file.ends_with("calls")), "a plan changes nothing");
    }
}

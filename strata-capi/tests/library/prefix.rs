//! An installed prefix, and programs built against it.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

/// Writes out its inputs, where the fixture's own knows nothing of tools or reasoning.
const TEMPLATE: &str = "{# tool_calls #}{{ enable_thinking }} {{ reasoning_effort }} \
    {{ tools | tojson if tools }} {{ messages | tojson }}";

/// Emptied at the start of each run.
pub static SCRATCH: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c-library");
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    fs::create_dir_all(&folder).unwrap();
    folder
});

/// It is moved after it is made, to show that it can be.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let (made, moved) = (SCRATCH.join("made"), SCRATCH.join("prefix"));
    strata_setup::lay_out_library(&raw_archive(), &repository("include"), &made).unwrap();
    fs::rename(made, &moved).unwrap();
    moved
});

/// The qwen4exp fixture with [`TEMPLATE`] in place of its own.
pub static MODEL: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut bytes = fs::read(repository("fixtures/qwen4exp-tiny/model.gguf")).unwrap();
    let start = bytes.windows(8).position(|window| window == b"{% for m").unwrap();
    let length = usize::from_le_bytes(bytes[start - 8..start].try_into().unwrap());
    bytes[start..][..length].copy_from_slice(format!("{TEMPLATE:length$}").as_bytes());
    let path = SCRATCH.join("model.gguf");
    fs::write(&path, bytes).unwrap();
    path
});

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Cargo leaves it beside this program, under a name with a hash.
fn raw_archive() -> PathBuf {
    let files = fs::read_dir(env::current_exe().unwrap().parent().unwrap()).unwrap().map(|file| file.unwrap().path());
    let is_archive = |name: &str| name.starts_with("libstrata_capi") && name.ends_with(".a");
    let archives = files.filter(|path| path.file_name().unwrap().to_str().is_some_and(is_archive));
    archives.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap()
}

/// A command that finds no run config of the user's.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.current_dir(&*SCRATCH).env("HOME", &*SCRATCH).env_remove("STRATA_CONFIG");
    command
}

/// The output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> Output {
    let line = format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
    let output = command.output().expect(&line);
    let [out, errors] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{line}: {}\n{out}{errors}", output.status);
    output
}

#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    String::from_utf8(run(command).stdout).unwrap()
}

pub fn pkg_config(options: &[&str]) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig")).args(options).arg("strata");
    stdout(&mut command).split_whitespace().map(str::to_owned).collect()
}

/// The compiler for a source, as strict C99 or C++17, with warnings as errors.
pub fn compiler(source: &Path) -> Command {
    let is_cpp = source.extension().is_some_and(|extension| extension == "cpp" || extension == "hpp");
    let mut build = cc::Build::new();
    build.target("x86_64-unknown-linux-gnu").host("x86_64-unknown-linux-gnu").out_dir(&*SCRATCH).opt_level(0);
    build.cargo_metadata(false).emit_rerun_if_env_changed(false).debug(true).warnings(true).warnings_into_errors(true);
    let mut command = build.cpp(is_cpp).get_compiler().to_command();
    command.args([if is_cpp { "-std=c++17" } else { "-std=c99" }, "-pedantic"]).arg(source);
    command
}

#[derive(Debug, Clone, Copy)]
pub enum Linking {
    Shared,
    Static,
    /// The program opens the library itself.
    None,
}

/// Builds a source of the repository. The `options` come first, so they can name another header.
pub fn build(source: &str, linking: Linking, options: &[&str]) -> PathBuf {
    let libraries = match linking {
        Linking::Shared => pkg_config(&["--libs"]),
        Linking::Static => {
            let flags = pkg_config(&["--libs", "--static"]).into_iter();
            flags.map(|flag| flag.replace("-lstrata", "-l:libstrata.a")).collect()
        }
        Linking::None => vec!["-ldl".into()],
    };
    let program = tempfile::tempdir_in(&*SCRATCH).unwrap().keep().join(Path::new(source).file_stem().unwrap());
    let mut compiler = compiler(&repository(source));
    run(compiler.args(options).args(pkg_config(&["--cflags"])).args(libraries).arg("-o").arg(&program));
    program
}

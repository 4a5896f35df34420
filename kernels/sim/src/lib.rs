//! What the tests of every crate share, above all GPUs: the simulator, built on demand, or a real one.
//! Failures panic, as befits a test.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `TEST_KERNEL_DIR` | Built kernels for this machine's GPU, which then takes the simulator's place |
//! | `TEST_FORMS` | The architectures to simulate, separated by commas; any of [`FORMS`] |
//! | `TEST_SANITIZE` | Set by [`under_address_sanitizer`] |

mod fuzz;
mod kernel_faults;

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::{LazyLock, OnceLock};

pub use fuzz::{damage, fuzz};
pub use kernel_faults::KernelTrace;

/// One architecture for each set of branches in the kernels.
pub const FORMS: [&str; 5] = ["sm_75", "sm_89", "gfx1030", "gfx1100", "gfx1201"];

/// What the stand-in for rocBLAS calls itself.
pub const ROCBLAS_VERSION: &str = "5.0.0.simulated";

const DEFAULT_FORM: &str = "sm_89";
/// AMD's other forms differ from this one only in their modules for WMMA, so they copy the rest.
const FORM_WITHOUT_WMMA: &str = "gfx1030";
/// What the runtime, which is AMD's, claims to be in one of NVIDIA's forms.
const NVIDIA_DISGUISE: &str = "gfx1100";
const RUNTIME: &str = if cfg!(windows) { "amdhip64_7.dll" } else { "libamdhip64.so.7" };
/// The file that [`Simulator::install_rocblas`] makes.
pub const ROCBLAS: &str = if cfg!(windows) { "rocblas.dll" } else { "librocblas.so.5" };
/// Where each process keeps its GPUs, below a form's build folder.
const DEVICES: &str = if cfg!(windows) { WINDOWS_DEVICES } else { "devices" };
const WINDOWS_DEVICES: &str = "windows-devices";

/// The keys and values that make an engine use one GPU.
pub type GpuSettings = Vec<(&'static str, String)>;

/// The repository's root: the working folder or one above it, so that a test binary can be carried to another machine.
pub fn repository() -> PathBuf {
    let here = env::current_dir().expect("there is a working folder");
    let root = here.ancestors().find(|folder| folder.join("kernels/portable.h").is_file());
    root.expect("tests run inside the repository").to_owned()
}

/// An empty file that is removed on drop. It is not open, as Windows lets nobody load a model that is open for writing.
pub struct TempFile(tempfile::TempPath);

impl Default for TempFile {
    fn default() -> Self {
        Self(tempfile::NamedTempFile::new().expect("there is a folder for temporary files").into_temp_path())
    }
}

impl TempFile {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl AsRef<Path> for TempFile {
    fn as_ref(&self) -> &Path {
        &self.0
    }
}

/// A folder that `scripts/test` provides in this variable. Without it a test says so and ends, but in CI it fails.
pub fn provided(variable: &str) -> Option<PathBuf> {
    let folder = env::var_os(variable).map(PathBuf::from);
    if folder.is_none() {
        assert!(env::var_os("CI").is_none(), "{variable} is not set");
        eprintln!("skipped: {variable} is not set; scripts/test sets it");
    }
    folder
}

/// A real model, such as `granite-q8_0`, if the models are [`provided`].
pub fn real_model(name: &str) -> Option<PathBuf> {
    Some(provided("TEST_MODELS")?.join(format!("{name}.gguf")))
}

/// A sample of the first release's, which every later one must still take.
pub fn released(name: &str) -> PathBuf {
    repository().join("fixtures/released").join(name)
}

/// Checks that each of the first release's commands of `program` still has its flags.
pub fn assert_has_released_flags(program: &Path) {
    let name = program.file_stem().expect("a program has a name").display();
    let list = fs::read_to_string(released(&format!("{name}.flags"))).expect("its flags are listed");
    for line in list.lines() {
        let (flags, command): (Vec<_>, Vec<_>) = line.split(' ').skip(1).partition(|word| word.starts_with('-'));
        let help = Command::new(program).args(&command).arg("--help").output().expect("the program is built");
        let words = String::from_utf8_lossy(&help.stdout).replace(',', " ");
        let lost: Vec<_> = flags.iter().filter(|&&flag| words.split_whitespace().all(|word| word != flag)).collect();
        assert!(help.status.success() && lost.is_empty(), "{name} {command:?} is gone, or has lost {lost:?}");
    }
}

/// Whether the GPU under test is a real one. That machine may lack the tools that build the simulator.
pub fn is_real_gpu() -> bool {
    env::var_os("TEST_KERNEL_DIR").is_some()
}

/// Whether the simulator can run here. If not, a test says so and ends, but in CI it fails.
pub fn can_simulate() -> bool {
    static HAS_CLANG: LazyLock<bool> =
        LazyLock::new(|| ["clang-19", "clang"].iter().any(|name| Command::new(name).arg("--version").output().is_ok()));
    let obstacle = match *HAS_CLANG {
        // An engine would take AMD's real runtime, once that is loaded, for the simulator's.
        _ if is_real_gpu() => "a real GPU takes its place",
        _ if cfg!(windows) && windows_runtime().exists() => return true,
        _ if cfg!(windows) => "scripts/test-windows has not built it",
        false => "clang is not installed",
        true => return true,
    };
    assert!(env::var_os("CI").is_none(), "the simulator cannot run, as {obstacle}");
    eprintln!("skipped: the simulator cannot run, as {obstacle}");
    false
}

/// Ends the calling test unless it [`can_simulate`].
#[macro_export]
macro_rules! needs_simulator {
    () => {
        let true = $crate::can_simulate() else { return };
    };
}

/// Each GPU under test.
pub fn gpus() -> Vec<GpuSettings> {
    match env::var("TEST_KERNEL_DIR") {
        Ok(folder) => vec![vec![("backend", "auto".into()), ("kernel_dir", text(&repository().join(folder)))]],
        Err(_) => forms().iter().filter(|_| can_simulate()).map(|form| Simulator::of_form(form).settings()).collect(),
    }
}

/// The simulator in all its [`FORMS`], and without WMMA too, or else the real GPU. On Windows, only [`gpus`].
pub fn gpus_in_every_form() -> Vec<GpuSettings> {
    if is_real_gpu() || cfg!(windows) || !can_simulate() {
        return gpus();
    }
    let mut without_wmma = Simulator::of_form("gfx1201").settings();
    without_wmma.push(("hip_wmma", "false".into()));
    FORMS.iter().map(|form| Simulator::of_form(form).settings()).chain([without_wmma]).collect()
}

/// Runs the calling test again in a child process, where `body` meets simulators that are built with AddressSanitizer.
pub fn under_address_sanitizer(body: impl FnOnce()) {
    if env::var_os("TEST_SANITIZE").is_some() {
        return body();
    }
    let Some(runtimes) = provided("TEST_CLANG_RT") else { return };
    let output = Command::new(env::current_exe().expect("the test has a path"))
        .args(["--exact", std::thread::current().name().expect("a test's thread has its name")])
        .envs([("TEST_SANITIZE", "1"), ("ASAN_OPTIONS", "detect_leaks=0")])
        .env("LD_PRELOAD", runtimes.join("libclang_rt.asan-x86_64.so"))
        .output()
        .expect("the test can run again");
    let (out, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && out.contains("1 passed"), "{out}{errors}");
}

fn forms() -> Vec<String> {
    env::var("TEST_FORMS").unwrap_or(DEFAULT_FORM.into()).split(',').map(str::to_owned).collect()
}

/// What a test can turn or read on a [`Simulator`], in the order of `Knobs` in `runtime.h`.
#[derive(Debug, Clone, Copy)]
pub enum Knob {
    /// As hexadecimal, such as `0x1201`. With 0 there is no device.
    Arch,
    WaveSize,
    SharedBytes,
    VramBytes,
    /// Unless 0, there is a second card with this much, which can reach nothing of the first.
    SecondVramBytes,
    /// Unless 0, it is an APU.
    Integrated,
    /// Unless 0, the host's own memory cannot be pinned.
    RefusePinning,
    /// Unless 0, rocBLAS fails every product.
    RefuseProducts,
    /// Counts down with [`Knob::Calls`], and the call that takes it to 0 fails.
    FailIn,
    /// The same for [`Knob::Allocations`].
    RefuseIn,
    /// Counts down with each kernel or copy that runs, and the one that takes it to 0 hangs.
    HangIn,
    /// 1 during a hang. Setting it to 0 resets the GPU: streams that exist then drop all their work.
    Hanging,
    /// The stream that is delayed, from 0 in the order of creation.
    DelayedStream,
    /// The pause before each of that stream's kernels and copies.
    DelayMicroseconds,
    /// The calls so far that could have failed: allocations, copies, launches and the like, but no polls.
    Calls,
    /// Those of the calls that ask for memory, a pinning, a stream, an event or a graph.
    Allocations,
    /// The kernels that have run.
    Kernels,
    /// The solution that rocBLAS last accepted, or 0 for its own choice. `rocblas.cpp` lists them.
    BlasSolution,
    /// The products for which rocBLAS accepted a solution.
    TunedProducts,
    /// Set by [`Simulator::trace_kernels`].
    TraceKernels,
    /// Set by [`Simulator::with_faulty_kernel`].
    FaultyKernel,
    /// Unless 0, queued work starts only when the host asks about its stream or its event, as under Windows and WSL.
    DefersLaunches,
    /// Unless 0, the most host memory that can be pinned for all cards together.
    PinningBudget,
    /// The host memory that is pinned now, and the most that was.
    PinnedBytes,
    MostPinnedBytes,
    /// Unless 0, the GPU faults when the kernels of one launch or graph have waited for this long.
    WatchdogMilliseconds,
    /// Counts down with each step of a graph. At 0, the thread that launched the graph is stopped until that ends.
    StopHostIn,
    /// The registrations whose memory was gone before they ended.
    FreedEarly,
    /// Unless 0, what Windows grants of the first card's VRAM. Allocations past it succeed. Linux has no such budget.
    VramBudget,
    /// The first card's VRAM that is allocated now.
    VramUsed,
    /// The allocations, registrations, streams, events, modules and graphs that exist now.
    Objects,
}

/// One simulated GPU, apart from every other: it is a copy of the runtime, with its knobs in a file beside it.
/// It works until this process ends, here or in a child.
pub struct Simulator {
    folder: PathBuf,
    kernels: PathBuf,
}

impl Default for Simulator {
    /// The first form under test.
    fn default() -> Self {
        Self::of_form(&forms()[0])
    }
}

impl Simulator {
    /// A GPU of an architecture such as `gfx1030`, with 4 GiB.
    pub fn of_form(form: &str) -> Self {
        let build = built(form);
        let devices = build.join(DEVICES).join(process::id().to_string());
        fs::create_dir_all(&devices).expect("the build folder is writable");
        let folder = tempfile::tempdir_in(devices).expect("the build folder is writable").keep();
        let runtime = if cfg!(windows) { windows_runtime() } else { build.join(RUNTIME) };
        fs::copy(runtime, folder.join(RUNTIME)).expect("the runtime is built");
        File::create_new(folder.join("knobs")).expect("the folder is new");
        let simulator = Self { folder, kernels: build.join(form) };
        let arch = claimed_arch(form).strip_prefix("gfx").and_then(|digits| i64::from_str_radix(digits, 16).ok());
        simulator.set(Knob::Arch, arch.expect("a form is an architecture"));
        simulator.set(Knob::WaveSize, 32);
        simulator.set(Knob::SharedBytes, if form == "sm_89" { 99 << 10 } else { 64 << 10 });
        simulator.set(Knob::VramBytes, 4 << 30);
        simulator.set(Knob::Objects, 0);
        simulator
    }

    /// The first form under test, with the deferred launches and the watchdog of Windows and WSL.
    pub fn under_wddm() -> Self {
        let simulator = Self::default();
        simulator.set(Knob::DefersLaunches, 1);
        simulator.set(Knob::WatchdogMilliseconds, 2000);
        simulator
    }

    pub fn settings(&self) -> GpuSettings {
        vec![
            ("backend", "hip".into()),
            ("library_dirs", text(&self.folder)),
            ("kernel_dir", text(&self.kernels)),
            ("gpu_timeout_ms", "600000".into()),
        ]
    }

    /// Leaves it the least VRAM with which something still `fits`.
    pub fn shrink_vram_while(&self, fits: impl Fn() -> bool) {
        let (mut too_little, mut enough) = (0, self.get(Knob::VramBytes));
        while enough - too_little > 1 {
            let middle = too_little.midpoint(enough);
            self.set(Knob::VramBytes, middle);
            *if fits() { &mut enough } else { &mut too_little } = middle;
        }
        self.set(Knob::VramBytes, enough);
    }

    /// Makes the stand-in for rocBLAS, which is part of the runtime, appear in `library_dirs`, with the names of
    /// its kernels' files.
    pub fn install_rocblas(&self) {
        let kernels = self.folder.join("rocblas/library");
        fs::create_dir_all(&kernels).expect("the build folder is writable");
        for ending in ["dat", "co"] {
            let name = format!("TensileLibrary_gfx{:x}.{ending}", self.get(Knob::Arch));
            fs::write(kernels.join(name), "simulated").expect("the build folder is writable");
        }
        fs::hard_link(self.folder.join(RUNTIME), self.folder.join(ROCBLAS)).expect("the build folder is writable");
    }

    pub fn set(&self, knob: Knob, value: i64) {
        self.at(knob).write_all(&value.to_ne_bytes()).expect("the knobs are writable");
    }

    pub fn get(&self, knob: Knob) -> i64 {
        let mut bytes = [0; 8];
        self.at(knob).read_exact(&mut bytes).expect("the knobs are readable");
        i64::from_ne_bytes(bytes)
    }

    fn at(&self, knob: Knob) -> File {
        let mut file = File::options().read(true).write(true).open(self.folder.join("knobs")).expect("it was made");
        file.seek(SeekFrom::Start(knob as u64 * 8)).expect("it is a regular file");
        file
    }
}

fn claimed_arch(form: &str) -> &str {
    if form.starts_with("sm_") { NVIDIA_DISGUISE } else { form }
}

/// Brings a form's modules and the runtime up to date, once per process, and returns the build folder.
fn built(form: &str) -> &'static Path {
    static FOLDERS: [OnceLock<PathBuf>; FORMS.len()] = [const { OnceLock::new() }; FORMS.len()];
    let index = FORMS.iter().position(|known| *known == form).unwrap_or_else(|| panic!("{form} is none of {FORMS:?}"));
    FOLDERS[index].get_or_init(|| if cfg!(windows) { build_folder(form) } else { build_form(form) })
}

/// On Linux, builds every form, and one runtime for Windows that runs them all.
pub fn build_for_windows() {
    for form in FORMS {
        fs::remove_dir_all(built(form).join(WINDOWS_DEVICES)).ok();
    }
    cmake(built(DEFAULT_FORM), ["--build", ".", "--target", "windows_runtime"]);
}

fn windows_runtime() -> PathBuf {
    build_folder(DEFAULT_FORM).join(RUNTIME)
}

/// Forms that shared a folder would have each other rebuilt, under the feet of tests that use them.
fn build_folder(form: &str) -> PathBuf {
    let is_sanitized = env::var_os("TEST_SANITIZE").is_some();
    repository().join(if is_sanitized { "target/simulator-sanitized" } else { "target/simulator" }).join(form)
}

fn build_form(form: &str) -> PathBuf {
    let sanitize = env::var_os("TEST_SANITIZE").is_some();
    let ptx_arch = form.strip_prefix("sm_").map_or(String::new(), |number| format!("{number}0"));
    let has_wmma = ptx_arch.is_empty() && form != FORM_WITHOUT_WMMA;
    let plain_modules =
        has_wmma.then(|| text(&built(FORM_WITHOUT_WMMA).join(FORM_WITHOUT_WMMA).join(FORM_WITHOUT_WMMA)));

    let build = build_folder(form);
    fs::create_dir_all(&build).expect("the target folder is writable");
    let other_processes = File::create(build.join("lock")).expect("the build folder is writable");
    other_processes.lock().expect("files can be locked");
    remove_old_devices(&build.join(DEVICES));
    let options = [
        ("SIMULATOR", "ON"),
        ("TEST_KERNELS", "ON"),
        ("SANITIZE", &sanitize.to_string()),
        ("ARCHS", claimed_arch(form)),
        ("WMMA", &has_wmma.to_string()),
        ("PTX_ARCH", &ptx_arch),
        ("PLAIN_MODULES", &plain_modules.unwrap_or_default()),
        ("KERNEL_DIR", &text(&build.join(form))),
    ];
    build_kernels(&build, &options);
    build
}

/// Runs `kernels/CMakeLists.txt` with these options, in the folder `build`.
pub fn build_kernels(build: &Path, options: &[(&str, &str)]) {
    let definitions = options.iter().map(|(name, value)| format!("-D{name}={value}"));
    cmake(build, definitions.chain(["-GNinja".into(), text(&repository().join("kernels"))]));
    cmake(build, ["--build", "."]);
}

fn cmake(build: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>) {
    let output = Command::new("cmake").args(arguments).current_dir(build).env_remove("LD_PRELOAD").output();
    let output = output.expect("cmake is installed; scripts/test installs what the tests need");
    let (out, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the kernels do not build:\n{out}{errors}");
}

/// Each process keeps its GPUs in a folder named by its id.
fn remove_old_devices(devices: &Path) {
    for entry in fs::read_dir(devices).into_iter().flatten().flatten() {
        if !Path::new("/proc").join(entry.file_name()).exists() {
            fs::remove_dir_all(entry.path()).expect("the build folder is writable");
        }
    }
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

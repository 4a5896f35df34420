//! Installing for a Radeon that the simulator plays, from a release that holds the simulator's kernels.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use strata_sim::{Knob, Simulator};

use crate::support::{Sandbox, copy, release, run, write};

const KERNELS: &str = "release/lib/strata/kernels/gfx1201";

fn radeon() -> (Sandbox, Simulator) {
    let mut machine = Sandbox::new();
    let simulator = Simulator::of_form("gfx1201");
    let folder = |key| PathBuf::from(simulator.settings().into_iter().find(|(name, _)| *name == key).unwrap().1);
    machine.amd(&[("AMD Radeon AI PRO R9700", 120_001, 4)]);
    fs::create_dir_all(machine.path("root/opt/rocm")).unwrap();
    symlink(folder("library_dirs"), machine.path("root/opt/rocm/lib")).unwrap();
    copy(release(), &machine.path("release"));
    copy(&folder("kernel_dir").join("gfx1201"), &machine.path(KERNELS));
    machine.program = machine.path("release/bin/strata-setup");
    machine.set("STRATA_GPU_TIMEOUT_MS", "600000");
    machine.set("STRATA_THREADS", "1");
    (machine, simulator)
}

/// Makes a module compute wrongly, by turning each of its fused multiply-adds into a multiply-subtract.
fn spoil(kernels: &Path, module: &str) {
    const FMADD: [u8; 6] = [0x98, 0x99, 0xa8, 0xa9, 0xb8, 0xb9];
    let mut code = fs::read(kernels.join(module)).unwrap();
    // The three-byte VEX prefix of opcode map 2, then the opcode.
    let is_fmadd = |at: &usize| code[at - 3] == 0xc4 && code[at - 2] & 0x1f == 2 && FMADD.contains(&code[*at]);
    let opcodes: Vec<_> = (3..code.len()).filter(is_fmadd).collect();
    assert!(!opcodes.is_empty());
    opcodes.into_iter().for_each(|at| code[at] += 2);
    write(&kernels.join(module), code);
}

#[test]
fn a_card_whose_matrix_kernels_are_wrong_runs_without_them() {
    let (machine, simulator) = radeon();
    spoil(&machine.path(KERNELS), "gemm_bytes.wmma.so");
    machine.install("").succeeds().says("only with hip_wmma = false").says("Strata is installed");
    let lines =
        ["backend = \"hip\"", "hip_wmma = false", "GPU_MAX_HW_QUEUES = \"2\"", "library_dirs = [", "expert_profile = "];
    lines.iter().for_each(|line| machine.assert_config_has(line));
    assert!(simulator.get(Knob::Kernels) > 0);

    machine.run("check --report report.txt").succeeds();
    let report = fs::read_to_string(machine.home.join("report.txt")).unwrap();
    assert!(report.contains("gfx1201") && report.contains("Q4_K"), "{report}");
    assert!(!report.contains(machine.path("").to_str().unwrap()), "{report}");

    machine.run("tune gemm --tokens 2").succeeds();
    let table = fs::read_to_string(machine.prefix().join("etc/tuning/gfx1201-tiles.txt")).unwrap();
    assert!(table.starts_with("STRATA_GEMM_TUNING_V1 gfx1201 ") && table.contains("\ndense "), "{table}");
    machine.assert_config_has("gemm_tuning = \"tuning\"");

    fs::remove_file(machine.prefix().join("lib/strata/kernels/gfx1201/route.so")).unwrap();
    machine.run("doctor").exits(2).says("has no whole kernels");
}

#[test]
fn a_card_with_a_wrong_basic_kernel_is_refused() {
    let (machine, _simulator) = radeon();
    spoil(&machine.path(KERNELS), "delta_net.so");
    machine.install("--backend hip").exits(2).says("failed the self-check");
    assert!(!machine.prefix().exists());
    machine.install("").succeeds().says("Strata will run on the CPU");
    assert!(machine.config().contains("backend = \"cpu\""));
}

#[test]
fn tuning_rocblas_writes_a_table_that_the_run_config_names() {
    let machine = Sandbox::new();
    let simulator = Simulator::of_form("gfx1030");
    let folder = simulator.settings().into_iter().find(|(key, _)| *key == "library_dirs").unwrap().1;
    write(&machine.prefix().join("etc/strata.toml"), format!("backend = \"hip\"\nlibrary_dirs = [{folder:?}]\n"));
    let tune = "tune gemm --case 64,24,32,24";
    machine.run(tune).exits(2).says("librocblas.so.5 is not installed");
    machine.run("tune gemm --case 64,24,32").exits(2).says("four whole numbers");

    simulator.install_rocblas();
    simulator.set(Knob::Arch, 0x1031);
    machine.run(tune).exits(2).says("rocBLAS has no kernels for gfx1031");
    simulator.set(Knob::Arch, 0x1030);
    run(machine.command(tune).env("ROCBLAS_TENSILE_LIBPATH", "/gone"))
        .exits(2)
        .says("which ROCBLAS_TENSILE_LIBPATH names");

    let name = format!("gfx1030-rocblas-{}.txt", strata_sim::ROCBLAS_VERSION);
    machine.run(&format!("{tune} --min-gain 3 --tuning-out mine")).succeeds();
    assert!(fs::read_to_string(machine.home.join("mine").join(&name)).unwrap().contains("f16o 24 32 24 64 default"));
    assert!(!machine.config().contains("rocblas_tuning"));

    machine.run(tune).succeeds();
    let table = machine.prefix().join("etc/tuning").join(name);
    assert!(fs::read_to_string(table).unwrap().contains("f16o 24 32 24 64 -101"));
    machine.assert_config_has("rocblas_tuning = \"tuning\"");
}

#[test]
fn the_report_times_kernels_and_switches_and_names_nothing_of_the_users() {
    let mut machine = Sandbox::new();
    let simulator = Simulator::of_form("gfx1030");
    machine.amd(&[("AMD Radeon RX 6900 XT", 100_300, 4)]);
    machine.set("STRATA_GPU_TIMEOUT_MS", "600000");
    copy(&strata_sim::released("granite.gguf"), &machine.home.join("diary.gguf"));
    let own = [("model", "~/diary.gguf".into()), ("max_context", "99".into()), ("threads", "1".into())];
    let settings = simulator.settings().into_iter().chain(own).map(|(key, value)| format!("{key} = {value:?}\n"));
    write(&machine.prefix().join("etc/strata.toml"), String::from_iter(settings));
    let config = machine.config();

    machine.run("report --tokens 8").succeeds();
    let report = fs::read_to_string(machine.home.join("strata-report.txt")).unwrap();
    let kernels = ["filling VRAM: ", "% of VRAM's; prefill", "dense attention", "experts ("];
    let switches = ["dense_mmq = false: ", "env.GPU_MAX_HW_QUEUES = 2: ", "graphs = false: ", "librocblas.so.5 is not"];
    for expected in ["self-check: passed", "RX 6900 XT"].iter().chain(&kernels).chain(&switches) {
        assert!(report.contains(expected), "no {expected:?} in\n{report}");
    }
    assert!(!report.contains("diary") && !report.contains(machine.path("").to_str().unwrap()), "{report}");
    assert_eq!(machine.config(), config);
}

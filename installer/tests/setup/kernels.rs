//! The `kernels` command, with made-up compilers for the choices and real ones for the modules.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;
use strata_sim::provided;

use crate::support::machine::{NEVER, clang, compiler_script, nvcc};
use crate::support::server::Server;
use crate::support::{Ran, Sandbox, inventory, run};

fn build(machine: &Sandbox, arch: &str) -> Ran {
    machine.run(&format!("kernels --arch {arch} --out out"))
}

fn stamp(machine: &Sandbox, arch: &str) -> Value {
    serde_json::from_slice(&fs::read(machine.home.join(format!("out/{arch}/stamp.json"))).unwrap()).unwrap()
}

fn assert_elf(machine: &Sandbox, arch: &str) {
    let stamp = stamp(machine, arch);
    assert!(stamp["modules"].as_object().unwrap().len() > 5);
    for (name, size) in stamp["modules"].as_object().unwrap() {
        let module = fs::read(machine.home.join("out").join(arch).join(name)).unwrap();
        assert!(module.starts_with(b"\x7fELF") && *size == module.len(), "{name}");
    }
}

/// The arguments of each call of the compiler, less folders and what CMake adds to track headers.
fn calls(machine: &Sandbox) -> BTreeSet<BTreeSet<String>> {
    let text = fs::read_to_string(machine.home.join("calls")).unwrap();
    let is_kept = |word: &&str| !word.starts_with("-M") && !word.ends_with(".d");
    let words =
        |line: &str| line.split(' ').filter(is_kept).map(|word| word.rsplit('/').next().unwrap().into()).collect();
    text.lines().map(words).collect()
}

#[test]
fn without_cmake_the_compiler_gets_the_same_flags() {
    for arch in ["sm_89", "sm_90", "compute_89", "gfx1030", "gfx1201"] {
        let [alone, under_cmake] = [&[][..], &["cmake", "ninja"]].map(|tools| {
            let machine = Sandbox::new();
            machine.link_tools(tools);
            machine.cuda("13.0.88", NEVER);
            clang(&machine.path("bin/clang-20"));
            assert_eq!(build(&machine, arch).succeeds().stderr.contains("under CMake"), !tools.is_empty());
            let mut stamp = stamp(&machine, arch);
            stamp["compiler"].take();
            (calls(&machine), stamp)
        });
        assert_eq!(alone, under_cmake, "{arch}");
    }
}

#[test]
fn a_failing_compiler_gives_way_to_the_next_and_a_rerun_compiles_nothing() {
    let machine = Sandbox::new();
    machine.cuda("13.2.0", "probe");
    machine.cuda("13.1.0", "ngram");
    machine.cuda("13.0.88", NEVER);
    build(&machine, "sm_86").succeeds().says("nvcc 13.2.0 at").says("cannot build for sm_86: x.h(3): error");
    assert_eq!(stamp(&machine, "sm_86")["compiler"], "nvcc 13.0.88");

    fs::remove_dir_all(machine.path("root/usr/local/cuda-13.1.0")).unwrap();
    let before = inventory(&machine.home);
    build(&machine, "sm_86").succeeds();
    assert_eq!(inventory(&machine.home), before);
}

#[test]
fn a_newer_card_with_no_compiler_takes_the_ptx_at_hand() {
    let machine = Sandbox::new();
    machine.cuda("13.0.88", NEVER);
    let installed = machine.prefix().join("lib/strata/kernels");
    run(machine.command("kernels --arch compute_89 --out").arg(installed)).succeeds();
    machine.nvidia(&["0, NVIDIA GeForce RTX 5090, 32607, 12.0, 580.95.05"]);
    machine.run("plan").succeeds().says("sm_120: built by nvcc");
    fs::remove_dir_all(machine.path("root/usr/local")).unwrap();
    machine.run("plan").succeeds().says("compute_89 (no compiler here");
    machine.nvidia(&["0, NVIDIA GeForce RTX 3060, 12288, 8.6, 580.95.05"]);
    machine.run("plan").succeeds().says("sm_86: built by a private copy");
}

#[test]
fn a_failed_build_shows_the_error_and_its_log_and_leaves_no_modules() {
    let machine = Sandbox::new();
    machine.link_tools(&["cmake", "make"]);
    machine.cuda("13.0.88", "ngram");
    let failed = build(&machine, "sm_86").exits(1).says("  | x.h(3): error: this compiler is broken");
    let log = failed.stderr.split_once("The whole log is ").unwrap().1.trim();
    assert!(fs::read_to_string(log).unwrap().contains("a remark") && !failed.stderr.contains("a remark"));
    assert!(!machine.home.join("out").exists());
}

#[test]
fn offline_and_without_a_compiler_it_gives_this_distributions_command() {
    let machine = Sandbox::new();
    build(&machine, "gfx1100").exits(2).says("--offline forbids the network").says("sudo apt install clang-19 lld-19");
    for (distribution, hint) in [("arch", "sudo pacman -S cuda"), ("rhel", "sudo dnf"), ("void", "CUDA toolkit 13")] {
        machine.host(distribution, 32);
        build(&machine, "sm_86").exits(2).says(hint);
    }
}

#[test]
fn rocm_comes_from_a_wheel_and_a_wheel_with_another_hash_is_refused() {
    let compiler = format!("#!/bin/sh\n{}", compiler_script("AMD clang version 22.0.0", NEVER));
    let files = [("_rocm_sdk_core/lib/llvm/bin/clang", &*compiler), ("_rocm_sdk_core/lib/libamdhip64.so.7", "")];
    let server = Server::start();
    let mut machine = Sandbox::new();
    server.add_wheel("rocm-sdk-core", "10.0.1", &files);
    server.add_wheel("nvidia-cuda-nvrtc", "13.0.88", &files);
    machine.connect(&server);
    build(&machine, "gfx1201").succeeds().says("a private copy of ROCm");
    assert_eq!(stamp(&machine, "gfx1201")["compiler"], "clang 22.0.0");
    server.state().requests.clear();
    build(&machine, "gfx1030").succeeds();
    assert_eq!(server.state().requests, []);
    build(&machine, "sm_86").exits(1).says("does not match its published hash");
}

/// A machine whose paths no shell would take unquoted, with a link to a real toolkit.
fn awkward(toolkit: &Path, variable: &'static str) -> Sandbox {
    let mut machine = Sandbox::new();
    machine.home = machine.path("root/Zoë's \"big\" $PC");
    fs::create_dir(&machine.home).unwrap();
    std::os::unix::fs::symlink(toolkit, machine.home.join("toolkit")).unwrap();
    machine.set(variable, machine.home.join("toolkit"));
    machine.set("TMPDIR", machine.home.clone());
    machine
}

#[test]
fn cmake_builds_under_awkward_paths() {
    let mut machine = awkward(Path::new("/nowhere"), "ROCM_PATH");
    machine.link_tools(&["cmake", "ninja"]);
    nvcc(&machine.home.join("cuda/bin/nvcc"), "13.0.88", "PC");
    machine.set("CUDA_HOME", machine.home.join("cuda"));
    build(&machine, "sm_75").succeeds().says("under CMake");
    assert_eq!(stamp(&machine, "sm_75")["arch"], "sm_75");
}

#[test]
fn nvrtc_builds_every_module_with_nothing_on_the_path() {
    let Some(toolkit) = provided("TEST_CUDA") else { return };
    let machine = awkward(&toolkit, "CUDA_HOME");
    build(&machine, "sm_75").succeeds().says("built by NVRTC");
    assert_elf(&machine, "sm_75");
}

#[test]
#[ignore = "slow: scripts/test-release runs it"]
fn hiprtc_builds_every_module_with_nothing_on_the_path() {
    let Some(libraries) = provided("TEST_ROCM") else { return };
    let machine = awkward(libraries.parent().unwrap(), "ROCM_PATH");
    build(&machine, "gfx1030").succeeds().says("built by hiprtc");
    assert_elf(&machine, "gfx1030");
}

//! Which card, compiler and runtime setup takes, under the variables and drivers that real PCs have.

use std::fs;

use serde_json::{Value, json};

use crate::support::machine::NEVER;
use crate::support::server::Server;
use crate::support::{Sandbox, run, script, write};

const RX_6700_XT: (&str, u32, u64) = ("AMD Radeon RX 6700 XT", 100_301, 12);
const RX_7900_XTX: (&str, u32, u64) = ("AMD Radeon RX 7900 XTX", 110_000, 24);
const R9700: (&str, u32, u64) = ("AMD Radeon AI PRO R9700", 120_001, 32);

/// The plan under variables such as `A=1;B=2`.
fn plan_with(machine: &Sandbox, variables: &str) -> Value {
    let mut command = machine.command("plan --json");
    command.envs(variables.split(';').filter_map(|variable| variable.split_once('=')));
    serde_json::from_str(&run(&mut command).succeeds().stdout).unwrap()
}

/// The architecture and the number of the chosen card.
fn choice(plan: &Value) -> String {
    plan["archs"][0].as_str().map_or("cpu".into(), |arch| format!("{arch} {}", plan["settings"]["gpu"]))
}

#[test]
fn radeons_are_chosen_as_rocr_and_hip_choose_them() {
    let machine = Sandbox::new();
    machine.amd(&[RX_6700_XT, RX_7900_XTX, R9700]);
    for (variables, expected) in [
        ("", "gfx1201 2"),
        ("ROCR_VISIBLE_DEVICES= 1, 0", "gfx1100 0"),
        ("ROCR_VISIBLE_DEVICES=0,gpu-FFFFFFFFFFFFFFFE", "gfx1100 1"),
        ("ROCR_VISIBLE_DEVICES=0,GPU-ffff,2", "gfx1031 0"),
        ("ROCR_VISIBLE_DEVICES=0,0,2", "gfx1031 0"),
        ("ROCR_VISIBLE_DEVICES=", "cpu"),
        ("HIP_VISIBLE_DEVICES=0,0,2", "gfx1201 1"),
        ("HIP_VISIBLE_DEVICES=1,7,2", "gfx1100 0"),
        ("HIP_VISIBLE_DEVICES=GPU-fffffffffffffffe", "gfx1100 0"),
        ("HIP_VISIBLE_DEVICES=-1", "cpu"),
        ("CUDA_VISIBLE_DEVICES=1", "gfx1100 0"),
        ("CUDA_VISIBLE_DEVICES=1;HIP_VISIBLE_DEVICES=0", "gfx1031 0"),
        ("ROCR_VISIBLE_DEVICES=2,0;HIP_VISIBLE_DEVICES=1", "gfx1031 0"),
    ] {
        assert_eq!(choice(&plan_with(&machine, variables)), expected, "{variables}");
    }
    assert_eq!(plan_with(&machine, "CUDA_VISIBLE_DEVICES=1")["env"], json!({"CUDA_VISIBLE_DEVICES": "1"}));

    // A container that was given the last card alone.
    (128..130).for_each(|minor| fs::remove_file(machine.path(&format!("root/dev/dri/renderD{minor}"))).unwrap());
    assert_eq!(choice(&plan_with(&machine, "")), "gfx1201 0");
}

#[test]
fn a_disguised_radeon_gets_the_kernels_that_its_runtime_asks_for() {
    let machine = Sandbox::new();
    machine.amd(&[("AMD Radeon 680M", 100_305, 2), ("AMD Radeon RX 7600", 110_002, 8)]);
    for (variables, expected, note) in [
        ("HSA_OVERRIDE_GFX_VERSION=11.0.0", "gfx1100 1", ""),
        ("HSA_OVERRIDE_GFX_VERSION=10.3.0", "gfx1030 0", "=10.3.0 makes this gfx1102 pass for a gfx1030"),
        ("HSA_OVERRIDE_GFX_VERSION=10.3.0;HSA_OVERRIDE_GFX_VERSION_2=11.0.1", "gfx1101 1", ""),
        ("HSA_OVERRIDE_GFX_VERSION=gfx1100", "cpu", "=gfx1100 stops ROCm"),
    ] {
        let plan = plan_with(&machine, variables);
        assert_eq!(choice(&plan), expected, "{variables}");
        assert!(plan["notes"].to_string().contains(note), "{variables}: {}", plan["notes"]);
    }
    let plan = plan_with(&machine, "HSA_OVERRIDE_GFX_VERSION_2=11.0.0");
    assert_eq!(plan["env"], json!({"HSA_OVERRIDE_GFX_VERSION_2": "11.0.0"}));

    write(&machine.prefix().join("etc/strata.toml"), "[env]\nHSA_OVERRIDE_GFX_VERSION = '11.0.0'");
    assert_eq!(choice(&plan_with(&machine, "")), "gfx1100 1");
    assert_eq!(choice(&plan_with(&machine, "HSA_OVERRIDE_GFX_VERSION=11.0.1")), "gfx1101 1");
}

#[test]
fn nvidias_cards_are_chosen_by_number_uuid_or_mig_device() {
    let machine = Sandbox::new();
    let smi = "case $1 in
        *=uuid) echo 'GPU-aa11\nGPU-aa22' ;;
        -L) echo 'GPU 0: x\nGPU 1: y (UUID: GPU-aa22)\n  MIG 1g.10gb     Device  0: (UUID: MIG-bb33)' ;;
        *) echo '0, RTX 3060, 12288, 8.6, 580.95\n1, H100, 81559, 9.0, 580.95' ;; esac";
    script(&machine.path("bin/nvidia-smi"), smi);
    for (value, expected) in [
        ("GPU-aa1", "sm_86 0"),
        ("0,GPU-aa22", "sm_90 1"),
        ("0,-1,1", "sm_86 0"),
        ("GPU-aa", "cpu"),
        ("", "cpu"),
        ("MIG-bb33", "sm_90 0"),
        ("MIG-GPU-aa22/1/0", "sm_90 0"),
    ] {
        let plan = plan_with(&machine, &format!("CUDA_VISIBLE_DEVICES={value}"));
        assert_eq!(choice(&plan), expected, "{value}");
        assert_eq!(plan["gpus"][1]["vram_bytes"] == 10_000_000_000u64, value.starts_with("MIG"), "{value}");
    }
}

#[test]
fn an_apu_has_its_carve_out_or_a_share_of_the_ram_and_nothing_is_counted_twice() {
    let device = "sys/class/drm/renderD128/device";
    for (ram, carve_out, gtt, vram, model, memory) in [
        (32, 96, 16, 96, "qwen-ud-q4_k_xl", "the whole model in VRAM"),
        (64, 64, 31, 64, "qwen-ud-q4_k_xl", "RAM holds only the experts that VRAM does not"),
        (128, 1, 62, 62, "qwen-ud-q4_k_xl", "every expert in RAM"),
        (64, 1, 56, 56, "qwen-ud-iq4_xs", "read from disk"),
        (112, 16, 56, 56, "qwen-q2_0", "The BIOS sets 16.0 GiB aside"),
    ] {
        let machine = Sandbox::new();
        machine.host("fedora", ram);
        machine.amd(&[("", 110_501, carve_out)]);
        machine.system_file(&format!("{device}/mem_info_gtt_total"), &(gtt * (1u64 << 30)).to_string());
        assert_eq!(plan_with(&machine, "")["gpus"][0]["vram_bytes"], vram * (1u64 << 30));
        machine.run(&format!("plan --model {model}")).succeeds().says(memory);
    }
}

#[test]
fn a_rocm_that_is_too_old_for_the_card_is_passed_over() {
    for (card, versions, runtime, note) in [
        (R9700, &["6.3.3"][..], "a private copy of ROCm 10.0.0", "gfx1201 needs ROCm 6.4.1"),
        (R9700, &["6.4.1"], "ROCm 6.4.1 at", ""),
        (RX_7900_XTX, &["6.0.2"], "ROCm 6.0.2 at", ""),
        (("", 110_501, 1), &["7.2.1", "7.10.0"], "ROCm 7.2.1 at", "AMD does not support gfx1151 on it"),
    ] {
        let machine = Sandbox::new();
        machine.amd(&[card]);
        versions.iter().for_each(|version| machine.rocm(version));
        machine.run("plan").succeeds().says(&format!("Runtime   {runtime}")).says(note);
    }
}

const ROCMINFO: &str = r#"[ "$HSA_ENABLE_DXG_DETECTION" = 1 ] && echo 'WSL environment detected.
*******
Agent 1
*******
  Name:                    AMD Ryzen 7 7800X3D 8-Core Processor
  Device Type:             CPU
      Size:                    32000000(0x1e84800) KB
*******
Agent 2
*******
  Name:                    gfx1100
  Marketing Name:          AMD Radeon RX 7900 XTX
  Device Type:             GPU
  Memory Properties:
  Pool Info:
      Size:                    25165824(0x1800000) KB
  ISA Info:
      Name:                    amdgcn-amd-amdhsa--gfx1100'"#;

fn wsl() -> Sandbox {
    let machine = Sandbox::new();
    machine.system_file("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n");
    machine.system_file("usr/lib/wsl/drivers/u0198633.inf_amd64_f6/B025777/amdxc64.so", "");
    machine
}

#[test]
fn under_wsl_a_radeon_runs_on_the_rocm_that_sees_it() {
    let machine = wsl();
    ["7.2.1", "7.14.0"].iter().for_each(|version| machine.rocm(version));
    machine.run("plan").succeeds().says("the CPU").says("Windows has a Radeon's driver");
    script(&machine.path("root/opt/rocm-7.2.1/bin/rocminfo"), ROCMINFO);
    machine.run("plan").succeeds().says("RX 7900 XTX, gfx1100, 24.0 GiB").says("Runtime   ROCm 7.2.1 at");
    assert_eq!(plan_with(&machine, "")["env"], json!({"HSA_ENABLE_DXG_DETECTION": "1"}));
}

#[test]
fn under_wsl_setup_fetches_the_rocm_that_finds_the_radeon_and_rocblas_where_that_is_wanted() {
    let mut machine = wsl();
    machine.program = Sandbox::with_release().program;
    let server = Server::start();
    let core = [
        ("_rocm_sdk_core/bin/rocminfo", &*format!("#!/bin/sh\n{ROCMINFO}")),
        ("_rocm_sdk_core/lib/libamdhip64.so.7", ""),
    ];
    server.add_wheel("rocm-sdk-core", "10.0.0", &core);
    server.add_wheel("rocm-sdk-libraries", "10.0.0", &[("_rocm_sdk_libraries/lib/librocblas.so.5", "")]);
    server.add_wheel("rocm-sdk-device-gfx1100", "10.0.0", &[("_rocm_sdk_libraries/lib/rocblas/library/x.dat", "")]);
    machine.connect(&server);
    // These wheels hold no compiler, which is where the install ends.
    let ran = machine.install("--backend hip --set hip_prompt_f16=true").exits(2);
    ran.says("RX 7900 XTX, gfx1100").says("ROCm 10.0.0, with rocBLAS").says("no compiler builds the kernels");
    let libraries = machine.home.join(".cache/strata/toolchains/rocm-10.0.0-gfx1100/_rocm_sdk_libraries/lib");
    assert!(["librocblas.so.5", "rocblas/library/x.dat"].iter().all(|file| libraries.join(file).exists()));
}

#[test]
fn a_driver_of_cuda_12_gets_kernels_that_it_can_load() {
    let machine = Sandbox::new();
    machine.cuda("13.0.88", NEVER);
    run(machine.command("kernels --arch sm_86 --out").arg(machine.prefix().join("lib/strata/kernels"))).succeeds();
    let plan_on = |driver: &str| {
        machine.nvidia(&[&format!("0, NVIDIA GeForce RTX 3060, 12288, 8.6, {driver}")]);
        machine.run("plan").succeeds()
    };
    plan_on("580.95.05").says("already built from this source");
    machine.cuda("11.5.119", NEVER);
    plan_on("525.60.13")
        .says("written for CUDA 12 or later")
        .says("a private copy of NVRTC 12.9.86")
        .says("driver 525.60.13 loads only what CUDA 12 builds");
    machine.cuda("12.4.131", NEVER);
    plan_on("550.163.01").says("sm_86: built by nvcc 12.4.131");
    plan_on("520.61.05").says("older than 525");
}

#[test]
fn a_compiler_that_is_known_to_be_wrong_for_the_card_builds_only_if_it_is_named() {
    let mut machine = Sandbox::new();
    ["13.2.51", "13.2.78", "12.8.93", "13.0.88"].iter().for_each(|version| machine.cuda(version, NEVER));
    for (arch, version) in
        [("sm_120", "13.0.88"), ("sm_121", "13.0.88"), ("compute_120", "13.0.88"), ("sm_89", "13.2.78")]
    {
        machine.run(&format!("plan --arch {arch}")).succeeds().says(&format!("{arch}: built by nvcc {version}"));
    }
    machine.set("STRATA_NVCC", "/usr/local/cuda-13.2.51/bin/nvcc");
    machine.run("plan --arch sm_120").says("built by nvcc 13.2.51").says("reported to build wrong kernels for sm_120");
}

//! What `plan` finds on made-up PCs.

use std::process::Command;

use strata_sim::{Knob, Simulator};

use crate::support::{GEFORCE, RADEON, SETUP, Sandbox, run};

const RTX_4070: &str = "0, NVIDIA GeForce RTX 4070, 12282, 8.9, 581.29";

#[test]
fn this_pc_has_cores_ram_and_a_disk() {
    let plan = run(Command::new(SETUP).args(["plan", "--json", "--offline", "--backend", "cpu"])).succeeds().stdout;
    let facts = serde_json::from_str::<serde_json::Value>(&plan).unwrap()["facts"].take();
    for topic in ["CPU", "RAM", "Disk"] {
        let fact = facts.as_array().unwrap().iter().find(|fact| fact["topic"] == topic).expect(&plan);
        assert!(!fact["text"].as_str().unwrap().starts_with("0 "), "{fact}");
    }
}

#[test]
fn rtx_4070() {
    let machine = Sandbox::new();
    machine.host(64, &[GEFORCE]);
    machine.nvidia_in(&machine.path("bin"), RTX_4070);
    machine.assert_plan_is("windows_rtx_4070");
}

#[test]
fn cards_without_drivers() {
    let machine = Sandbox::new();
    machine.host(16, &[r"ROOT\BasicDisplay\0000", GEFORCE, RADEON]);
    machine.assert_plan_is("windows_without_drivers");
    machine.nvidia_in(&machine.home, RTX_4070);
    machine.run("plan").succeeds().says("the CPU (no GPU was found)");
}

#[test]
fn a_radeon_that_the_drivers_runtime_sees_and_an_old_sdk_does_not() {
    strata_sim::needs_simulator!();
    let mut machine = Sandbox::new();
    let simulator = Simulator::default();
    simulator.set(Knob::Arch, 0x1201);
    simulator.set(Knob::VramBytes, 16 << 30);
    machine.host(64, &[RADEON]);
    machine.hip_runtime(&simulator, r"Windows\System32");
    machine.system_file(r"Program Files\AMD\ROCm\6.1\bin\amdhip64_6.dll", "");
    // Neither means anything to HIP on Windows.
    machine.set("ROCR_VISIBLE_DEVICES", "7");
    machine.set("HSA_OVERRIDE_GFX_VERSION", "10.3.0");
    machine.assert_plan_is("windows_radeon");
    run(machine.command("plan").env("HIP_VISIBLE_DEVICES", "1")).succeeds().says("HIP_VISIBLE_DEVICES hides it");

    machine.hip_runtime(&simulator, r"Elsewhere\HIP\bin");
    machine.system_file(r"Elsewhere\HIP\bin\hiprtc0701.dll", "");
    machine.set("HIP_PATH", r"C:\Elsewhere\HIP\");
    machine.run("plan").succeeds().says("Runtime   ROCm 7.1 at").says("hiprtc0701.dll cannot build for gfx1201");
}

#[test]
fn the_nvrtc_of_each_toolkit_is_found_and_needs_no_visual_studio() {
    let mut machine = Sandbox::new();
    let usual = r"Program Files\NVIDIA GPU Computing Toolkit\CUDA";
    for (folder, major, version) in [
        (&*format!(r"{usual}\v13.0\bin\x64"), 13, 130),
        (&format!(r"{usual}\v12.8\bin"), 12, 128),
        (r"CUDA\bin", 12, 129),
    ] {
        for name in [format!("64_{major}0_0"), format!("64_{major}0_0.alt"), format!("-builtins64_{version}")] {
            machine.system_file(&format!(r"{folder}\nvrtc{name}.dll"), "");
        }
    }
    machine.set("CUDA_PATH_V12_9", r"D:\CUDA");
    let refused = machine.run("kernels --arch sm_120 --out out").exits(2).says("Visual Studio is not needed").stderr;
    for expected in [
        format!(r"NVRTC 13.0 at C:\{usual}\v13.0\bin\x64\nvrtc64_130_0.dll cannot build"),
        r"NVRTC 12.9 at C:\CUDA\bin\nvrtc64_120_0.dll cannot build".into(),
        r"v12.8\bin\nvrtc64_120_0.dll is passed over: it is reported to build wrong kernels".into(),
    ] {
        assert!(machine.redact(&refused).contains(&expected), "no {expected} in\n{refused}");
    }
}

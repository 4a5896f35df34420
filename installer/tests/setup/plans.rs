//! What `plan` prints on made-up machines.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::machine::NEVER;
use crate::support::{Sandbox, inventory, run, script, write};

const RTX_3060: &str = "0, NVIDIA GeForce RTX 3060, 12288, 8.6, 580.95.05";
const R9700: (&str, u32, u64) = ("AMD Radeon AI PRO R9700", 120_001, 32);
const RX_6900_XT: (&str, u32, u64) = ("AMD Radeon RX 6900 XT", 100_300, 16);

fn json_of(machine: &Sandbox, options: &str) -> Value {
    serde_json::from_str(&machine.run(&format!("plan --json {options}")).succeeds().stdout).unwrap()
}

fn selected(plan: &Value) -> Vec<&str> {
    let cards = plan["gpus"].as_array().unwrap().iter().filter(|card| card["selected"] == true);
    cards.map(|card| card["arch"].as_str().unwrap()).collect()
}

/// Compares the plan with its snapshot, and returns it as JSON.
fn snapshot(name: &str, machine: &Sandbox) -> Value {
    machine.assert_plan_is(name);
    json_of(machine, "")
}

#[test]
fn rx_6900_xt() {
    let machine = Sandbox::new();
    machine.amd(&[RX_6900_XT]);
    machine.system_file("sys/class/drm/renderD128/device/drm/card1/card1-DP-1/status", "connected\n");
    let plan = snapshot("rx_6900_xt", &machine);
    assert_eq!(plan["build"], json!({"PREFILL_MMQ": true, "MMQ_KQUANTS": true, "WMMA": false}));
    assert_eq!((&plan["backend"], &plan["archs"], &plan["env"]), (&json!("hip"), &json!(["gfx1030"]), &json!({})));
}

#[test]
fn r9700_after_an_integrated_gpu() {
    let machine = Sandbox::new();
    machine.amd(&[("AMD Radeon 780M", 110_003, 2), R9700]);
    machine.rocm("7.2.1");
    machine.rocm("7.10.0");
    let plan = snapshot("r9700_after_an_integrated_gpu", &machine);
    assert_eq!((selected(&plan), &plan["gpus"][1]["vram_bytes"]), (vec!["gfx1201"], &json!(32u64 << 30)));
    assert_eq!((&plan["build"]["WMMA"], &plan["env"]), (&json!(true), &json!({"GPU_MAX_HW_QUEUES": "2"})));
    assert_eq!(selected(&json_of(&machine, "--gpu 0")), ["gfx1103"]);
    let wanting = |version| run(machine.command("plan").env("STRATA_ROCM_VERSION", version));
    wanting("7.2").says("Runtime   ROCm 7.2.1 at");
    wanting("7.14.0").says("Runtime   a private copy of ROCm 7.14.0");
}

#[test]
fn strix_halo() {
    let machine = Sandbox::new();
    machine.host("fedora", 128);
    machine.amd(&[("", 110_501, 1)]);
    assert_eq!(snapshot("strix_halo", &machine)["gpus"][0]["vram_bytes"], 96u64 << 30);
}

#[test]
fn rtx_3060() {
    let machine = Sandbox::new();
    machine.nvidia_at("bin/nvidia-smi", &[RTX_3060], "Enabled");
    assert_eq!(snapshot("rtx_3060", &machine)["archs"], json!(["sm_86"]));
    let unattended = json_of(&machine, "--yes");
    assert!(unattended["model"] == "granite" && unattended["download_bytes"].as_u64().unwrap() < 5_000_000_000);
}

#[test]
fn the_kv_cache_is_int8_only_for_a_context_that_was_asked_for_and_would_fit_in_no_other_way() {
    let machine = Sandbox::new();
    machine.nvidia(&[RTX_3060]);
    for (settings, expected) in [
        ("", "fp16"),
        ("--set max_context=131072", "fp16"),
        ("--set max_context=262144", "fp16"),
        ("--set max_context=262144 --set kv_resident=0", "int8"),
        ("--set max_context=131072 --set kv_resident=0 --set parallel=2", "fp16"),
        ("--set max_context=131072 --set kv_resident=0 --set vram_reserve_mib=4096", "int8"),
        ("--set parallel=32", "fp16"),
        ("--set max_context=262144 --set kv_resident=8192", "fp16"),
    ] {
        let plan = json_of(&machine, &format!("--model qwen-q2_0 {settings}"));
        assert_eq!(plan["settings"]["kv"], expected, "{settings:?}");
    }
    let long = "plan --model qwen-q2_0 --set max_context=262144 --set kv_resident=0";
    machine.run(long).says("int8 (lossy, but in fp16 a context of 262144 would not fit");
    machine.run(&format!("{long} --set kv=fp16")).says("kv = fp16 (your setting)").says("may not fit");
}

#[test]
fn the_memory_line_follows_the_engines_ram_settings() {
    let machine = Sandbox::new();
    machine.nvidia(&[RTX_3060]);
    for (setting, expected) in [
        ("resident_budget_gib=40", "every expert in RAM"),
        ("resident_experts=true", "only the experts that VRAM does not"),
        ("resident_budget_gib=8", "read from disk"),
        ("mmap_experts=true", "read from disk"),
    ] {
        machine.run(&format!("plan --model qwen-q2_0 --set {setting}")).says(expected);
    }
    machine.run("plan --model qwen3.5-27b").says("RAM holds the feed-forward layers that VRAM does not");
}

#[test]
fn rtx_5090_whose_newest_nvcc_fails() {
    let mut machine = Sandbox::new();
    machine.host("arch", 96);
    machine.nvidia(&["0, NVIDIA GeForce RTX 5090, 32607, 12.0, 610.12"]);
    machine.cuda("13.10.1", "probe");
    machine.cuda("13.2.86", NEVER);
    machine.cuda("12.8.93", NEVER);
    machine.set("CUDA_HOME", "/usr/local/cuda-gone");
    machine.set("ROCM_PATH", "/opt/rocm-gone");
    assert_eq!(selected(&snapshot("rtx_5090_whose_newest_nvcc_fails", &machine)), ["sm_120"]);
}

#[test]
fn two_cards() {
    let mut machine = Sandbox::new();
    machine.nvidia(&[RTX_3060, "1, NVIDIA GeForce RTX 4090, 24564, 8.9, 580.95.05"]);
    machine.cuda("13.0.88", NEVER);
    assert_eq!(selected(&snapshot("two_cards", &machine)), ["sm_89"]);
    assert_eq!(selected(&json_of(&machine, "--arch 8.6")), ["sm_86"]);
    let both = json_of(&machine, "--gpu 0,1");
    assert_eq!((selected(&both), &both["archs"]), (vec!["sm_86", "sm_89"], &json!(["sm_86", "sm_89"])));
    machine.run("plan --gpu 2").exits(2).says("there is no GPU 2");
    machine.set("CUDA_VISIBLE_DEVICES", "1");
    let plan = json_of(&machine, "");
    assert_eq!((selected(&plan), &plan["settings"]["gpu"]), (vec!["sm_89"], &json!(0)));
    assert_eq!(plan["env"]["CUDA_VISIBLE_DEVICES"], "1");
}

#[test]
fn both_vendors() {
    let machine = Sandbox::new();
    machine.nvidia(&[RTX_3060]);
    machine.amd(&[R9700]);
    assert_eq!(selected(&snapshot("both_vendors", &machine)), ["sm_86"]);
    assert_eq!(selected(&json_of(&machine, "--backend hip")), ["gfx1201"]);
    assert_eq!(selected(&json_of(&machine, "--backend cpu")), [""; 0]);
}

#[test]
fn wsl() {
    let machine = Sandbox::new();
    machine.host("ubuntu", 48);
    machine.system_file("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2\n");
    let card = "0, NVIDIA GeForce RTX 4070 Ti SUPER, 16376, 8.9, 581.29";
    machine.nvidia_at("root/usr/lib/wsl/lib/nvidia-smi", &[card], "");
    assert_eq!(snapshot("wsl", &machine)["backend"], "cuda");
}

#[test]
fn an_old_driver() {
    let machine = Sandbox::new();
    machine.host("ubuntu", 32);
    let old = "case $1 in *compute_cap*) exit 2 ;; *) echo '0, NVIDIA GeForce RTX 3080, 10240, 470.256.02' ;; esac";
    script(&machine.path("bin/nvidia-smi"), old);
    assert_eq!(snapshot("an_old_driver", &machine)["backend"], "cpu");
    machine.run("plan --backend cuda").exits(2).says("ubuntu-drivers");
}

#[test]
fn unsupported_cards() {
    let machine = Sandbox::new();
    machine.nvidia(&["0, NVIDIA GeForce GTX 1080 Ti, 11264, 6.1, 580.95.05"]);
    machine.amd(&[("AMD Radeon RX 5700 XT", 100_100, 8)]);
    assert_eq!(snapshot("unsupported_cards", &machine)["archs"], json!([]));
    machine.run("plan --arch gfx906").exits(2).says("gfx906 is not supported");
}

#[test]
fn no_access_to_kfd() {
    let machine = Sandbox::new();
    machine.amd(&[RX_6900_XT]);
    machine.rocm("6.4.3");
    fs::set_permissions(machine.path("root/dev/kfd"), Permissions::from_mode(0o000)).unwrap();
    assert!(snapshot("no_access_to_kfd", &machine)["notes"].to_string().contains("usermod"));
}

#[test]
fn no_gpu() {
    let machine = Sandbox::new();
    machine.system_file("proc/self/cgroup", "0::/box/job\n");
    machine.system_file("sys/fs/cgroup/box/job/memory.max", "max\n");
    machine.system_file("sys/fs/cgroup/box/memory.max", "8589934592\n");
    assert_eq!(snapshot("no_gpu", &machine)["gpus"], json!([]));
    machine.run("plan --backend hip").exits(2).says("no card for it");
    assert_eq!(json_of(&machine, "--arch gfx1100")["backend"], "hip");
}

#[test]
fn sixteen_gb_of_ram() {
    let machine = Sandbox::new();
    machine.host("debian", 16);
    machine.nvidia(&[RTX_3060]);
    assert_eq!(snapshot("sixteen_gb_of_ram", &machine)["model"], "gemma-4-26b");
}

#[test]
fn fuzz_damaged_system_files_still_give_a_plan() {
    let machine = Sandbox::new();
    machine.amd(&[R9700, RX_6900_XT]);
    let files: Vec<_> =
        inventory(&machine.path("root")).into_keys().map(|file| (fs::read(&file).unwrap(), file)).collect();
    strata_sim::fuzz(40, |random| {
        for (content, file) in &files {
            let (start, end) = content.split_at(random.usize(..=content.len()));
            let stray: &[u8] = random.choice([&b""[..], b"\xff", b"\n", b"-", b"999999999", b"0"]).unwrap();
            write(file, [start, stray, if random.bool() { end } else { b"" }].concat());
        }
        let fields = ["0", "[N/A]", "", "18446744073709551615", "8.6", "-1", "580.1"];
        machine.nvidia(&[&Vec::from_iter((0..random.usize(3..7)).map(|_| random.choice(fields).unwrap())).join(", ")]);
        assert!(json_of(&machine, "")["notes"].is_array());
    });
    fs::remove_dir_all(machine.path("root")).unwrap();
    fs::create_dir(machine.path("root")).unwrap();
    assert!(json_of(&machine, "")["notes"].to_string().contains("/proc/meminfo cannot be read"));
}

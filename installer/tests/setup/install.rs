//! Installing on the CPU: reruns, mishaps, `doctor`, `import`, `calibrate` and `uninstall`.

use std::time::Instant;
use std::{fs, thread};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::{Sandbox, copy, inventory, run, tiny_model, write};

fn setting(machine: &Sandbox, key: &str) -> String {
    let listing = run(machine.command_of(machine.prefix().join("bin/strata")).args(["settings", "--json"]));
    let settings: Vec<Value> = serde_json::from_str(&listing.succeeds().stdout).unwrap();
    let value = &settings.iter().find(|setting| setting["key"] == key).unwrap()["value"];
    value.as_str().map_or(value.to_string(), str::to_owned)
}

fn assert_whole(machine: &Sandbox) {
    machine.run("doctor").succeeds();
    assert!(inventory(&machine.prefix()).keys().all(|file| !file.to_string_lossy().contains("strata-new")));
}

#[test]
fn a_rerun_changes_nothing_and_keeps_the_users_edits() {
    let mut machine = Sandbox::with_release();
    machine.home = machine.path("Zoë's \"big\" $PC #1");
    let model = machine.home.join("my 'models'/tiny é.gguf");
    copy(&tiny_model(), &model);
    let typed = "~/my 'models'/tiny é.gguf";
    run(machine.command("--yes --set spec=2 --model").arg(typed)).succeeds().says("Strata is installed");
    assert_eq!(setting(&machine, "model"), model.to_str().unwrap());

    let before = inventory(&machine.home);
    machine.run("--yes").succeeds().says("up to date");
    machine.program = machine.prefix().join("bin/strata-setup");
    machine.run("--yes").succeeds().says("up to date");
    assert_eq!(inventory(&machine.home), before);

    machine.edit_config("max_context = ", "# short on purpose\nthreads = 1\nmax_context = 200 # was ");
    machine.edit_config("[env]", "[env]\nMINE = \"yes\"");
    let edited = machine.config();
    machine.run("--yes").succeeds().says("max_context = 200 (your setting)");
    assert_eq!(machine.config(), edited);
    machine.install("").succeeds();
    assert_eq!(setting(&machine, "model"), tiny_model().to_str().unwrap());
    assert!(["# short on purpose", "MINE = \"yes\""].iter().all(|edit| machine.config().contains(edit)));
    assert_eq!([setting(&machine, "spec"), setting(&machine, "max_context")], ["2", "200"]);

    machine.edit_config("threads = 1", "thredas = 1");
    let broken = machine.config();
    machine.run("--yes").exits(2).says("did you mean threads?");
    assert_eq!(machine.config(), broken);
}

#[test]
fn a_rerun_replaces_the_int8_that_setup_wrote_and_keeps_the_users() {
    let machine = Sandbox::with_release();
    let fingerprint = |value: &str| format!("kv:{}", &hex::encode(Sha256::digest(Sha256::digest(value)))[..6]);
    machine.install("").succeeds();
    machine.edit_config("kv = \"auto\"", "kv = \"int8\"");
    machine.run("--yes").succeeds().says("kv = int8 (your setting)");
    assert_eq!(setting(&machine, "kv"), "int8");
    machine.edit_config(&fingerprint("auto"), &fingerprint("int8"));
    machine.run("--yes").succeeds();
    assert_eq!(setting(&machine, "kv"), "auto");
}

#[test]
fn a_bad_model_leaves_no_prefix() {
    let machine = Sandbox::with_release();
    write(&machine.home.join("short.gguf"), &fs::read(tiny_model()).unwrap()[..1 << 20]);
    machine.run("--yes --model short.gguf").exits(2).says("short.gguf").says("bytes are missing");
    machine.run("--yes --model absent.gguf").exits(2).says("absent.gguf: there is no such file");
    machine.install("--set kv=int3").exits(2).says("kv cannot be");
    assert!(!machine.prefix().exists());
}

#[test]
fn a_rerun_finishes_after_a_kill_at_any_time() {
    let machine = Sandbox::with_release();
    let start = Instant::now();
    machine.install("").succeeds();
    let whole = start.elapsed();
    // The first kill comes early; the others follow the prefix as it fills.
    for files in [0, 1, 3, 8, 13, 15] {
        fs::remove_dir_all(machine.prefix()).unwrap();
        let mut child = machine.command("--yes --model").arg(tiny_model()).spawn().unwrap();
        thread::sleep(whole / 8);
        while inventory(&machine.prefix()).len() < files && child.try_wait().unwrap().is_none() {
            thread::sleep(whole / 500);
        }
        child.kill().unwrap();
        child.wait().unwrap();
        machine.install("").succeeds();
        assert!(inventory(&machine.prefix()).keys().all(|file| !file.to_string_lossy().contains("strata-new")));
    }
    assert_whole(&machine);
}

#[test]
fn a_full_disk_leaves_the_earlier_install_as_it_was() {
    let machine = Sandbox::with_release();
    machine.install("").succeeds();
    // These two stand for an older version. The small one would fit, and the large one does not.
    let stale = ["include/strata.h", "lib/libstrata.a"].map(|file| machine.prefix().join(file));
    stale.iter().for_each(|file| write(file, "old"));
    let before = inventory(&machine.prefix());
    let rerun = machine.command("--yes");
    let limit = fs::metadata(crate::support::release().join("lib/libstrata.a")).unwrap().len() / 512 - 1;
    let mut limited = machine.command_of("/bin/sh");
    limited.args(["-c", &format!("trap '' XFSZ; ulimit -f {limit}; exec \"$0\" \"$@\"")]);
    run(limited.arg(rerun.get_program()).args(rerun.get_args())).exits(2).says("libstrata.a");
    assert_eq!(inventory(&machine.prefix()), before);
    machine.run("doctor").exits(2).says("include/strata.h has changed");
    machine.run("--yes").succeeds();
    assert_whole(&machine);
}

#[test]
fn two_setups_at_once_both_finish_and_uninstall_leaves_nothing() {
    let machine = Sandbox::with_release();
    thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| machine.install("").succeeds())).map(drop));
    assert_whole(&machine);
    machine.run("uninstall").exits(2).says("[y/N]");
    machine.run("uninstall --yes").succeeds();
    assert_eq!(inventory(&machine.home).len(), 0);
    machine.run("uninstall --yes").exits(2).says("not installed");
}

#[test]
fn uninstall_keeps_what_is_the_users() {
    let machine = Sandbox::with_release();
    let own = ["bin/other", "lib/strata/kernels/notes.txt"].map(|file| machine.prefix().join(file));
    own.iter().for_each(|file| write(file, "mine"));
    fs::create_dir(machine.prefix().join("include")).unwrap();
    machine.install("--set threads=1").succeeds();
    fs::remove_file(machine.prefix().join("lib/libstrata.so.0")).unwrap();
    machine.run("doctor").exits(2).says("lib/libstrata.so.0 is missing");
    machine.run("uninstall --yes").succeeds().says("holds your own settings");
    let left = Vec::from_iter(inventory(&machine.prefix()).into_keys());
    assert_eq!(left, [own[0].clone(), machine.prefix().join("etc/strata.toml"), own[1].clone()]);
    assert!(machine.prefix().join("include").exists() && !machine.prefix().join("lib/cmake").exists());
}

#[test]
fn import_carries_over_what_it_can_and_lists_the_rest() {
    let machine = Sandbox::with_release();
    let old = machine.home.join("Strata");
    copy(&tiny_model(), &old.join("models/m.gguf"));
    ["data/profile.bin", "tuning/gfx1030.txt", "rocm/lib/x"].iter().for_each(|file| write(&old.join(file), ""));
    let original = json!({
        "exe": "build/strata", "cwd": old, "backend": "cpu", "port": 8080, "api_key": "hunter2",
        "vision": {"gpu": true},
        "lib_dirs": ["rocm/lib", "/gone"],
        "env": {
            "GPU_MAX_HW_QUEUES": "2", "STRATA_SH_STREAM": "0", "STRATA_ROCBLAS_TUNING": "tuning", "STRATA_ODD": 1,
            "STRATA_GDN_SPLIT": 1,
        },
        "args": [
            "--pack", "packs/x", "--native", "models/m.gguf", "--expert-profile", "data/profile.bin", "--vision",
            "--max-context=512", "--spec", 4, "--kv", "q4_0", "--mtp", "mtp/rt", "--pool-workers", "1",
        ],
    });
    write(&machine.home.join("old.json"), format!("\u{feff}{original:#}").replace('\n', "\r\n"));
    let ran = machine.run("import old.json --yes").succeeds().says("only one DeltaNet decode kernel");
    let left_out = ran.stderr.lines().filter_map(|line| line.strip_prefix("Not carried over: ")?.split(':').next());
    let expected = "port, api_key, vision, lib_dirs /gone, STRATA_ODD, STRATA_GDN_SPLIT, --pack packs/x, --vision, \
         --kv q4_0, --mtp mtp/rt";
    assert_eq!(left_out.collect::<Vec<_>>().join(", "), expected);
    assert!(!ran.stderr.contains("hunter2") && machine.config().contains("GPU_MAX_HW_QUEUES = \"2\""));

    machine.run("--yes").succeeds().says("up to date");
    for (key, path) in [
        ("model", "models/m.gguf"),
        ("expert_profile", "data/profile.bin"),
        ("rocblas_tuning", "tuning"),
        ("library_dirs", "rocm/lib"),
    ] {
        assert_eq!(setting(&machine, key), old.join(path).to_str().unwrap());
    }
    let numbers = ["max_context", "spec", "sh_stream", "threads"].map(|key| setting(&machine, key));
    assert_eq!(numbers, ["512", "4", "false", "2"]);
    write(&machine.home.join("old.json"), "args = 1");
    machine.run("import old.json --yes").exits(2).says("old.json is not a run config");
}

#[test]
fn calibration_leaves_the_users_values_and_outlasts_a_rerun() {
    let machine = Sandbox::with_release();
    machine.install("--set threads=1").succeeds();
    let ran = machine.run("calibrate --tokens 8").succeeds().says("threads stays as you set it").says("spec = 1: ");
    assert!(!ran.stderr.contains("left out"), "{}", ran.stderr);
    let calibrated = machine.config();
    assert_eq!(calibrated.matches("# calibrated").count(), ran.stdout.matches("faster").count());
    machine.run("--yes").succeeds();
    assert_eq!(machine.config(), calibrated);
}

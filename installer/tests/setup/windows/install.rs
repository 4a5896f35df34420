//! From a release to an answer, an upgrade and the uninstall.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::{Duration, Instant};

use strata_sim::{Knob, Simulator, released};
use winreg::enums::{REG_EXPAND_SZ, REG_SZ};
use winreg::types::ToRegValue;

use crate::support::{RADEON, Sandbox, inventory, mirror, provided_release, run, write};

const RUN: &str = r"Software\Microsoft\Windows\CurrentVersion\Run";
const APPS: &str = r"Software\Microsoft\Windows\CurrentVersion\Uninstall";
const OWN_PATH: &str = r"%USERPROFILE%\bin;C:\Tools;";

fn with_release() -> Option<Sandbox> {
    let mut machine = Sandbox::new();
    mirror(&provided_release()?, &machine.path("release"));
    machine.program = machine.path(r"release\bin\strata-setup.exe");
    Some(machine)
}

/// A running program is deleted by another, a moment after its end.
fn assert_soon_empty(folder: &Path) {
    let start = Instant::now();
    while !inventory(folder).is_empty() {
        assert!(start.elapsed() < Duration::from_secs(60), "{:?}", inventory(folder));
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[test]
fn an_install_answers_is_upgraded_while_it_runs_and_removes_itself() {
    let Some(mut machine) = with_release() else { return };
    machine.home = machine.path("Zoë’s 电脑 & 'co' $1");
    let model = machine.home.join("my model é.gguf");
    write(&model, fs::read(released("granite.gguf")).unwrap());
    let (prefix, registry) = (machine.prefix(), machine.registry());
    let mut own_path = OWN_PATH.to_reg_value();
    own_path.vtype = REG_EXPAND_SZ;
    registry.key("Environment").set_raw_value("Path", &own_path).unwrap();

    let ran = run(machine.command("--yes --ask Why? --model").arg(&model)).succeeds();
    let ran = ran.says(r"Zoë’’s 电脑 & ''co'' $1\AppData\Local\Programs\Strata\bin;' + $env:Path  # a new terminal");
    assert!(!ran.stdout.trim().is_empty() && !ran.stderr.contains("warning"), "{}", ran.stderr);
    let path = registry.key("Environment").get_raw_value("Path").unwrap();
    assert_eq!((path.to_string(), path.vtype), (format!(r"{OWN_PATH}{}\bin;", prefix.display()), REG_EXPAND_SZ));
    let record = fs::read_to_string(prefix.join("lib/strata/installed.json")).unwrap();
    let files = ["bin/strata.dll", "lib/strata.lib", "include/strata.h", "lib/cmake/Strata/StrataConfig.cmake"];
    assert!(files.iter().all(|file| record.contains(file)) && !record.contains('\\'), "{record}");
    machine.run("service").succeeds();
    let strata = prefix.join(r"bin\strata.exe");
    let command = registry.key(RUN).get_raw_value("Strata").unwrap();
    assert_eq!((command.to_string(), command.vtype), (format!("\"{}\" serve", strata.display()), REG_SZ));

    // PowerShell saves the config, with a path that was pasted between double quotes.
    let own = format!("\u{feff}threads = 1\nchat_template = \"{}\"\n", machine.home.join("t.jinja").display());
    write(&machine.home.join("t.jinja"), "{{ messages[0].content }}");
    let saved = (own + &machine.config()).replace('\n', "\r\n");
    write(&prefix.join("etc/strata.toml"), Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)));
    let mut server = machine.command_of(&strata).args(["serve", "--port", "0"]).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(log.any(|line| line.contains("http://")));

    // A program may have any bytes after its end.
    let newer = machine.path(r"release\bin\strata.exe");
    let bytes = [fs::read(&newer).unwrap(), b"newer".into()].concat();
    fs::remove_file(&newer).unwrap();
    write(&newer, &bytes);
    machine.run("--yes --set spec=2").succeeds().says("The service runs as it was");
    assert!(fs::read(&strata).unwrap() == bytes && server.try_wait().unwrap().is_none());
    let config = machine.config();
    assert!(config.starts_with("\u{feff}threads = 1\r\n") && config.contains("spec = 2"), "{config}");
    assert_eq!(config.matches('\n').count(), config.matches("\r\n").count());

    machine.program = prefix.join(r"bin\strata-setup.exe");
    machine.run("uninstall --yes").exits(2).says("is in use, so nothing was changed");
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!(registry.key(APPS).enum_keys().count(), 1);
    let history = machine.home.join(r"AppData\Local\Strata\history");
    write(&history, "");
    machine.run("uninstall --yes --purge").succeeds().says("holds your own settings");
    assert_eq!(
        Vec::from_iter(inventory(&machine.home.join("AppData")).into_keys()),
        [prefix.join("etc/strata.toml"), history]
    );
    assert!(registry.key("Environment").get_raw_value("Path").unwrap() == own_path);
    assert_eq!(registry.key(RUN).enum_values().count() + registry.key(APPS).enum_keys().count(), 0);
    assert_soon_empty(&machine.path("temp"));
}

#[test]
fn a_radeon_runs_the_kernels_of_the_release_on_the_drivers_runtime() {
    strata_sim::needs_simulator!();
    let Some(mut machine) = with_release() else { return };
    let _registry = machine.registry();
    let simulator = Simulator::of_form("gfx1201");
    simulator.set(Knob::DefersLaunches, 1);
    machine.host(32, &[RADEON]);
    let kernels = machine.hip_runtime(&simulator, r"Windows\System32");
    mirror(&kernels, &machine.path(r"release\lib\strata\kernels"));
    machine.set("STRATA_GPU_TIMEOUT_MS", "600000");
    machine.set("STRATA_THREADS", "1");

    let ran = run(machine.command("--yes --prefix here --ask Why? --model").arg(released("granite.gguf"))).succeeds();
    assert!(!ran.says("already built from this source").stdout.trim().is_empty());
    let config = fs::read_to_string(machine.home.join("here/etc/strata.toml")).unwrap();
    assert!(config.contains("backend = \"hip\"") && config.contains("vram_reserve_mib"), "{config}");
    machine.run("uninstall --yes --prefix here").succeeds();
    assert!(!machine.home.join("here").exists());
}

#[test]
fn the_files_of_the_first_release_open() {
    let machine = Sandbox::new();
    for (name, place) in [("strata.toml", "etc"), ("granite.gguf", "etc"), ("installed.json", "lib/strata")] {
        write(&machine.prefix().join(place).join(name), fs::read(released(name)).unwrap());
    }
    machine.run("plan").succeeds().says("granite.gguf (it is installed)").says("Context   99 tokens");
    write(&machine.prefix().join("include/strata.h"), "");
    machine.run("uninstall --yes").succeeds().says("holds your own settings");
    assert!(!machine.prefix().join("include").exists() && !machine.prefix().join("lib").exists());
}

//! The ways to get Strata: the release archive, a checkout, and `cargo install`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::support::machine::NEVER;
use crate::support::{SETUP, Sandbox, binaries, copy, package, run, script, write};

#[test]
fn the_archive_installs_and_answers_with_nothing_on_the_path() {
    let Some(model) = strata_sim::real_model("smollm2-q8_0") else { return };
    let mut machine = Sandbox::new();
    let question = "What is the capital of France?";
    let archive = machine.path("strata.tar.gz");
    package(&archive, &machine.path("cache")).says("It needs glibc 2.");
    run(Command::new("tar").arg("-xf").arg(&archive).arg("-C").arg(&machine.home)).succeeds();
    let unpacked = machine.home.join(concat!("strata-", env!("CARGO_PKG_VERSION"), "-linux-x86_64"));
    let licences = fs::read_to_string(unpacked.join("share/doc/strata/LICENSES.txt")).unwrap();
    assert!(licences.contains("==== llguidance ") && !licences.contains("==== cbindgen "));

    machine.program = unpacked.join("bin/strata-setup");
    let ran = run(machine.command("--yes --model").arg(&model).args(["--ask", question])).succeeds();
    assert!(ran.stdout.contains("Paris") && !ran.stdout.contains("Plan"), "{}", ran.stdout);

    let frontend = machine.path("frontend");
    let mut compiler = Command::new("cc");
    compiler.arg(strata_sim::repository().join("examples/frontend.c")).arg("-I").arg(unpacked.join("include"));
    run(compiler.args(["-ldl", "-o"]).arg(&frontend)).succeeds();
    let answer = run(machine.command_of(frontend).args([&unpacked, &model])).succeeds().stdout;
    assert!(answer.split_whitespace().count() > 3, "{answer}");

    fs::remove_dir_all(unpacked).unwrap();
    fs::rename(machine.prefix(), machine.path("moved")).unwrap();
    let in_lib =
        ["libstrata.so", "libstrata.a", "pkgconfig/strata.pc", "cmake/Strata"].map(|name| format!("lib/{name}"));
    for file in in_lib.iter().map(String::as_str).chain(["bin/strata-setup", "include/strata.h"]) {
        assert!(machine.path("moved").join(file).exists(), "{file}");
    }
    let mut strata = machine.command_of(machine.path("moved/bin/strata"));
    run(strata.args(["run", "--temperature", "0", question])).succeeds().says("Paris");
}

/// A release build takes too long here, so a script stands in for that one call of cargo and hands over the test build.
#[test]
fn alone_it_unpacks_a_workspace_that_cargo_accepts_and_links_the_library() {
    let mut machine = Sandbox::new();
    machine.program = machine.home.join(".cargo/bin/strata-setup");
    copy(SETUP.as_ref(), &machine.program);
    machine.install("").exits(2).says("cargo was not found");

    machine.link_tools(&["cc", "as", "ld", "ar", "objcopy"]);
    let message = serde_json::json!({"executable": binaries().join("strata")});
    let build = format!("pwd >\"$HOME/workspace\"; echo '{message}'");
    let others = r#"echo '{"packages": []}'"#;
    script(&machine.path("bin/cargo"), &format!("case $1 in build) {build} ;; *) {others} ;; esac"));
    machine.install("").succeeds().says("built by cargo");
    assert!(machine.prefix().join("share/doc/strata/LICENSES.txt").exists());
    let workspace = fs::read_to_string(machine.home.join("workspace")).unwrap();
    assert_eq!(features(workspace.trim(), &["strata-cli"]).len(), features(".", &["strata-cli"]).len());
}

#[test]
fn an_install_packs_what_it_has_and_no_command_builds_before_it_is_refused() {
    let mut machine = Sandbox::with_release();
    ["12.9.86", "13.0.88"].iter().for_each(|version| machine.cuda(version, NEVER));
    machine.install("--arch sm_89").succeeds();
    machine.program = machine.prefix().join("bin/strata-setup");
    fs::remove_file(machine.home.join("calls")).unwrap();
    machine.run("package --out packed").succeeds().says("driver 580");
    assert!(machine.home.join("packed/lib/strata/kernels/sm_89/stamp.json").exists());

    write(&machine.home.join("file"), "");
    for command in [
        "package --arch sm_86 --out file/a.tar.gz",
        "kernels --arch sm_86 --out file/k",
        "--arch sm_86 -y --prefix file/p",
    ] {
        machine.run(command).exits(2).says("file is no folder");
    }
    machine.run("package --arch sm_86 --binaries absent").exits(2).says("libstrata_capi.a is missing");
    let licences = machine.prefix().join("share/doc/strata/LICENSES.txt");
    fs::rename(&licences, machine.path("licences")).unwrap();
    machine.run("package --arch sm_86").exits(2).says("cargo was not found");
    assert!(!machine.home.join("calls").exists());

    fs::rename(machine.path("licences"), licences).unwrap();
    machine.run("package --arch sm_86 --out portable").succeeds().says("nvcc 12.9.86").says("driver 525");
}

#[test]
fn the_first_releases_commands_keep_their_flags() {
    strata_sim::assert_has_released_flags(SETUP.as_ref());
}

#[test]
fn an_install_of_the_first_release_is_brought_up_to_date_and_removed() {
    let machine = Sandbox::with_release();
    for (name, place) in [("strata.toml", "etc"), ("granite.gguf", "etc"), ("installed.json", "lib/strata")] {
        copy(&strata_sim::released(name), &machine.prefix().join(place).join(name));
    }
    machine.run("--yes").succeeds().says("Context   99 tokens").says("Strata is installed");
    machine.assert_config_has("threads = 1");
    machine.run("uninstall --yes").succeeds();
    assert!(!machine.prefix().join("bin").exists());
}

/// Each crate that goes into these packages, with its features.
fn features(workspace: &str, packages: &[&str]) -> BTreeSet<String> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace).args(["tree", "--locked", "--offline"]);
    cargo.args(["-e=normal,build", "--prefix=none", "-f={p} {f}"]);
    let tree = run(cargo.args(packages.iter().flat_map(|name| ["-p", name]))).succeeds().stdout;
    tree.lines().map(|line| line.trim_end_matches(" (*)").to_owned()).collect()
}

#[test]
fn in_a_checkout_the_engine_reuses_setups_own_build() {
    let own = features(".", &["strata-setup"]);
    let with_engine = features(".", &["strata-setup", "strata-capi", "strata-cli"]);
    let rebuilt: Vec<_> = own.difference(&with_engine).collect();
    assert!(rebuilt.is_empty(), "installer/Cargo.toml should turn on the engine's features of {rebuilt:?}");
}

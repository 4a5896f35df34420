//! Listing, switching and removing models, the links on the `PATH`, and the service.

use std::fs;

use serde_json::{Value, json};

use crate::support::server::{Fault, Server};
use crate::support::{Sandbox, binaries, copy, inventory, run, script, tiny_model, write};

const REPOSITORY: &str = "unsloth/Qwen3.5-9B-GGUF";
const PACK: &str = "Qwen3.5-9B-Q4_K_M.gguf";

fn listed(machine: &Sandbox, name: &str) -> Value {
    let all: Vec<Value> = serde_json::from_str(&machine.run("models --json").succeeds().stdout).unwrap();
    all.into_iter().find(|model| model["name"] == name).unwrap_or_default()
}

#[test]
fn the_recommendation_follows_the_machine() {
    for (ram, vram, expected) in [
        (64, Some(12), "qwen-iq3_s"),
        (24, Some(8), "qwen3.6-35b"),
        (8, Some(24), "qwen3.6-35b"),
        (8, Some(8), "qwen3.5-9b"),
        (32, None, "glm-4.7-flash"),
        (8, None, "qwen3-4b"),
    ] {
        let machine = Sandbox::new();
        machine.host("debian", ram);
        vram.into_iter().for_each(|gib| machine.nvidia(&[&format!("0, A card, {}, 8.6, 580.95", gib * 1024)]));
        machine.run("plan").succeeds().says(&format!("Model     {expected} ("));
        assert_eq!(listed(&machine, expected)["recommended"], true);
    }
}

#[test]
fn a_model_is_fetched_located_switched_to_and_removed_by_its_short_name() {
    let mut machine = Sandbox::with_release();
    let server = Server::start();
    let model = fs::read(tiny_model()).unwrap();
    server.add_repository(REPOSITORY, &[(PACK, &model), ("copy.gguf", &model)]);
    machine.connect(&server);
    machine.run("locate qwen3.5-9b").exits(2).says("`strata-setup download qwen3.5-9b` fetches 5.7 GB");
    machine.run("remove qwen3.5-9b --yes").exits(2).says("is not downloaded");
    assert_eq!(listed(&machine, "qwen3.5-9b")["path"], Value::Null);
    assert_eq!(["qwen3.5-9b", "qwen-ud-q4_k_xl"].map(|name| listed(&machine, name)["fit"].take()), ["ram", "disk"]);

    let [path, copy] = ["qwen3.5-9b", &format!("{REPOSITORY}/copy.gguf")].map(|name| machine.download(name));
    server.state().requests.clear();
    assert_eq!(machine.run("locate Qwen3.5-9B").succeeds().stdout.trim(), path.to_str().unwrap());
    assert_eq!(server.state().requests, []);
    machine.run("use qwen3.5-9b --yes").succeeds();
    assert_eq!(listed(&machine, "qwen3.5-9b")["installed"], true);
    machine.run("remove qwen3.5-9b --yes").exits(2).says("switch to another first");

    machine.install("").succeeds();
    machine.run("remove qwen3.5-9b").exits(2).says("[y/N]");
    machine.run("remove qwen3.5-9b --yes").succeeds();
    assert!(!path.is_symlink() && fs::read(copy).unwrap() == model, "the blob that both link to stays");
    machine.run("remove copy --yes").succeeds();
    assert!(inventory(&machine.home.join(".cache/huggingface")).keys().all(|file| file.ends_with("refs/main")));
}

#[test]
fn the_strata_command_takes_a_short_name_and_on_a_terminal_offers_to_fetch_it() {
    let mut machine = Sandbox::new();
    let server = Server::start();
    server.add_repository(REPOSITORY, &[(PACK, &fs::read(tiny_model()).unwrap())]);
    machine.connect(&server);
    let strata = || {
        let mut command = machine.command_of(binaries().join("strata"));
        command.args(["plan", "--model", "qwen3.5-9b", "--set", "backend=cpu"]);
        command
    };
    run(&mut strata()).exits(2).says("`strata-setup download qwen3.5-9b`");
    let declined = machine.on_terminal(&strata(), "n\n").exits(2).says("Fetch it (5.7 GB)?");
    assert_eq!(declined.stdout.matches("error:").count(), 1);
    assert_eq!(server.state().requests, []);
    machine.on_terminal(&strata(), "\n").succeeds().says("qwen4exp");
    run(&mut strata()).succeeds().says("qwen4exp");
}

#[test]
fn an_unfinished_download_is_removed_by_its_own_name_alone() {
    let mut machine = Sandbox::new();
    let server = Server::start();
    server.add_repository(REPOSITORY, &[(PACK, &fs::read(tiny_model()).unwrap())]);
    machine.connect(&server);
    server.state().faults.extend([Fault::None, Fault::Cut(5000), Fault::Status("404 Not Found")]);
    assert_ne!(machine.run("download qwen3.5-9b").status, Some(0));
    machine.run(&format!("remove {REPOSITORY}:Q8_0 --yes")).exits(2).says("is not downloaded");
    machine.run(&format!("remove {REPOSITORY}:Q4_K_M")).exits(2).says(".part");
    machine.run("remove qwen3.5-9b --yes").succeeds().says(".part");
    assert!(inventory(&machine.home.join(".cache/huggingface")).is_empty());
}

#[test]
fn the_models_of_ollama_lm_studio_and_llama_cpp_are_found_and_left_alone() {
    let machine = Sandbox::new();
    let layers = [("template", "sha256:00"), ("model", "sha256:ab")];
    let layers =
        layers.map(|(kind, it)| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": it}));
    let manifest = machine.home.join(".ollama/models/manifests/registry.ollama.ai/library/llama3.2/latest");
    write(&manifest, json!({"layers": layers}).to_string());
    write(
        &machine.home.join(".lmstudio/settings.json"),
        json!({"downloadsFolder": machine.home.join("big")}).to_string(),
    );
    for (name, file, holder) in [
        ("llama3.2:latest", ".ollama/models/blobs/sha256-ab", "Ollama"),
        ("one-q8_0", ".lmstudio/models/some/One-GGUF/One-Q8_0.gguf", "LM Studio"),
        ("two", "big/some/Two-GGUF/two.gguf", "LM Studio"),
        ("some_three", ".cache/llama.cpp/some_three.gguf", "llama.cpp"),
    ] {
        copy(&tiny_model(), &machine.home.join(file));
        let short = name.trim_end_matches(":latest");
        assert_eq!(
            machine.run(&format!("locate {short}")).succeeds().stdout.trim(),
            machine.home.join(file).to_str().unwrap()
        );
        machine.run(&format!("remove {name} --yes")).exits(2).says(&format!("belongs to {holder}"));
    }
    write(&machine.home.join(".cache/llama.cpp/page.gguf"), "<html>");
    write(&machine.home.join(".cache/llama.cpp/mmproj-F16.gguf"), "");
    let table = machine.run("models").succeeds().says("llama3.2:latest").says("this is an HTML page").stdout;
    assert!(table.matches("downloaded  ram").count() == 4 && !table.contains("mmproj"), "{table}");
}

#[test]
fn the_commands_are_linked_onto_the_path_and_nothing_is_overwritten() {
    let mut machine = Sandbox::with_release();
    let links = machine.home.join(".local/bin");
    machine.install("--prefix frontend").succeeds().says("frontend/bin':\"$PATH\"\n  strata chat");
    assert!(!links.exists());

    write(&links.join("strata-setup"), "mine");
    machine.set("PATH", &links);
    assert!(machine.install("").succeeds().stderr.ends_with("Next, type:\n  strata chat\n"));
    run(machine.command_of(links.join("strata")).arg("plan")).succeeds();
    let complete = "source .local/share/bash-completion/completions/strata; _strata strata ch strata; echo $COMPREPLY";
    let mut bash = machine.command_of(which::which("bash").unwrap());
    run(bash.args(["-c", &format!("COMP_WORDS=(strata ch) COMP_CWORD=1; {complete}")])).succeeds().says("chat");
    machine.run("completions fish").succeeds().says("calibrate");
    machine.run("uninstall --yes").succeeds();
    assert_eq!(Vec::from_iter(inventory(&machine.home.join(".local")).into_keys()), [links.join("strata-setup")]);
}

#[test]
fn the_service_is_started_and_goes_with_its_install() {
    let mut machine = Sandbox::with_release();
    machine.home = machine.path("100% mine");
    fs::create_dir(&machine.home).unwrap();
    machine.install("").succeeds();
    machine.run("service").exits(2).says("needs a systemd user session");
    script(&machine.path("bin/systemctl"), r#"echo "$*" >>"$HOME/calls""#);
    machine.run("service").succeeds();
    let unit = machine.home.join(".config/systemd/user/strata.service");
    assert!(fs::read_to_string(&unit).unwrap().contains("100%% mine/.local/share/strata/bin/strata\" serve\n"));
    machine.install("--set threads=1").succeeds().says("systemctl --user restart strata");
    machine.run("uninstall --yes").succeeds();
    let calls = fs::read_to_string(machine.home.join("calls")).unwrap();
    assert!(
        calls.ends_with("restart strata.service\n--user disable --now strata.service\n") && !unit.exists(),
        "{calls}"
    );
}

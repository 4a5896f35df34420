//! Fetching models from a hub that the test runs itself.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::checkpoint::write_checkpoint;
use crate::support::server::{COMMIT, Fault, Server};
use crate::support::{Sandbox, inventory, run, tiny_model, write};

const FILE: &str = "tiny-Q8_0.gguf";
const HALF: usize = 6_000_000;
const BUSY: &str = "503 Service Unavailable\r\nRetry-After: 0";

fn hub(mut machine: Sandbox) -> (Sandbox, Server, Vec<u8>) {
    let server = Server::start();
    let model = fs::read(tiny_model()).unwrap();
    server.add_repository("some/model", &[(FILE, &model), ("README.md", b"hello")]);
    machine.connect(&server);
    (machine, server, model)
}

fn add_checkpoint(machine: &Sandbox, server: &Server) {
    write_checkpoint(&machine.path("ck"), 8);
    for file in inventory(&machine.path("ck")).into_keys() {
        let name = file.file_name().unwrap().to_str().unwrap();
        server.add_repository("some/ck", &[(name, &fs::read(&file).unwrap())]);
    }
}

/// The first byte of each request for the model's content.
fn starts(server: &Server) -> Vec<usize> {
    let requests = std::mem::take(&mut server.state().requests);
    let own = requests.into_iter().filter(|(method, path, _)| method == "GET" && path.ends_with(FILE));
    own.map(|(.., start)| start).collect()
}

#[test]
fn a_download_outlasts_cuts_mishandled_ranges_and_a_flipped_byte() {
    // The first request of each run reads the header.
    for (faults, expected) in [
        (&[Fault::Cut(HALF)][..], &[0, HALF, 0][..]),
        (&[Fault::None, Fault::Cut(HALF), Fault::Cut(1000)], &[0, 0, HALF, HALF + 1000]),
        (&[Fault::None, Fault::Cut(HALF), Fault::IgnoreRange], &[0, 0, HALF]),
        (&[Fault::None, Fault::Cut(HALF), Fault::WidenRange], &[0, 0, HALF]),
        (&[Fault::None, Fault::Cut(HALF), Fault::Status("416 Range Not Satisfiable")], &[0, 0, HALF, 0]),
        (&[Fault::None, Fault::Cut(HALF), Fault::Status(BUSY)], &[0, 0, HALF, HALF]),
        (&[Fault::None, Fault::FlipByte], &[0, 0, 0]),
    ] {
        let (machine, server, model) = hub(Sandbox::new());
        server.state().faults.extend(faults);
        assert!(fs::read(machine.download("some/model")).unwrap() == model);
        assert_eq!(starts(&server), expected);
        machine.download("some/model");
        assert_eq!(starts(&server), [0; 0], "the hub cache has it");
    }
}

#[test]
fn a_file_that_never_matches_its_hash_is_not_kept() {
    let (machine, server, _) = hub(Sandbox::with_release());
    server.state().faults.extend([Fault::FlipByte; 3]);
    machine.run("--yes --model some/model").exits(1).says("does not match its published hash");
    assert_eq!(inventory(&machine.home).len(), 0);
}

#[test]
fn a_rerun_resumes_where_the_server_gave_up_and_reports_in_json() {
    let (machine, server, model) = hub(Sandbox::new());
    server.state().faults.extend([Fault::None, Fault::Cut(HALF)].into_iter().chain([Fault::Status(BUSY); 6]));
    let events = |status| -> Vec<Value> {
        let lines = machine.run(&format!("download --json some/model/{FILE}")).exits(status).stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    assert!(events(1).last().unwrap()["message"].as_str().unwrap().contains("run this again to resume"));
    starts(&server);
    let events = events(0);
    assert_eq!(starts(&server), [0, HALF]);
    assert_eq!(events[0]["total"], model.len() - HALF, "only the rest needs room");
    let [.., progress, done] = &events[..] else { panic!("{events:?}") };
    assert!(progress["event"] == "downloading" && progress["bytes"] == model.len() && progress["total"] == model.len());
    assert!(fs::read(done["model"].as_str().unwrap()).unwrap() == model);
}

#[test]
fn the_token_the_proxy_and_offline_are_honoured() {
    let (mut machine, server, _) = hub(Sandbox::new());
    machine.run("download some/model --offline").exits(2).says("--offline forbids the network");
    assert_eq!(server.state().requests, []);

    let proxy = Server::start();
    run(machine.command("download some/model").env("ALL_PROXY", &proxy.address)).exits(1).says("ALL_PROXY set");
    assert!(server.state().requests.is_empty() && !proxy.state().requests.is_empty());

    server.state().token = Some("secret");
    machine.run("download some/model").exits(2).says("HF_TOKEN");
    run(machine.command("download some/model").env("HF_TOKEN", "expired")).exits(2).says("HF_TOKEN was sent");
    machine.set("HF_TOKEN", "secret\n");
    let with = |name: &str| run(machine.command("download some/model").env(name, "yes"));
    with("HF_HUB_DISABLE_IMPLICIT_TOKEN").exits(2).says("HF_HUB_DISABLE_IMPLICIT_TOKEN holds back");
    with("HF_HUB_OFFLINE").exits(2).says("HF_HUB_OFFLINE forbids the network");
    let path = machine.download("some/model");
    server.state().requests.clear();
    assert_eq!(machine.download("some/model --offline"), path);
    with("HF_HUB_OFFLINE").succeeds();
    assert_eq!(server.state().requests, []);
}

#[test]
fn what_is_no_model_is_refused_before_it_is_downloaded() {
    let (machine, server, mut foreign) = hub(Sandbox::new());
    let at = foreign.windows(8).position(|name| name == b"qwen4exp").unwrap();
    foreign[at..at + 8].copy_from_slice(b"bertlike");
    server.add_repository("some/foreign", &[("a.gguf", &foreign)]);
    server.add_repository("some/page", &[("a.gguf", b"<html>")]);
    let others = ["model.safetensors", "tokenizer.json", "tokenizer_config.json"].map(|name| (name, &b"{}"[..]));
    server.add_repository("some/gpt", &others);
    server.add_repository("some/gpt", &[("config.json", br#"{"model_type": "gpt2"}"#)]);
    for (name, expected) in [
        ("some/foreign", "bertlike"),
        ("some/page", "error: some/page/a.gguf: this is an HTML page"),
        ("some/gpt", "the architecture gpt2 cannot be converted"),
        ("some/model:Q2_K", "has no model Q2_K; name one of these:\n  some/model/tiny-Q8_0.gguf"),
        ("some/absent", "neither a path here nor a model"),
        ("granit", "did you mean granite?"),
    ] {
        machine.run(&format!("download {name}")).exits(2).says(expected);
    }
    assert_eq!(inventory(&machine.home).len(), 0);
}

#[test]
fn a_pack_of_the_catalogue_is_installed_with_its_draft_head_and_a_rerun_needs_no_hub() {
    let (machine, server, model) = hub(Sandbox::with_release());
    let files =
        [("Q2_0/Qwen3.8-Flash-Next-GSQ-RCO-Q2_0.gguf", &*model), ("IQ3_S/Qwen3.8-Flash-Next-GSQ-RCO-IQ3_S.gguf", b"")];
    server.add_repository("ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF", &files);
    let head = "MTP/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf";
    server.add_repository("unsloth/Qwen3.8-Flash-Next-GGUF", &[(head, &model)]);

    machine.run("--model qwen-q2_0").exits(2).says("Download  23 MB").says("[Y/n]").says("nothing was changed");
    assert_eq!(inventory(&machine.home).len(), 0);
    machine.run("--yes --model qwen-q2_0").succeeds().says("the draft head");
    assert!(machine.config().contains("RCO-Q2_0.gguf\"") && machine.config().contains("shared-Q4_K_M.gguf\""));
    server.state().requests.clear();
    machine.run("--yes --model qwen-q2_0").succeeds().says("up to date");
    assert_eq!(server.state().requests, []);

    fs::remove_dir_all(machine.home.join(".cache/huggingface")).unwrap();
    machine.run("doctor").exits(2).says("PROBLEM  model");
    machine.run("--yes").succeeds();
    machine.run("doctor").succeeds();
}

#[test]
fn a_redirect_is_followed_in_any_form_and_the_token_stays_with_the_hub() {
    let storage = Server::start();
    let elsewhere = format!("{}/moved/file", &storage.address["http:".len()..]);
    for location in ["/moved/file", "../../../../moved/file", &elsewhere] {
        let (mut machine, server, model) = hub(Sandbox::new());
        machine.set("HF_TOKEN", "secret");
        server.state().token = Some("secret");
        server.state().redirects.insert(format!("/some/model/resolve/main/{FILE}"), location.into());
        if location.starts_with("//") {
            storage.add("/moved/file", &*model);
            // It would answer only if the token came along.
            storage.state().token = Some("secret");
            machine.run("download some/model").exits(1).says("401");
            storage.state().token = None;
        } else {
            server.add("/moved/file", &*model);
        }
        assert!(fs::read(machine.download("some/model")).unwrap() == model, "{location}");
    }
}

#[test]
fn a_busy_hub_is_waited_for_as_it_asks_and_a_cached_model_needs_no_hub() {
    let (machine, server, _) = hub(Sandbox::new());
    server.state().outages.push_back("429 Too Many Requests\r\nRetry-After: 7200");
    machine.run("download some/model").exits(1).says("a pause of 120 minutes");

    server.state().outages.extend([BUSY, "429 Too Many Requests\r\nRetry-After: 1", BUSY, BUSY, BUSY]);
    let start = Instant::now();
    let path = machine.download("some/model");
    assert!(start.elapsed() >= Duration::from_secs(1));

    server.state().outages.extend([BUSY; 2]);
    machine.run("download some/model").succeeds().says("the copy in the hub cache").says(path.to_str().unwrap());
    assert_eq!(server.state().outages.len(), 1);
}

#[test]
fn all_files_come_from_one_commit_and_a_mirror_may_know_only_branches() {
    for knows_only_branches in [false, true] {
        let (machine, server, _) = hub(Sandbox::new());
        add_checkpoint(&machine, &server);
        server.state().knows_only_branches = knows_only_branches;
        machine.download("some/ck");
        let requests = &server.state().requests;
        let unpinned = requests.iter().filter(|(_, path, _)| !path.contains(COMMIT)).count();
        assert_eq!(unpinned, if knows_only_branches { requests.len() - 1 } else { 1 }, "{requests:?}");
    }
}

#[test]
fn a_checkpoint_with_an_unknown_tokenizer_is_refused_before_its_weights_are_fetched() {
    let (machine, server, _) = hub(Sandbox::new());
    add_checkpoint(&machine, &server);
    let tokenizer = br#"{"model": {"vocab": {}, "merges": []}, "pre_tokenizer": {"type": "Whitespace"}}"#;
    server.add_repository("some/ck", &[("tokenizer.json", tokenizer)]);
    machine.run("download some/ck").exits(2).says("the pre-tokenizer");
    assert!(
        server.state().requests.iter().all(|(method, path, _)| method == "HEAD" || !path.ends_with(".safetensors"))
    );
}

#[test]
fn offline_a_file_is_found_under_an_older_commit() {
    let (machine, ..) = hub(Sandbox::new());
    let path = machine.download("some/model");
    let cache = path.ancestors().nth(3).unwrap();
    write(&cache.join("snapshots/newer/README.md"), "");
    write(&cache.join("refs/main"), "newer");
    assert_eq!(machine.download("some/model --offline"), path);
}

#[test]
fn a_name_that_fits_several_files_is_asked_about() {
    let (machine, server, model) = hub(Sandbox::new());
    server.add_repository("some/many", &[("m-Q2_K.gguf", b""), ("m-Q8_0.gguf", b""), ("new é-UD-Q8_0.gguf", &model)]);
    let refused = machine.run("download some/many:q8_0").exits(2).says("several models; name one of these");
    assert!(!refused.stderr.contains("Q2_K"));
    machine.run_typing("download some/many:q8_0", "3\n2\n").succeeds().says("Which one? [1-2]");
    assert!(fs::read(machine.download("some/many --offline")).unwrap() == model);
}

#[test]
fn a_drive_with_no_links_locks_or_modes_takes_a_model() {
    let (mut machine, server, model) = hub(Sandbox::new());
    let refusals = [("symlink", "EPERM"), ("chmod", "EPERM"), ("fchmod", "EPERM"), ("flock", "ENOLCK")];
    let refusals = refusals.map(|(call, code)| format!("int {call}() {{ errno = {code}; return -1; }}\n"));
    write(&machine.path("drive.c"), format!("#include <errno.h>\n{}", refusals.concat()));
    run(Command::new("cc").args(["-shared", "-fPIC", "drive.c", "-o", "drive.so"]).current_dir(machine.path("")))
        .succeeds();
    machine.set("LD_PRELOAD", machine.path("drive.so"));

    let path = machine.download("some/model");
    assert!(!path.is_symlink() && fs::read(&path).unwrap() == model);
    assert_eq!(inventory(&machine.home).values().filter(|(bytes, _)| *bytes > 1000).count(), 1, "it is stored once");
    starts(&server);
    assert_eq!(machine.download("some/model"), path);
    assert_eq!(starts(&server), [0; 0]);
    File::options().write(true).open(&path).unwrap().write_all(b"x").unwrap();
    machine.run("download some/model --offline").exits(2).says("is damaged");
}

#[test]
fn a_stale_variable_is_ignored_or_named() {
    let (mut machine, server, _) = hub(Sandbox::new());
    std::os::unix::fs::symlink(machine.path("unplugged"), machine.path("models")).unwrap();
    let on_missing_drive = run(machine.command("download some/model").env("HF_HOME", machine.path("models")));
    on_missing_drive.exits(2).says("leads nowhere").says("hint: HF_HOME is");
    assert_eq!(starts(&server), [0], "only the header was read");
    machine.set("TMPDIR", machine.path("gone"));
    machine.set("CC", "gcc-4 -m64");
    machine.run("download some/model").succeeds().says("note: TMPDIR is").says("note: CC is gcc-4 -m64");
}

#[test]
fn a_vision_encoder_comes_and_goes_with_its_model() {
    let (machine, server, model) = hub(Sandbox::new());
    let encoder = |name| fs::read(strata_sim::repository().join("fixtures").join(name).join("mmproj.gguf")).unwrap();
    let unfit = encoder("qwen35-tiny");
    let published = [(FILE, &*model), ("mmproj-BF16.gguf", &unfit), ("mmproj-F16.gguf", &encoder("qwen4exp-tiny"))];
    server.add_repository("some/model", &published[..2]);
    machine.run("download some/model").succeeds().says("will not see images");
    server.add_repository("some/model", &published);
    let path = machine.run("download some/model").succeeds().stdout;
    let files = machine.run("locate some/model").succeeds().stdout;
    let fetched = files.lines().nth(1).unwrap();
    assert!(fs::read(fetched).unwrap() == encoder("qwen4exp-tiny"));
    assert_eq!(files, format!("{path}{fetched}\n"), "scripts take what `download` prints for the model's path");
    machine.run("remove --yes some/model").succeeds();
    assert!(fs::read(fetched).is_err());
}

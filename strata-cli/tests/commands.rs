//! The `strata` command, run as a user runs it.

#![cfg(unix)]

use std::fs;
use std::io::{Seek, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use serde_json::{Value, json};
use strata_sim::repository;

const STRATA: &str = env!("CARGO_BIN_EXE_strata");
const TINY: &str = "--model fixtures/qwen4exp-tiny/model.gguf --set backend=cpu --set threads=1";

/// A program with these words, in the repository, blind to any config and settings of the user's.
fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new(program);
    command.args(words.split_whitespace()).current_dir(repository()).env_clear().env("HOME", "/nonexistent");
    command
}

fn strata(words: &str) -> Command {
    command(STRATA, words)
}

/// The same under a resource limit of so many MiB.
fn limited(resource: &str, mebibytes: u64, words: &str) -> Command {
    let mut command = command("prlimit", &format!("--{resource}={}", mebibytes << 20));
    command.arg(STRATA).args(words.split_whitespace());
    command
}

fn with_input(mut command: Command, input: &str) -> Command {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes()).and_then(|()| file.rewind()).unwrap();
    command.stdin(file);
    command
}

/// Checks a command's exit status and what it says on stderr, and returns its stdout.
#[track_caller]
fn assert_exit(mut command: Command, code: i32, causes: &[&str]) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!(status.code(), Some(code), "{command:?}: {message}");
    assert!(causes.iter().all(|cause| message.contains(cause)), "{command:?}: {message}");
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn stdout(command: Command) -> String {
    assert_exit(command, 0, &[])
}

#[track_caller]
fn json(command: Command) -> Value {
    serde_json::from_str(&stdout(command)).unwrap()
}

fn floats(path: &Path) -> Vec<f32> {
    fs::read(path).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

#[test]
fn score_writes_the_oracles_files() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().display();
    for (name, prefill) in [("qwen4exp", "1"), ("qwen4exp", "auto"), ("qwen35moe", "7"), ("qwen35moe", "47")] {
        let oracle = format!("fixtures/{name}-tiny");
        let scores = json(strata(&format!(
            "{TINY} score --model {oracle}/model.gguf --ids {oracle}/tokens.txt --set prefill={prefill} \
             --logits {out}/logits.f32 --draft-logits {out}/mtp_logits.f32"
        )));
        assert_eq!(["logprobs", "top"].map(|key| scores[key].as_array().unwrap().len()), [95, 95]);
        for file in ["logits.f32", "mtp_logits.f32"] {
            let found = floats(&folder.path().join(file));
            let expected = floats(&repository().join(&oracle).join(file));
            assert_eq!(found.len(), expected.len());
            assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4), "{name}, {prefill}: {file}");
        }
    }
    // Refused ids leave the last result alone.
    assert_exit(with_input(strata(&format!("score {TINY} --ids - --logits {out}/logits.f32")), "1 999"), 2, &[]);
    assert_eq!(floats(&folder.path().join("logits.f32")).len(), 96 * 320);
}

#[test]
fn score_overwrites_none_of_its_inputs() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let model = fs::read(repository().join("fixtures/qwen4exp-tiny/model.gguf")).unwrap();
    let inputs: [(&str, &[u8]); 4] =
        [("m.gguf", &model), ("draft.gguf", &model), ("ids", b"5 6 7"), ("run.toml", b"mtp = 'draft.gguf'")];
    inputs.iter().for_each(|(name, bytes)| fs::write(at(name), bytes).unwrap());
    fs::hard_link(at("m.gguf"), at("hard")).unwrap();
    symlink("m.gguf", at("soft")).unwrap();
    symlink("out", at("to-out")).unwrap();
    let score = |outputs: &str| {
        let mut command = strata(&format!("{TINY} score --config run.toml --model m.gguf --ids ids {outputs}"));
        command.current_dir(&folder);
        command
    };
    for (outputs, cause) in [
        ("--logits m.gguf", "would overwrite the input"),
        ("--logits hard", "m.gguf"),
        ("--draft-logits soft", "m.gguf"),
        ("--logits draft.gguf", "would overwrite the input"),
        ("--logits ./ids", "would overwrite the input"),
        ("--logits run.toml", "would overwrite the input"),
        ("--logits out --draft-logits to-out", "both name out"),
    ] {
        assert_exit(score(outputs), 2, &[cause]);
    }
    assert!(inputs.iter().all(|(name, bytes)| fs::read(at(name)).unwrap() == *bytes));
    stdout(score("--logits to-out --draft-logits /dev/null"));
    assert!(at("to-out").is_symlink() && floats(&at("out")).len() == 3 * 320);
}

#[test]
fn score_takes_ids_in_any_layout_and_can_start_late() {
    let score = |options, ids| json(with_input(strata(&format!("score {TINY} --ids - {options}")), ids));
    let all = score("", "5\n6\n7\n8\n");
    assert_eq!(score("", "\u{feff}5\r\n6\r\n\r\n7 8"), all);
    assert_eq!(score("", "[5, 6, 7, 8]"), all);
    assert_eq!(score("--first 2", "5 6 7 8")["logprobs"], json!([all["logprobs"][2]]));
}

#[test]
fn run_prints_the_answer_or_one_response() {
    let request = r#"{"messages": [{"role": "user", "content": "hello"}], "temperature": 0, "max_tokens": 9}"#;
    let response = json(with_input(strata(&format!("run {TINY} --request - --json")), request));
    let text = response["choices"][0]["message"]["content"].as_str().unwrap();
    let plain = format!("{TINY} run --temperature 0 --max-tokens 9");
    assert_eq!(stdout(strata(&format!("{plain} hello"))).trim_end(), text.trim_end());
    assert_eq!(stdout(with_input(strata(&plain), "\u{feff}hello")).trim_end(), text.trim_end());

    let request = r#"{"prompt": [1, 2, 3], "max_tokens": 50, "ignore_eos": true}"#;
    let response = json(with_input(strata(&format!("run {TINY} --set max_context=8 --request - --json")), request));
    assert_eq!(response["choices"][0]["finish_reason"], "length");
    assert_eq!(response["usage"]["total_tokens"], 8);
}

#[test]
fn piped_text_comes_before_the_prompt_and_a_silent_inherited_pipe_is_given_up() {
    let start = |script: &str, input: Stdio| {
        let mut shell = command("/bin/sh", "-c");
        shell.arg(script).env("RUN", format!("{STRATA} run {TINY} --temperature 0 --max-tokens 8 --json"));
        shell.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()
    };
    // The prompt's length and the answer. The child's input stays open.
    let answer = |mut child: Child| {
        let _input = child.stdin.take();
        let response: Value = serde_json::from_slice(&child.wait_with_output().unwrap().stdout).unwrap();
        (response["usage"]["prompt_tokens"].clone(), response["choices"].clone())
    };
    let slow = start("{ sleep 7; echo Some text; } | $RUN Why", Stdio::null());
    let silent = start("$RUN Why; true", Stdio::piped());
    let mut fed = start("$RUN Why", Stdio::piped());
    fed.stdin.take().unwrap().write_all("\u{feff}Some text".as_bytes()).unwrap();

    let joined = answer(start("$RUN 'Some text\n\nWhy'", Stdio::null()));
    let alone = answer(start("$RUN Why", Stdio::null()));
    assert_ne!(joined.0, alone.0);
    assert_eq!(answer(fed), joined);
    assert_eq!(answer(silent), alone);
    assert_eq!(answer(slow), joined);
}

#[test]
fn chat_remembers_until_it_is_cleared() {
    let chat = |input| stdout(with_input(strata(&format!("chat {TINY} --temperature 0 --max-tokens 9")), input));
    let first = chat("hello\n");
    assert_eq!(chat("\u{feff}hello\r\n/clear\r\n\r\nhello\r\n/exit\r\nunread"), first.repeat(2));
    let twice = chat("hello\nhello");
    assert!(twice.starts_with(&first) && twice.len() > first.len() && twice != first.repeat(2));
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let chat = strata(&format!("chat {TINY} --temperature 0 --max-tokens 4 --set max_context=128"));
    assert_exit(with_input(chat, &"hello there\n".repeat(12)), 0, &["the context of 128 is full", "dropped"]);
}

#[test]
fn every_sampling_option_has_a_flag_and_the_run_config_holds_defaults() {
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path().display();
    let flags = "--max-tokens 9 --min-tokens 1 --stop a --stop b --temperature 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 \
                 --repetition-penalty 1.5 --presence-penalty -1 --frequency-penalty 2 --repeat-last-n 8 \
                 --logit-bias 5=-inf,6=2 --seed 7 --thinking --reasoning-effort low --reasoning-budget 4 \
                 --ignore-eos --stop-token-ids 8,9";
    stdout(with_input(strata(&format!("chat {TINY} {flags}")), &format!("/save {here}/chat.json")));
    let expected = json!({
        "messages": [], "max_tokens": 9, "min_tokens": 1, "stop": ["a", "b"], "temperature": 0.5, "top_k": 3,
        "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5, "presence_penalty": -1, "frequency_penalty": 2,
        "repeat_last_n": 8, "logit_bias": [[5, false], [6, 2]], "seed": 7, "enable_thinking": true,
        "reasoning_effort": "low", "reasoning_budget": 4, "ignore_eos": true, "stop_token_ids": [8, 9]
    });
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(folder.path().join("chat.json")).unwrap()).unwrap(), expected);

    fs::write(folder.path().join("run.toml"), "top_k = 1\nsystem_prompt = 'Rhyme'\n[serve]\nport = 1").unwrap();
    let answer = |options: &str| stdout(strata(&format!("run hello {TINY} --max-tokens 9 --seed 1 {options}")));
    assert_eq!(answer(&format!("--config {here}/run.toml")), answer("--top-k 1 --system Rhyme"));
    assert_eq!(answer(&format!("--config {here}/run.toml --top-k 0 --system Own")), answer("--system Own"));
    assert_ne!(answer("--top-k 1 --system Rhyme"), answer("--system Own"));
}

#[test]
fn run_holds_an_answer_to_a_schema_a_pattern_or_a_grammar() {
    let run = |options: &str| strata(&format!("run hello {TINY} --no-thinking --max-tokens 40 {options}"));
    assert_eq!(json(run(r#"--json-schema {"const":[1]}"#)), json!([1]));
    assert_eq!(json(with_input(run("--json-schema -"), "\u{feff}{\"const\": 2}\r\n")), 2);
    assert_eq!(stdout(with_input(run("--grammar -"), "root ::= \"yes\"")), "yes\n");
    let answer = json(run("--regex no --json --logprobs 1"))["choices"][0].take();
    assert_eq!(answer["message"]["content"], "no");
    assert_eq!(answer["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap().len(), 1);
    assert_exit(run("--json-schema {"), 2, &["--json-schema", "column 1"]);
    assert_exit(run("--json-schema {} --regex no"), 2, &["cannot be used with"]);
}

#[test]
fn help_starts_with_a_commands_own_options_and_has_an_example() {
    for name in ["run", "chat", "serve", "score", "tokenize", "plan", "settings", "bench"] {
        let help = stdout(strata(&format!("{name} --help")));
        let (own, shared) = help.split_once("\nEngine:\n").unwrap();
        let (shared, example) = shared.split_once("\nExample").unwrap();
        assert!(own.contains("\nOptions:\n") && example.contains(&format!("strata {name}")), "{help}");
        assert_eq!(shared.lines().filter(|line| line.trim_start().starts_with('-')).count(), 4, "{help}");
    }
    let mut bash = command("/bin/bash", "-c");
    bash.arg(format!(
        "source <({STRATA} completions bash); COMP_WORDS=(strata run --top); COMP_CWORD=2; _strata strata --top run; \
         echo ${{COMPREPLY[@]}}"
    ));
    assert_eq!(stdout(bash), "--top-k --top-p\n");
}

#[test]
fn a_short_name_is_located_by_the_installer_beside_the_command() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [own, setup] = ["strata", "strata-setup"].map(|name| folder.path().join(name));
    fs::hard_link(STRATA, &own).unwrap();
    let run = |words: &str| {
        let mut command = command(own.to_str().unwrap(), &format!("{words} --set backend=cpu"));
        command.env("PATH", folder.path());
        command
    };
    assert_exit(run("plan --model tiny"), 2, &["tiny", "No such file"]);
    let script = r#"#!/bin/sh
        [ "$*" = "locate -- tiny" ] || { echo "error: $3 is not downloaded" >&2; exit 2; }
        echo fixtures/qwen3-tiny/model.gguf; echo /head.gguf"#;
    // A file that this process has had open for writing may be busy, if another test forks meanwhile.
    let mut install = command("/usr/bin/install", "/dev/stdin");
    install.arg(&setup);
    stdout(with_input(install, script));
    assert_eq!(json(run("plan --json --model tiny --set spec=1"))["architecture"], "qwen3");
    assert_exit(run("plan --model other"), 2, &["error: other is not downloaded"]);
    let heads = |words: &str| {
        let settings = json(run(&format!("settings --json --model tiny {words}")));
        settings.as_array().unwrap().iter().find(|setting| setting["key"] == "mtp").unwrap()["value"].clone()
    };
    assert_eq!(["", "--set mtp=/own.gguf"].map(heads), ["/head.gguf", "/own.gguf"]);
}

#[test]
fn run_shows_the_model_an_image_if_it_has_an_encoder() {
    let run = |words: &str| strata(&format!("run hi {TINY} --json --max-tokens 1 --set image_min_tokens=1 {words}"));
    let tokens = |words: &str| json(run(words))["usage"]["prompt_tokens"].as_u64().unwrap();
    let (encoder, image) = ("--set mmproj=fixtures/qwen4exp-tiny/mmproj.gguf", "--image fixtures/images/wide.png");
    assert!(tokens(&format!("{encoder} {image}")) > tokens(encoder) + 2);
    assert_exit(run(image), 2, &["mmproj"]);
    assert_exit(run(&format!("{encoder} --image Cargo.toml")), 2, &["Cargo.toml", "not a PNG"]);
}

#[test]
fn tokenize_keeps_control_strings_as_text() {
    let ids = |text| json(with_input(strata(&format!("tokenize {TINY}")), text)).as_array().unwrap().len();
    assert_eq!(["", "hello", "hello\n"].map(ids), [0, 1, 2]);
    assert!(ids("<|im_end|>") > 5);
}

#[test]
fn a_later_source_of_settings_wins() {
    let config = tempfile::NamedTempFile::new().unwrap();
    let text = "spec = 2\nthreads = 2\nparallel = 2\nmax_queue = 2\n[env]\nSTRATA_THREADS = 3\nSTRATA_PARALLEL = 3";
    fs::write(&config, text).unwrap();
    let mut command = strata("--set gpu=5 settings --json --set max_queue=5");
    command.env("STRATA_CONFIG", config.path());
    command.envs([("STRATA_PARALLEL", "4"), ("STRATA_MAX_QUEUE", "4"), ("STRATA_SPECK", "1")]);
    let warnings = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert_eq!(warnings, "warning: STRATA_SPECK is not a setting and is ignored; did you mean STRATA_SPEC?\n");
    let settings = json(command);
    for (key, value, source) in [
        ("short_read", "64", "default"),
        ("spec", "2", "config"),
        ("threads", "3", "config env"),
        ("parallel", "4", "environment"),
        ("max_queue", "5", "set"),
        ("gpu", "5", "set"),
    ] {
        let setting = settings.as_array().unwrap().iter().find(|setting| setting["key"] == key).unwrap();
        assert_eq!([&setting["value"], &setting["source"]], [value, source]);
    }
}

#[test]
fn plan_and_bench_report_their_figures() {
    let plan = |context| json(strata(&format!("plan {TINY} --json --set max_context={context}")));
    assert_eq!(plan(256)["architecture"], "qwen4exp");
    assert!(plan(4096)["ram_bytes"].as_u64() > plan(256)["ram_bytes"].as_u64());

    let bench = |options| json(strata(&format!("bench {TINY} --prompt 40 --answer 12 --repeats 2 --json {options}")));
    let alone = bench("");
    let compared = bench("--compare spec=1,4");
    assert!(["prompt_tok_s", "decode_tok_s"].iter().all(|key| alone[key].as_f64() > Some(0.0)), "{alone}");
    assert_ne!(alone["hashes"][0], alone["hashes"][1]);
    assert_eq!((&compared["same_text"], &compared["values"][1]["hashes"]), (&json!(true), &alone["hashes"]));
    assert_eq!(bench("--compare parallel=1,2 --streams 2")["same_text"], true);
}

#[test]
fn every_start_under_a_limit_finds_the_same_memory() {
    for _ in 0..12 {
        let output =
            limited("data", 300, &format!("run --max-tokens 1 hello {TINY} --set max_context=64")).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && log.contains("to fit the available RAM"), "{log}");
        assert!(!log.contains("resident_budget_gib"), "the experts fit: {log}");
    }
}

#[test]
fn a_plan_fits_itself_to_a_limit_or_says_that_it_does_not_fit() {
    for (resource, mebibytes) in [("data", 400), ("as", 1200)] {
        let run = |command: &str, context: usize| {
            limited(resource, mebibytes, &format!("{command} {TINY} --set max_context={context}"))
        };
        let unlimited = json(strata(&format!("plan --json {TINY} --set max_context=65536")));
        let fitted = json(run("plan --json", 65_536));
        assert!(fitted["fits"] == true && fitted["ram_bytes"].as_u64() < Some(mebibytes << 20), "{fitted}");
        assert!(fitted["cache_ram_bytes"].as_u64() < unlimited["cache_ram_bytes"].as_u64(), "{unlimited}");
        stdout(run("run --max-tokens 2 hello", 65_536));

        let refused = |command| assert_exit(run(command, 4_000_000), 1, &["MiB of RAM, but"]);
        let plan: Value = serde_json::from_str(&refused("plan --json")).unwrap();
        assert!(plan["fits"] == false && plan["missing_ram_bytes"].as_u64() > Some(0), "{plan}");
        refused("run hello");
    }
}

#[test]
fn the_users_mistakes_exit_with_2_and_name_their_cause() {
    let folder = tempfile::tempdir().unwrap();
    let here = folder.path().display();
    let model = fs::read(repository().join("fixtures/qwen4exp-tiny/model.gguf")).unwrap();
    let mut foreign = model.clone();
    let name = model.windows(8).position(|window| window == b"qwen4exp").unwrap();
    foreign[name..name + 8].copy_from_slice(b"mystery9");
    for (name, bytes) in [("short", &model[..model.len() - 1000]), ("page", b"<!DOCTYPE html>"), ("foreign", &foreign)]
    {
        fs::write(folder.path().join(format!("{name}.gguf")), bytes).unwrap();
    }
    for (words, causes) in [
        ("run hi".into(), ["no model", "--model"]),
        (format!("run hi --model {here}/none.gguf"), ["none.gguf", "No such file"]),
        (format!("run hi --model {here}/short.gguf"), ["short.gguf", "1000"]),
        (format!("plan --model {here}/page.gguf"), ["page.gguf", "not"]),
        (format!("run hi --model {here}/foreign.gguf"), ["foreign.gguf", "mystery9"]),
        (format!("run hi {TINY} --set mtp={here}/none.gguf"), ["mtp", "none.gguf"]),
        (format!("run hi {TINY} --set backend=cuda --set gpu=200"), ["NVIDIA", "GPU"]),
        (format!("run hi {TINY} --set max_context=4"), ["tokens", "context of 4"]),
        (format!("run {TINY}"), ["prompt", "empty"]),
        (format!("run {TINY} --request Cargo.toml"), ["Cargo.toml", "not valid JSON"]),
        (format!("score {TINY} --ids Cargo.toml"), ["Cargo.toml", "not a token id"]),
        (format!("score {TINY} --ids fixtures/qwen4exp-tiny/tokens.txt --logits {here}/a/b"), ["a/b", "No such"]),
        (format!("bench {TINY} --compare spec=1,99"), ["spec", "99"]),
        (format!("bench {TINY} --set max_context=100"), ["640", "100"]),
        (format!("serve {TINY} --host 0.0.0.0"), ["0.0.0.0", "API key"]),
        (format!("settings --config {here}/none.toml"), ["none.toml", "No such file"]),
        ("settings --set treads=2".into(), ["treads", "did you mean threads?"]),
        ("settings --set threads".into(), ["threads", "KEY=VALUE"]),
    ] {
        assert_eq!(assert_exit(strata(&words), 2, &causes), "", "{words}");
    }
}

#[test]
fn input_past_a_limit_is_refused_within_little_memory() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let chat = |rest: String| format!(r#"{{"messages": [{{"role": "user", "content": "a"}}], {rest}}}"#);
    let parameters: Value = (0..5000).map(|number| (number.to_string(), json!({}))).collect();
    for (request, cause) in [
        (format!(r#"{{"prompt": [{}1]}}"#, "1,".repeat(10_000_000)), "limit of 2097152"),
        (format!(r#"{{"prompt": {}"#, "[".repeat(100_000)), "recursion limit"),
        (format!(r#"{{"prompt": "{}"}}"#, "a".repeat(30_000_000)), "far too many for the context"),
        (chat(format!(r#""regex": "{}""#, "a".repeat(5_000_000))), "limit of 4194304"),
        (chat(format!(r#""stop": {}"#, json!(vec!["a"; 100_000]))), "limit of 256"),
        (chat(format!(r#""tools": {}"#, json!([{"name": "f", "parameters": {"properties": parameters}}]))), "4096"),
    ] {
        fs::write(&file, request).unwrap();
        let words = format!("run {TINY} --set max_context=64 --request {}", file.path().display());
        assert_exit(limited("data", 256, &words), 2, &[cause]);
    }
}

#[test]
fn the_first_releases_commands_keep_their_flags() {
    strata_sim::assert_has_released_flags(STRATA.as_ref());
}

/// With `UPDATE_DOCS=1` it writes the table instead.
#[test]
fn the_settings_page_ends_with_the_table() {
    const HEAD: &str = "| Key | Default | Values | Output | What it does |\n|---|---|---|---|---|\n";
    let row = |setting: &Value| {
        let text = |key: &str| setting[key].as_str().unwrap();
        let default = match text("value") {
            _ if text("source") == "set" => "auto",
            "" => "none",
            value => value,
        };
        format!("| `{}` | {default} | {} | {} | {} |\n", text("key"), text("accepts"), text("output"), text("help"))
    };
    // On the CPU no architecture has its own defaults.
    let rows: String = json(strata("settings --json --set backend=cpu")).as_array().unwrap().iter().map(row).collect();
    let path = repository().join("docs/settings.md");
    let page = fs::read_to_string(&path).unwrap();
    let fresh = format!("{}{HEAD}{rows}", page.split_once(HEAD).unwrap().0);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, fresh).unwrap();
    }
    assert!(page == fresh, "docs/settings.md is stale; run this test with UPDATE_DOCS=1");
}

/// Runs one file of `server/`, which calls the server as its clients do.
fn run_python(file: &str) {
    let mut python = Command::new("python3");
    python.args(["-B", "-m", "unittest", "-v", file]).current_dir(repository().join("strata-cli/tests/server"));
    let Output { status, stderr, .. } = python.env("TEST_STRATA", STRATA).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&stderr));
    assert!(status.success());
}

#[test]
fn server_guards_limits_and_life() {
    run_python("test_http");
}

#[test]
fn server_bounds_memory_and_connections() {
    run_python("test_limits");
}

#[test]
fn server_under_load_and_behind_nginx() {
    run_python("test_load");
}

#[test]
fn server_with_the_official_clients() {
    run_python("test_clients");
}

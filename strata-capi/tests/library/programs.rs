//! Runs the programs of `tests/c`.

use std::process::Command;

use strata_sim::{Knob, Simulator, provided, real_model};

use crate::prefix::{Linking, MODEL, SCRATCH, build, command, repository, run, stdout};

const SANITIZED: [&str; 3] = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-lm"];

/// The library prints nothing, so neither does a program that passes.
#[track_caller]
fn passes(command: &mut Command) {
    let output = run(command.arg(&*MODEL).env("ASAN_OPTIONS", "detect_leaks=1"));
    assert_eq!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), "");
}

fn passes_however_linked(name: &str) {
    for linking in [Linking::Shared, Linking::Static] {
        passes(&mut command(build(&format!("strata-capi/tests/c/{name}"), linking, &SANITIZED)));
    }
}

#[test]
fn answers() {
    passes_however_linked("answers.c");
}

#[test]
fn hosting() {
    passes_however_linked("hosting.c");
}

#[test]
fn images() {
    let encoder = repository("fixtures/qwen4exp-tiny/mmproj.gguf");
    passes(command(build("strata-capi/tests/c/images.c", Linking::Shared, &SANITIZED)).arg(encoder));
}

#[test]
fn null_and_out_of_range_arguments() {
    passes_however_linked("arguments.cpp");
}

#[test]
fn the_cpp_wrapper() {
    passes(&mut command(build("strata-capi/tests/c/wrapper.cpp", Linking::Shared, &SANITIZED)));
}

#[test]
fn what_an_app_does_besides_answering() {
    passes(&mut command(build("strata-capi/tests/c/app.cpp", Linking::Shared, &SANITIZED)));
}

/// Without the sanitizer, which holds on to freed memory.
#[test]
fn a_hundred_engines_leave_nothing_behind() {
    passes(&mut command(build("strata-capi/tests/c/cycles.c", Linking::Shared, &[])));
}

#[test]
fn it_links_beside_another_rust_library() {
    let archive = SCRATCH.join("libneighbour.a");
    let source = repository("strata-capi/tests/c/neighbour.rs");
    run(Command::new("rustc").args(["--edition=2024", "--crate-type=staticlib", "-o"]).args([&archive, &source]));
    let options = [&SANITIZED[..], &[archive.to_str().unwrap()]].concat();
    passes(&mut command(build("strata-capi/tests/c/neighbour.c", Linking::Static, &options)));
}

#[test]
fn it_answers_on_a_cpu_without_avx() {
    let client = build("strata-capi/abi/client.c", Linking::Shared, &[]);
    let request = r#"{"prompt": "hello", "regex": "[a-z]{6}", "temperature": 0}"#;
    let answer = |command: &mut Command| stdout(command.arg(&*MODEL).arg(request).env("STRATA_BACKEND", "cpu"));
    assert_eq!(answer(command("qemu-x86_64").args(["-cpu", "Nehalem"]).arg(&client)), answer(&mut command(&client)));
}

#[test]
fn a_gpu_lends_its_memory_and_may_fail() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    let knobs = [("FAIL_IN", Knob::FailIn), ("VRAM_BYTES", Knob::VramBytes), ("OBJECTS", Knob::Objects)]
        .map(|(name, knob)| format!("-D{name}={}", knob as u32));
    let mut program =
        command(build("strata-capi/tests/c/gpu.c", Linking::Shared, &knobs.each_ref().map(String::as_str)));
    passes(
        program.envs(simulator.settings().iter().map(|(key, value)| (format!("STRATA_{}", key.to_uppercase()), value))),
    );
    assert_eq!(simulator.get(Knob::Objects), 0);
}

#[test]
fn it_shares_a_process_with_llama_cpp() {
    let (Some(llama), Some(model)) = (provided("TEST_LLAMA"), real_model("smollm2-q8_0")) else { return };
    let llama = llama.display();
    let options = [format!("-isystem{llama}/include"), format!("-Wl,-rpath,{llama}/lib,{llama}/lib/libllama.so")];
    for linking in [Linking::Shared, Linking::Static] {
        let program = build("strata-capi/tests/c/beside_llama.c", linking, &[&options[0], &options[1], "-std=c11"]);
        run(command(program).arg(&model));
    }
}

//! The examples, with a real model.

use std::fs::{self, File};
use std::process::Command;

use strata_sim::real_model;

use crate::prefix::{Linking, PREFIX, SCRATCH, build, command, repository, run, stdout};

const MODEL: &str = "granite-q8_0";
const QUESTION: &str = "What is the capital of France? Answer in one word.";

/// `reproducible` fixes the seed.
#[track_caller]
fn answer(command: &mut Command) -> String {
    let answer = stdout(command.env("STRATA_REPRODUCIBLE", "1").env("STRATA_MAX_CONTEXT", "1024"));
    assert!(answer.contains("Paris"), "{answer}");
    answer
}

#[test]
fn hello_in_c() {
    let Some(model) = real_model(MODEL) else { return };
    let hello = build("examples/hello.c", Linking::Shared, &[]);
    answer(command(&hello).arg(model).arg(QUESTION));
    let without_model = command(&hello).output().unwrap();
    assert!(!without_model.status.success() && String::from_utf8_lossy(&without_model.stderr).contains("no model"));
}

#[test]
fn hello_in_python() {
    let Some(model) = real_model(MODEL) else { return };
    let files = [repository("examples/hello.py"), PREFIX.join("lib/libstrata.so"), model];
    answer(Command::new("python3").env("STRATA_CONFIG", "/dev/null").args(files).arg(QUESTION));
}

#[test]
fn the_frontend_opens_the_library_at_run_time() {
    let Some(model) = real_model(MODEL) else { return };
    let frontend = build("examples/frontend.c", Linking::None, &[]);
    assert!(answer(command(frontend).args([&*PREFIX, &model]).arg(QUESTION)).contains(" tokens in "));
}

#[test]
fn the_chat_finds_the_package_and_calls_its_tool() {
    let Some(model) = real_model(MODEL) else { return };
    let (folder, lines) = (SCRATCH.join("chat"), SCRATCH.join("chat.txt"));
    for (is_static, line) in [(false, "!What time is it?\n"), (true, "")] {
        let options = [format!("-DCMAKE_PREFIX_PATH={}", PREFIX.display()), format!("-DSTATIC={is_static}")];
        run(Command::new("cmake").arg("-S").arg(repository("examples/chat")).arg("-B").arg(&folder).args(options));
        run(Command::new("cmake").arg("--build").arg(&folder));
        fs::write(&lines, format!("{QUESTION}\n{line}")).unwrap();
        let chat = answer(command(folder.join("chat")).arg(&model).stdin(File::open(&lines).unwrap()));
        assert!(line.is_empty() || chat.contains("[current_time {} -> "), "{chat}");
    }
}

//! Runs the Python tests that use the server and the terminal as their clients and users do, against a scripted model.

#![cfg(unix)]

use std::path::Path;
use std::process::{Command, Output};

#[test]
fn the_apis_do_what_their_clients_expect() {
    run_python("test_protocols");
}

#[test]
fn several_models_saved_conversations_and_embeddings() {
    run_python("test_hosting");
}

#[test]
fn nvidias_driver_is_found_and_called() {
    run_python("test_driver");
}

#[test]
fn the_chat_page_in_chromium() {
    run_python("test_page");
}

#[test]
fn the_chat_in_a_terminal() {
    run_python("test_terminal");
}

fn run_python(file: &str) {
    let mut python = Command::new("python3");
    python.args(["-B", "-m", "unittest", "-v", file]);
    python.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/server"));
    let Output { status, stderr, .. } = python.env("TEST_STRATA", env!("CARGO_BIN_EXE_strata")).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&stderr));
    assert!(status.success());
}

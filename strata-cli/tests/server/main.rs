//! Runs the Python tests that call the server as its clients do, against a scripted model.

use std::path::Path;
use std::process::{Command, Output};

#[test]
fn the_apis_do_what_their_clients_expect() {
    let mut python = Command::new("python3");
    python.args(["-B", "-m", "unittest", "-v", "test_protocols"]);
    python.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/server"));
    let Output { status, stderr, .. } = python.env("TEST_STRATA", env!("CARGO_BIN_EXE_strata")).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&stderr));
    assert!(status.success());
}

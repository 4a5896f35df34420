//! What the tests of several modules need from their environment.

use std::env;
use std::path::PathBuf;

/// A real model from the folder `TEST_MODELS`. Without that a test is skipped, but in CI it fails.
pub fn real_model(name: &str) -> Option<PathBuf> {
    let folder = env::var_os("TEST_MODELS");
    if folder.is_none() {
        assert!(env::var_os("CI").is_none(), "TEST_MODELS is not set");
        eprintln!("skipped for {name}: TEST_MODELS is not set");
    }
    Some(PathBuf::from(folder?).join(name))
}

/// How many seeded cases a property test tries. `FUZZ_CASES` raises it for a long run.
pub fn fuzz_cases(usual: u64) -> u64 {
    env::var("FUZZ_CASES").map_or(usual, |count| count.parse().expect("FUZZ_CASES must be a number"))
}

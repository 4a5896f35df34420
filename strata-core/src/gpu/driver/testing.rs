//! [`Settings`] for the GPUs that tests run on. `strata_sim` says which those are.

use strata_sim::GpuSettings;

use crate::config::{Config, Settings};

/// Each GPU under test: a fresh simulator, or the real one.
pub fn gpus() -> Vec<Settings> {
    strata_sim::gpus().iter().map(settings).collect()
}

/// A simulator for each set of branches in the kernels, or the real GPU.
pub fn gpus_in_every_form() -> Vec<Settings> {
    strata_sim::gpus_in_every_form().iter().map(settings).collect()
}

/// The defaults, on one GPU such as [`strata_sim::Simulator::settings`] gives.
pub fn settings(gpu: &GpuSettings) -> Settings {
    // Chosen, so that a real GPU's architecture does not take MMQ away from its tests.
    config(gpu, "dense_mmq=true").resolve().expect("the environment's settings are valid")
}

/// A GPU's settings, and more as `key=value` words.
pub fn config(gpu: &[(&str, String)], words: &str) -> Config {
    let mut config = Config::new();
    let more = words.split_whitespace().map(|word| word.split_once('=').expect("a word has a value"));
    for (key, value) in gpu.iter().map(|(key, value)| (*key, value.as_str())).chain(more) {
        config.set(key, value).expect("a test's settings are valid");
    }
    config
}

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
    let mut config = Config::new();
    // Chosen, so that a real GPU's architecture does not take MMQ away from its tests.
    config.set("dense_mmq", "true").expect("it is a flag");
    for (key, value) in gpu {
        config.set(key, value).expect("a GPU's settings are valid");
    }
    config.resolve().expect("the environment's settings are valid")
}

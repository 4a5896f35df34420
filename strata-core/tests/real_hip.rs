//! AMD's real runtime, from the folder `TEST_ROCM`. It has a process of its own, because an engine takes whichever
//! runtime is loaded already.

#![cfg(unix)]

use strata_core::{Config, Engine, ErrorKind};

#[test]
fn the_real_runtime_loads_and_without_a_card_the_cpu_takes_over() {
    let Some(folder) = strata_sim::provided("TEST_ROCM") else { return };
    if ["/dev/kfd", "/dev/nvidiactl"].iter().any(|device| std::fs::exists(device).unwrap()) {
        return eprintln!("skipped: this machine has a GPU");
    }
    let mut config = Config::new();
    let model = strata_sim::repository().join("fixtures/qwen4exp-tiny/model.gguf");
    config.set("model", model.to_str().unwrap()).unwrap();
    config.set("library_dirs", folder.to_str().unwrap()).unwrap();

    // The runtime is called only once every function has been found in it.
    let engine = Engine::open(&config).unwrap();
    let reason = engine.plan().fallback.as_deref().unwrap();
    assert!(reason.contains("no AMD GPU: hipInit failed: no ROCm-capable device is detected"), "{reason}");
    assert_eq!(engine.logits(&[1, 2, 3]).unwrap().len(), engine.plan().vocabulary);

    config.set("backend", "hip").unwrap();
    assert_eq!(Engine::open(&config).err().unwrap().kind(), ErrorKind::Config);
}

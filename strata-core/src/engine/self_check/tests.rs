//! The self-check passes wherever the kernels are right.

mod faults;
mod packs;
mod sample;

use std::path::Path;

use super::*;
use crate::gpu::driver::testing::{self, config};
use crate::gpu::tests::rig::Messages;
use crate::model::tests::fixture;

fn survey(model: &Path) -> Vec<Operation> {
    survey::operations(&Settings { model: Some(model.into()), ..Settings::default() }).unwrap()
}

/// What a self-check that passes has logged.
fn findings(config: &Config) -> String {
    let messages = Messages::default();
    let outcome = self_check(config, &messages.log());
    println!("{}", messages.text());
    outcome.map(|()| messages.text()).unwrap()
}

#[test]
fn every_gpu_passes_and_is_checked_with_the_shapes_of_the_configs_model() {
    let model = fixture("qwen4exp-tiny", "model.gguf");
    for mut settings in strata_sim::gpus() {
        settings.push(("model", model.display().to_string()));
        let findings = findings(&config(&settings, ""));
        assert!(!findings.contains("portable"), "{findings}");
        for operation in [builtin::operations(), survey(&model)].concat() {
            assert!(findings.contains(&format!("{operation}: ")), "{operation}");
        }
    }
}

#[test]
fn every_gpu_passes_on_the_fp16_route_and_before_the_model_is_downloaded() {
    for gpu in strata_sim::gpus() {
        let findings = findings(&config(&gpu, "prefill_mmq=false model=/nowhere/model.gguf"));
        assert!(findings.contains("the shapes of /nowhere/model.gguf were not checked"));
    }
}

#[test]
fn the_cpu_passes() {
    assert!(findings(&config(&[], "backend=cpu")).contains("portable"));
}

#[test]
fn a_survey_finds_the_operations_of_each_architecture() {
    let tiny = |name| Some(fixture(name, "model.gguf"));
    let qwen = ["a DeltaNet", "experts", "the MTP head's input", "the output head", "the prompt tiles for experts"];
    for (model, expected) in [
        (tiny("qwen4exp-tiny"), [&qwen[..], &["a mixer", "n-gram", "sparse attention"]].concat()),
        (tiny("qwen35moe-tiny"), [&qwen[..], &["a norm", "dense attention"]].concat()),
        (tiny("qwen35-tiny"), vec!["a DeltaNet", "a feed-forward network", "MTP head's input"]),
        (tiny("qwen3-tiny"), vec!["dense attention (4 heads of 32", "a feed-forward network"]),
        (tiny("qwen3moe-tiny"), vec!["dense attention (4 heads of 32", "3 of 8 experts"]),
        (tiny("gpt-oss-tiny"), vec!["sliding-window attention", "dense attention", "2 of 4 experts"]),
        (tiny("gemma4-tiny"), vec!["sliding-window attention", "an activation"]),
        (tiny("glm47flash-tiny"), vec!["latent attention (2 heads of 80", "a projection of 2 heads"]),
        (strata_sim::real_model("granite-q8_0"), vec!["8 of 32 experts", "Q8_0 512x1024", "16 heads of 64"]),
        (strata_sim::real_model("smollm2-q8_0"), vec!["a feed-forward network (Q8_0 1536x576", "49152x32"]),
    ] {
        let Some(model) = model else { continue };
        let listed: Vec<_> = survey(&model).iter().map(Operation::to_string).collect();
        for part in expected {
            assert!(listed.iter().any(|operation| operation.contains(part)), "{part} is not in {listed:#?}");
        }
    }
}

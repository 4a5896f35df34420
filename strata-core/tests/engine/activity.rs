//! What a live view is told.

use std::time::Duration;

use strata_core::{Activity, Engine, MemoryUse, Tier};

use crate::support::*;

on_every_backend!(memory_and_experts_add_up_and_routing_stays_with_its_scope);

/// The worker publishes once it has sent an answer's end.
fn after_answers(engine: &Engine, answers: u64) -> Activity {
    let look = || {
        std::thread::sleep(Duration::from_millis(5));
        engine.activity()
    };
    std::iter::repeat_with(look).take(10_000).find(|activity| activity.totals.answers == answers).unwrap()
}

fn memory_and_experts_add_up_and_routing_stays_with_its_scope(machine: &Machine) {
    let engine = machine.open(QWEN4, "");
    let plan = engine.plan();
    let [ann, bob] = ["ann", "bob"].map(|name| engine.scoped(name));
    ask(&ann, &greedy(&tokens(1, 5), 4));
    let Activity { totals, vram, ram, experts, .. } = after_answers(&ann, 1);
    assert_eq!((totals.completion_tokens, totals.active), (4, 0));

    let MemoryUse { dense_weights, experts: expert_bytes, kv_cache, workspace, .. } = vram;
    assert_eq!(dense_weights + expert_bytes + kv_cache + workspace, plan.vram_bytes);
    let model = if plan.on_gpu { vram } else { ram };
    assert!([model.dense_weights, model.experts, model.kv_cache, model.workspace].iter().all(|&bytes| bytes > 0));
    assert_eq!(ram.experts, plan.expert_ram_bytes);

    let experts = experts.unwrap().concat();
    assert_eq!(experts.len(), plan.experts);
    assert_eq!(experts.iter().filter(|expert| expert.tier == Tier::Vram).count(), plan.experts_in_vram);
    assert!(experts.iter().any(|expert| expert.rows != experts[0].rows));

    assert_eq!(bob.activity().experts, None);
    ask(&bob, &greedy(&tokens(2, 3), 1));
    assert_eq!([&ann, &bob, &engine].map(|handle| after_answers(handle, 2).experts), [None, None, None]);
}

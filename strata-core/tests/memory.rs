//! The plan against the process's real peak. It is a program of its own, so that no other test adds to that.

#![cfg(unix)]

#[allow(dead_code, unused_macros)]
#[path = "engine/support.rs"]
mod support;

use support::{Machine, QWEN4, ask, greedy, tokens};

/// A figure of `/proc/self/status`, in bytes.
fn status(key: &str) -> u64 {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    text.split_whitespace().skip_while(|&word| word != key).nth(1).unwrap().parse::<u64>().unwrap() << 10
}

#[test]
fn the_plan_is_an_upper_bound_with_every_cache_full() {
    const CONTEXT: usize = 1024;
    let engine = Machine::cpu().open(QWEN4, &format!("max_context={CONTEXT}"));
    let converse = |seed| {
        for end in [CONTEXT / 2, CONTEXT - 2] {
            ask(&engine, &greedy(&tokens(seed, end), 1));
        }
    };
    converse(0);
    let with_one = status("VmHWM:");
    (1..=18).for_each(converse);
    let peak = status("VmHWM:");
    let plan = engine.plan();
    assert!(plan.fits && peak <= plan.ram_bytes - plan.request_ram_bytes, "{peak} of {plan:?}");
    assert!((4 << 20..=plan.cache_ram_bytes).contains(&(peak - with_one)), "{with_one} to {peak} of {plan:?}");
}

//! The layers divided among several cards, for which contexts on the one GPU under test stand in.

use strata_core::{Engine, ErrorKind};

use crate::support::*;

#[test]
fn a_split_changes_no_bit() {
    // A chunk, then windows with drafts, a stranger, and a return from RAM.
    let first = [tokens(1, 40), vec![297, 60]].concat();
    let again = [&first[..], &tokens(2, 3)].concat();
    let requests = [dictated(&first, "0120120190"), greedy(&tokens(3, 2), 2), greedy(&again, 2)];
    for machine in Machine::gpus() {
        for (name, splits) in FIXTURES.into_iter().zip([&["gpu=0,0", "gpu=0,0,0 layer_split=1,4"][..], &["gpu=0,0"]]) {
            let answers = |cards: &str| {
                let engine = machine.open(name, &format!("reproducible=on prefill=40 {cards}"));
                (requests.each_ref().map(|request| ask(&engine, request)), engine.plan().clone())
            };
            let (alone, whole) = answers("");
            for cards in splits {
                let (split, plan) = answers(cards);
                assert_eq!(split, alone, "{name} with {cards}");
                assert_eq!((split[2].cached(), plan.experts), (40, whole.experts));
                assert!(plan.experts_in_vram > whole.experts_in_vram, "each card has its own cache");
            }
        }
    }
}

#[test]
fn a_split_that_cannot_be_is_an_error_on_any_machine() {
    for settings in ["gpu=0,0,0,0,0,0", "gpu=0,1 layer_split=5", "gpu=0,1 layer_split=1,2", "gpu=0,1,2 layer_split=2,2"]
    {
        let config = Machine::cpu().config(&fixture(QWEN4, "model.gguf"), &format!("backend=auto {settings}"));
        assert_eq!(Engine::open(&config).err().map(|error| error.kind()), Some(ErrorKind::Config), "{settings}");
    }
}

//! The layers divided among several cards. Simulated ones refuse each other's memory and objects.

use strata_core::{Device, Engine, ErrorKind, Log, Plan};
use strata_sim::{Knob, Simulator};

use crate::support::*;

#[test]
fn a_split_changes_no_bit() {
    // A chunk, then windows with drafts, a stranger, and a return from RAM.
    let first = [tokens(1, 40), vec![297, 60]].concat();
    let again = [&first[..], &tokens(2, 3)].concat();
    let requests = [dictated(&first, "0120120190"), greedy(&tokens(3, 2), 2), greedy(&again, 2)];
    for (machine, [two, three]) in Machine::several_gpus() {
        let three = format!("{three} layer_split=1,4");
        for (name, splits) in FIXTURES.into_iter().zip([&[two, &three][..], &[two]]) {
            let answers = |cards: &str| {
                let engine = machine.open(name, &format!("reproducible=on prefill=40 {cards}"));
                (requests.each_ref().map(|request| ask(&engine, request)), engine.plan().clone())
            };
            let (alone, whole) = answers("");
            for cards in splits {
                let (split, plan) = answers(cards);
                assert_eq!(split, alone, "{name} with {cards}");
                assert_eq!((split[2].cached(), plan.experts), (32, whole.experts));
                assert!(plan.experts_in_vram > whole.experts_in_vram, "each card has its own cache");
            }
        }
    }
}

#[test]
fn layers_follow_the_vram_of_two_cards_and_both_give_it_back() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    simulator.set(Knob::SecondVramBytes, 12 << 30);
    let (machine, request) = (Machine::of(&simulator), greedy(&tokens(1, 5), 3));
    let devices = Device::list(&machine.qwen4("gpu=1")).unwrap();
    let cards: Vec<_> = devices.iter().map(|device| (device.vram_bytes >> 30, device.selected)).collect();
    assert_eq!(cards, [(4, false), (12, true)]);

    let expected = ask(&machine.open(QWEN4, "gpu=1"), &request);
    for (cards, first_layers) in [("gpu=0,1", "layers 0 to 0,"), ("gpu=1,0", "layers 0 to 3,")] {
        let engine = machine.open(QWEN4, cards);
        assert!(engine.plan().device.contains(first_layers), "{}", engine.plan().device);
        engine.release_vram().unwrap();
        assert_eq!(ask(&engine, &request), expected, "{cards}");
    }
    assert_eq!(simulator.get(Knob::Objects), 0);
}

#[test]
fn the_experts_of_all_cards_share_one_budget_of_ram() {
    for (machine, splits) in Machine::several_gpus() {
        for cards in splits {
            let ram = |budget: u64| {
                let gibibytes = budget as f64 / f64::from(1 << 30);
                let settings = format!("{cards} expert_cache=2 resident_budget_gib={gibibytes}");
                let config = machine.qwen4(&settings);
                let planned = Plan::new(&config, &Log::default()).unwrap().expert_ram_bytes;
                assert_eq!(Engine::open(&config).unwrap().plan().expert_ram_bytes, planned, "{settings}");
                planned
            };
            let budget = ram(1 << 30) / 2;
            let taken = ram(budget);
            assert!(budget / 2 < taken && taken <= budget, "{cards}: {taken} of {budget}");
        }
    }
}

#[test]
fn a_split_that_cannot_be_is_an_error_on_any_machine() {
    for settings in ["gpu=0,0,0,0,0,0", "gpu=0,1 layer_split=5", "gpu=0,1 layer_split=1,2", "gpu=0,1,2 layer_split=2,2"]
    {
        let config = Machine::cpu().qwen4(&format!("backend=auto {settings}"));
        assert_eq!(Engine::open(&config).err().map(|error| error.kind()), Some(ErrorKind::Config), "{settings}");
    }
}

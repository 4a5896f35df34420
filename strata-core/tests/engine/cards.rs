//! Several cards, which divide the layers or hold only experts. Simulated ones refuse each other's memory and objects.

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

/// Machines with the settings that name one card for experts, and two.
fn with_expert_gpus() -> impl Iterator<Item = (Machine, [String; 2])> {
    let as_expert_gpus = |cards: &str| cards.replacen(',', " expert_gpus=", 1);
    Machine::several_gpus().into_iter().map(move |(machine, cards)| (machine, cards.map(as_expert_gpus)))
}

#[test]
fn expert_gpus_change_no_bit() {
    // A chunk, windows with drafts, and after a release of VRAM a prompt that takes a window.
    let first = dictated(&[tokens(1, 40), vec![297, 60]].concat(), "0120120190");
    for (machine, [one, two]) in with_expert_gpus() {
        let answers = |name, settings: &str| {
            let engine = machine.open(name, &format!("reproducible=on prefill=40 expert_cache=6 {settings}"));
            let before = ask(&engine, &first);
            engine.release_vram().unwrap();
            [before, ask(&engine, &greedy(&tokens(3, 9), 2))]
        };
        let modes: [&[String]; 2] = [
            &[
                format!("{one} micro_batches=on pcie_frac=0.5"),
                format!("{two} stepped=on"),
                format!("{one} resident_budget_gib=0"),
            ],
            &[format!("{two} micro_batches=off")],
        ];
        for (name, modes) in FIXTURES.into_iter().zip(modes) {
            let alone = answers(name, "");
            modes.iter().for_each(|mode| assert_eq!(answers(name, mode), alone, "{name} with {mode}"));
        }
    }
}

#[test]
fn expert_gpus_hold_what_the_first_card_lacks() {
    for (machine, [one, _]) in with_expert_gpus() {
        let misses = |settings: &str| {
            let config = machine.qwen4(&format!("expert_cache=24 {settings}"));
            let planned = Plan::new(&config, &Log::default()).unwrap();
            let engine = Engine::open(&config).unwrap();
            assert_eq!(*engine.plan(), planned);
            ask(&engine, &greedy(&tokens(1, 5), 4));
            let statistics = engine.statistics();
            (statistics.experts_from_link + statistics.experts_from_cpu, planned)
        };
        let (missed_alone, alone) = misses("");
        let (missed, plan) = misses(&one);
        assert!(missed_alone > 0 && missed == 0, "{missed_alone} misses alone, and {missed} with {one}");
        assert_eq!([alone.experts_in_vram, plan.experts_in_vram], [24, plan.experts]);
        assert!(plan.vram_bytes > alone.vram_bytes && plan.device.ends_with(" for experts"), "{plan:?}");
    }
}

#[test]
fn expert_gpus_that_cannot_be_are_refused_by_name() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    simulator.set(Knob::SecondVramBytes, 100 << 20);
    let refusal = |settings| Engine::open(&Machine::of(&simulator).qwen4(settings)).err().unwrap().to_string();
    for (settings, cause) in [
        ("gpu=0,1 expert_gpus=1", "layer split"),
        ("expert_gpus=0 expert_cache=auto", "GPU 0 a second time"),
        ("expert_gpus=1,1 expert_cache=auto", "GPU 1 a second time"),
        ("expert_gpus=2", "the AMD GPUs are 0"),
        ("expert_gpus=1", "vram_reserve_mib"),
    ] {
        let refusal = refusal(settings);
        assert!(refusal.contains("expert_gpus") && refusal.contains(cause), "{settings}: {refusal}");
    }
    simulator.set(Knob::Integrated, 1);
    assert!(refusal("expert_gpus=1").contains("no VRAM of its own"));
    assert_eq!(simulator.get(Knob::Objects), 0);
}

#[test]
fn a_split_that_cannot_be_is_an_error_on_any_machine() {
    for settings in ["gpu=0,0,0,0,0,0", "gpu=0,1 layer_split=5", "gpu=0,1 layer_split=1,2", "gpu=0,1,2 layer_split=2,2"]
    {
        let config = Machine::cpu().qwen4(&format!("backend=auto {settings}"));
        assert_eq!(Engine::open(&config).err().map(|error| error.kind()), Some(ErrorKind::Config), "{settings}");
    }
}

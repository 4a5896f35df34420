//! The tier on small cases and against a synthetic router, PCIe's controller, and profile files.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::vram::MicroBatch;

use fastrand::Rng;

use super::*;

const UNLIMITED: VramBudget = VramBudget { bytes: usize::MAX, slots: usize::MAX, fetches: 16 };
const DECAY: f32 = 0.96;

fn layers(shapes: &[(usize, usize)]) -> Vec<Layer> {
    shapes.iter().map(|&(experts, expert_bytes)| Layer { experts, expert_bytes }).collect()
}

fn fresh(layers: &[Layer], budget: VramBudget) -> VramTier {
    VramTier::new(layers, budget, &Profile::uniform(layers), DECAY)
}

fn place(tier: &mut VramTier, layer: usize, routed: &[Routed], pcie_share: f32) -> Vec<Place> {
    let mut places = vec![Place::Cpu; routed.len()];
    let fetches = |misses| (pcie_share * misses as f32).round() as usize;
    tier.place(layer, MicroBatch { index: 0, of: 1 }, routed, fetches, &mut places);
    places
}

fn routed(rows: impl IntoIterator<Item = u32>) -> Vec<Routed> {
    (0..).zip(rows).filter(|&(_, rows)| rows > 0).map(|(expert, rows)| Routed { expert, rows }).collect()
}

fn residents(tier: &VramTier) -> Vec<(usize, usize)> {
    tier.residents().map(|load| (load.layer, load.expert)).collect()
}

#[test]
fn slots_fit_the_budget_and_spread_over_the_layers() {
    let layers = layers(&[(4, 100), (0, 0), (4, 300), (4, 100)]);
    let some = fresh(&layers, VramBudget { bytes: 1750, slots: usize::MAX, fetches: 2 });
    assert_eq!(residents(&some), [(0, 0), (0, 1), (0, 2), (2, 0), (2, 1), (3, 0), (3, 1)]);
    assert_eq!((some.offset(0, 0), some.bytes(), some.holds_all()), (Some(600), 1700, false));
    assert_eq!(residents(&fresh(&layers, VramBudget { slots: 3, ..UNLIMITED })), [(0, 0), (2, 0), (3, 0)]);
    let all = fresh(&layers, VramBudget { bytes: 2000, ..UNLIMITED });
    assert_eq!((all.offset(2, 1), all.bytes(), all.holds_all()), (Some(700), 2000, true));
    let mut none = fresh(&layers, VramBudget { bytes: 0, ..UNLIMITED });
    assert_eq!((none.bytes(), place(&mut none, 2, &routed([1]), 1.0)), (0, vec![Place::Cpu]));
}

#[test]
fn pcie_gets_its_share_of_lone_misses_and_the_busiest_first() {
    let mut tier = fresh(&layers(&[(4, 8)]), VramBudget { slots: 0, ..UNLIMITED });
    assert_eq!(
        place(&mut tier, 0, &routed([1, 4, 1, 2]), 0.5),
        [Place::Cpu, Place::Fetch(0), Place::Cpu, Place::Fetch(8)]
    );
    let mut controller = PcieShare::new(25e9, 5, 1 << 20);
    assert_eq!((0..100).map(|_| controller.fetches(1, Some(0.25), Instant::now())).sum::<usize>(), 25);
}

#[test]
fn a_prompt_draws_its_experts_in() {
    let mut tier = fresh(&layers(&[(4, 8), (4, 8)]), VramBudget { slots: 2, ..UNLIMITED });
    tier.count_prompt(1, &[0, 0, 60, 40], 100);
    tier.rank(10);
    let swaps: Vec<_> = tier.swaps().collect();
    assert_eq!(residents(&tier), []);
    swaps.into_iter().for_each(|swap| tier.landed(swap));
    assert_eq!(residents(&tier), [(1, 2), (1, 3)]);
}

#[test]
fn a_further_card_takes_the_next_best_experts_and_keeps_doing_so() {
    let layers = layers(&[(6, 8)]);
    let profile = Profile::new(vec![6], vec![1.0, 4.0, 5.0, 2.0, 3.0, 0.0]);
    let mut tier = VramTier::new(&layers, VramBudget { slots: 1, ..UNLIMITED }, &profile, DECAY);
    let card = tier.add_card(23, usize::MAX);
    let cards = |tier: &VramTier| [0, 1, 2, 3, 4, 5].map(|expert| tier.card(0, expert));
    assert_eq!(cards(&tier), [None, Some(card), Some(0), None, Some(card), None]);
    assert_eq!(place(&mut tier, 0, &routed([0, 1]), 1.0), [Place::OnCard { card, offset: 0 }]);
    tier.rank(0);

    tier.count_prompt(0, &[200, 0, 0, 100, 0, 300], 100);
    tier.rank(10);
    Vec::from_iter(tier.swaps()).into_iter().for_each(|swap| tier.landed(swap));
    assert_eq!(cards(&tier), [Some(card), None, None, Some(card), None, Some(0)]);
}

#[test]
fn an_expert_that_is_fetched_while_it_arrives_takes_no_second_slot() {
    let mut tier = fresh(&layers(&[(4, 8)]), VramBudget { slots: 2, fetches: 1, ..UNLIMITED });
    tier.borrow_from(8);
    tier.borrow_from(tier.bytes());
    tier.count_prompt(0, &[0, 0, 0, 100], 100);
    tier.rank(1);
    let swap = tier.swaps().next().unwrap();
    assert_eq!(place(&mut tier, 0, &routed([0, 0, 0, 1]), 1.0), [Place::Fetch(0)]);
    tier.landed(swap);
    place(&mut tier, 0, &routed([1]), 1.0);
    assert_eq!(residents(&tier), [(0, 0), (0, 3)]);
}

const LAYERS: usize = 4;
const EXPERTS: usize = 512;

/// Windows of four rows, of which 2.8 are kept on average. A row takes each layer's ten highest sums of a fixed
/// preference, one that is drawn anew for each conversation of 512 tokens, and one that fades from token to token.
fn synthetic_windows(count: usize) -> Vec<Vec<Vec<Routed>>> {
    let mut random = Rng::with_seed(2);
    let mut noise = random.fork();
    let mut normals = || -> Vec<f32> {
        (0..LAYERS * EXPERTS).map(|_| (noise.f32() + noise.f32() + noise.f32() - 1.5) * 2.0).collect()
    };
    let fixed = normals();
    let mut conversation = normals();
    let mut last_token = normals();
    let mut tokens = 0;
    let window = |_| {
        let kept = 1 + (0..3).take_while(|_| random.f32() < 0.76).count();
        tokens += kept;
        if tokens > 512 {
            (conversation, tokens) = (normals(), 0);
        }
        let mut rows = vec![0; LAYERS * EXPERTS];
        let mut token = last_token.clone();
        for row in 1..=4 {
            token.iter_mut().zip(normals()).for_each(|(value, new)| *value = 0.6 * *value + 0.8 * new);
            if row == kept {
                last_token.clone_from(&token);
            }
            let mut logits: Vec<_> =
                (0..rows.len()).map(|at| (0.6 * fixed[at] + 0.5 * conversation[at] + token[at], at)).collect();
            for layer in logits.chunks_mut(EXPERTS) {
                let best = layer.select_nth_unstable_by(10, |a, b| b.0.total_cmp(&a.0)).0;
                best.iter().for_each(|&(_, at)| rows[at] += 1);
            }
        }
        rows.chunks(EXPERTS).map(|rows| routed(rows.iter().copied())).collect()
    };
    (0..count).map(window).collect()
}

fn hits(tier: &mut VramTier, windows: &[Vec<Vec<Routed>>], pcie_share: f32, swaps: usize) -> usize {
    let mut hits = 0;
    for window in windows {
        for (layer, routed) in window.iter().enumerate() {
            hits += place(tier, layer, routed, pcie_share).iter().filter(|at| matches!(at, Place::Resident(_))).count();
        }
        tier.rank(swaps);
        tier.swaps().collect::<Vec<_>>().into_iter().for_each(|swap| tier.landed(swap));
    }
    hits
}

/// The hits of a cache that fetches every miss and evicts whatever was used longest ago.
fn least_recently_used_hits(windows: &[Vec<Vec<Routed>>], slots: usize) -> usize {
    let mut by_time = BTreeMap::new();
    let mut times = vec![0; LAYERS * EXPERTS];
    let mut hits = 0;
    for (layer, routed) in windows.iter().flat_map(|window| window.iter().enumerate()) {
        for index in routed.iter().map(|routed| layer * EXPERTS + routed.expert as usize) {
            let now = by_time.last_key_value().map_or(1, |(time, ())| time + 1);
            hits += usize::from(by_time.remove(&std::mem::replace(&mut times[index], now)).is_some());
            by_time.insert(now, ());
        }
        while by_time.len() > slots {
            by_time.pop_first();
        }
    }
    hits
}

#[test]
fn adapting_beats_a_fixed_profile_and_least_recently_used() {
    let layers = layers(&[(EXPERTS, 1); LAYERS]);
    let windows = synthetic_windows(1500);
    let (earlier, later) = windows.split_at(900);
    let budget = VramBudget { slots: LAYERS * EXPERTS / 6, ..UNLIMITED };
    let mut learner = fresh(&layers, budget);
    hits(&mut learner, earlier, 0.0, 0);
    let run = |share, swaps| hits(&mut VramTier::new(&layers, budget, &learner.profile(), DECAY), later, share, swaps);
    let blind = hits(&mut fresh(&layers, budget), later, 0.0, 0);
    let fixed = run(0.0, 0);
    let plain = least_recently_used_hits(later, budget.slots);
    assert!(fixed > blind * 2, "{fixed} against {blind}");
    for adaptive in [run(0.5, 0), run(0.0, 2 * LAYERS), run(0.5, 2 * LAYERS)] {
        assert!(adaptive > fixed.max(plain) * 108 / 100, "{adaptive} against {fixed} and {plain}");
    }
}

#[test]
fn misses_are_shared_in_whole_experts_so_that_the_layer_ends_soonest() {
    let micros = Duration::from_micros;
    let mut controller = PcieShare::new(25e9, 5, 1 << 20);
    let now = Instant::now();
    // The CPU's time for an expert, and the best number of fetches for 0 to 6 misses.
    for (cpu, best) in [(130, [0, 1, 2, 3, 3, 4, 5]), (17, [0, 0, 0, 0, 1, 1, 1])] {
        for _ in 0..10_000 {
            controller.measure_gpu(GpuTimes { fetches: 2, first_part: micros(70), second_part: micros(20) });
            controller.measure_gpu(GpuTimes { fetches: 0, first_part: micros(15), second_part: micros(20) });
            controller.measure_cpu(1, micros(cpu), 0, now);
        }
        controller.measure_cpu(5, Duration::from_secs(1), 0, now);
        assert_eq!([0, 1, 2, 3, 4, 5, 6].map(|misses| controller.fetches(misses, None, now)), best, "{cpu}");
    }
    // While PCIe is busy with the other micro-batch, fetches wait, and the CPU takes more.
    assert_eq!(controller.enqueue(3, now), Duration::ZERO);
    assert_eq!(controller.fetches(6, None, now), 0);
    assert!((micros(80)..micros(105)).contains(&controller.enqueue(1, now)));
}

#[test]
fn pcie_takes_the_misses_while_the_cpu_has_a_backlog() {
    let mut controller = PcieShare::new(25e9, 5, 1 << 20);
    let now = Instant::now();
    let usual = controller.fetches(6, None, now);
    assert!(usual < 6);
    controller.enqueue_on_cpu(20, now);
    assert_eq!(controller.fetches(6, None, now), 6);
    assert_eq!(controller.fetches(6, None, now + Duration::from_millis(1)), usual);
    controller.measure_cpu(0, Duration::ZERO, 0, now);
    assert_eq!(controller.fetches(6, None, now), usual);
}

#[test]
fn a_side_that_was_slow_is_tried_again() {
    let mut controller = PcieShare::new(50e9, 1, 1 << 20);
    let now = Instant::now();
    assert_eq!(controller.fetches(3, None, now), 3);
    assert!((0..10_000).any(|_| controller.fetches(3, None, now) < 3));
}

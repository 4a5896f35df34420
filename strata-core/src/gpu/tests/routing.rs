//! Which experts a row gets, out of many and with many ties.

use super::*;

const EXPERTS: usize = 301;
const COLUMNS: usize = 320;
const WIDTH: usize = 32;
const USED: usize = 10;

fn files(expert: usize) -> [Vec<u8>; 3] {
    [0, 1, 2].map(|n| random_blocks(Format::Q8_0, COLUMNS * WIDTH, 3 * expert as u64 + n))
}

/// The outputs for inputs whose first values are the router's logits, and the pairs that missed.
fn mix(settings: &Settings, input: &[f32]) -> (Vec<f32>, u64) {
    let source = |expert| {
        let files = files(expert);
        let [gate, up, down] = [0, 1, 2].map(|n| stored(Format::Q8_0, [COLUMNS, WIDTH][n / 2], &files[n]));
        ExpertRows::new(gate, up, down)
    };
    let mut bench = Setup::new(settings, COLUMNS, COLUMNS);
    let router = bench.loader.declare_matrix(first_values(EXPERTS, COLUMNS));
    let experts = bench.loader.declare_experts((0..EXPERTS).map(source).collect(), USED, Activation::Silu);
    let mut bench = bench.load();
    let moe = Moe::new(Router::top_k(router, USED), experts);
    let Bench { x, y, .. } = bench;
    let output = bench.run(input, |ops| ops.moe(y, x, &moe));
    (output, bench.backend.counters().routed_to_cpu)
}

#[test]
fn the_best_experts_are_chosen_and_the_lower_one_wins_a_tie() {
    // Rows have from 3 to 129 different logits.
    let values = random_values(7 * COLUMNS, 5).into_iter().enumerate();
    let coarse = |(index, value): (usize, f32)| {
        (value * (1 << (index / COLUMNS)) as f32).round() / (1 << (index / COLUMNS)) as f32
    };
    let input: Vec<f32> = values.map(coarse).collect();
    let mut expected = vec![0.0; input.len()];
    for (x, y) in input.chunks(COLUMNS).zip(expected.chunks_mut(COLUMNS)) {
        let mut ranked: Vec<usize> = (0..EXPERTS).collect();
        ranked.sort_by(|&a, &b| x[b].total_cmp(&x[a]));
        let total: f32 = ranked[..USED].iter().map(|&expert| x[expert].exp()).sum();
        for &expert in &ranked[..USED] {
            let files = files(expert);
            let mut output = [0.0; COLUMNS];
            reference_expert([0, 1, 2].map(|n| (Format::Q8_0, &files[n][..])), COLUMNS, x, &mut output);
            y.iter_mut().zip(output).for_each(|(y, output)| *y += x[expert].exp() / total * output);
        }
    }
    for settings in gpus() {
        assert!(relative_error(&mix(&settings, &input).0, &expected) < 1e-6);
    }
}

#[test]
fn route_resident_replaces_only_low_ranks_and_only_within_its_margin() {
    let input = random_values(4 * COLUMNS, 6);
    for gpu in gpus() {
        let tiered = Settings { expert_cache: Some(60), pcie_frac: Some(0.0), threads: Some(2), ..gpu };
        let (exact, misses) = mix(&tiered, &input);
        assert_eq!(mix(&Settings { route_resident: 1e-7, ..tiered.clone() }, &input), (exact.clone(), misses));
        let (output, fewer) = mix(&Settings { route_resident: 10.0, ..tiered }, &input);
        assert!(output != exact && fewer < misses && (1..=4 * 6).contains(&fewer), "{fewer} of {misses}");
    }
}

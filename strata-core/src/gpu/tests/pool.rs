//! The KV pool and a chunk's workspace share the experts' VRAM.

use std::ops::Range;

use strata_sim::Simulator;

use crate::gpu::driver::testing::config;
use crate::gpu::plan::LEAST_CHUNK;
use crate::model::tests::{FIXTURES, declare_within, fixture};
use crate::model::{Model, Run};

const CONTEXT: usize = 32_768;
const ROWS: usize = 2 * LEAST_CHUNK;

/// On the smallest card that takes the context.
fn crowded_model() -> Model {
    let simulator = Simulator::default();
    let words = format!("prefill={ROWS} vram_reserve_mib=0 threads=1");
    let settings = config(&simulator.settings(), &words).resolve().unwrap();
    let declared = declare_within(&settings, CONTEXT, &fixture(FIXTURES[0], "model.gguf"), None).unwrap();
    simulator.shrink_vram_while(|| declared.footprint().is_ok());
    declared.load(&|_, _| Ok(())).unwrap()
}

#[test]
fn a_chunk_has_the_vram_that_the_pool_does_not_need_yet_and_keeps_it_while_it_pauses() {
    strata_sim::needs_simulator!();
    let mut model = crowded_model();
    let layers = model.layers();
    let tokens = Vec::from_iter((0..ROWS as u32).map(|index| 100 + index * 37 % 190));
    let read = |model: &mut Model, positions: Range<usize>, layers| {
        let run = Run { slot: 0, tokens: &tokens[..positions.end], start: positions.start, tentative: false };
        model.prefill(&[run], layers, true, positions.len() - 1..positions.len(), None).unwrap();
    };
    assert_eq!(model.backend().max_rows(), ROWS);
    read(&mut model, 0..ROWS, 0..1);
    assert!(!model.backend().reserve(0, 0..CONTEXT).unwrap());
    read(&mut model, 0..ROWS, 1..layers);
    let in_one_chunk = model.backend().logits(0).unwrap().to_vec();

    model.backend().truncate(0, 0).unwrap();
    assert!(model.backend().reserve(0, 0..CONTEXT).unwrap());
    assert_eq!(model.backend().max_rows(), LEAST_CHUNK);
    read(&mut model, 0..LEAST_CHUNK, 0..layers);
    read(&mut model, LEAST_CHUNK..ROWS, 0..layers);
    assert!(model.backend().logits(0).unwrap() == in_one_chunk);

    model.backend().truncate(0, 0).unwrap();
    assert_eq!(model.backend().max_rows(), ROWS);
}

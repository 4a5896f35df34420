//! What the oracles' short fixtures do not reach. `model/tests.rs` checks the arithmetic against them.

mod attention;
mod rows;

use super::*;
use crate::Log;
use crate::backend::*;
use crate::config::{KvChoice, Prefill, Settings, SimdChoice};
use crate::cpu::lanes::Simd;
use crate::model::tests::{assert_close, cpu, open, read};
use crate::quant::random_values;

/// The logits of a text of `length` tokens, read in passes of `step` rows.
fn logits(settings: &Settings, fixture: &str, length: usize, step: usize) -> Vec<f32> {
    read(&mut open(settings, fixture), 0, &Vec::from_iter((0..length as u32).map(|n| n * n % 311)), 0, step)
}

#[test]
fn neither_instructions_threads_passes_nor_the_ram_budget_change_a_bit() {
    for (fixture, kv) in
        [("qwen4exp-tiny", KvChoice::Int8), ("qwen4exp-tiny", KvChoice::Int4), ("qwen35moe-tiny", KvChoice::Fp16)]
    {
        let plain = Settings { kv, threads: Some(1), ..cpu() };
        let variants = [
            (Settings { simd: SimdChoice::Avx2, threads: Some(3), ..plain.clone() }, PAGE + 9, 100),
            (Settings { simd: SimdChoice::Portable, ..plain.clone() }, 24, 24),
            (Settings { resident_budget_gib: Some(0.0), threads: Some(2), ..plain.clone() }, 40, 7),
        ];
        for (settings, length, step) in
            variants.into_iter().filter(|(settings, ..)| Simd::choose(settings.simd).is_ok())
        {
            let found = logits(&settings, fixture, length, step);
            assert!(found == logits(&plain, fixture, length, 1), "{fixture} in passes of {step}");
        }
    }
}

#[test]
fn a_loader_keeps_to_the_ram_that_it_is_told_of() {
    let loader = |ram| CpuLoader::new(&cpu(), Capacity { ram, ..Capacity::new(1, 1) }, &Log::default()).unwrap();
    let needed = loader(u64::MAX).footprint(1000).unwrap().ram;
    assert_eq!([needed, needed - 1].map(|ram| loader(ram).footprint(1000).is_ok()), [true, false]);
}

/// Single operations on the CPU, to compare with their formulas.
struct Rig(CpuBackend);

impl Rig {
    /// `declare` makes the operation's weights and buffers.
    fn new<T>(kv: KvChoice, rows: usize, vocabulary: usize, declare: impl FnOnce(&mut dyn Loader) -> T) -> (Self, T) {
        let settings = Settings { kv, prefill: Prefill::Fixed(rows), ..cpu() };
        let mut loader = CpuLoader::new(&settings, Capacity::new(2, rows), &Log::default()).unwrap();
        let declared = declare(&mut loader);
        (Self(loader.finish(vocabulary, &|_, _| Ok(())).unwrap()), declared)
    }

    /// One pass over these positions of a slot. `inputs` hold the rows of a whole conversation. Returns `out`'s rows.
    fn run(
        &mut self,
        slot: usize,
        positions: Range<usize>,
        inputs: &[(Buffer, Vec<f32>)],
        out: Buffer,
        program: Program,
    ) -> Vec<f32> {
        for (buffer, values) in inputs {
            let values = &values[positions.start * buffer.width..positions.end * buffer.width];
            self.0.buffers.rows_mut(*buffer, 0..positions.len()).copy_from_slice(values);
        }
        let rows = Vec::from_iter(positions.map(|position| Row { slot, position, ..Row::default() }));
        let pass = Pass {
            stage: Stage::Target,
            rows: &rows,
            is_chunk: rows.len() > MAX_WINDOW,
            is_short_prompt: false,
            outputs: 0..1,
            embeddings: &[],
            ngrams: &[],
            cancelled: None,
            meanwhile: None,
        };
        self.0.run(&pass, program).unwrap();
        self.0.buffers.rows(out, 0..rows.len()).to_vec()
    }
}

fn random_rows(buffer: Buffer, rows: usize) -> (Buffer, Vec<f32>) {
    (buffer, random_values(rows * buffer.width, buffer.id as u64))
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn unit_rms(values: &[f32]) -> Vec<f32> {
    let rms = (dot(values, values) / values.len() as f32).sqrt();
    values.iter().map(|value| value / rms).collect()
}

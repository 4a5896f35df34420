//! The GPU's matmuls and experts against the reference arithmetic. Whole models are tested in `model/tests.rs`.

mod amd;
mod dense;
mod expert_cards;
mod faults;
mod flash;
mod head;
mod limits;
mod mixer;
mod pool;
mod ram;
mod range;
mod recovery;
pub mod rig;
mod routing;
mod same_bits;
mod scales;
mod sliding;
mod wddm;

use std::io::Write;
use std::iter::repeat;
use std::sync::Arc;

use super::GpuLoader;
use super::driver::testing::gpus;
use crate::Log;
use crate::backend::*;
use crate::config::Settings;
use crate::cpu::{Compute, CpuLoader};
use crate::gguf::{Rows, Shard};
use crate::quant::arithmetic::{Summation, silu};
use crate::quant::{
    Format, decode, random_blocks, random_values, reference_expert, reference_expert_by, reference_matmul,
};

pub fn stored(format: Format, columns: usize, bytes: &[u8]) -> Rows {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let count = bytes.len() / format.bytes(columns);
    let shard = Arc::new(Shard { path: "weights".into(), file });
    Rows::new(shard, "matrix", 0, format, count, columns)
}

/// A backend that takes rows from `x` to `y`, and shows `y` as its logits.
struct Bench {
    backend: Box<dyn Backend>,
    x: Buffer,
    y: Buffer,
    identity: Matrix,
}

/// A [`Bench`] that still takes declarations.
struct Setup {
    loader: Box<dyn Loader>,
    x: Buffer,
    y: Buffer,
    identity: Matrix,
}

const CAPACITY: Capacity = Capacity::new(1, 2048);

fn open(settings: &Settings, log: &Log) -> GpuLoader {
    GpuLoader::open(settings, CAPACITY, log, Compute::new).unwrap()
}

impl Setup {
    fn new(settings: &Settings, inputs: usize, outputs: usize) -> Self {
        Self::on(open(settings, &Log::default()), inputs, outputs)
    }

    fn on_cpu(inputs: usize, outputs: usize) -> Self {
        Self::on(CpuLoader::new(&Settings::default(), CAPACITY, &Log::default()).unwrap(), inputs, outputs)
    }

    fn on(mut loader: impl Loader + 'static, inputs: usize, outputs: usize) -> Self {
        let identity = loader.declare_matrix(first_values(outputs, outputs));
        Self { x: loader.declare_buffer(inputs), y: loader.declare_buffer(outputs), identity, loader: Box::new(loader) }
    }

    fn load(self) -> Bench {
        let Self { loader, x, y, identity } = self;
        Bench { backend: loader.load(y.width, &|_, _| Ok(())).unwrap(), x, y, identity }
    }
}

impl Bench {
    fn run(&mut self, x: &[f32], step: impl Fn(&mut dyn Ops) -> crate::Result<()>) -> Vec<f32> {
        let rows: Vec<_> = (0..x.len() / self.x.width).map(|position| Row { position, ..Row::default() }).collect();
        let mut y = Vec::new();
        for first in (0..rows.len()).step_by(MAX_WINDOW) {
            let stage = if first == 0 { Stage::Target } else { Stage::Head };
            let outputs = first..rows.len().min(first + MAX_WINDOW);
            let program = |ops: &mut dyn Ops| {
                if stage == Stage::Target {
                    ops.embed(self.x)?;
                    step(ops)?;
                }
                ops.head(self.y, &self.identity.into())
            };
            self.backend
                .run(
                    &Pass {
                        stage,
                        rows: &rows,
                        is_chunk: rows.len() > MAX_WINDOW,
                        is_short_prompt: rows.len() <= SHORT_PROMPT,
                        outputs: outputs.clone(),
                        embeddings: &x,
                        ngrams: &[],
                        cancelled: None,
                        meanwhile: None,
                    },
                    &program,
                )
                .unwrap();
            (0..outputs.len()).for_each(|output| y.extend(self.backend.logits(output).unwrap()));
        }
        y
    }
}

/// The matrix that keeps the first `rows` of `columns` values.
fn first_values(rows: usize, columns: usize) -> Rows {
    let values: Vec<f32> = (0..rows * columns).map(|index| f32::from(index / columns == index % columns)).collect();
    stored(Format::F32, columns, bytemuck::cast_slice(&values))
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>();
    let errors = &mut found.iter().zip(expected).map(|(found, expected)| found - expected);
    (squares(errors) / squares(&mut expected.iter().copied())).sqrt() as f32
}

/// Calls `check(format, bytes, x, found)` for a random matrix of each format and each number of vectors.
fn multiply_every_format(
    settings: &Settings,
    (rows, least_columns): (usize, usize),
    vectors: &[usize],
    check: impl Fn(Format, &[u8], &[f32], &[f32]),
) {
    for &format in Format::ALL {
        let columns = least_columns.next_multiple_of(format.block_values());
        let bytes = random_blocks(format, rows * columns, 1);
        let mut bench = Setup::new(settings, columns, rows);
        let matrix = bench.loader.declare_matrix(stored(format, columns, &bytes));
        let Setup { x, y, .. } = bench;
        let mut bench = bench.load();
        for &count in vectors {
            let input = random_values(count * columns, count as u64);
            check(format, &bytes, &input, &bench.run(&input, |ops| ops.project(&[(y, matrix.into())], x)));
        }
    }
}

#[test]
fn a_window_gives_the_reference_bits_in_every_format() {
    for settings in gpus() {
        for (rows, columns) in [(96, 160), (32, 6496), (160, 512)] {
            multiply_every_format(&settings, (rows, columns), &[1, 11], |format, bytes, x, found| {
                let mut expected = vec![0.0; found.len()];
                reference_matmul(format, bytes, x.len() * rows / found.len(), x, &mut expected);
                assert!(found == expected, "{format:?}, {columns} columns: {}", relative_error(found, &expected));
            });
        }
    }
}

#[test]
fn so_does_a_wide_window() {
    use Format::*;
    const COLUMNS: usize = 1024;
    for settings in gpus() {
        // Enough tiles to fill this GPU, of which the last block lacks some.
        let rows = 64 * open(&settings, &Log::default()).context.gpu.device().multiprocessors as usize + 32;
        for format in [Q2_0, Q4_K, Q5_K, Q6_K, Q8_0] {
            let bytes = random_blocks(format, rows * COLUMNS, 1);
            let mut setup = Setup::new(&settings, COLUMNS, 32);
            let matrix = setup.loader.declare_matrix(stored(format, COLUMNS, &bytes));
            let out = setup.loader.declare_buffer(rows);
            let mut bench = setup.load();
            for vectors in [9, 27] {
                let (input, x) = (random_values(vectors * COLUMNS, 2), bench.x);
                let [mut found, mut expected] = [(); 2].map(|()| vec![0.0; vectors * rows]);
                bench.run(&input, |ops| ops.project(&[(out, matrix.into())], x));
                bench.backend.read_buffer(out, &mut found).unwrap();
                reference_matmul(format, &bytes, COLUMNS, &input, &mut expected);
                assert!(found == expected, "{format:?}, {vectors} vectors: {}", relative_error(&found, &expected));
            }
        }
    }
}

fn assert_chunks_are_close(settings: &Settings, (rows, columns): (usize, usize), vectors: usize, bound: f32) {
    multiply_every_format(settings, (rows, columns), &[vectors], |format, bytes, x, found| {
        let columns = x.len() / vectors;
        let mut weights = vec![0.0; rows * columns];
        decode(format, bytes, &mut weights);
        let dot = |row: &[f32], x: &[f32]| row.iter().zip(x).map(|(weight, x)| weight * x).sum();
        let expected: Vec<f32> =
            x.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |row| dot(row, x))).collect();
        let error = relative_error(found, &expected);
        assert!(error < bound, "{format:?}, MMQ {}, {:?}: {error}", settings.prefill_mmq, settings.kernel_dir);
    });
}

#[test]
fn a_chunk_is_within_a_hundredth_of_the_decoded_matmul_on_both_routes() {
    for settings in gpus() {
        assert_chunks_are_close(&settings, (160, 288), 83, 1e-2);
        assert_chunks_are_close(&Settings { prefill_mmq: false, ..settings }, (160, 288), 83, 1e-3);
    }
}

/// One expert of `EXPERTS` for each row: the one whose number is that of the largest of the row's first values.
struct OneExpert {
    formats: [Format; 3],
    files: Vec<[Vec<u8>; 3]>,
}

impl OneExpert {
    const EXPERTS: usize = 6;
    const COLUMNS: usize = 256;
    const WIDTH: usize = 192;

    fn new(formats: [Format; 3]) -> Self {
        let file = |expert: u64| {
            [0, 1, 2].map(|n| random_blocks(formats[n], Self::COLUMNS * Self::WIDTH, 3 * expert + n as u64))
        };
        Self { formats, files: (0..Self::EXPERTS as u64).map(file).collect() }
    }

    fn load(&self, settings: &Settings) -> (Bench, Moe) {
        let source = |files: &[Vec<u8>; 3]| {
            let [gate, up, down] =
                [0, 1, 2].map(|n| stored(self.formats[n], [Self::COLUMNS, Self::WIDTH][n / 2], &files[n]));
            ExpertRows::new(gate, up, down)
        };
        let mut bench = Setup::new(settings, Self::COLUMNS, Self::COLUMNS);
        let router = bench.loader.declare_matrix(first_values(Self::EXPERTS, Self::COLUMNS));
        let experts = bench.loader.declare_experts(self.files.iter().map(source).collect(), 1, Activation::Silu);
        (bench.load(), Moe::new(Router::top_k(router, 1), experts))
    }

    /// Inputs whose choices are clear and uneven, and their outputs.
    fn case(&self, rows: usize) -> (Vec<f32>, Vec<f32>) {
        self.case_by(Summation::BySpan, rows)
    }

    fn case_by(&self, summation: Summation, rows: usize) -> (Vec<f32>, Vec<f32>) {
        let (mut x, mut y) = (random_values(rows * Self::COLUMNS, rows as u64), vec![0.0; rows * Self::COLUMNS]);
        for (row, (x, y)) in x.chunks_mut(Self::COLUMNS).zip(y.chunks_mut(Self::COLUMNS)).enumerate() {
            let expert = (row * row / 3 + rows) % 11 % Self::EXPERTS;
            x[expert] = 1.5;
            reference_expert_by(
                summation,
                [0, 1, 2].map(|n| (self.formats[n], &self.files[expert][n][..])),
                Self::COLUMNS,
                x,
                y,
            );
        }
        (x, y)
    }

    /// The outputs if the activations are not rounded.
    fn exact_outputs(&self, x: &[f32]) -> Vec<f32> {
        let of_row = |x: &[f32]| {
            let expert = (0..Self::EXPERTS).max_by(|&a, &b| x[a].total_cmp(&x[b])).unwrap();
            let multiply = |n: usize, x: &[f32]| {
                let mut weights = vec![0.0; Self::COLUMNS * Self::WIDTH];
                decode(self.formats[n], &self.files[expert][n], &mut weights);
                Vec::from_iter(weights.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>()))
            };
            let hidden = multiply(0, x).into_iter().zip(multiply(1, x)).map(|(gate, up)| silu(gate) * up);
            multiply(2, &Vec::from_iter(hidden))
        };
        x.chunks(Self::COLUMNS).flat_map(of_row).collect()
    }
}

/// All experts in VRAM; and some or none, with the misses on the CPU, over PCIe or on both.
fn placements(settings: Settings) -> impl Iterator<Item = Settings> {
    let cases = [(None, None), (Some(2), Some(0.0)), (Some(3), Some(0.5)), (Some(0), Some(1.0)), (Some(2), None)];
    cases.into_iter().map(move |(expert_cache, share)| Settings {
        expert_cache,
        pcie_frac: share,
        prefill_cpu_share: share.map(|share| 1.0 - share),
        threads: Some(2),
        ..settings.clone()
    })
}

#[test]
fn an_expert_gives_the_reference_bits_wherever_it_lives() {
    use Format::*;
    for formats in [[Q2_0; 3], [IQ3_S, IQ2_XS, IQ4_NL], [Q4_K, Q4_K, Q5_1], [Q6_K, F16, BF16]] {
        let layer = OneExpert::new(formats);
        for settings in gpus().into_iter().flat_map(placements) {
            let (mut bench, moe) = layer.load(&settings);
            for rows in [1, 4, 32, 4] {
                let (input, expected) = layer.case(rows);
                let Bench { x, y, .. } = bench;
                let found = bench.run(&input, |ops| ops.moe(y, x, &moe));
                assert!(found == expected, "{formats:?}, {rows} rows, {:?} in VRAM", settings.expert_cache);
            }
            let Counters { routed_to_vram, routed_over_pcie, routed_to_cpu, .. } = bench.backend.counters();
            assert_eq!(routed_to_vram + routed_over_pcie + routed_to_cpu, 41);
            match settings.pcie_frac {
                Some(0.0) => assert!(routed_over_pcie == 0 && routed_to_cpu > 0),
                Some(1.0) => assert_eq!(routed_over_pcie, 41),
                _ => {}
            }
        }
    }
}

#[test]
fn the_expert_kernels_give_the_reference_bits_in_every_format() {
    for (settings, &format) in gpus().iter().flat_map(|gpu| Format::ALL.iter().map(move |format| (gpu, format))) {
        let down = if OneExpert::WIDTH.is_multiple_of(format.block_values()) { format } else { Format::Q8_0 };
        let layer = OneExpert::new([format, format, down]);
        let (mut bench, moe) = layer.load(settings);
        let (input, expected) = layer.case(13);
        let Bench { x, y, .. } = bench;
        assert!(bench.run(&input, |ops| ops.moe(y, x, &moe)) == expected, "{format:?}");
    }
}

#[test]
fn so_do_those_that_are_built_for_one_format() {
    use Format::*;
    let hidden = [Q2_0, Q4_K, Q5_K, Q6_K, Q8_0, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS];
    let pairs = hidden.into_iter().zip([Q2_0, Q5_1, Q8_0, IQ4_NL, Q4_K, Q5_K, Q6_K].into_iter().cycle());
    let whole = pairs.map(|(gate, down)| (gate, down, 768, 384_usize.next_multiple_of(down.block_values())));
    // These end in the first span of a turn and in the second.
    let ragged = [MXFP4, NVFP4].map(|format| [(format, format, 576, 320), (format, format, 448, 64)]);
    let cases = Vec::from_iter(whole.chain(ragged.concat()).chain([(MXFP4, MXFP4, 32, 160)]));
    for (settings, &(gate, down, columns, width)) in gpus().iter().flat_map(|gpu| repeat(gpu).zip(&cases)) {
        let formats = [gate, gate, down];
        let files = [0, 1, 2].map(|n| random_blocks(formats[n], columns * width, n as u64));
        let [gate, up, down] = [0, 1, 2].map(|n| stored(formats[n], [columns, width][n / 2], &files[n]));
        let mut bench = Setup::new(settings, columns, 32);
        let router = bench.loader.declare_matrix(first_values(1, columns));
        let experts = bench.loader.declare_experts(vec![ExpertRows::new(gate, up, down)], 1, Activation::Silu);
        let out = bench.loader.declare_buffer(columns);
        let mut bench = bench.load();

        let input = random_values(6 * columns, 4);
        let mut found = vec![0.0; input.len()];
        let x = bench.x;
        bench.run(&input, |ops| ops.moe(out, x, &Moe::new(Router::top_k(router, 1), experts)));
        bench.backend.read_buffer(out, &mut found).unwrap();
        for (x, found) in input.chunks(columns).zip(found.chunks(columns)) {
            let mut expected = vec![0.0; columns];
            reference_expert([0, 1, 2].map(|n| (formats[n], &files[n][..])), columns, x, &mut expected);
            assert!(found == expected, "{formats:?}");
        }
    }
}

#[test]
fn a_chunks_experts_are_close_to_the_reference_and_leave_windows_exact() {
    let layer = OneExpert::new([Format::Q4_K, Format::Q4_K, Format::Q2_0]);
    for settings in gpus().into_iter().flat_map(placements) {
        let (mut bench, moe) = layer.load(&settings);
        let longest = if settings.pcie_frac == Some(0.5) { 1100 } else { 150 };
        for rows in [33, 8, longest, 8] {
            let (input, expected) = layer.case(rows);
            let Bench { x, y, .. } = bench;
            let error = relative_error(&bench.run(&input, |ops| ops.moe(y, x, &moe)), &expected);
            assert!(
                error <= if rows > MAX_WINDOW { 1e-2 } else { 0.0 },
                "{rows} rows, {:?}: {error}",
                settings.expert_cache
            );
        }
    }
}

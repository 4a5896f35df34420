//! A chunk rounds activations to FP16, but any size that fits an f32 must come through.

use super::*;

const WIDTH: usize = 128;
const ROWS: usize = 40;
/// Each row has one of these sizes, so that a vector which takes its neighbour's scale shows.
const SIZES: [f32; 5] = [1e6, 1.0, 1e-7, 7e4, 1e12];
/// FP16 rounds to 5e-4, and a few matmuls follow one another.
const TOLERANCE: f32 = 5e-3;

/// Every way to multiply halves: Strata's own kernels, and rocBLAS.
fn fp16_routes() -> Vec<Settings> {
    let mut routes: Vec<_> = gpus().into_iter().map(|gpu| Settings { prefill_mmq: false, ..gpu }).collect();
    if strata_sim::can_simulate() {
        routes.push(Settings { prefill_mmq: false, ..amd::with_rocblas().1 });
    }
    routes
}

fn rows_of_every_size(width: usize) -> Vec<f32> {
    let size = |index: usize| SIZES[index / width % SIZES.len()];
    random_values(ROWS * width, 1).iter().enumerate().map(|(index, value)| value * size(index)).collect()
}

impl Setup {
    fn random_matrix(&mut self, format: Format, rows: usize, columns: usize) -> Matrix {
        let bytes = random_blocks(format, rows * columns, (rows + 3 * columns) as u64);
        self.loader.declare_matrix(stored(format, columns, &bytes))
    }

    fn random_vector(&mut self, len: usize, middle: f32, spread: f32) -> Vector {
        self.loader.declare_vector(random_values(len, len as u64).iter().map(|x| middle + spread * x).collect())
    }
}

/// Compares each row of a chunk on every FP16 route with the CPU's, which has f32 activations.
#[track_caller]
fn assert_follows_the_cpu<Step>(what: &str, input: &[f32], declare: impl Fn(&mut Setup, Buffer, Buffer) -> Step)
where
    Step: Fn(&mut dyn Ops) -> crate::Result<()>,
{
    let run = |mut bench: Setup| {
        let Setup { x, y, .. } = bench;
        let step = declare(&mut bench, x, y);
        bench.load().run(input, step)
    };
    let expected = run(Setup::on_cpu(input.len() / ROWS, WIDTH));
    for settings in fp16_routes() {
        let found = run(Setup::new(&settings, input.len() / ROWS, WIDTH));
        for (row, (found, expected)) in found.chunks(WIDTH).zip(expected.chunks(WIDTH)).enumerate() {
            let error = relative_error(found, expected);
            assert!(error < TOLERANCE, "{what}, row {row}, rocBLAS {}: {error}", settings.hip_prompt_f16);
        }
    }
}

#[test]
fn a_projection_takes_activations_of_any_size() {
    for format in [Format::F32, Format::F16, Format::BF16] {
        assert_follows_the_cpu(format.name(), &rows_of_every_size(WIDTH), |bench, x, y| {
            let matrix = bench.random_matrix(format, WIDTH, WIDTH);
            move |ops| ops.project(&[(y, matrix.into())], x)
        });
    }
}

#[test]
fn outputs_may_pass_the_largest_half() {
    assert_follows_the_cpu("large weights", &rows_of_every_size(WIDTH), |bench, x, y| {
        let weights: Vec<_> = random_values(WIDTH * WIDTH, 2).iter().map(|weight| 3e4 * weight).collect();
        let matrix = bench.loader.declare_matrix(stored(Format::F32, WIDTH, bytemuck::cast_slice(&weights)));
        move |ops| ops.project(&[(y, matrix.into())], x)
    });
}

#[test]
fn hidden_layers_may_be_of_any_size() {
    // The hidden values are about the square of these.
    let input: Vec<_> = rows_of_every_size(WIDTH).iter().map(|x| x.signum() * x.abs().sqrt()).collect();
    assert_follows_the_cpu("a dense network", &input, |bench, x, y| {
        let [gate, up, down] = [Format::BF16, Format::F32, Format::F16].map(|f| bench.random_matrix(f, WIDTH, WIDTH));
        let ffn = Ffn { gate, up, down, activation: Activation::Silu };
        bench.loader.declare_ffn(&ffn);
        move |ops| ops.ffn(y, x, &ffn)
    });
}

#[test]
fn experts_take_activations_of_any_size() {
    let layer = OneExpert::new([Format::Q2_0; 3]);
    let mut input = layer.case(ROWS).0;
    let columns = OneExpert::COLUMNS;
    let size = |index: usize| SIZES[index / columns % SIZES.len()].min(1e6);
    input.iter_mut().enumerate().for_each(|(index, x)| *x *= size(index));
    let expected = layer.exact_outputs(&input);
    for settings in fp16_routes() {
        let (mut bench, moe) = layer.load(&settings);
        let Bench { x, y, .. } = bench;
        let found = bench.run(&input, |ops| ops.moe(y, x, &moe));
        for (row, (found, expected)) in found.chunks(columns).zip(expected.chunks(columns)).enumerate() {
            assert!(relative_error(found, expected) < TOLERANCE, "row {row}: {}", relative_error(found, expected));
        }
    }
}

#[test]
fn a_norm_may_have_weights_of_any_size() {
    for size in SIZES {
        assert_follows_the_cpu(&format!("a norm of {size}"), &rows_of_every_size(WIDTH), |bench, x, y| {
            let norm = Norm::rms(bench.random_vector(WIDTH, size, size / 2.0), WIDTH, 0.0);
            let matrix = bench.random_matrix(Format::BF16, WIDTH, WIDTH);
            let normed = bench.loader.declare_buffer(WIDTH);
            move |ops| ops.norm(normed, x, &norm).and_then(|()| ops.project(&[(y, matrix.into())], normed))
        });
    }
}

#[test]
fn a_mixer_may_have_streams_of_any_size() {
    let (streams, rank) = (2, 32);
    assert_follows_the_cpu("a mixer", &rows_of_every_size(streams * WIDTH), |bench, x, y| {
        let norm = Norm::rms(bench.random_vector(streams * WIDTH, 1e6, 5e5), WIDTH, 0.0);
        // Gates of that size would be steps, which any rounding could tip.
        let up = bench.loader.declare_matrix(stored(Format::F32, rank, &vec![0; 4 * rank * streams * WIDTH]));
        let mixer = Mixer { norm, down: bench.random_matrix(Format::BF16, rank, streams * WIDTH), up, inject: None };
        bench.loader.declare_mixer(&mixer);
        let matrix = bench.random_matrix(Format::BF16, WIDTH, WIDTH);
        let mixed = bench.loader.declare_buffer(WIDTH);
        move |ops| ops.mix(mixed, None, x, &mixer).and_then(|()| ops.project(&[(y, matrix.into())], mixed))
    });
}

#[test]
fn a_delta_net_takes_values_and_gates_of_any_size() {
    let shape = DeltaShape { key_heads: 1, value_heads: 2, head_width: WIDTH / 2, taps: 4, neighbours_share: false };
    let channels = shape.channels();
    // The values leap in the middle of a step, and the matrix stays large after that.
    let size = |index: usize| if index / channels < 21 { 1.0 } else { 1e6 };
    let input: Vec<_> = random_values(ROWS * channels, 3).iter().enumerate().map(|(i, x)| x * size(i)).collect();
    assert_follows_the_cpu("a DeltaNet", &input, |bench, x, y| {
        let layer = DeltaNet {
            shape,
            memory: bench.loader.declare_memory(MemoryShape::DeltaNet(shape)),
            convolution: bench.random_vector(channels * shape.taps, 0.0, 1.0),
            decay: bench.random_vector(shape.value_heads, -0.1, 0.05),
            decay_bias: bench.random_vector(shape.value_heads, 0.0, 1.0),
            norm: Norm::rms(bench.random_vector(WIDTH / 2, 1.0, 0.5), WIDTH / 2, 1e-6),
            gate: Gate::Silu,
        };
        let [gate, out, alpha, beta] = [WIDTH, WIDTH, 2, 2].map(|width| bench.loader.declare_buffer(width));
        let inputs = DeltaInputs { qkv: x, gate, alpha, beta };
        let to_gate = bench.loader.declare_matrix(first_values(WIDTH, channels));
        let zeros = bench.loader.declare_matrix(stored(Format::F32, channels, &vec![0; 4 * 2 * channels]));
        let matrix = bench.random_matrix(Format::BF16, WIDTH, WIDTH);
        move |ops| {
            ops.project(&[(gate, to_gate.into()), (alpha, zeros.into()), (beta, zeros.into())], inputs.qkv)?;
            ops.delta_net(out, &inputs, &layer)?;
            ops.project(&[(y, matrix.into())], out)
        }
    });
}

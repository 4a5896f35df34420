//! A window's mixers on the matrix units, against their formula.

use super::*;
use crate::quant::arithmetic::sigmoid;

/// Enough for the kernels of a wide window, with a last group of rows that is not whole.
const ROWS: usize = 27;

/// A matrix, and its weights.
fn matrix(format: Format, rows: usize, columns: usize, seed: u64) -> (Rows, Vec<f32>) {
    let bytes = random_blocks(format, rows * columns, seed);
    let mut weights = vec![0.0; rows * columns];
    decode(format, &bytes, &mut weights);
    (stored(format, columns, &bytes), weights)
}

fn multiply(weights: &[f32], x: &[f32]) -> Vec<f32> {
    weights.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| f64::from(w * x)).sum::<f64>() as f32).collect()
}

#[test]
fn a_mixer_keeps_sixteen_bits_and_a_row_ignores_its_neighbours() {
    use Format::{BF16, Q8_0};
    let cases = [((2560, 4, 320), [Q8_0, Q8_0, BF16]), ((256, 4, 320), [BF16; 3]), ((128, 3, 96), [BF16, Q8_0, Q8_0])];
    for (settings, ((width, streams, rank), formats)) in gpus().iter().flat_map(|gpu| cases.map(|case| (gpu, case))) {
        let wide = streams * width;
        let shapes = [(rank, wide), (wide, rank), (streams, wide)];
        let [down, up, inject] = [0, 1, 2].map(|n| matrix(formats[n], shapes[n].0, shapes[n].1, n as u64));
        // Such norm weights keep the gates from saturating.
        let size = (down.1.iter().map(|w| w * w).sum::<f32>() / rank as f32).sqrt();
        let norm = Vec::from_iter(random_values(wide, 5).iter().map(|value| (1.5 + value) / size));

        let mut setup = Setup::new(settings, wide, 32);
        let loader = &mut setup.loader;
        let mixer = Mixer {
            norm: Norm::rms(loader.declare_vector(norm.clone()), width, 1e-6),
            down: loader.declare_matrix(down.0),
            up: loader.declare_matrix(up.0),
            inject: Some(loader.declare_matrix(inject.0)),
        };
        loader.declare_mixer(&mixer);
        let buffers = [width, streams].map(|width| loader.declare_buffer(width));
        let mut bench = setup.load();
        let mut mix = |input: &[f32]| {
            let residual = bench.x;
            bench.run(input, |ops| ops.mix(buffers[0], Some(buffers[1]), residual, &mixer));
            buffers.map(|buffer| {
                let mut values = vec![0.0; input.len() / wide * buffer.width];
                bench.backend.read_buffer(buffer, &mut values).map(|()| values).unwrap()
            })
        };

        let input = Vec::from_iter(random_values(ROWS * wide, 9).iter().map(|value| value * 1e6));
        let mut expected = [Vec::new(), Vec::new()];
        for row in input.chunks(wide) {
            let scales = Vec::from_iter(row.chunks(width).map(|x| (width as f32 / multiply(x, x)[0]).sqrt()));
            let normed = Vec::from_iter((0..wide).map(|i| row[i] * scales[i / width] * norm[i]));
            let mean = |weights| multiply(weights, &normed).into_iter().map(|sum| sum / streams as f32);
            let gates = multiply(&up.1, &Vec::from_iter(mean(&down.1).map(silu)));
            let mixed = |column| (column..wide).step_by(width).map(|i| normed[i] * sigmoid(gates[i])).sum::<f32>();
            expected[0].extend((0..width).map(|column| mixed(column) / streams as f32));
            expected[1].extend(mean(&inject.1).map(|logit| 2.0 * sigmoid(logit)));
        }
        let found = mix(&input);
        let fewer = [1, 6, 13].map(|rows| mix(&input[(ROWS - rows) * wide..]));
        // Without the matrix units, quantised weights meet 8-bit activations.
        let has_tiles = open(settings, &Log::default()).context.kernels.mix_up_tiles.is_some();
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let error = relative_error(found, expected);
            assert!(error < if has_tiles || formats == [BF16; 3] { 1e-4 } else { 2e-2 }, "{formats:?}: {error}");
            assert!(fewer.iter().all(|fewer| found.ends_with(&fewer[index])), "{formats:?}");
        }
    }
}

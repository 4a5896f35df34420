//! The arithmetic of `docs/formats.md` written out slowly, for the tests of every backend.

use super::arithmetic::{GROUP, Summation, activation_scales, silu, span};
use super::decode::{Group, groups};
pub use super::random::{random_blocks, random_values, set_scales};
use super::{Format, decode};

/// `out = matrix · x` for a matrix as it lies in a file. `x` may hold several vectors; `out` then does too.
pub fn reference_matmul(format: Format, bytes: &[u8], columns: usize, x: &[f32], out: &mut [f32]) {
    reference_matmul_by(Summation::BySpan, format, bytes, columns, x, out);
}

pub fn reference_matmul_by(
    summation: Summation,
    format: Format,
    bytes: &[u8],
    columns: usize,
    x: &[f32],
    out: &mut [f32],
) {
    let summed = if summation == Summation::Running { columns } else { span(format) };
    let rows = bytes.len() / format.bytes(columns);
    assert_eq!(out.len() * columns, x.len() * rows);
    let activations: Vec<_> = x.chunks_exact(GROUP).map(quantise).collect();
    let mut values = vec![0.0; columns];
    for (row, bytes) in bytes.chunks_exact(format.bytes(columns)).enumerate() {
        let results = out.iter_mut().skip(row).step_by(rows);
        if format.is_quantised() {
            let weights: Vec<_> = groups(format, bytes).collect();
            for (result, x) in results.zip(activations.chunks_exact(weights.len())) {
                let step =
                    |sum, group, (codes, scale): &(Vec<i32>, f32)| term(format, group, codes).mul_add(*scale, sum);
                *result = sum_spans(&weights, x, summed / GROUP, step);
            }
        } else {
            decode(format, bytes, &mut values);
            for (result, x) in results.zip(x.chunks_exact(columns)) {
                *result = sum_spans(&values, x, span(format), |sum, weight, &x| weight.mul_add(x, sum));
            }
        }
    }
}

/// `out = down · (silu(gate · x) * (up · x))` for matrices as they lie in a file. `x` may hold several vectors.
pub fn reference_expert(matrices: [(Format, &[u8]); 3], columns: usize, x: &[f32], out: &mut [f32]) {
    reference_expert_by(Summation::BySpan, matrices, columns, x, out);
}

pub fn reference_expert_by(
    summation: Summation,
    [gate, up, down]: [(Format, &[u8]); 3],
    columns: usize,
    x: &[f32],
    out: &mut [f32],
) {
    let width = gate.1.len() / gate.0.bytes(columns);
    let [gate, up] = [gate, up].map(|(format, bytes)| {
        let mut out = vec![0.0; x.len() / columns * width];
        reference_matmul_by(summation, format, bytes, columns, x, &mut out);
        out
    });
    let hidden: Vec<f32> = gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect();
    reference_matmul_by(summation, down.0, down.1, width, &hidden, out);
}

fn quantise(x: &[f32]) -> (Vec<i32>, f32) {
    let (scale, inverse) = activation_scales(x.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)));
    (x.iter().map(|x| (x * inverse).round_ties_even() as i8 as i32).collect(), scale)
}

/// One group's product, before the scale of its activations.
fn term(format: Format, group: &Group, codes: &[i32]) -> f32 {
    let dot = |first: usize| (first..first + 16).map(|i| i32::from(group.codes[i]) * codes[i]).sum::<i32>() as f32;
    let term = group.scale * group.multipliers[1].mul_add(dot(16), group.multipliers[0] * dot(0));
    let less = |term, (min, codes): (&f32, &[i32])| (-min).mul_add(codes.iter().sum::<i32>() as f32, term);
    match format {
        Format::Q4_1 | Format::Q5_1 | Format::Q4_K | Format::Q5_K => less(term, (&group.mins[0], codes)),
        Format::Q2_K => group.mins.iter().zip(codes.chunks(16)).fold(term, less),
        _ => term,
    }
}

fn sum_spans<'a, W, X>(weights: &'a [W], x: &'a [X], span: usize, step: impl Fn(f32, &'a W, &'a X) -> f32) -> f32 {
    weights.chunks(span).zip(x.chunks(span)).fold(0.0, |total, (weights, x)| {
        total + weights.iter().zip(x).fold(0.0, |sum, (weight, x)| step(sum, weight, x))
    })
}

#[test]
fn the_reference_product_is_close_to_the_product_of_the_decoded_values() {
    let (rows, columns) = (5, 512);
    let x = random_values(2 * columns, 1);
    for &format in Format::ALL {
        let bytes = random_blocks(format, rows * columns, 2);
        let (mut weights, mut found) = (vec![0.0; rows * columns], vec![0.0; 2 * rows]);
        decode(format, &bytes, &mut weights);
        reference_matmul(format, &bytes, columns, &x, &mut found);
        for (index, found) in found.iter().enumerate() {
            let (row, x) = (&weights[index % rows * columns..][..columns], &x[index / rows * columns..]);
            let expected: f32 = row.iter().zip(x).map(|(weight, x)| weight * x).sum();
            let length = row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
            let tolerance = if format.is_quantised() { 1e-2 } else { 1e-5 };
            assert!(length > 0.1 && (found - expected).abs() < tolerance * length, "{format:?}: {found}, {expected}");
        }
    }
}

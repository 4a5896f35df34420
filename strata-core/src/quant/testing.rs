//! Random weights, and the arithmetic of `docs/formats.md` written out slowly, for the tests of every backend.

use half::{bf16, f16};

use super::arithmetic::{GROUP, activation_scales, silu, span};
use super::decode::{Group, groups};
use super::{Format, decode};

/// SplitMix64.
fn random_words(seed: u64) -> impl Iterator<Item = u64> {
    (1..).map(move |step: u64| {
        let word = seed.rotate_left(32).wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    })
}

/// Values spread evenly from -1 to 1.
pub fn random_values(count: usize, seed: u64) -> Vec<f32> {
    random_words(seed).take(count).map(|word| word as i32 as f32 / i32::MAX as f32).collect()
}

/// The file bytes of `values` weights: random codes, under scales that keep the weights within about ±0.25.
pub fn random_blocks(format: Format, values: usize, seed: u64) -> Vec<u8> {
    let mut bytes: Vec<u8> = random_words(seed).flat_map(u64::to_le_bytes).take(format.bytes(values)).collect();
    let sizes = random_values(values / format.block_values(), !seed);
    let mut decoded = vec![0.0; format.block_values()];
    for (block, size) in bytes.chunks_exact_mut(format.block_bytes()).zip(sizes) {
        let size = size / 4.0;
        match format {
            Format::F32 => block.copy_from_slice(&size.to_le_bytes()),
            Format::F16 => block.copy_from_slice(&f16::from_f32(size).to_le_bytes()),
            Format::BF16 => block.copy_from_slice(&bf16::from_f32(size).to_le_bytes()),
            Format::F8_E4M3 => block[0] &= 0b1001_1111,
            Format::MXFP4 => block[0] = 119 + block[0] % 4,
            _ => {
                set_scales(format, block, 1.0);
                decode(format, block, &mut decoded);
                set_scales(format, block, size / decoded.iter().fold(1.0, |largest, value| value.abs().max(largest)));
            }
        }
    }
    bytes
}

pub fn set_scales(format: Format, block: &mut [u8], scale: f32) {
    let mut set = |offset: usize, value| block[offset..offset + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match format {
        Format::Q4_1 | Format::Q5_1 => [(0, scale), (2, -9.0 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::Q4_K | Format::Q5_K => [(0, scale), (2, 9.0 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::Q2_K => [(80, scale), (82, 1.5 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::Q3_K => set(108, scale),
        Format::Q6_K => set(208, scale),
        Format::IQ1_M => {
            for k in 0..4 {
                let nibble = (f16::from_f32(scale).to_bits() >> (4 * k)) as u8 & 15;
                block[49 + 2 * k] = block[49 + 2 * k] & 15 | nibble << 4;
            }
        }
        _ => set(0, scale),
    }
}

/// `out = matrix · x` for a matrix as it lies in a file. `x` may hold several vectors; `out` then does too.
pub fn reference_product(format: Format, bytes: &[u8], columns: usize, x: &[f32], out: &mut [f32]) {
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
                *result = sum_spans(&weights, x, span(format) / GROUP, step);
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
pub fn reference_expert([gate, up, down]: [(Format, &[u8]); 3], columns: usize, x: &[f32], out: &mut [f32]) {
    let width = gate.1.len() / gate.0.bytes(columns);
    let [gate, up] = [gate, up].map(|(format, bytes)| {
        let mut out = vec![0.0; x.len() / columns * width];
        reference_product(format, bytes, columns, x, &mut out);
        out
    });
    let hidden: Vec<f32> = gate.iter().zip(up).map(|(&gate, up)| silu(gate) * up).collect();
    reference_product(down.0, down.1, width, &hidden, out);
}

fn quantise(x: &[f32]) -> (Vec<i32>, f32) {
    let (scale, inverse) = activation_scales(x.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)));
    (x.iter().map(|x| (x * inverse).round_ties_even() as i8 as i32).collect(), scale)
}

/// One group's product, before the scale of its activations.
fn term(format: Format, group: &Group, codes: &[i32]) -> f32 {
    let dot: i32 = (0..GROUP).map(|i| group.multipliers[i / 16] * i32::from(group.codes[i]) * codes[i]).sum();
    let term = group.scale * dot as f32;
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
        reference_product(format, &bytes, columns, &x, &mut found);
        for (index, found) in found.iter().enumerate() {
            let (row, x) = (&weights[index % rows * columns..][..columns], &x[index / rows * columns..]);
            let expected: f32 = row.iter().zip(x).map(|(weight, x)| weight * x).sum();
            let length = row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
            let tolerance = if format.is_quantised() { 1e-2 } else { 1e-5 };
            assert!(length > 0.1 && (found - expected).abs() < tolerance * length, "{format:?}: {found}, {expected}");
        }
    }
}

//! One thread's matrix-vector products on packed tiles, in the arithmetic of `docs/formats.md`.

use std::ops::Range;

use super::activations::{Input, Quantised};
use super::lanes::{Floats, Lanes, Simd, prefetch, with_lanes};
use super::unpack::{Block, Group, Min};
use crate::quant::arithmetic::{GROUP, span};
use crate::quant::{Format, TILE, packed_bytes, packed_format};

/// The most vectors in one call. Weights are decoded once for all of them.
pub const BATCH: usize = 32;
/// How far ahead weights are prefetched, in bytes: a core's share of the bandwidth times a few latencies of RAM.
const AHEAD: usize = 4096;
pub const CACHE_LINE: usize = 64;

/// A matrix in the packed layout.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl<'a> Packed<'a> {
    /// The matrix at the start of `bytes`, whose file has `format`.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        Self { format: packed_format(format), rows, columns, bytes: &bytes[..packed_bytes(format, rows, columns)] }
    }

    /// Those of some rows that exist. The first must start a tile.
    pub fn slice(self, rows: Range<usize>) -> Self {
        let bytes = &self.bytes[packed_bytes(self.format, rows.start, self.columns)..];
        Self::new(self.format, rows.end.min(self.rows) - rows.start, self.columns, bytes)
    }
}

/// Sets `out[v * stride + r]` to row `r` of the matrix times vector `v`, for the rows of whole tiles.
pub fn multiply(simd: Simd, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    macro_rules! by_format {
        ($($kernel:ident: $($format:ident)|+;)+) => {
            match matrix.format {
                $($(Format::$format => {
                    with_lanes!(simd, |lanes| $kernel(lanes, Format::$format, out, stride, matrix, inputs))
                })+)+
                Format::F8_E4M3 => unreachable!("it is widened when packed"),
            }
        };
    }
    by_format! {
        float_tiles: F32 | F16 | BF16;
        quantised_tiles: Q2_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 | Q2_K | Q3_K | Q4_K | Q5_K | Q6_K;
        quantised_tiles: IQ4_XS | IQ3_S | IQ3_XXS | IQ2_S | IQ2_XS | IQ2_XXS | IQ1_M | IQ1_S;
    }
}

#[inline(always)]
fn quantised_tiles<L: Lanes>(
    lanes: L,
    format: Format,
    out: &mut [f32],
    stride: usize,
    matrix: Packed,
    inputs: &[Input],
) {
    let (groups, per_span, per_block) = (matrix.columns / GROUP, span(format) / GROUP, format.block_values() / GROUP);
    let block_bytes = TILE * format.block_bytes();
    let step_bytes = L::WIDTH * format.block_bytes() / per_block;
    assert!(inputs.len() <= BATCH && inputs.iter().all(|input| input.groups.len() == groups));
    let mut ahead = matrix.bytes.as_ptr().wrapping_add(AHEAD);
    let mut partials = [lanes.float(0.0); BATCH];
    let partials = &mut partials[..inputs.len()];

    for (tile, bytes) in matrix.bytes.chunks_exact(groups / per_block * block_bytes).enumerate() {
        for vector in 0..inputs.len() {
            out[vector * stride + tile * TILE..][..TILE].fill(0.0);
        }
        for first in (0..groups.div_ceil(per_span)).map(|span| span * per_span) {
            for lane in (0..TILE / L::WIDTH).map(|part| part * L::WIDTH) {
                for index in (0..per_span).map(|group| first + group).take_while(|&index| index < groups) {
                    for line in 0..step_bytes.div_ceil(CACHE_LINE) {
                        prefetch(ahead.wrapping_add(line * CACHE_LINE));
                    }
                    ahead = ahead.wrapping_add(step_bytes);
                    let bytes = &bytes[index / per_block * block_bytes..][..block_bytes];
                    let group = Block { lanes, format, bytes, lane }.group(index % per_block);
                    for (partial, input) in partials.iter_mut().zip(inputs) {
                        // SAFETY: every input has `groups` groups.
                        let x = unsafe { input.groups.get_unchecked(index) };
                        *partial = term(lanes, &group, x).mul_add(lanes.float(x.scale), *partial);
                    }
                }
                for (vector, partial) in partials.iter_mut().enumerate() {
                    let total = &mut out[vector * stride + tile * TILE + lane..];
                    (lanes.load(total) + *partial).store(total);
                    *partial = lanes.float(0.0);
                }
            }
        }
    }
}

/// One group's product, before the scale of its activations.
#[inline(always)]
fn term<L: Lanes>(lanes: L, group: &Group<L>, x: &Quantised) -> Floats<L> {
    let Group { codes, coding, scale, sub_scales, min } = group;
    let dot = match *sub_scales {
        None => Floats::dot(codes, *coding, &x.codes, x.sum),
        // Exact in f32, as the dot product of any format stays below 2^24.
        Some([low, high]) => {
            let low = low * Floats::dot(&codes[..4], *coding, &x.codes[..4], x.half_sums[0]);
            high.mul_add(Floats::dot(&codes[4..], *coding, &x.codes[4..], x.half_sums[1]), low)
        }
    };
    let term = *scale * dot;
    match *min {
        Min::None => term,
        Min::Whole(min) => min.mul_add(lanes.float(x.sum), term),
        Min::Halves([low, high]) => {
            high.mul_add(lanes.float(x.half_sums[1]), low.mul_add(lanes.float(x.half_sums[0]), term))
        }
    }
}

#[inline(always)]
fn float_tiles<L: Lanes>(lanes: L, format: Format, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    assert!(inputs.iter().all(|input| input.values.len() == matrix.columns));
    for (tile, bytes) in matrix.bytes.chunks_exact(packed_bytes(format, TILE, matrix.columns)).enumerate() {
        let mut done = 0;
        while done < inputs.len() {
            let (out, inputs) = (&mut out[done * stride + tile * TILE..], &inputs[done..]);
            // Eight sums at once hide the latency of a multiply-add.
            done += match inputs.len() {
                8.. if L::WIDTH == TILE => float_tile::<L, 8>(lanes, format, out, stride, bytes, inputs),
                4.. if L::WIDTH > 1 => float_tile::<L, 4>(lanes, format, out, stride, bytes, inputs),
                2.. if L::WIDTH > 1 => float_tile::<L, 2>(lanes, format, out, stride, bytes, inputs),
                _ => float_tile::<L, 1>(lanes, format, out, stride, bytes, inputs),
            };
        }
    }
}

/// Multiplies a tile by the first `N` inputs, which all have the tile's length, and returns `N`.
#[inline(always)]
fn float_tile<L: Lanes, const N: usize>(
    lanes: L,
    format: Format,
    out: &mut [f32],
    stride: usize,
    tile: &[u8],
    inputs: &[Input],
) -> usize {
    let (inputs, columns) = (&inputs[..N], inputs[0].values.len());
    let (lines, per_word) = (tile.as_chunks::<{ 4 * TILE }>().0, 4 / format.block_bytes());
    let parts = (TILE / L::WIDTH).min(2);
    for lane in (0..TILE / L::WIDTH / parts).map(|step| step * parts * L::WIDTH) {
        let mut totals = [[lanes.float(0.0); 2]; N];
        let mut column = 0;
        for lines in lines.chunks(span(format) / per_word) {
            let mut partials = [[lanes.float(0.0); 2]; N];
            for line in lines {
                prefetch(line.as_ptr().wrapping_add(AHEAD));
                let mut weights = [[lanes.float(0.0); 2]; 2];
                for (part, weights) in weights[..parts].iter_mut().enumerate() {
                    let word = lanes.load_words(&line[4 * (lane + part * L::WIDTH)..]);
                    *weights = match format {
                        Format::F16 => word.split_f16(),
                        Format::BF16 => [(word << 16).as_floats(), (word & 0xffff_0000).as_floats()],
                        _ => [word.as_floats(); 2],
                    };
                }
                for value in (0..per_word).take_while(|value| column + value < columns) {
                    for (partials, input) in partials.iter_mut().zip(inputs) {
                        // SAFETY: every input has `columns` values.
                        let x = lanes.float(unsafe { *input.values.get_unchecked(column + value) });
                        for (partial, weights) in partials[..parts].iter_mut().zip(&weights) {
                            *partial = weights[value].mul_add(x, *partial);
                        }
                    }
                }
                column += per_word;
            }
            for (total, partial) in totals.as_flattened_mut().iter_mut().zip(partials.as_flattened()) {
                *total = *total + *partial;
            }
        }
        for (vector, totals) in totals.iter().enumerate() {
            for (part, total) in totals[..parts].iter().enumerate() {
                total.store(&mut out[vector * stride + lane + part * L::WIDTH..]);
            }
        }
    }
    N
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::cpu::activations::{Inputs, quantise};
    use crate::quant::{pack, random_blocks, random_values, reference_product};

    #[track_caller]
    fn check(format: Format, bytes: &[u8], columns: usize, x: &[f32]) {
        let (rows, count) = (bytes.len() / format.bytes(columns), x.len() / columns);
        let mut expected = vec![0.0; count * rows];
        reference_product(format, bytes, columns, x, &mut expected);
        let mut packed = vec![0; packed_bytes(format, rows, columns)];
        pack(format, bytes, columns, &mut packed);
        for simd in Simd::available() {
            let mut groups = vec![Quantised::zeroed(); x.len() / GROUP];
            quantise(simd, &mut groups, x);
            let inputs = Inputs { columns, values: x, groups: &groups };
            let inputs: Vec<_> = (0..count).map(|index| inputs.get(index)).collect();
            let stride = rows.next_multiple_of(TILE) + 1;
            let mut out = vec![f32::NAN; count * stride];
            multiply(simd, &mut out, stride, Packed::new(format, rows, columns, &packed), &inputs);
            let found = out.chunks(stride).flat_map(|out| &out[..rows]);
            for (index, (found, expected)) in found.zip(&expected).enumerate() {
                let same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
                assert!(same, "{format:?} on {simd}, value {index}: {found}, not {expected}");
            }
        }
    }

    #[test]
    fn every_format_gives_the_reference_bits_at_every_width() {
        for &format in Format::ALL {
            let columns = format.block_values() * if format.is_quantised() { 7 } else { 163 };
            let bytes = random_blocks(format, (2 * TILE + 5) * columns, 1);
            for count in [1, 15, BATCH] {
                check(format, &bytes, columns, &random_values(count * columns, 2));
            }
        }
    }

    #[test]
    fn the_largest_codes_and_scales_do_not_overflow() {
        for &format in Format::ALL.iter().filter(|format| format.is_quantised()) {
            // Rows that repeat one byte reach the extremes of every field. Their second copies get finite scales.
            let row = |byte| vec![byte; format.bytes(256)];
            let mut bytes: Vec<u8> = (0..=255).chain(0..=255).flat_map(row).collect();
            for block in bytes[256 * format.bytes(256)..].chunks_mut(format.block_bytes()) {
                crate::quant::testing::set_scales(format, block, 0.5);
            }
            check(format, &bytes, 256, &[[1.0; 256], [-1.0; 256]].concat());
        }
    }

    #[test]
    fn tiny_zero_and_infinite_activations_follow_the_reference() {
        let special = [0.0, 1e-42, 1e-31, 1e-29, 1e30, f32::INFINITY, f32::NAN];
        let x: Vec<f32> =
            special.iter().flat_map(|size| random_values(256, 3).into_iter().map(move |x| x * size)).collect();
        for format in [Format::Q2_0, Format::Q4_K, Format::Q8_0, Format::F16] {
            check(format, &random_blocks(format, TILE * 256, 4), 256, &x);
        }
    }
}

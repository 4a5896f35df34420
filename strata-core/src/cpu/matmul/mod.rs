//! One thread's matmuls on packed tiles, in the arithmetic of `docs/formats.md`.

mod float;
mod lookup;
mod quantised;

use std::ops::Range;

use self::float::float_tiles;
use self::quantised::quantised;
use super::activations::Input;
use super::lanes::{Simd, with_lanes};
use super::unpack;
use crate::quant::arithmetic::Summation;
use crate::quant::{Format, packed_bytes, packed_format};

/// The most vectors in one call. Weights are decoded once for all of them.
pub const BATCH: usize = 32;
/// How far ahead weights are prefetched, in bytes: a core's share of the bandwidth times a few latencies of RAM.
pub const AHEAD: usize = 4096;

/// A matrix in the packed layout.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
    pub summation: Summation,
}

impl<'a> Packed<'a> {
    /// The matrix at the start of `bytes`, whose file has `format`.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        let bytes = &bytes[..packed_bytes(format, rows, columns)];
        Self { format: packed_format(format), rows, columns, bytes, summation: Summation::BySpan }
    }

    /// Those of some rows that exist. The first must start a tile.
    pub fn slice(self, rows: Range<usize>) -> Self {
        let bytes = &self.bytes[packed_bytes(self.format, rows.start, self.columns)..];
        Self {
            summation: self.summation,
            ..Self::new(self.format, rows.end.min(self.rows) - rows.start, self.columns, bytes)
        }
    }

    #[inline(always)]
    fn tile(self, number: usize, tile_bytes: usize) -> &'a [u8] {
        &self.bytes[number * tile_bytes..][..tile_bytes]
    }
}

/// Sets `out[v * stride + r]` to row `r` of the matrix times vector `v`, for the rows of whole tiles.
pub fn multiply(simd: Simd, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    macro_rules! by_format {
        (floats: $($float:ident)+; quantised: $($quantised:ident)+;) => {
            match matrix.format {
                $(Format::$float => with_lanes!(simd, |lanes| float_tiles(lanes, Format::$float, out, stride, matrix, inputs)),)+
                $(Format::$quantised => quantised::<unpack::$quantised>(simd, out, stride, matrix, inputs),)+
                Format::F8_E4M3 | Format::TQ1_0 | Format::TQ2_0 => unreachable!("it is widened when packed"),
            }
        };
    }
    by_format! {
        floats: F32 F16 BF16;
        quantised: Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 NVFP4 Q2_K Q3_K Q4_K Q5_K Q6_K
            IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S;
    }
}

/// Where to prefetch for some tiles that are read side by side.
#[derive(Clone, Copy)]
struct Reach {
    /// From the byte being read, until that is `wrap` into its tile; then `skip` more.
    distance: usize,
    wrap: usize,
    skip: usize,
}

impl Reach {
    #[inline(always)]
    fn new(tile_bytes: usize, tiles: usize) -> Self {
        let rest = if tiles == 1 { AHEAD } else { AHEAD / tiles % tile_bytes };
        let distance = (AHEAD / tiles - rest) * tiles + rest;
        Self { distance, wrap: tile_bytes.wrapping_sub(rest), skip: (tiles - 1) * tile_bytes }
    }

    /// What to prefetch while `offset` in a tile is read, from that tile's start.
    #[inline(always)]
    fn ahead(self, offset: usize) -> usize {
        offset + self.distance + if offset >= self.wrap { self.skip } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::cpu::activations::{Inputs, Quantised, quantise};
    use crate::quant::arithmetic::GROUP;
    use crate::quant::{TILE, pack, random_blocks, random_values, reference_matmul_by};

    #[track_caller]
    fn check(format: Format, bytes: &[u8], columns: usize, x: &[f32]) {
        for summation in [Summation::BySpan, Summation::Running] {
            check_by(summation, format, bytes, columns, x);
        }
    }

    #[track_caller]
    fn check_by(summation: Summation, format: Format, bytes: &[u8], columns: usize, x: &[f32]) {
        let rows = bytes.len() / format.bytes(columns);
        let count = x.len() / columns;
        let mut expected = vec![0.0; count * rows];
        reference_matmul_by(summation, format, bytes, columns, x, &mut expected);
        let mut packed = vec![0; packed_bytes(format, rows, columns)];
        pack(format, bytes, columns, &mut packed);
        for simd in Simd::available() {
            let mut groups = vec![Quantised::zeroed(); x.len() / GROUP];
            quantise(simd, &mut groups, x);
            let inputs = Inputs { columns, values: x, groups: &groups };
            let inputs: Vec<_> = (0..count).map(|index| inputs.get(index)).collect();
            let stride = rows.next_multiple_of(TILE) + 1;
            let mut out = vec![f32::NAN; count * stride];
            multiply(
                simd,
                &mut out,
                stride,
                Packed { summation, ..Packed::new(format, rows, columns, &packed) },
                &inputs,
            );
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
    fn any_number_of_tiles_gives_the_reference_bits() {
        for tiles in 1..=4 {
            let bytes = random_blocks(Format::Q2_0, tiles * TILE * 192, 5);
            for count in [1, 2] {
                check(Format::Q2_0, &bytes, 192, &random_values(count * 192, 6));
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

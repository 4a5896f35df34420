//! One thread's matmuls on packed tiles, in the arithmetic of `docs/formats.md`.

use std::mem::take;
use std::ops::Range;

use super::activations::{Input, Quantised};
use super::lanes::{Floats, Lanes, Simd, unrolled, with_lanes};
use super::unpack::{self, Block, Group, Min, Unpack};
use crate::pool::{CACHE_LINE, prefetch};
use crate::quant::arithmetic::{GROUP, Summation, span};
use crate::quant::{Format, TILE, packed_bytes, packed_format};

/// The most vectors in one call. Weights are decoded once for all of them.
pub const BATCH: usize = 32;
/// How far ahead weights are prefetched, in bytes: a core's share of the bandwidth times a few latencies of RAM.
pub const AHEAD: usize = 4096;
/// The groups in a span of any quantised format.
const SPAN: usize = span(Format::Q8_0) / GROUP;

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
}

/// Sets `out[v * stride + r]` to row `r` of the matrix times vector `v`, for the rows of whole tiles.
pub fn multiply(simd: Simd, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    macro_rules! by_format {
        (floats: $($float:ident)+; quantised: $($quantised:ident)+;) => {
            match matrix.format {
                $(Format::$float => with_lanes!(simd, |lanes| float_tiles(lanes, Format::$float, out, stride, matrix, inputs)),)+
                $(Format::$quantised => quantised::<unpack::$quantised>(simd, out, stride, matrix, inputs),)+
                Format::F8_E4M3 => unreachable!("it is widened when packed"),
            }
        };
    }
    by_format! {
        floats: F32 F16 BF16;
        quantised: Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K
            IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S;
    }
}

fn quantised<U: Unpack>(simd: Simd, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    // One input has a kernel of its own, unrolled and without sums in memory. With more, two vectors of rows share
    // each broadcast of activations where the registers can hold the codes of both.
    macro_rules! run {
        ($lanes:expr, $gathers:expr, $most:expr, $vectors:expr) => {{
            let gathers = $gathers;
            $lanes.enter(
                #[inline(always)]
                move |lanes| quantised_tiles::<_, U, $most, $vectors>(lanes, gathers, out, stride, matrix, inputs),
            )
        }};
    }
    match (simd, inputs.len()) {
        (Simd::Avx512(lanes), 1) => run!(lanes, false, 1, 1),
        (Simd::Avx512(lanes), _) => run!(lanes, false, BATCH, 2),
        (Simd::AvxVnni(vnni, lookup), 1) => run!(vnni.lanes, lookup.gathers(), 1, 1),
        (Simd::AvxVnni(vnni, lookup), _) => run!(vnni.lanes, lookup.gathers(), BATCH, 1),
        (Simd::Avx2(lanes, lookup), 1) => run!(lanes, lookup.gathers(), 1, 1),
        (Simd::Avx2(lanes, lookup), _) => run!(lanes, lookup.gathers(), BATCH, 1),
        (Simd::Portable(lanes), _) => run!(lanes, false, BATCH, 1),
    }
}

/// Some tiles that are read side by side, and where to prefetch for them.
#[derive(Clone, Copy)]
struct Reach {
    tile_bytes: usize,
    /// From the byte being read, until that is `wrap` into its tile; then `skip` more.
    distance: usize,
    wrap: usize,
    skip: usize,
}

impl Reach {
    #[inline(always)]
    fn new(tile_bytes: usize, tiles: usize) -> Self {
        let (whole, rest) =
            if tiles == 1 { (0, AHEAD) } else { (AHEAD / tiles / tile_bytes, AHEAD / tiles % tile_bytes) };
        let skip = (tiles - 1) * tile_bytes;
        Self { tile_bytes, distance: whole * tiles * tile_bytes + rest, wrap: tile_bytes.wrapping_sub(rest), skip }
    }

    /// What to prefetch while `offset` in a tile is read.
    #[inline(always)]
    fn ahead(self, tile: &[u8], offset: usize) -> *const u8 {
        let skip = if self.skip > 0 && offset >= self.wrap { self.skip } else { 0 };
        tile.as_ptr().wrapping_add(offset + self.distance + skip)
    }

    /// The tile that holds `row`.
    #[inline(always)]
    fn tile(self, bytes: &[u8], row: usize) -> &[u8] {
        &bytes[row / TILE * self.tile_bytes..][..self.tile_bytes]
    }
}

/// The first rows of `VECTORS` vectors from `row` on. Past the matrix's end, its last vector is simply computed again.
#[inline(always)]
fn vector_rows<L: Lanes, const VECTORS: usize>(matrix: Packed, row: usize) -> [usize; VECTORS] {
    let mut rows = [row; VECTORS];
    for (vector, row) in rows.iter_mut().enumerate().skip(1) {
        *row = (*row + vector * L::WIDTH).min(matrix.rows.next_multiple_of(TILE) - L::WIDTH);
    }
    rows
}

/// Multiplies up to `MOST` inputs by `VECTORS` vectors of rows at a time.
#[inline(always)]
fn quantised_tiles<L: Lanes, U: Unpack, const MOST: usize, const VECTORS: usize>(
    lanes: L,
    gathers: bool,
    out: &mut [f32],
    stride: usize,
    matrix: Packed,
    inputs: &[Input],
) {
    let groups = matrix.columns / GROUP;
    let reach = Reach::new(TILE * U::FORMAT.bytes(matrix.columns), VECTORS);
    assert!(matrix.columns.is_multiple_of(U::FORMAT.block_values()));
    assert!(inputs.len() <= MOST && inputs.iter().all(|input| input.groups.len() == groups));
    let count = if MOST == 1 { 1 } else { inputs.len() };
    let mut x = [&[][..]; MOST];
    x.iter_mut().zip(inputs).for_each(|(x, input)| *x = input.groups);
    let x = &x[..count];
    let mut sums = [[Sums::ZERO; VECTORS]; MOST];
    let sums = &mut sums[..count];

    for row in (0..matrix.rows.next_multiple_of(TILE)).step_by(TILE * VECTORS) {
        let tiles = vector_rows::<L, VECTORS>(matrix, row).map(|row| reach.tile(matrix.bytes, row));
        for span in 0..groups.div_ceil(SPAN) {
            for part in 0..TILE / L::WIDTH {
                let place = Place { lanes, gathers, reach, tiles, groups, span, lane: part * L::WIDTH };
                // Finding indices, looking them up and multiplying is too long a chain for a core to overlap two.
                let indices = unrolled!(within in [0, 1, 2, 3] => place.indices::<U>(within));
                if const { MOST == 1 } {
                    unrolled!(within in [0, 1, 2, 3] => place.add::<U>(sums, x, &indices[within], within));
                } else {
                    for (within, indices) in indices.iter().enumerate() {
                        place.add::<U>(sums, x, indices, within);
                    }
                }
            }
            if matrix.summation == Summation::BySpan {
                for sums in sums.as_flattened_mut() {
                    sums.end_span();
                }
            }
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            for (vector, sums) in sums.iter_mut().enumerate() {
                sums.end_span();
                if row + vector * TILE < matrix.rows {
                    out[input * stride + row + vector * TILE..][..TILE].copy_from_slice(&sums.totals);
                }
                *sums = Sums::ZERO;
            }
        }
    }
}

/// Those of one tile's rows with one input.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Sums {
    totals: [f32; TILE],
    /// Of the current span.
    partials: [f32; TILE],
}

impl Sums {
    const ZERO: Self = Self { totals: [0.0; TILE], partials: [0.0; TILE] };

    #[inline(always)]
    fn end_span(&mut self) {
        for row in 0..TILE {
            self.totals[row] += take(&mut self.partials[row]);
        }
    }
}

/// A span of the rows from `lane` on, in each of some tiles.
#[derive(Clone, Copy)]
struct Place<'a, L, const TILES: usize> {
    lanes: L,
    gathers: bool,
    reach: Reach,
    tiles: [&'a [u8]; TILES],
    /// In a whole row.
    groups: usize,
    span: usize,
    lane: usize,
}

impl<'a, L: Lanes, const TILES: usize> Place<'a, L, TILES> {
    /// The block that has the span's group number `within`, and the group's number in it, unless the row ends before.
    #[inline(always)]
    fn block<U: Unpack>(self, tile: usize, within: usize) -> Option<(Block<'a, L>, usize)> {
        let Self { lanes, gathers, span, lane, .. } = self;
        let per_block = U::FORMAT.block_values() / GROUP;
        if per_block < SPAN && within / per_block * per_block >= self.groups - SPAN * span {
            return None;
        }
        let block_bytes = TILE * U::FORMAT.block_bytes();
        // Spelt out so that the compiler sees what the groups of a span share.
        let (first, later, a) = match per_block {
            8 => (span / 2, 0, span % 2 * SPAN + within % SPAN),
            _ => (span * (SPAN / per_block), within / per_block, within % per_block),
        };
        // SAFETY: the row has this group, and so the tile has its block.
        let bytes = unsafe {
            self.tiles[tile]
                .get_unchecked(first * block_bytes..)
                .get_unchecked(later * block_bytes..)
                .get_unchecked(..block_bytes)
        };
        Some((Block { lanes, odd_bytes: U::FORMAT.block_bytes() % 4, bytes, lane, gathers }, a))
    }

    #[inline(always)]
    fn indices<U: Unpack>(self, within: usize) -> Option<[U::Indices<L>; TILES]> {
        let (block, a) = self.block::<U>(0, within)?;
        let mut indices = [U::indices(block, a); TILES];
        for (tile, indices) in indices.iter_mut().enumerate().skip(1) {
            *indices = U::indices(self.block::<U>(tile, within)?.0, a);
        }
        Some(indices)
    }

    /// Unpacks a group, and prefetches as many bytes.
    #[inline(always)]
    fn unpack<U: Unpack>(self, tile: usize, within: usize, indices: &U::Indices<L>) -> Option<Group<L>> {
        let (block, a) = self.block::<U>(tile, within)?;
        let share = U::FORMAT.block_bytes() * L::WIDTH * GROUP / U::FORMAT.block_values();
        let ahead = self.reach.ahead(self.tiles[tile], (self.span * TILE + self.lane) / L::WIDTH * SPAN * share);
        for line in 0..share.div_ceil(CACHE_LINE) {
            prefetch(ahead.wrapping_add(within * share + line * CACHE_LINE));
        }
        Some(U::group(block, a, indices))
    }

    /// Adds the span's group number `within` to each input's partial sums.
    #[inline(always)]
    fn add<U: Unpack>(
        self,
        sums: &mut [[Sums; TILES]],
        x: &[&[Quantised]],
        indices: &Option<[U::Indices<L>; TILES]>,
        within: usize,
    ) {
        let Self { lanes, lane, .. } = self;
        let Some(indices) = indices else { return };
        let Some(first) = self.unpack::<U>(0, within, &indices[0]) else { return };
        let second = if const { TILES > 1 } { self.unpack::<U>(1, within, &indices[1]) } else { None };
        for (sums, x) in sums.iter_mut().zip(x) {
            // SAFETY: every input has as many groups as a row.
            let x = unsafe { x.get_unchecked(SPAN * self.span..).get_unchecked(within) };
            let scale = lanes.float(x.scale);
            let low = term(lanes, &first, x).mul_add(scale, lanes.load(&sums[0].partials[lane..]));
            if let Some(second) = &second {
                let partials = &mut sums[TILES - 1].partials[lane..];
                term(lanes, second, x).mul_add(scale, lanes.load(partials)).store(partials);
            }
            low.settled().store(&mut sums[0].partials[lane..]);
        }
    }
}

/// One group's dot product, before the scale of its activations.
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
    let matrix = Packed { format, ..matrix };
    for row in (0..matrix.rows.next_multiple_of(TILE)).step_by(2 * L::WIDTH) {
        let rows = vector_rows::<L, 2>(matrix, row);
        let mut done = 0;
        while done < inputs.len() {
            let (out, inputs) = (&mut out[done * stride..], &inputs[done..]);
            // Eight sums at once hide the latency of a multiply-add.
            done += match inputs.len() {
                8.. if const { L::WIDTH == TILE } => float_rows::<L, 8>(lanes, out, stride, matrix, rows, inputs),
                4.. if const { L::WIDTH > 1 } => float_rows::<L, 4>(lanes, out, stride, matrix, rows, inputs),
                2.. if const { L::WIDTH > 1 } => float_rows::<L, 2>(lanes, out, stride, matrix, rows, inputs),
                _ => float_rows::<L, 1>(lanes, out, stride, matrix, rows, inputs),
            };
        }
    }
}

/// Multiplies two vectors of rows by the first `N` inputs, which all have the rows' length, and returns `N`.
#[inline(always)]
fn float_rows<L: Lanes, const N: usize>(
    lanes: L,
    out: &mut [f32],
    stride: usize,
    matrix: Packed,
    rows: [usize; 2],
    inputs: &[Input],
) -> usize {
    let Packed { format, columns, .. } = matrix;
    let inputs = &inputs[..N];
    let zero = lanes.float(0.0);
    let per_word = 4 / format.block_bytes();
    let tiles = (2 * L::WIDTH).div_ceil(TILE);
    let words = columns.div_ceil(per_word);
    let per_span = span(format) / per_word;
    let reach = Reach::new(words * CACHE_LINE, tiles);
    let vectors = rows.map(|row| (reach.tile(matrix.bytes, row), 4 * (row % TILE)));
    let mut totals = [[zero; 2]; N];
    for first in (0..words).step_by(per_span) {
        let mut partials = [[zero; 2]; N];
        for word in first..words.min(first + per_span) {
            let weights = unrolled!(vector in [0, 1] => {
                let (tile, offset) = (vectors[vector].0, word * CACHE_LINE + vectors[vector].1);
                if vector < tiles {
                    prefetch(reach.ahead(tile, offset));
                }
                // SAFETY: a tile has a line for each word, and the vector lies within the line.
                let word = lanes.load_words(unsafe { tile.get_unchecked(offset..offset + 4 * L::WIDTH) });
                match format {
                    Format::F16 => word.split_f16(),
                    Format::BF16 => [(word << 16).as_floats(), (word & 0xffff_0000).as_floats()],
                    _ => [word.as_floats(); 2],
                }
            });
            for value in (0..per_word).take_while(|&value| value == 0 || word * per_word + value < columns) {
                for (partials, input) in partials.iter_mut().zip(inputs) {
                    // SAFETY: every input has `columns` values.
                    let x = lanes.float(unsafe { *input.values.get_unchecked(word * per_word + value) });
                    *partials = unrolled!(vector in [0, 1] => weights[vector][value].mul_add(x, partials[vector]));
                }
            }
        }
        for (totals, partials) in totals.iter_mut().zip(partials) {
            *totals = [totals[0] + partials[0], totals[1] + partials[1]];
        }
    }
    for (input, totals) in totals.iter().enumerate() {
        totals[0].store(&mut out[input * stride + rows[0]..]);
        totals[1].store(&mut out[input * stride + rows[1]..]);
    }
    N
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;
    use crate::cpu::activations::{Inputs, quantise};
    use crate::quant::{pack, random_blocks, random_values, reference_matmul_by};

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

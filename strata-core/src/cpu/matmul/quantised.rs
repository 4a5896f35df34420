//! Quantised matrices.

use std::array::from_fn;
use std::mem::take;

use super::{AHEAD, BATCH, Packed, Reach};
use crate::cpu::activations::{Input, Quantised};
use crate::cpu::lanes::{Floats, Lanes, Simd, unrolled};
use crate::cpu::unpack::{Block, Group, Min, Unpack};
use crate::pool::{CACHE_LINE, prefetch_near};
use crate::quant::arithmetic::{GROUP, Summation, span};
use crate::quant::{Format, TILE, packed_block_bytes, packed_bytes};

/// The groups in a span of any quantised format.
const SPAN: usize = span(Format::Q8_0) / GROUP;

pub fn quantised<U: Unpack>(simd: Simd, out: &mut [f32], stride: usize, matrix: Packed, inputs: &[Input]) {
    // One input has a kernel of its own, which is unrolled. With more, two vectors of rows share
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
    let tile_bytes = packed_bytes(U::FORMAT, TILE, matrix.columns);
    let tile_count = matrix.rows.div_ceil(TILE);
    let reach = Reach::new(tile_bytes, VECTORS);
    assert!(matrix.columns.is_multiple_of(U::FORMAT.block_values()));
    assert!(inputs.len() <= MOST && inputs.iter().all(|input| input.groups.len() == groups));
    let count = if MOST == 1 { 1 } else { inputs.len() };
    let mut x = [&[][..]; MOST];
    x.iter_mut().zip(inputs).for_each(|(x, input)| *x = input.groups);
    let x = &x[..count];
    let mut sums = [[Sums::ZERO; VECTORS]; MOST];
    let sums = &mut sums[..count];

    // These are on their way already, unless the thread has just come from elsewhere.
    matrix.bytes.chunks(CACHE_LINE).take(AHEAD / CACHE_LINE).for_each(|line| prefetch_near(line.as_ptr()));
    for first in (0..tile_count).step_by(VECTORS) {
        // Past the matrix's end, its last tile is simply computed again.
        let numbers: [usize; VECTORS] = from_fn(|vector| (first + vector).min(tile_count - 1));
        let tiles = numbers.map(|number| matrix.tile(number, tile_bytes));
        for span in 0..groups.div_ceil(SPAN) {
            let ahead = reach.ahead(span * span_bytes::<U>());
            for part in 0..TILE / L::WIDTH {
                let place = Place { lanes, gathers, tiles, groups, span, lane: part * L::WIDTH, ahead };
                // Finding indices, looking them up and multiplying is too long a chain for a core to overlap two.
                let early = unrolled!(within in [0, 1, 2, 3] => place.early::<U>(within));
                if const { MOST == 1 } {
                    unrolled!(within in [0, 1, 2, 3] => place.add::<U>(sums, x, &early[within], within));
                } else {
                    for (within, early) in early.iter().enumerate() {
                        place.add::<U>(sums, x, early, within);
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
            for (sums, number) in sums.iter_mut().zip(numbers) {
                sums.end_span();
                out[input * stride + number * TILE..][..TILE].copy_from_slice(&take(&mut sums.totals));
            }
        }
    }
}

/// Of a whole tile.
#[inline(always)]
const fn span_bytes<U: Unpack>() -> usize {
    TILE * const { packed_block_bytes(U::FORMAT) } * SPAN * GROUP / U::FORMAT.block_values()
}

/// The sums of one tile's rows with one input.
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
    tiles: [&'a [u8]; TILES],
    /// In a whole row.
    groups: usize,
    span: usize,
    lane: usize,
    /// What to prefetch during the span, from a tile's start.
    ahead: usize,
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
        let block_bytes = TILE * const { packed_block_bytes(U::FORMAT) };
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
        Some((Block { lanes, odd_bytes: block_bytes / TILE % 4, bytes, lane, gathers }, a))
    }

    #[inline(always)]
    fn early<U: Unpack>(self, within: usize) -> Option<[U::Early<L>; TILES]> {
        let (block, a) = self.block::<U>(0, within)?;
        let mut early = [U::early(block, a); TILES];
        for (tile, early) in early.iter_mut().enumerate().skip(1) {
            *early = U::early(self.block::<U>(tile, within)?.0, a);
        }
        Some(early)
    }

    /// Unpacks a group, and prefetches as many bytes.
    #[inline(always)]
    fn unpack<U: Unpack>(self, tile: usize, within: usize, early: &U::Early<L>) -> Option<Group<L>> {
        let (block, a) = self.block::<U>(tile, within)?;
        let share = span_bytes::<U>() / SPAN * L::WIDTH / TILE;
        let first = self.tiles[tile].as_ptr().wrapping_add(self.ahead + self.lane / L::WIDTH * SPAN * share);
        for line in 0..share.div_ceil(CACHE_LINE) {
            prefetch_near(first.wrapping_add(within * share + line * CACHE_LINE));
        }
        Some(U::group(block, a, early))
    }

    /// Adds the span's group number `within` to each input's partial sums.
    #[inline(always)]
    fn add<U: Unpack>(
        self,
        sums: &mut [[Sums; TILES]],
        x: &[&[Quantised]],
        early: &Option<[U::Early<L>; TILES]>,
        within: usize,
    ) {
        let Self { lanes, lane, .. } = self;
        let Some(early) = early else { return };
        let Some(first) = self.unpack::<U>(0, within, &early[0]) else { return };
        let second = if const { TILES > 1 } { self.unpack::<U>(1, within, &early[1]) } else { None };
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
        // With whole sub-scales this is exact, as the dot product stays below 2^24.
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

//! One head's keys and values in a page, and matmuls with them.
//!
//! Both lie in tiles whose 16 lanes are outputs: a tile of keys is 16 positions for each dimension in turn, and a tile
//! of values is 16 dimensions for each position in turn. One kernel then serves both, and sums nothing across lanes.

mod int4;

use std::array::from_fn;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::backend::{AttentionShape, PAGE};
use crate::cpu::lanes::{Floats, Lanes, Simd, with_lanes};
use crate::cpu::vector::update;
use crate::pool::prefetch;
use crate::quant::TILE;
use crate::quant::arithmetic::{ROUNDER, activation_scales};

/// How far ahead in a tile lines are prefetched, in bytes.
const AHEAD: usize = 8192;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KvFormat {
    #[default]
    F32,
    F16,
    /// With a scale for each key and each value.
    Int8,
    /// With a scale for each 32 values. A page is [expanded](KvCache::readable) before it is multiplied.
    Int4,
}

impl KvFormat {
    /// Of so many values, without their scales.
    const fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 => 2 * values,
            Self::Int8 => values,
            Self::Int4 => values / 2,
        }
    }
}

/// The layout of a head's page: keys, values and, if they are quantised, the scales of each.
#[derive(Clone, Copy)]
pub struct KvCache {
    format: KvFormat,
    key_width: usize,
    value_width: usize,
}

impl KvCache {
    /// A latent value is stored once more as the end of its key, because scores need the other kind of tile.
    pub fn new(format: KvFormat, shape: &AttentionShape) -> Self {
        Self { format, key_width: shape.scored_width(), value_width: shape.value_width }
    }

    pub fn padded_value_width(self) -> usize {
        self.value_width.next_multiple_of(TILE)
    }

    /// The f32 words that a page of keys or of values takes.
    fn words(self, width: usize) -> usize {
        self.format.bytes(PAGE * width.next_multiple_of(TILE)) / size_of::<f32>()
    }

    fn scales_offset(self) -> usize {
        self.words(self.key_width) + self.words(self.value_width)
    }

    pub fn page_len(self) -> usize {
        let scales = match self.format {
            KvFormat::F32 | KvFormat::F16 => 0,
            KvFormat::Int8 => 2 * PAGE,
            KvFormat::Int4 => self.int4_scale_words(),
        };
        self.scales_offset() + scales
    }

    /// Where dimension 0 of an entry's key lies; the others follow a tile's width apart.
    fn key_index(self, entry: usize) -> usize {
        entry / TILE * TILE * self.key_width + entry % TILE
    }

    /// Where a tile's dimensions of an entry's value lie.
    fn value_index(self, entry: usize, tile: usize) -> usize {
        PAGE * self.key_width.next_multiple_of(TILE) + (tile * PAGE + entry) * TILE
    }

    pub fn store(self, page: &mut [f32], entry: usize, key: &[f32], value: &[f32]) {
        match self.format {
            KvFormat::F32 => self.encode(page, entry, [key, value], |_, out, values| out.copy_from_slice(values)),
            KvFormat::F16 => self.encode(page, entry, [key, value], |_, out: &mut [u16], values| {
                out.reinterpret_cast_mut::<half::f16>().convert_from_f32_slice(values);
            }),
            KvFormat::Int4 => self.store_int4(page, entry, [key, value]),
            KvFormat::Int8 => {
                let largest =
                    |values: &[f32]| values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
                let scales = [key, value].map(|values| activation_scales(largest(values)));
                self.encode(page, entry, [key, value], |part, out: &mut [i8], values| {
                    for (code, value) in out.iter_mut().zip(values) {
                        *code = (value * scales[part].1 + ROUNDER).to_bits() as i8;
                    }
                });
                (0..2).for_each(|part| page[self.scales_offset() + part * PAGE + entry] = scales[part].0);
            }
        }
    }

    /// `convert` is told whether the values are of the key (0) or of the value (1).
    fn encode<T: bytemuck::Pod>(
        self,
        page: &mut [f32],
        entry: usize,
        [key, value]: [&[f32]; 2],
        convert: impl Fn(usize, &mut [T], &[f32]),
    ) {
        let page: &mut [T] = cast_slice_mut(page);
        for (tile, key) in key.chunks(TILE).enumerate() {
            let codes = &mut [T::zeroed(); TILE][..key.len()];
            convert(0, codes, key);
            let places = page[self.key_index(entry) + tile * TILE * TILE..].iter_mut().step_by(TILE);
            places.zip(codes).for_each(|(place, code)| *place = *code);
        }
        for (tile, value) in value.chunks(TILE).enumerate() {
            convert(1, &mut page[self.value_index(entry, tile)..][..value.len()], value);
        }
    }

    /// Copies an entry from one page to another.
    pub fn copy(self, to: (&mut [f32], usize), from: (&[f32], usize)) {
        match self.format {
            KvFormat::F32 => self.copy_as::<f32>(to, from),
            KvFormat::F16 => self.copy_as::<u16>(to, from),
            KvFormat::Int4 => self.copy_int4(to, from),
            KvFormat::Int8 => {
                for scales in [0, PAGE].map(|part| self.scales_offset() + part) {
                    to.0[scales + to.1] = from.0[scales + from.1];
                }
                self.copy_as::<i8>(to, from);
            }
        }
    }

    fn copy_as<T: bytemuck::Pod>(self, (to, new): (&mut [f32], usize), (from, old): (&[f32], usize)) {
        let (to, from): (&mut [T], &[T]) = (cast_slice_mut(to), cast_slice(from));
        let keys = to[self.key_index(new)..].chunks_mut(TILE).zip(from[self.key_index(old)..].chunks(TILE));
        keys.take(self.key_width).for_each(|(to, from)| to[0] = from[0]);
        for tile in 0..self.value_width.div_ceil(TILE) {
            to[self.value_index(new, tile)..][..TILE].copy_from_slice(&from[self.value_index(old, tile)..][..TILE]);
        }
    }

    /// Sets the first `count` of each query's [`PAGE`] scores. The others are left undefined.
    pub fn score(self, simd: Simd, scores: &mut [f32], queries: &[f32], page: &[f32], count: usize) {
        let tiles = Tiles { format: self.format, words: page, count: count.div_ceil(TILE), lines: self.key_width };
        scores.chunks_exact_mut(PAGE).for_each(|scores| scores[..tiles.count * TILE].fill(0.0));
        tiles.accumulate(simd, (scores, PAGE), queries, self.key_width);
        self.apply_scales(simd, scores, page, 0, count);
    }

    /// Adds the first `count` values to each query's sums, under its [`PAGE`] weights.
    pub fn weigh(self, simd: Simd, sums: &mut [f32], weights: &mut [f32], page: &[f32], count: usize) {
        self.apply_scales(simd, weights, page, 1, count);
        let tiles = Tiles {
            format: self.format,
            words: &page[self.words(self.key_width)..],
            count: self.padded_value_width() / TILE,
            lines: PAGE,
        };
        tiles.accumulate(simd, (sums, self.padded_value_width()), weights, count);
    }

    fn apply_scales(self, simd: Simd, rows: &mut [f32], page: &[f32], part: usize, count: usize) {
        if self.format == KvFormat::Int8 {
            let scales = &page[self.scales_offset() + part * PAGE..];
            for row in rows.chunks_exact_mut(PAGE) {
                update!(simd, value in row[..count], scale in scales => value * scale);
            }
        }
    }
}

/// Consecutive tiles, each of `lines` lines of 16 values.
#[derive(Clone, Copy)]
pub struct Tiles<'a> {
    pub format: KvFormat,
    pub words: &'a [f32],
    pub count: usize,
    pub lines: usize,
}

impl Tiles<'_> {
    /// For each row of `sums`, which are `stride` apart, adds the first `depth` lines times that row's `lines` factors.
    pub fn accumulate(self, simd: Simd, (sums, stride): (&mut [f32], usize), factors: &[f32], depth: usize) {
        let rows = factors.len() / self.lines;
        let mut done = 0;
        while done < rows {
            let sums = &mut sums[done * stride..];
            let factors = &factors[done * self.lines..];
            macro_rules! with {
                ($format:ident) => {
                    with_lanes!(simd, |lanes| {
                        let tiles = Self { format: KvFormat::$format, ..self };
                        match rows - done {
                            4.. => tiles.accumulate_rows::<_, 4>(lanes, sums, stride, factors, depth),
                            2.. => tiles.accumulate_rows::<_, 2>(lanes, sums, stride, factors, depth),
                            _ => tiles.accumulate_rows::<_, 1>(lanes, sums, stride, factors, depth),
                        }
                    })
                };
            }
            done += match self.format {
                KvFormat::F32 => with!(F32),
                KvFormat::F16 => with!(F16),
                KvFormat::Int8 => with!(Int8),
                KvFormat::Int4 => unreachable!("its pages are expanded first"),
            };
        }
    }

    /// Does so for the first `N` rows, and returns `N`.
    #[inline(always)]
    fn accumulate_rows<L: Lanes, const N: usize>(
        self,
        lanes: L,
        sums: &mut [f32],
        stride: usize,
        factors: &[f32],
        depth: usize,
    ) -> usize {
        // As many vectors at once as the registers hold sums for.
        let together = if L::WIDTH == 8 && N == 4 { 2 } else { 4 };
        let line_bytes = self.format.bytes(TILE);
        let outputs = self.count * TILE;
        let bytes = &cast_slice::<f32, u8>(self.words)[..self.count * self.lines * line_bytes];
        let factors = &factors[..N * self.lines];
        assert!(depth <= self.lines);
        for first in (0..outputs).step_by(together * L::WIDTH) {
            // Past the end, the last vector is simply computed again.
            let starts: [usize; 4] = from_fn(|vector| (first + vector * L::WIDTH).min(outputs - L::WIDTH));
            let offsets = starts.map(|start| start / TILE * self.lines * line_bytes + self.format.bytes(start % TILE));
            let mut totals = [[lanes.float(0.0); 4]; N];
            for (row, totals) in totals.iter_mut().enumerate() {
                for vector in 0..together {
                    totals[vector] = lanes.load(&sums[row * stride + starts[vector]..]);
                }
            }
            for line in 0..depth {
                let mut loaded = [lanes.float(0.0); 4];
                for vector in 0..together {
                    let start = offsets[vector] + line * line_bytes;
                    // SAFETY: the vector lies within a line of one of the tiles.
                    let bytes = unsafe { bytes.get_unchecked(start..start + self.format.bytes(L::WIDTH)) };
                    if N < 4 && (vector * L::WIDTH).is_multiple_of(TILE) {
                        prefetch(bytes.as_ptr().wrapping_add(AHEAD));
                    }
                    loaded[vector] = self.load(lanes, bytes);
                }
                for (row, totals) in totals.iter_mut().enumerate() {
                    // SAFETY: there are `N` rows of `lines` factors, and `depth` is no more.
                    let factor = lanes.float(unsafe { *factors.get_unchecked(row * self.lines + line) });
                    for vector in 0..together {
                        totals[vector] = loaded[vector].mul_add(factor, totals[vector]);
                    }
                }
            }
            for (row, totals) in totals.iter().enumerate() {
                for vector in 0..together {
                    totals[vector].store(&mut sums[row * stride + starts[vector]..]);
                }
            }
        }
        N
    }

    #[inline(always)]
    fn load<L: Lanes>(self, lanes: L, bytes: &[u8]) -> Floats<L> {
        match self.format {
            KvFormat::F32 => lanes.load_words(bytes).as_floats(),
            KvFormat::F16 => lanes.load_f16(bytes),
            KvFormat::Int8 | KvFormat::Int4 => lanes.load_i8(bytes).to_floats(),
        }
    }
}

//! Pages of 4-bit codes, which are the same as a GPU's: 32 values share a scale, and the furthest from zero gets -8.
//!
//! The codes keep the order of the other formats, but two lines of a tile share their bytes. The scales follow as
//! halves, a page of them for each group of a key and then for each group of a value.

use std::f32::consts::FRAC_1_SQRT_2;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::{KvCache, KvFormat};
use crate::backend::PAGE;
use crate::cpu::lanes::{Floats, Lanes, Simd, with_lanes};
use crate::quant::TILE;

const GROUP: usize = 32;
/// The code of zero.
const ZERO: f32 = 8.0;

/// The byte of a page's value number `index`, and the first of its bits there.
fn place_of(index: usize) -> (usize, usize) {
    (index / (2 * TILE) * TILE + index % TILE, index / TILE % 2 * 4)
}

fn set_code(codes: &mut [u8], index: usize, code: u8) {
    let (byte, shift) = place_of(index);
    codes[byte] = codes[byte] & !(15 << shift) | code << shift;
}

impl KvCache {
    /// Readies a key or a query. In 4 bits that is a Hadamard transform of each largest run of a power of two, which
    /// keeps the scores, and spreads a key's few large values over all its codes.
    pub fn transform(self, head: &mut [f32]) {
        let stages = if self.format == KvFormat::Int4 { head.len().trailing_zeros() } else { 0 };
        for span in (0..stages).map(|stage| 1 << stage) {
            for (low, high) in head.chunks_exact_mut(2 * span).map(|run| run.split_at_mut(span)) {
                for (a, b) in low.iter_mut().zip(high) {
                    (*a, *b) = ((*a + *b) * FRAC_1_SQRT_2, (*a - *b) * FRAC_1_SQRT_2);
                }
            }
        }
    }

    fn key_groups(self) -> usize {
        self.key_width.div_ceil(GROUP)
    }

    fn groups(self) -> usize {
        self.key_groups() + self.value_width.div_ceil(GROUP)
    }

    pub(super) fn int4_scale_words(self) -> usize {
        self.groups() * PAGE * size_of::<f16>() / size_of::<f32>()
    }

    /// Where each value of an entry's key lies, and then each of its value.
    fn indices(self, entry: usize) -> impl Iterator<Item = usize> {
        let key = (0..self.key_width).map(move |column| self.key_index(entry) + column * TILE);
        key.chain((0..self.value_width).map(move |column| self.value_index(entry, column / TILE) + column % TILE))
    }

    /// A page's codes, and its scales.
    fn parts(self, page: &[f32]) -> (&[u8], &[f16]) {
        let (codes, scales) = page.split_at(self.scales_offset());
        (cast_slice(codes), cast_slice::<_, u16>(scales).reinterpret_cast())
    }

    fn parts_mut(self, page: &mut [f32]) -> (&mut [u8], &mut [f16]) {
        let (codes, scales) = page.split_at_mut(self.scales_offset());
        (cast_slice_mut(codes), cast_slice_mut::<_, u16>(scales).reinterpret_cast_mut())
    }

    pub(super) fn store_int4(self, page: &mut [f32], entry: usize, [key, value]: [&[f32]; 2]) {
        let (codes, scales) = self.parts_mut(page);
        let mut indices = self.indices(entry);
        for (group, values) in key.chunks(GROUP).chain(value.chunks(GROUP)).enumerate() {
            let furthest = values.iter().map(|value| value.to_bits().rotate_left(1)).fold(0, u32::max);
            let scale = f16::from_f32(f32::from_bits(furthest.rotate_right(1)) / -ZERO);
            let inverse = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
            scales[group * PAGE + entry] = scale;
            for (value, index) in values.iter().zip(&mut indices) {
                set_code(codes, index, ((value * inverse).round_ties_even() + ZERO).clamp(0.0, 15.0) as u8);
            }
        }
    }

    pub(super) fn copy_int4(self, (to, new): (&mut [f32], usize), (from, old): (&[f32], usize)) {
        let ((codes, scales), (old_codes, old_scales)) = (self.parts_mut(to), self.parts(from));
        for (index, (byte, shift)) in self.indices(new).zip(self.indices(old).map(place_of)) {
            set_code(codes, index, old_codes[byte] >> shift & 15);
        }
        (0..self.groups()).for_each(|group| scales[group * PAGE + new] = old_scales[group * PAGE + old]);
    }

    /// The scratch that [`KvCache::readable`] needs.
    pub fn expanded_len(self) -> usize {
        if self.format == KvFormat::Int4 { Self { format: KvFormat::F32, ..self }.page_len() } else { 0 }
    }

    /// A page's first `count` entries in a format that can be multiplied. 4-bit ones are expanded into `scratch`.
    pub fn readable<'a>(self, simd: Simd, page: &'a [f32], count: usize, scratch: &'a mut [f32]) -> (Self, &'a [f32]) {
        if self.format != KvFormat::Int4 {
            return (self, page);
        }
        let (codes, scales) = self.parts(page);
        for group in 0..self.groups() {
            let factors = &mut [0.0; PAGE];
            scales[group * PAGE..][..PAGE].convert_to_f32_slice(factors);
            with_lanes!(simd, |lanes| match group.checked_sub(self.key_groups()) {
                None => self.expand_keys(lanes, scratch, codes, group, &factors[..count.next_multiple_of(TILE)]),
                Some(group) => self.expand_values(lanes, scratch, codes, group, &factors[..count]),
            });
        }
        (Self { format: KvFormat::F32, ..self }, scratch)
    }

    /// One group of as many entries as there are `scales`.
    #[inline(always)]
    fn expand_keys<L: Lanes>(self, lanes: L, out: &mut [f32], codes: &[u8], group: usize, scales: &[f32]) {
        for entry in (0..scales.len()).step_by(L::WIDTH) {
            let scale = lanes.load(&scales[entry..]);
            for column in group * GROUP..self.key_width.min((group + 1) * GROUP) {
                expand(lanes, out, codes, self.key_index(entry) + column * TILE, scale);
            }
        }
    }

    #[inline(always)]
    fn expand_values<L: Lanes>(self, lanes: L, out: &mut [f32], codes: &[u8], group: usize, scales: &[f32]) {
        for column in (group * GROUP..self.padded_value_width().min((group + 1) * GROUP)).step_by(L::WIDTH) {
            for (entry, &scale) in scales.iter().enumerate() {
                expand(lanes, out, codes, self.value_index(entry, column / TILE) + column % TILE, lanes.float(scale));
            }
        }
    }
}

/// A vector of values, from number `index` on.
#[inline(always)]
fn expand<L: Lanes>(lanes: L, out: &mut [f32], codes: &[u8], index: usize, scale: Floats<L>) {
    let (byte, shift) = place_of(index);
    let levels = lanes.load_i8(&codes[byte..]).field(shift, 4).to_floats() + -ZERO;
    (levels * scale).store(&mut out[index..]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::AttentionShape;
    use crate::quant::random_values;

    fn cache(format: KvFormat) -> KvCache {
        KvCache::new(format, &AttentionShape { value_width: 10, ..AttentionShape::full(1, 1, 72) })
    }

    #[test]
    fn entries_that_lie_on_their_codes_come_back_exactly_from_a_page_and_from_a_copy() {
        const ENTRIES: usize = 37;
        let [int4, exact] = [KvFormat::Int4, KvFormat::F32].map(cache);
        let [mut page, mut copy, mut expected] = [int4, int4, exact].map(|cache| vec![0.0; cache.page_len()]);
        let mut random = fastrand::Rng::with_seed(1);
        for entry in 0..ENTRIES {
            let mut head = |width: usize| {
                let scales = [(); 3].map(|()| f32::from(random.i8(..)) / 16.0);
                let level = |column: usize| if column.is_multiple_of(GROUP) { -8 } else { random.i8(-7..8) };
                Vec::from_iter((0..width).map(level).zip(0..).map(|(level, at)| f32::from(level) * scales[at / GROUP]))
            };
            let (key, value) = (head(72), head(10));
            int4.store(&mut page, ENTRIES - 1 - entry, &key, &value);
            exact.store(&mut expected, entry, &key, &value);
        }
        (0..ENTRIES).for_each(|entry| int4.copy((&mut copy, entry), (&page, ENTRIES - 1 - entry)));
        for simd in Simd::available() {
            let mut scratch = vec![f32::NAN; int4.expanded_len()];
            let (_, found) = int4.readable(simd, &copy, ENTRIES, &mut scratch);
            assert!((0..ENTRIES).flat_map(|entry| int4.indices(entry)).all(|index| found[index] == expected[index]));
        }
    }

    #[test]
    fn the_transform_keeps_a_score_and_spreads_an_outlier() {
        let [mut query, mut key] = [1, 2].map(|seed| random_values(192, seed));
        key[5] = 800.0;
        let score = |query: &[f32], key: &[f32]| query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>();
        let before = score(&query, &key);
        [&mut query, &mut key].into_iter().for_each(|head| cache(KvFormat::Int4).transform(head));
        assert!((score(&query, &key) / before - 1.0).abs() < 1e-4);
        assert!(key[..64].iter().all(|value| (80.0..120.0).contains(&value.abs())));
    }
}

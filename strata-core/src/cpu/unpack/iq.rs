//! The formats whose values are entries of a codebook: IQ1, IQ2 and IQ3.

use super::{Block, Group, Unpack, codes, formats, halves};
use crate::cpu::codebook::{self, Codebook, IQ1_LEVELS, IQ2_ZERO, IQ3_S_CODES, IQ3_XXS_CODES, level_table};
use crate::cpu::lanes::{Floats, Indices, Lanes, Words, unrolled};
use crate::quant::Format;

/// A group before its `4 * WORDS` entries are looked up in a codebook of `N`.
#[derive(Clone, Copy)]
pub struct Fields<L: Lanes, const N: usize, const WORDS: usize = 1> {
    indices: [Indices<L, N>; WORDS],
    /// A bit for each value. In IQ1, a byte for each entry, which is 1 if its shift is negative.
    signs: Words<L>,
    scale: Floats<L>,
}

/// The same, and the sub-scales of its halves.
type WithSubScales<L, const N: usize> = (Fields<L, N>, [Floats<L>; 2]);

impl<L: Lanes> Fields<L, 2048> {
    /// Codes are halved, so that all of a group's products add up in 16 bits.
    #[inline(always)]
    fn iq1(&self, block: Block<L>) -> Group<L> {
        /// `(8 * grid + 1) / 2`, raised, for the first four values of an entry and for the last four.
        const CODES: [[u8; 16]; 2] = halves!(h => level_table(&IQ1_LEVELS, 2 * h, 4, 5));
        let entries = self.indices[0].entries(block.lanes, &codebook::IQ1, block.gathers);
        let codes = codes!(k => entries[k / 2].look_up(CODES[k % 2]) - self.signs.spread(k / 2));
        Group::symmetric(codes, 9, self.scale)
    }
}

impl<L: Lanes, const N: usize> Fields<L, N> {
    #[inline(always)]
    fn iq2(&self, block: Block<L>, book: &Codebook<N>) -> Group<L> {
        let entries = self.indices[0].entries(block.lanes, book, block.gathers);
        let codes = unrolled!(n in [0, 1, 2, 3] => block.lanes.iq2_codes(entries[n], self.signs, n));
        Group::symmetric(codes!(k => codes[k / 2][k % 2]), 2 * IQ2_ZERO, self.scale)
    }
}

impl<L: Lanes, const N: usize> Fields<L, N, 2> {
    /// Codes are halved here too.
    #[inline(always)]
    fn iq3(&self, block: Block<L>, book: &Codebook<N>, table: [u8; 16]) -> Group<L> {
        let entries = halves!(h => self.indices[h].entries(block.lanes, book, block.gathers));
        let codes = codes!(k => block.lanes.iq3_codes(table, entries[k / 4][k % 4], self.signs, 4 * k));
        Group::symmetric(codes, table[15], self.scale)
    }
}

impl<L: Lanes> Block<'_, L> {
    /// `2s + 1` for both nibbles of byte `a` of the words from `first` on.
    #[inline(always)]
    fn odd_nibbles(self, first: usize, a: usize) -> [Floats<L>; 2] {
        const ODD: [u8; 16] = [1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31];
        halves!(h => (self.word(first + a / 4) >> (4 * h)).look_up(ODD).field(8 * (a % 4), 8).to_floats())
    }
}

formats! {
    |block, a, early|
    IQ1_S with Fields<L, 2048> = {
        let high = block.field(8, 16, a);
        Fields {
            indices: [block.lanes.indices(block.word(a), high.fields_to_bytes(3))],
            signs: (high >> 15).spread(0),
            scale: block.d() * 0.25 * odd(high.field(12, 3)),
        }
    } => { early.iq1(block) }
    IQ1_M with WithSubScales<L, 2048> = {
        let high = block.field(8, 16, a).fields_to_bytes(4);
        // The f16 scale is the top nibbles of four 16-bit fields.
        let [d0, d1, d2, d3] = unrolled!(n in [0, 1, 2, 3] => block.field(12, 4, 4 * n + 3) << (4 * n));
        let fields = Fields {
            indices: [block.lanes.indices(block.word(a), high)],
            signs: high.byte_fields(3, 1),
            scale: (d0 | d1 | d2 | d3).split_f16()[0] * 0.25,
        };
        (fields, halves!(h => odd(block.field(12, 16, a / 2).field(6 * (a % 2) + 3 * h, 3))))
    } => { early.0.iq1(block).times(early.1) }
    IQ2_XXS with Fields<L, 256> = {
        let tail = block.word(2 * a + 1);
        Fields {
            indices: [block.lanes.indices(block.word(2 * a), block.lanes.word(0))],
            signs: with_parity(tail.fields_to_bytes(7)),
            scale: block.d() * 0.125 * odd(tail >> 28),
        }
    } => { early.iq2(block, &codebook::IQ2_XXS) }
    IQ2_XS with WithSubScales<L, 512> = {
        // Four fields of 16 bits become their low bytes and their high ones.
        let [first, second] = halves!(h => block.word(2 * a + h));
        let even = (first & 0xffff) | second << 16;
        let odd = first >> 16 | (second & 0xffff_0000);
        let low = (even & 0x00ff_00ff) | (odd << 8 & 0xff00_ff00);
        let high = (even >> 8 & 0x00ff_00ff) | (odd & 0xff00_ff00);
        let fields = Fields {
            indices: [block.lanes.indices(low, high)],
            signs: with_parity(high.byte_fields(1, 7)),
            scale: block.d() * 0.125,
        };
        (fields, block.odd_nibbles(16, a))
    } => { early.0.iq2(block, &codebook::IQ2_XS).times(early.1) }
    IQ2_S with WithSubScales<L, 1024> = {
        // Each byte keeps its own two bits, which are one half or the other of a nibble.
        let bits = block.word(16 + a / 4).spread(a % 4) & 0xc030_0c03;
        let high = (bits | bits >> 4).look_up([0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0]);
        let fields = Fields {
            indices: [block.lanes.indices(block.word(a), high)],
            signs: block.word(8 + a),
            scale: block.d() * 0.125,
        };
        (fields, block.odd_nibbles(18, a))
    } => { early.0.iq2(block, &codebook::IQ2_S).times(early.1) }
    IQ3_XXS with Fields<L, 256, 2> = {
        let tail = block.word(16 + a);
        Fields {
            indices: halves!(h => block.lanes.indices(block.word(2 * a + h), block.lanes.word(0))),
            signs: with_parity(tail.fields_to_bytes(7)),
            scale: block.d() * 0.5 * odd(tail >> 28),
        }
    } => { early.iq3(block, &codebook::IQ3_XXS, IQ3_XXS_CODES) }
    IQ3_S with Fields<L, 512, 2> = {
        let [one, none] = [block.lanes.word(0x0101_0101), block.lanes.word(0)];
        let high = halves!(h => block.word(16 + a / 4).select_by_bits(8 * (a % 4) + 4 * h, one, none));
        Fields {
            indices: halves!(h => block.lanes.indices(block.word(2 * a + h), high[h])),
            signs: block.word(18 + a),
            scale: block.d() * 2.0 * odd(block.field(26, 16, a / 4).field(4 * (a % 4), 4)),
        }
    } => { early.iq3(block, &codebook::IQ3_S, IQ3_S_CODES) }
}

/// `2s + 1`
#[inline(always)]
fn odd<L: Lanes>(s: Words<L>) -> Floats<L> {
    (s << 1 | 1).to_floats()
}

/// Gives each byte of seven sign bits its parity as the eighth.
#[inline(always)]
fn with_parity<L: Lanes>(signs: Words<L>) -> Words<L> {
    const PARITY: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    signs | (signs ^ signs >> 4).look_up(PARITY)
}

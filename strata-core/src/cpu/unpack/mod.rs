//! Decodes one group of a packed block for a vector of rows: each format once, for every width.

mod iq;

pub use self::iq::*;
use super::codebook::level_table;
use super::lanes::{Coding, Floats, Lanes, Words, unrolled};
use crate::quant::{Format, TILE, grids};

/// Thirty-two weights of each lane's row, in the terms of `docs/formats.md`.
#[derive(Clone, Copy)]
pub struct Group<L: Lanes> {
    /// Four to a word.
    pub codes: [Words<L>; 8],
    pub coding: Coding,
    pub scale: Floats<L>,
    /// One for each half.
    pub sub_scales: Option<[Floats<L>; 2]>,
    pub min: Min<L>,
}

/// What is taken from each weight, negated.
#[derive(Clone, Copy)]
pub enum Min<L: Lanes> {
    None,
    Whole(Floats<L>),
    Halves([Floats<L>; 2]),
}

/// The code words of a group, from an expression for word `k`.
macro_rules! codes {
    ($k:ident => $body:expr) => { unrolled!($k in [0, 1, 2, 3, 4, 5, 6, 7] => $body) };
}
use codes;

/// Something for each half of a group, from an expression for half `h`.
macro_rules! halves {
    ($h:ident => $body:expr) => { unrolled!($h in [0, 1] => $body) };
}
use halves;

impl<L: Lanes> Group<L> {
    #[inline(always)]
    fn new(codes: [Words<L>; 8], zero: u8, largest: u8, scale: Floats<L>) -> Self {
        Self { codes, coding: Coding { zero: zero.into(), largest }, scale, sub_scales: None, min: Min::None }
    }

    /// For codes whose zero is half of the largest.
    #[inline(always)]
    fn symmetric(codes: [Words<L>; 8], largest: u8, scale: Floats<L>) -> Self {
        Self { coding: Coding { zero: f32::from(largest) / 2.0, largest }, ..Self::new(codes, 0, largest, scale) }
    }

    #[inline(always)]
    fn plus(self, negated_min: Floats<L>) -> Self {
        Self { min: Min::Whole(negated_min), ..self }
    }

    #[inline(always)]
    fn times(self, sub_scales: [Floats<L>; 2]) -> Self {
        Self { sub_scales: Some(sub_scales), ..self }
    }
}

/// One block of a tile, seen from the rows that start at `lane`.
#[derive(Clone, Copy)]
pub struct Block<'a, L> {
    pub lanes: L,
    /// The size of each row's odd field.
    pub odd_bytes: usize,
    pub bytes: &'a [u8],
    pub lane: usize,
    pub gathers: bool,
}

impl<L: Lanes> Block<'_, L> {
    #[inline(always)]
    fn word(self, index: usize) -> Words<L> {
        self.lanes.load_words(&self.bytes[TILE * (self.odd_bytes + 4 * index) + 4 * self.lane..])
    }

    /// Field `n` of `width` bits, which divides 32, in the bit string that starts with word `first`.
    #[inline(always)]
    fn field(self, first: usize, width: usize, n: usize) -> Words<L> {
        self.word(first + n * width / 32).field(n * width % 32, width)
    }

    /// The f16 scale that is the odd field.
    #[inline(always)]
    fn d(self) -> Floats<L> {
        self.lanes.load_f16(&self.bytes[2 * self.lane..])
    }

    /// Code word `k` of four words whose low nibbles come before their high ones.
    #[inline(always)]
    fn nibbles(self, first: usize, k: usize) -> Words<L> {
        self.word(first + k % 4).byte_fields(4 * (k / 4), 4)
    }

    /// The same, for a format whose nibbles number its levels.
    #[inline(always)]
    fn levels(self, first: usize, k: usize, table: [u8; 16]) -> Words<L> {
        (self.word(first + k % 4) >> (4 * (k / 4))).look_up(table)
    }

    /// The same, for IQ4's levels, which fill a byte.
    #[inline(always)]
    fn iq4_levels(self, first: usize, k: usize) -> Words<L> {
        if L::FLIPS_WIDE_CODES {
            // The compiler drops both flips.
            self.levels(first, k, bytemuck::cast(grids::IQ4)) ^ 0x8080_8080
        } else {
            self.levels(first, k, IQ4)
        }
    }

    /// Nibbles with fifth bits from the word before.
    #[inline(always)]
    fn five_bits(self, first: usize, k: usize) -> Words<L> {
        let low = self.nibbles(first, k);
        self.word(first - 1).select_by_bits(4 * k, low | 0x1010_1010, low)
    }

    /// Code word `k` of group `a`, where each eight words hold `8 / width` groups in planes.
    #[inline(always)]
    fn plane(self, first: usize, width: usize, a: usize, k: usize) -> Words<L> {
        self.word(first + 8 * (a * width / 8) + k).byte_fields(a * width % 8, width)
    }

    /// A Q4_K or Q5_K group, given its codes.
    #[inline(always)]
    fn with_six_bit_scales(self, codes: [Words<L>; 8], largest: u8, a: usize) -> Group<L> {
        let [scale, min] = halves!(h => {
            // Each of the last four is a nibble of word 3 under the top bits of one of the first four.
            let last = a / 4;
            let own = 1 + h;
            let four = self.word(own + last * (3 - own)).byte_fields(4 * h * last, 4) | (self.word(own) >> (2 * last) & 0x3030_3030);
            four.field(8 * (a % 4), 8).to_floats()
        });
        let [d, dmin] = self.word(0).split_f16();
        Group::new(codes, 0, largest, d * scale).plus(dmin * -1.0 * min)
    }
}

/// A quantised format as a type, so that each kernel is compiled from its own format's code alone.
pub trait Unpack {
    const FORMAT: Format;

    /// What is best worked out for all groups of a span before any is decoded.
    type Early<L: Lanes>: Copy;

    fn early<L: Lanes>(block: Block<L>, a: usize) -> Self::Early<L>;

    /// Group `a` of the block.
    fn group<L: Lanes>(block: Block<L>, a: usize, early: &Self::Early<L>) -> Group<L>;
}

/// `Name => { group }`, or `Name with Early = { early } => { group }`
macro_rules! formats {
    (|$block:ident, $a:ident, $early:ident| $($name:ident $(with $type:ty = $first:block)? => $body:block)+) => {$(
        #[allow(non_camel_case_types)]
        pub struct $name;

        #[allow(unused_variables, unused_parens)]
        impl Unpack for $name {
            const FORMAT: Format = Format::$name;
            type Early<L: Lanes> = ($($type)?);

            #[inline(always)]
            fn early<L: Lanes>($block: Block<L>, $a: usize) -> Self::Early<L> {
                $($first)?
            }

            #[inline(always)]
            fn group<L: Lanes>($block: Block<L>, $a: usize, $early: &Self::Early<L>) -> Group<L> {
                $body
            }
        }
    )+};
}
use formats;

formats! {
    |block, a, early|
    Q1_0 => { Group::symmetric(codes!(k => block.word(a).byte_fields(k, 1)), 1, block.d() * 2.0) }
    Q2_0 => {
        Group::new(codes!(k => block.word(2 * a + k / 4).byte_fields(2 * (k % 4), 2)), 1, 3, block.d())
    }
    Q4_0 => { Group::new(codes!(k => block.nibbles(0, k)), 8, 15, block.d()) }
    Q4_1 => {
        let [d, m] = block.word(0).split_f16();
        Group::new(codes!(k => block.nibbles(1, k)), 0, 15, d).plus(m)
    }
    Q5_0 => { Group::new(codes!(k => block.five_bits(1, k)), 16, 31, block.d()) }
    Q5_1 => {
        let [d, m] = block.word(0).split_f16();
        Group::new(codes!(k => block.five_bits(2, k)), 0, 31, d).plus(m)
    }
    Q8_0 => { Group::new(codes!(k => block.word(k) ^ 0x8080_8080), 128, 255, block.d()) }
    IQ4_NL => { Group::new(codes!(k => block.iq4_levels(0, k)), 128, 255, block.d()) }
    IQ4_XS => {
        let scale = (block.field(1, 4, a) | block.field(0, 2, 8 + a) << 4).to_floats() + -32.0;
        let codes = codes!(k => block.iq4_levels(2 + 4 * a, k));
        Group::new(codes, 128, 255, block.word(0).split_f16()[0] * scale)
    }
    MXFP4 => {
        // 2^(e - 128) as a product of normal numbers, since it may not be one itself.
        let exponent = block.lanes.load_i8(&block.bytes[block.lane..]);
        let root = (exponent.field(1, 7) - block.lanes.word(u32::from(-63_i8 as u8))) << 23;
        let root = root.as_floats();
        let scale = root * root * (exponent.field(0, 1).to_floats() + 1.0);
        Group::new(codes!(k => block.levels(0, k, FP4)), 12, 24, scale)
    }
    NVFP4 => {
        let scale = block.lanes.float(bytemuck::pod_read_unaligned(&block.bytes[..4]));
        let codes = codes!(k => (block.word(1 + 4 * a + k / 4 * 2 + k % 2) >> (4 * (k / 2 % 2))).look_up(FP4));
        Group::new(codes, 12, 24, scale).times(((block.word(0) >> (8 * a) & 0x00ff_00ff) << 7).split_f16())
    }
    Q2_K => {
        let [d, dmin] = block.word(20).split_f16();
        let mins = halves!(h => dmin * -1.0 * block.field(0, 4, 4 * a + 2 * h + 1).to_floats());
        Group { min: Min::Halves(mins), ..Group::new(codes!(k => block.plane(4, 2, a, k)), 0, 3, d) }
            .times(halves!(h => block.field(0, 4, 4 * a + 2 * h).to_floats()))
    }
    Q3_K => {
        let four = block.word(24 + a / 2 % 2).byte_fields(4 * (a / 4), 4)
            | block.word(26).byte_fields(2 * (a / 2), 2) << 4;
        Group::new(codes!(k => block.plane(8, 2, a, k) | block.plane(0, 1, a, k) << 2), 4, 7, block.d())
            .times(halves!(h => four.field(16 * (a % 2) + 8 * h, 8).to_floats() + -32.0))
    }
    Q4_K => { block.with_six_bit_scales(codes!(k => block.plane(4, 4, a, k)), 15, a) }
    Q5_K => {
        block.with_six_bit_scales(codes!(k => block.plane(12, 4, a, k) | block.plane(4, 1, a, k) << 4), 31, a)
    }
    Q6_K => {
        let codes = codes!(k => {
            let low = block.word(16 * (a / 4) + 8 * (a % 2) + k).byte_fields(4 * (a / 2 % 2), 4);
            low | block.plane(32, 2, a, k) << 4
        });
        let four = block.word(48 + a / 2) ^ 0x8080_8080;
        Group::new(codes, 32, 63, block.d())
            .times(halves!(h => four.field(16 * (a % 2) + 8 * h, 8).to_floats() + -128.0))
    }
}

// Codes are raised to be unsigned.

const IQ4: [u8; 16] = level_table(&grids::IQ4, 0, 1, 128);
const FP4: [u8; 16] = level_table(&grids::FP4, 0, 1, 12);

//! Decodes one group of a packed block for a vector of rows: each format once, for every width.

use super::lanes::{Coding, Floats, Lanes, Words};
use crate::quant::{Format, TILE, grids};

/// Thirty-two weights of each lane's row, in the terms of `docs/formats.md`.
pub struct Group<L: Lanes> {
    /// Four to a word.
    pub codes: [Words<L>; 8],
    pub coding: Coding,
    pub scale: Floats<L>,
    /// Whole numbers, one for each half.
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

/// `[body; N]` with the index bound, unrolled without a closure that might not be inlined.
macro_rules! unrolled {
    ($name:ident in [$($index:literal),+] => $body:expr) => {
        [$({ let $name: usize = $index; $body }),+]
    };
}

/// The code words of a group, from an expression for word `k`.
macro_rules! codes {
    ($k:ident => $body:expr) => { unrolled!($k in [0, 1, 2, 3, 4, 5, 6, 7] => $body) };
}

/// Something for each half of a group, from an expression for half `h`.
macro_rules! halves {
    ($h:ident => $body:expr) => { unrolled!($h in [0, 1] => $body) };
}

impl<L: Lanes> Group<L> {
    #[inline(always)]
    fn new(codes: [Words<L>; 8], zero: u8, largest: u8, scale: Floats<L>) -> Self {
        Self { codes, coding: Coding { zero, largest }, scale, sub_scales: None, min: Min::None }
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
    pub format: Format,
    pub bytes: &'a [u8],
    pub lane: usize,
}

impl<L: Lanes> Block<'_, L> {
    #[inline(always)]
    fn word(self, index: usize) -> Words<L> {
        let odd_bytes = self.format.block_bytes() % 4;
        self.lanes.load_words(&self.bytes[TILE * (odd_bytes + 4 * index) + 4 * self.lane..])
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

    /// The same, with fifth bits from the word before.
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
            let four = match a / 4 {
                0 => self.word(1 + h).byte_fields(0, 6),
                _ => self.word(3).byte_fields(4 * h, 4) | ((self.word(1 + h) >> 2) & 0x3030_3030),
            };
            four.field(8 * (a % 4), 8).to_floats()
        });
        let [d, dmin] = self.word(0).split_f16();
        Group::new(codes, 0, largest, d * scale).plus(dmin * -1.0 * min)
    }

    /// Group `a` of the block.
    #[inline(always)]
    pub fn group(self, a: usize) -> Group<L> {
        match self.format {
            Format::Q2_0 => {
                Group::new(codes!(k => self.word(2 * a + k / 4).byte_fields(2 * (k % 4), 2)), 1, 3, self.d())
            }
            Format::Q4_0 => Group::new(codes!(k => self.nibbles(0, k)), 8, 15, self.d()),
            Format::Q4_1 => {
                let [d, m] = self.word(0).split_f16();
                Group::new(codes!(k => self.nibbles(1, k)), 0, 15, d).plus(m)
            }
            Format::Q5_0 => Group::new(codes!(k => self.five_bits(1, k)), 16, 31, self.d()),
            Format::Q5_1 => {
                let [d, m] = self.word(0).split_f16();
                Group::new(codes!(k => self.five_bits(2, k)), 0, 31, d).plus(m)
            }
            Format::Q8_0 => Group::new(codes!(k => self.word(k) ^ 0x8080_8080), 128, 255, self.d()),
            Format::IQ4_NL => Group::new(codes!(k => self.nibbles(0, k).look_up(IQ4)), 128, 255, self.d()),
            Format::IQ4_XS => {
                let scale = (self.field(1, 4, a) | self.field(0, 2, 8 + a) << 4).to_floats() + -32.0;
                let codes = codes!(k => self.nibbles(2 + 4 * a, k).look_up(IQ4));
                Group::new(codes, 128, 255, self.word(0).split_f16()[0] * scale)
            }
            Format::MXFP4 => {
                // 2^(e - 128) as a product of normal numbers, since it may not be one itself.
                let exponent = self.lanes.load_i8(&self.bytes[self.lane..]);
                let root = (exponent.field(1, 7) - self.lanes.word(u32::from(-63_i8 as u8))) << 23;
                let root = root.as_floats();
                let scale = root * root * (exponent.field(0, 1).to_floats() + 1.0);
                Group::new(codes!(k => self.nibbles(0, k).look_up(FP4)), 12, 24, scale)
            }
            Format::Q2_K => {
                let [d, dmin] = self.word(20).split_f16();
                let mins = halves!(h => dmin * -1.0 * self.field(0, 4, 4 * a + 2 * h + 1).to_floats());
                Group { min: Min::Halves(mins), ..Group::new(codes!(k => self.plane(4, 2, a, k)), 0, 3, d) }
                    .times(halves!(h => self.field(0, 4, 4 * a + 2 * h).to_floats()))
            }
            Format::Q3_K => {
                let four = self.word(24 + a / 2 % 2).byte_fields(4 * (a / 4), 4)
                    | self.word(26).byte_fields(2 * (a / 2), 2) << 4;
                Group::new(codes!(k => self.plane(8, 2, a, k) | self.plane(0, 1, a, k) << 2), 4, 7, self.d())
                    .times(halves!(h => four.field(16 * (a % 2) + 8 * h, 8).to_floats() + -32.0))
            }
            Format::Q4_K => self.with_six_bit_scales(codes!(k => self.plane(4, 4, a, k)), 15, a),
            Format::Q5_K => {
                self.with_six_bit_scales(codes!(k => self.plane(12, 4, a, k) | self.plane(4, 1, a, k) << 4), 31, a)
            }
            Format::Q6_K => {
                let codes = codes!(k => {
                    let low = self.word(16 * (a / 4) + 8 * (a % 2) + k).byte_fields(4 * (a / 2 % 2), 4);
                    low | self.plane(32, 2, a, k) << 4
                });
                let four = self.word(48 + a / 2) ^ 0x8080_8080;
                Group::new(codes, 32, 63, self.d())
                    .times(halves!(h => four.field(16 * (a % 2) + 8 * h, 8).to_floats() + -128.0))
            }
            _ => self.grid_group(a),
        }
    }

    /// Code word `k` from its magnitudes, raised by `zero`, and the group's 32 sign bits.
    #[inline(always)]
    fn signed(self, raised: Words<L>, zero: u8, signs: Words<L>, k: usize) -> Words<L> {
        signs.select_by_bits(4 * k, self.lanes.word(2 * u32::from(zero) * 0x0101_0101) - raised, raised)
    }

    /// An IQ2 group, from its four entries and its sign bits.
    #[inline(always)]
    fn iq2(self, entries: [Words<L>; 4], signs: Words<L>, scale: Floats<L>) -> Group<L> {
        let codes = codes!(k => {
            let raised = entries[k / 2].byte_fields(4 * (k % 2), 4).look_up(IQ2_LEVELS);
            self.signed(raised, IQ2_ZERO, signs, k)
        });
        Group::new(codes, IQ2_ZERO, 2 * IQ2_ZERO, scale)
    }

    /// An IQ1 group, from its four entries and, for each, a word whose bit 0 makes its shift negative.
    #[inline(always)]
    fn iq1(self, indices: [Words<L>; 4], negative: [Words<L>; 4], scale: Floats<L>) -> Group<L> {
        let entries = unrolled!(g in [0, 1, 2, 3] => {
            let entry = indices[g].gather(&IQ1);
            negative[g].select_if_odd(entry | 0x4444_4444, entry)
        });
        Group::new(codes!(k => entries[k / 2].byte_fields(4 * (k % 2), 4).look_up(IQ1_LEVELS)), 9, 18, scale)
    }

    #[inline(always)]
    fn grid_group(self, a: usize) -> Group<L> {
        match self.format {
            Format::IQ2_XXS => {
                let entries = unrolled!(g in [0, 1, 2, 3] => self.field(2 * a, 8, g).gather(&IQ2_XXS));
                let tail = self.word(2 * a + 1);
                self.iq2(entries, sevens_with_parity(tail), self.d() * odd(tail >> 28) * 0.125)
            }
            Format::IQ2_XS => {
                let entries = unrolled!(g in [0, 1, 2, 3] => self.field(2 * a, 16, g).gather(&IQ2_XS));
                let [low, high] = halves!(h => {
                    let pair = self.word(2 * a + h);
                    pair.field(9, 7) | ((pair >> 17) & 0x7f00)
                });
                self.iq2(entries, with_parity(low | high << 16), self.d() * 0.125)
                    .times(halves!(h => odd(self.field(16, 4, 2 * a + h))))
            }
            Format::IQ2_S => {
                let high = self.field(16, 8, a);
                let entries = unrolled!(g in [0, 1, 2, 3] => (self.field(a, 8, g) | (high << (8 - 2 * g) & 0x300)).gather(&IQ2_S));
                self.iq2(entries, self.word(8 + a), self.d() * 0.125)
                    .times(halves!(h => odd(self.field(18, 4, 2 * a + h))))
            }
            Format::IQ3_XXS => {
                let tail = self.word(16 + a);
                let signs = sevens_with_parity(tail);
                let codes = codes!(k => self.signed(self.field(2 * a, 8, k).gather(&IQ3_XXS), IQ3_XXS_ZERO, signs, k));
                Group::new(codes, IQ3_XXS_ZERO, 2 * IQ3_XXS_ZERO, self.d() * odd(tail >> 28) * 0.25)
            }
            Format::IQ3_S => {
                let high = self.field(16, 8, a);
                let codes = codes!(k => {
                    let index = self.field(2 * a, 8, k) | (high << (8 - k) & 0x100);
                    self.signed(index.gather(&IQ3_S), IQ3_S_ZERO, self.word(18 + a), k)
                });
                Group::new(codes, IQ3_S_ZERO, 2 * IQ3_S_ZERO, self.d() * odd(self.field(26, 4, a)))
            }
            Format::IQ1_S => {
                let high = self.field(8, 16, a);
                let indices = unrolled!(g in [0, 1, 2, 3] => self.field(a, 8, g) | high.field(3 * g, 3) << 8);
                self.iq1(indices, [high >> 15; 4], self.d() * odd(high.field(12, 3)) * 0.125)
            }
            Format::IQ1_M => {
                let high = self.field(8, 16, a);
                let indices = unrolled!(g in [0, 1, 2, 3] => self.field(a, 8, g) | high.field(4 * g, 3) << 8);
                // The f16 scale is the top nibbles of four 16-bit fields.
                let [d0, d1, d2, d3] = unrolled!(n in [0, 1, 2, 3] => self.field(12, 4, 4 * n + 3) << (4 * n));
                let scale = (d0 | d1 | d2 | d3).split_f16()[0] * 0.125;
                self.iq1(indices, unrolled!(g in [0, 1, 2, 3] => high >> (4 * g + 3)), scale)
                    .times(halves!(h => odd(self.field(12, 16, a / 2).field(6 * (a % 2) + 3 * h, 3))))
            }
            _ => unreachable!("floats have no groups"),
        }
    }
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
    signs | (signs ^ signs >> 4).byte_fields(0, 4).look_up(PARITY)
}

/// The 32 signs that four adjacent fields of seven bits stand for.
#[inline(always)]
fn sevens_with_parity<L: Lanes>(fields: Words<L>) -> Words<L> {
    let pairs = (fields & 0x3fff) | (fields << 2 & 0x3fff_0000);
    with_parity((pairs & 0x007f_007f) | (pairs << 1 & 0x7f00_7f00))
}

// The codebooks, with each value raised to be unsigned. Entries of eight are squeezed into one word, so that one
// gather fetches them: byte `n` holds the level numbers of values `n` and `4 + n`.

const IQ2_ZERO: u8 = 43;
const IQ3_XXS_ZERO: u8 = 62;
const IQ3_S_ZERO: u8 = 15;

const IQ4: [u8; 16] = raise(grids::IQ4, 128);
const FP4: [u8; 16] = raise(grids::FP4, 12);
const IQ2_LEVELS: [u8; 16] = raise([8, 25, 43, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], IQ2_ZERO);
/// `8 * grid + 1` and, four places on, `8 * grid - 1`.
const IQ1_LEVELS: [u8; 16] = raise([-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0], 9);

static IQ2_XXS: [u32; 256] = squeeze(grids::IQ2_XXS, [8, 25, 43]);
static IQ2_XS: [u32; 512] = squeeze(grids::IQ2_XS, [8, 25, 43]);
static IQ2_S: [u32; 1024] = squeeze(grids::IQ2_S, [8, 25, 43]);
static IQ1: [u32; 2048] = squeeze(grids::IQ1_S, [-1, 0, 1]);
static IQ3_XXS: [u32; 256] = raise_entries(grids::IQ3_XXS, IQ3_XXS_ZERO);
static IQ3_S: [u32; 512] = raise_entries(grids::IQ3_S, IQ3_S_ZERO);

const fn raise(levels: [i8; 16], zero: u8) -> [u8; 16] {
    let (mut raised, mut i) = ([0; 16], 0);
    while i < 16 {
        raised[i] = zero.strict_add_signed(levels[i]);
        i += 1;
    }
    raised
}

const fn raise_entries<const N: usize>(grid: &[u8], zero: u8) -> [u32; N] {
    let (mut entries, mut i) = ([0; N], 0);
    while i < grid.len() {
        assert!(grid[i] <= zero);
        entries[i / 4] |= ((grid[i] + zero) as u32) << (8 * (i % 4));
        i += 1;
    }
    entries
}

const fn squeeze<const N: usize>(grid: &[u8], levels: [i8; 3]) -> [u32; N] {
    let (mut entries, mut i) = ([0; N], 0);
    while i < grid.len() {
        let mut level = 0;
        while levels[level] != grid[i] as i8 {
            level += 1;
        }
        entries[i / 8] |= (level as u32) << (8 * (i % 4) + 4 * (i / 4 % 2));
        i += 1;
    }
    entries
}

//! The grids of the IQ formats, squeezed so that vector instructions can look them up.

use crate::quant::grids;

/// Entries of four nibbles. In a grid of four values to an entry, nibble `n` is the number of value `n`'s level. In one
/// of eight, its low two bits are that and its high two are the same for value `4 + n`.
#[repr(C, align(64))]
pub struct Codebook<const N: usize> {
    /// The first two nibbles of each entry, and the last two.
    pub planes: [[u8; N]; 2],
    /// For AVX2: a byte for each nibble, in the form that takes the fewest instructions from there.
    pub words: [u32; N],
}

pub const IQ1_LEVELS: [i8; 3] = [-1, 0, 1];
pub const IQ2_LEVELS: [i8; 3] = [8, 25, 43];
const IQ3_XXS_LEVELS: [i8; 8] = [4, 12, 20, 28, 36, 44, 52, 62];
const IQ3_S_LEVELS: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];

pub static IQ1: Codebook<2048> = Codebook::new(grids::IQ1_S, &IQ1_LEVELS);
pub static IQ2_XXS: Codebook<256> = Codebook::iq2(grids::IQ2_XXS);
pub static IQ2_XS: Codebook<512> = Codebook::iq2(grids::IQ2_XS);
pub static IQ2_S: Codebook<1024> = Codebook::iq2(grids::IQ2_S);
pub static IQ3_XXS: Codebook<256> = Codebook::iq3(grids::IQ3_XXS, &IQ3_XXS_LEVELS);
pub static IQ3_S: Codebook<512> = Codebook::iq3(grids::IQ3_S, &IQ3_S_LEVELS);

/// The code of zero in IQ2, where codes are raised by the largest level.
pub const IQ2_ZERO: u8 = 43;
/// For each IQ2 level and each bit `n`, a nibble that stands for the level, and for its negative once bit `n` is
/// flipped. The sign bits of an entry's eight values can then be XORed into its eight nibbles where they lie.
const IQ2_NIBBLES: [[u8; 4]; 3] = [[0, 0, 0, 0], [6, 5, 9, 5], [10, 12, 10, 3]];
/// The code that each of those nibbles stands for.
pub const IQ2_CODES: [u8; 16] = {
    let mut codes = [0; 16];
    let mut i = 0;
    while i < 4 * IQ2_LEVELS.len() {
        let level = IQ2_LEVELS[i / 4] as u8;
        let nibble = IQ2_NIBBLES[i / 4][i % 4] as usize;
        codes[nibble] = IQ2_ZERO + level;
        codes[nibble ^ 1 << (i % 4)] = IQ2_ZERO - level;
        i += 1;
    }
    codes
};

/// The codes of an IQ3 format: half of each signed level in rising order, less half of the lowest.
pub const IQ3_XXS_CODES: [u8; 16] = iq3_codes(IQ3_XXS_LEVELS);
pub const IQ3_S_CODES: [u8; 16] = iq3_codes(IQ3_S_LEVELS);

const fn iq3_codes(levels: [i8; 8]) -> [u8; 16] {
    let mut codes = [0; 16];
    let mut level = 0;
    while level < 8 {
        codes[8 + level] = ((levels[7] + levels[level]) / 2) as u8;
        codes[7 - level] = ((levels[7] - levels[level]) / 2) as u8;
        level += 1;
    }
    codes
}

impl<const N: usize> Codebook<N> {
    const fn new(grid: &[u8], levels: &[i8]) -> Self {
        assert!(N.is_power_of_two() && N >= 256);
        let mut book = Self { planes: [[0; N]; 2], words: [0; N] };
        let per_entry = grid.len() / N;
        let mut i = 0;
        while i < grid.len() {
            let mut level = 0;
            while levels[level] != grid[i] as i8 {
                level += 1;
            }
            let entry = i / per_entry;
            let nibble = i % 4;
            let bits = level << (2 * (i % per_entry / 4));
            book.planes[nibble / 2][entry] |= (bits << (4 * (nibble % 2))) as u8;
            book.words[entry] |= (bits << (8 * nibble)) as u32;
            i += 1;
        }
        book
    }

    /// Byte `n` of a word has the [`IQ2_NIBBLES`] of values `n` and `4 + n`.
    const fn iq2(grid: &[u8]) -> Self {
        let mut book = Self::new(grid, &IQ2_LEVELS);
        let mut i = 0;
        while i < 4 * N {
            let mut bytes = book.words[i / 4].to_le_bytes();
            let levels = bytes[i % 4] as usize;
            bytes[i % 4] = IQ2_NIBBLES[levels % 4][i % 4] | IQ2_NIBBLES[levels / 4][i % 4] << 4;
            book.words[i / 4] = u32::from_le_bytes(bytes);
            i += 1;
        }
        book
    }

    /// Byte `n` of a word is the place of value `n` among the codes. Its negative has all four bits flipped.
    const fn iq3(grid: &[u8], levels: &[i8]) -> Self {
        let mut book = Self::new(grid, levels);
        let mut entry = 0;
        while entry < N {
            book.words[entry] |= 0x0808_0808;
            entry += 1;
        }
        book
    }
}

/// The table that takes a nibble's bits from `shift` up to `factor * level + zero`.
pub const fn level_table(levels: &[i8], shift: usize, factor: i8, zero: u8) -> [u8; 16] {
    let mut table = [0; 16];
    let mut nibble = 0;
    while nibble < table.len() {
        let level = (nibble >> shift) % levels.len().next_power_of_two();
        if level < levels.len() {
            table[nibble] = zero.strict_add_signed(factor * levels[level]);
        }
        nibble += 1;
    }
    table
}

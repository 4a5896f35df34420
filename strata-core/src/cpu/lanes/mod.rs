//! The few vector operations that the kernels are written in, and the choice of instructions at run time.
//!
//! Lanes are independent outputs and never meet, so every width gives the same bits. Code that uses them must be
//! `#[inline(always)]` all the way up to [`with_lanes`], where it takes on the chosen instructions.

mod avx2;
mod avx512;
mod portable;

use std::fmt;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Shl, Shr, Sub};

use self::avx2::Avx2;
pub use self::avx2::AvxVnni;
use self::avx512::Avx512;
use self::portable::Portable;
use super::codebook::{Codebook, IQ2_LEVELS, IQ2_ZERO, level_table};
use crate::Result;
use crate::config::SimdChoice;
use crate::error::error;

/// A set of instructions that this CPU has.
#[derive(Debug, Clone, Copy)]
pub enum Simd {
    Avx512(Avx512),
    AvxVnni(AvxVnni, Lookup),
    Avx2(Avx2, Lookup),
    Portable(Portable),
}

/// How AVX2 reads codebook entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub enum Lookup {
    #[display("")]
    Fastest,
    #[display(" with gathers")]
    Gathers,
    #[display(" with loads")]
    Loads,
}

impl Simd {
    pub fn choose(choice: SimdChoice) -> Result<Self> {
        let avx512 = Avx512::detect().map(Self::Avx512);
        let vnni = AvxVnni::detect().map(|vnni| Self::AvxVnni(vnni, Lookup::Fastest));
        let avx2 = Avx2::detect().map(|avx2| Self::Avx2(avx2, Lookup::Fastest));
        match choice {
            SimdChoice::Auto => Ok(avx512.or(vnni).or(avx2).unwrap_or(Self::Portable(Portable))),
            SimdChoice::Avx512 => {
                avx512.ok_or_else(|| error!(Config, "simd: this CPU lacks AVX-512 with VNNI and VBMI"))
            }
            SimdChoice::AvxVnni => vnni.ok_or_else(|| error!(Config, "simd: this CPU lacks AVX-VNNI")),
            SimdChoice::Avx2 => avx2.ok_or_else(|| error!(Config, "simd: this CPU lacks AVX2 with FMA and F16C")),
            SimdChoice::Portable => Ok(Self::Portable(Portable)),
        }
    }

    /// Every set that this CPU has, with each of its ways to look up codebooks.
    #[cfg(test)]
    pub fn available() -> impl Iterator<Item = Self> {
        let lookups = [Lookup::Loads, Lookup::Gathers];
        let avx2 = Avx2::detect().map(|avx2| lookups.map(|lookup| Self::Avx2(avx2, lookup)));
        let vnni = AvxVnni::detect().map(|vnni| lookups.map(|lookup| Self::AvxVnni(vnni, lookup)));
        let narrow = avx2.into_iter().chain(vnni).flatten();
        [Self::Portable(Portable)].into_iter().chain(narrow).chain(Avx512::detect().map(Self::Avx512))
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Avx512(_) => write!(formatter, "AVX-512"),
            Self::AvxVnni(_, lookup) => write!(formatter, "AVX-VNNI{lookup}"),
            Self::Avx2(_, lookup) => write!(formatter, "AVX2{lookup}"),
            Self::Portable(_) => write!(formatter, "portable"),
        }
    }
}

/// `with_lanes!(simd, |lanes| body)` compiles `body` once for each set of instructions, and runs the chosen one.
/// AVX-VNNI counts as AVX2 here, as only quantised matmuls gain from it.
macro_rules! with_lanes {
    ($simd:expr, |$lanes:tt| $body:expr) => {
        match $simd {
            $crate::cpu::lanes::Simd::Avx512(lanes) => $crate::cpu::lanes::with_lanes!(@enter lanes, $lanes, $body),
            $crate::cpu::lanes::Simd::AvxVnni($crate::cpu::lanes::AvxVnni { plain: lanes, .. }, _)
            | $crate::cpu::lanes::Simd::Avx2(lanes, _) => $crate::cpu::lanes::with_lanes!(@enter lanes, $lanes, $body),
            $crate::cpu::lanes::Simd::Portable(lanes) => $crate::cpu::lanes::with_lanes!(@enter lanes, $lanes, $body),
        }
    };
    (@enter $proof:ident, $lanes:tt, $body:expr) => {
        $crate::cpu::lanes::Lanes::enter($proof, #[inline(always)] |$lanes| $body)
    };
}
pub(super) use with_lanes;

/// `[body; N]` with the index bound, unrolled without a closure that might not be inlined.
macro_rules! unrolled {
    ($name:ident in [$($index:literal),+] => $body:expr) => {
        [$({ let $name: usize = $index; $body }),+]
    };
}
pub(super) use unrolled;

/// Defines methods of [`Lanes`] whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only on a CPU with these instructions. Memory is read only through `read`,
            // as integers or vectors.
            unsafe { $body }
        }
    )+};
}
use intrinsics;

/// How unsigned bytes stand for a format's signed codes.
#[derive(Clone, Copy)]
pub struct Coding {
    /// The byte for zero, or the middle between two. It is 128 if `largest` is over 128.
    pub zero: f32,
    pub largest: u8,
}

/// An instruction set. A value is proof that the CPU has it. Kernels use it through [`Words`] and [`Floats`].
///
/// # Safety
/// `W` and `F` must be `WIDTH` plain 32-bit values, valid for any bits.
pub unsafe trait Lanes: Copy {
    const WIDTH: usize;
    /// Whether [`dot`](Self::dot) flips the top bit of codes that fill a byte.
    const FLIPS_WIDE_CODES: bool = false;
    type W: Copy;
    type F: Copy;

    /// Calls `body` from a function that may use the instructions.
    fn enter<R>(self, body: impl FnOnce(Self) -> R) -> R;

    fn splat_word(self, value: u32) -> Self::W;
    fn and(self, a: Self::W, b: Self::W) -> Self::W;
    fn or(self, a: Self::W, b: Self::W) -> Self::W;
    fn xor(self, a: Self::W, b: Self::W) -> Self::W;
    fn subtract_bytes(self, a: Self::W, b: Self::W) -> Self::W;
    fn shift_left(self, a: Self::W, bits: usize) -> Self::W;
    fn shift_right(self, a: Self::W, bits: usize) -> Self::W;
    /// Copies one byte of each word to all four.
    fn spread_byte(self, a: Self::W, byte: usize) -> Self::W;
    /// Each byte of `set` where `a & mask` has a bit in that byte, and otherwise of `clear`.
    fn select_bytes(self, a: Self::W, mask: u32, set: Self::W, clear: Self::W) -> Self::W;
    /// `table[index % 16]` for each byte.
    fn look_up(self, table: [u8; 16], indices: Self::W) -> Self::W;
    /// The entry for each of four [`indices`](Self::indices): a word whose bytes end in the entry's nibbles, unless
    /// [`iq2_codes`](Self::iq2_codes) and [`iq3_codes`](Self::iq3_codes) expect otherwise. See [`Lookup`] for `gathers`.
    fn entries<const N: usize>(self, book: &Codebook<N>, indices: &Indices<Self, N>, gathers: bool) -> [Self::W; 4];
    /// The first `WIDTH` bytes, with their signs.
    fn widen_bytes(self, bytes: &[u8]) -> Self::W;

    fn splat_float(self, value: f32) -> Self::F;
    fn convert(self, signed: Self::W) -> Self::F;
    fn reinterpret(self, bits: Self::W) -> Self::F;
    /// The first `WIDTH` f16 values.
    fn widen_f16(self, bytes: &[u8]) -> Self::F;
    /// The low and the high f16 of each word.
    fn split_f16(self, a: Self::W) -> [Self::F; 2];
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn multiply(self, a: Self::F, b: Self::F) -> Self::F;
    fn multiply_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;

    /// Returns `a`, which the compiler must have computed by here. It would otherwise do all the loads of an unrolled
    /// loop first, and run out of registers.
    fn settle(self, a: Self::F) -> Self::F;

    /// The exact dot product of each lane's codes with `x`, whose words hold four signed bytes that total `sum`.
    fn dot(self, codes: &[Words<Self>], coding: Coding, x: &[u32], sum: f32) -> Self::F;

    /// The index `(256 * high + low) % N` for each of a word's bytes, as [`entries`](Self::entries) takes them.
    #[inline(always)]
    fn indices<const N: usize>(self, low: Words<Self>, high: Words<Self>) -> Indices<Self, N> {
        Indices([low.1, high.1])
    }

    /// The eight codes of an IQ2 entry, negated as the bits of one byte of `signs` say.
    #[inline(always)]
    fn iq2_codes(self, entry: Words<Self>, signs: Words<Self>, byte: usize) -> [Words<Self>; 2] {
        const LEVELS: [[u8; 16]; 2] = unrolled!(half in [0, 1] => level_table(&IQ2_LEVELS, 2 * half, 1, IQ2_ZERO));
        unrolled!(half in [0, 1] => entry.look_up(LEVELS[half]).negated(2 * IQ2_ZERO, signs, 8 * byte + 4 * half))
    }

    /// The four of `codes` that an IQ3 entry names, negated as the four bits of `signs` from bit `first` say.
    #[inline(always)]
    fn iq3_codes(self, codes: [u8; 16], entry: Words<Self>, signs: Words<Self>, first: usize) -> Words<Self> {
        let mut positive = codes;
        positive.copy_within(8.., 0);
        entry.look_up(positive).negated(codes[15], signs, first)
    }

    #[inline(always)]
    fn word(self, value: u32) -> Words<Self> {
        Words(self, self.splat_word(value))
    }

    #[inline(always)]
    fn float(self, value: f32) -> Floats<Self> {
        Floats(self, self.splat_float(value))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Words<Self> {
        // SAFETY: any bits are a valid `W`.
        Words(self, unsafe { read(bytes) })
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> Words<Self> {
        Words(self, self.widen_bytes(bytes))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Floats<Self> {
        self.load_words(bytemuck::cast_slice(values)).as_floats()
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Floats<Self> {
        Floats(self, self.widen_f16(bytes))
    }
}

/// The first bytes as a `T`.
///
/// # Safety
/// Any bits must be a valid `T`.
#[inline(always)]
unsafe fn read<T>(bytes: &[u8]) -> T {
    // SAFETY: the slice is as long as a `T`.
    unsafe { bytes[..size_of::<T>()].as_ptr().cast::<T>().read_unaligned() }
}

/// A 32-bit word in each lane.
#[derive(Clone, Copy)]
pub struct Words<L: Lanes>(L, L::W);

/// Four indices for each lane, into a codebook of `N` entries.
#[derive(Clone, Copy)]
pub struct Indices<L: Lanes, const N: usize>([L::W; 2]);

/// An f32 in each lane.
#[derive(Clone, Copy)]
pub struct Floats<L: Lanes>(L, L::F);

impl<L: Lanes> Words<L> {
    /// The `width` bits from bit `first` up.
    #[inline(always)]
    pub fn field(self, first: usize, width: usize) -> Self {
        (self >> first) & ((1 << width) - 1)
    }

    /// The `width` bits from bit `first` up, in each byte.
    #[inline(always)]
    pub fn byte_fields(self, first: usize, width: usize) -> Self {
        (self >> first) & (((1 << width) - 1) * 0x0101_0101)
    }

    /// Four bytes, each from `set` or `clear` as the four bits from bit `first` say. `first` is a multiple of 4.
    #[inline(always)]
    pub fn select_by_bits(self, first: usize, set: Self, clear: Self) -> Self {
        let bits = self.0.spread_byte(self.1, first / 8);
        Self(self.0, self.0.select_bytes(bits, 0x0804_0201 << (first % 8), set.1, clear.1))
    }

    /// Takes four codes from `largest`, each if its bit of the four from bit `first` of `signs` is set.
    #[inline(always)]
    fn negated(self, largest: u8, signs: Self, first: usize) -> Self {
        signs.select_by_bits(first, self.0.word(u32::from(largest) * 0x0101_0101) - self, self)
    }

    /// See [`Lanes::spread_byte`].
    #[inline(always)]
    pub fn spread(self, byte: usize) -> Self {
        Self(self.0, self.0.spread_byte(self.1, byte))
    }

    #[inline(always)]
    pub fn look_up(self, table: [u8; 16]) -> Self {
        Self(self.0, self.0.look_up(table, self.1))
    }

    /// The first four fields of `width` bits, a field to a byte.
    #[inline(always)]
    pub fn fields_to_bytes(self, width: usize) -> Self {
        let (two, one) = ((1 << (2 * width)) - 1, ((1 << width) - 1) * 0x0001_0001);
        let pairs = (self & two) | (self << (16 - 2 * width) & two << 16);
        (pairs & one) | (pairs << (8 - width) & one << 8)
    }

    #[inline(always)]
    pub fn to_floats(self) -> Floats<L> {
        Floats(self.0, self.0.convert(self.1))
    }

    #[inline(always)]
    pub fn as_floats(self) -> Floats<L> {
        Floats(self.0, self.0.reinterpret(self.1))
    }

    #[inline(always)]
    pub fn split_f16(self) -> [Floats<L>; 2] {
        let [low, high] = self.0.split_f16(self.1);
        [Floats(self.0, low), Floats(self.0, high)]
    }
}

impl<L: Lanes, const N: usize> Indices<L, N> {
    /// See [`Lanes::entries`].
    #[inline(always)]
    pub fn entries(&self, lanes: L, book: &Codebook<N>, gathers: bool) -> [Words<L>; 4] {
        let entries = lanes.entries(book, self, gathers);
        unrolled!(byte in [0, 1, 2, 3] => Words(lanes, entries[byte]))
    }
}

impl<L: Lanes> Floats<L> {
    /// See [`Lanes::dot`].
    #[inline(always)]
    pub fn dot(codes: &[Words<L>], coding: Coding, x: &[u32], sum: f32) -> Self {
        Self(codes[0].0, codes[0].0.dot(codes, coding, x, sum))
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.multiply_add(self.1, factor.1, addend.1))
    }

    /// See [`Lanes::settle`].
    #[inline(always)]
    pub fn settled(self) -> Self {
        Self(self.0, self.0.settle(self.1))
    }

    #[inline(always)]
    pub fn store(self, out: &mut [f32]) {
        // SAFETY: the slice is as long as an `F`.
        unsafe { out[..L::WIDTH].as_mut_ptr().cast::<L::F>().write_unaligned(self.1) }
    }
}

macro_rules! operators {
    ($($vector:ident: $trait:ident<$other:ty>::$name:ident = |$lanes:ident, $a:ident, $b:ident| $body:expr;)+) => {$(
        impl<L: Lanes> $trait<$other> for $vector<L> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, $b: $other) -> Self {
                let Self($lanes, $a) = self;
                Self($lanes, $body)
            }
        }
    )+};
}

operators! {
    Words: BitAnd<u32>::bitand = |lanes, a, b| lanes.and(a, lanes.splat_word(b));
    Words: BitOr<u32>::bitor = |lanes, a, b| lanes.or(a, lanes.splat_word(b));
    Words: BitOr<Self>::bitor = |lanes, a, b| lanes.or(a, b.1);
    Words: BitXor<u32>::bitxor = |lanes, a, b| lanes.xor(a, lanes.splat_word(b));
    Words: BitXor<Self>::bitxor = |lanes, a, b| lanes.xor(a, b.1);
    // Byte by byte.
    Words: Sub<Self>::sub = |lanes, a, b| lanes.subtract_bytes(a, b.1);
    Words: Shl<usize>::shl = |lanes, a, b| lanes.shift_left(a, b);
    Words: Shr<usize>::shr = |lanes, a, b| lanes.shift_right(a, b);
    Floats: Add<Self>::add = |lanes, a, b| lanes.add(a, b.1);
    Floats: Add<f32>::add = |lanes, a, b| lanes.add(a, lanes.splat_float(b));
    Floats: Mul<Self>::mul = |lanes, a, b| lanes.multiply(a, b.1);
    Floats: Mul<f32>::mul = |lanes, a, b| lanes.multiply(a, lanes.splat_float(b));
}

/// Turns a dot product of a coding's bytes into that of its codes. Every term is exact in f32.
#[inline(always)]
fn remove_zero<L: Lanes>(lanes: L, dot: L::W, coding: Coding, sum: f32) -> L::F {
    match coding.zero {
        0.0 => lanes.convert(dot),
        zero => lanes.multiply_add(lanes.splat_float(-zero), lanes.splat_float(sum), lanes.convert(dot)),
    }
}

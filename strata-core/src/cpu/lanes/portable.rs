//! One lane in plain Rust, for CPUs without AVX2.

use std::array::from_fn;

use half::f16;

use super::{Codebook, Coding, Indices, Lanes, Words, remove_zero};

#[derive(Debug, Clone, Copy)]
pub struct Portable;

#[inline]
fn bytes(byte: impl FnMut(usize) -> u8) -> u32 {
    u32::from_le_bytes(from_fn(byte))
}

#[inline]
fn byte(word: u32, index: usize) -> u8 {
    word.to_le_bytes()[index]
}

// SAFETY: `u32` and `f32` are plain 32-bit values.
unsafe impl Lanes for Portable {
    const WIDTH: usize = 1;
    type W = u32;
    type F = f32;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce(Self) -> R) -> R {
        body(self)
    }

    #[inline]
    fn splat_word(self, value: u32) -> u32 {
        value
    }

    #[inline]
    fn and(self, a: u32, b: u32) -> u32 {
        a & b
    }

    #[inline]
    fn or(self, a: u32, b: u32) -> u32 {
        a | b
    }

    #[inline]
    fn xor(self, a: u32, b: u32) -> u32 {
        a ^ b
    }

    #[inline]
    fn subtract_bytes(self, a: u32, b: u32) -> u32 {
        bytes(|i| byte(a, i).wrapping_sub(byte(b, i)))
    }

    #[inline]
    fn shift_left(self, a: u32, bits: usize) -> u32 {
        a << bits
    }

    #[inline]
    fn shift_right(self, a: u32, bits: usize) -> u32 {
        a >> bits
    }

    #[inline]
    fn spread_byte(self, a: u32, index: usize) -> u32 {
        bytes(|_| byte(a, index))
    }

    #[inline]
    fn select_bytes(self, a: u32, mask: u32, set: u32, clear: u32) -> u32 {
        let chosen = bytes(|i| if byte(a & mask, i) == 0 { 0 } else { 0xff });
        set & chosen | clear & !chosen
    }

    #[inline]
    fn look_up(self, table: [u8; 16], indices: u32) -> u32 {
        bytes(|i| table[usize::from(byte(indices, i) & 15)])
    }

    #[inline]
    fn entries<const N: usize>(
        self,
        book: &Codebook<N>,
        &Indices([low, high]): &Indices<Self, N>,
        _: bool,
    ) -> [u32; 4] {
        from_fn(|i| {
            let index = usize::from(u16::from_le_bytes([byte(low, i), byte(high, i)])) % N;
            bytes(|nibble| book.planes[nibble / 2][index] >> (4 * (nibble % 2)))
        })
    }

    #[inline]
    fn widen_bytes(self, bytes: &[u8]) -> u32 {
        bytes[0] as i8 as u32
    }

    #[inline]
    fn splat_float(self, value: f32) -> f32 {
        value
    }

    #[inline]
    fn convert(self, signed: u32) -> f32 {
        signed as i32 as f32
    }

    #[inline]
    fn reinterpret(self, bits: u32) -> f32 {
        f32::from_bits(bits)
    }

    #[inline]
    fn widen_f16(self, bytes: &[u8]) -> f32 {
        f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
    }

    #[inline]
    fn split_f16(self, a: u32) -> [f32; 2] {
        [f16::from_bits(a as u16).to_f32(), f16::from_bits((a >> 16) as u16).to_f32()]
    }

    #[inline]
    fn add(self, a: f32, b: f32) -> f32 {
        a + b
    }

    #[inline]
    fn multiply(self, a: f32, b: f32) -> f32 {
        a * b
    }

    #[inline]
    fn multiply_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline]
    fn settle(self, a: f32) -> f32 {
        a
    }

    #[inline]
    fn dot(self, codes: &[Words<Self>], coding: Coding, x: &[u32], sum: f32) -> f32 {
        let four = |(codes, &x): (&Words<Self>, &u32)| -> i32 {
            (0..4).map(|i| i32::from(byte(codes.1, i)) * i32::from(byte(x, i) as i8)).sum()
        };
        remove_zero(self, codes.iter().zip(x).map(four).sum::<i32>() as u32, coding, sum)
    }
}

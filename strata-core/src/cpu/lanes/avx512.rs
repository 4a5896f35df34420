//! Sixteen lanes, a whole tile, on AVX-512 with VNNI and VBMI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::FIRST_BYTES;
use super::{Codebook, Coding, Indices, Lanes, Words, intrinsics, read, remove_zero, unrolled};

#[derive(Debug, Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

/// The shuffle that puts the low 16 bits of every word before the high ones.
const EVEN_THEN_ODD_WORDS: [u8; 64] = {
    let mut order = [0; 64];
    let mut byte = 0;
    while byte < 64 {
        order[byte] = (byte % 32 / 2 * 4 + byte / 32 * 2 + byte % 2) as u8;
        byte += 1;
    }
    order
};

impl Avx512 {
    intrinsics! {
        fn pair_bytes(low: __m512i, high: __m512i) -> [__m512i; 2] {
            // The even bytes of both as 16-bit values, and the odd ones.
            let odd = 0xaaaa_aaaa_aaaa_aaaa;
            [_mm512_mask_blend_epi8(odd, low, _mm512_slli_epi16::<8>(high)), _mm512_mask_blend_epi8(odd, _mm512_srli_epi16::<8>(low), high)]
        }
        fn look_up_256(table: &[u8], indices: __m512i) -> __m512i {
            let first = _mm512_permutex2var_epi8(read(table), indices, read(&table[64..]));
            let second = _mm512_permutex2var_epi8(read(&table[128..]), indices, read(&table[192..]));
            _mm512_mask_blend_epi8(_mm512_movepi8_mask(indices), first, second)
        }
    }

    /// `table[(256 * high + low) % N]` for each byte, with `N` up to 2048.
    #[inline(always)]
    fn look_up_bytes<const N: usize>(self, table: &[u8; N], low: __m512i, high: __m512i) -> __m512i {
        let mut found = unrolled!(page in [0, 1, 2, 3, 4, 5, 6, 7] => self.look_up_256(&table[256 * page % N..], low));
        for bit in 0..(N / 256).ilog2() {
            for pair in 0..(N / 512) >> bit {
                found[pair] = self.select_bytes(high, 0x0101_0101 << bit, found[2 * pair + 1], found[2 * pair]);
            }
        }
        found[0]
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn touch(mut value: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

// SAFETY: both types are sixteen plain 32-bit values.
unsafe impl Lanes for Avx512 {
    const WIDTH: usize = 16;
    type W = __m512i;
    type F = __m512;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni")]
        fn with_avx512<R>(lanes: Avx512, body: impl FnOnce(Avx512) -> R) -> R {
            body(lanes)
        }
        // SAFETY: `detect` found these instructions.
        unsafe { with_avx512(self, body) }
    }

    intrinsics! {
        fn splat_word(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn subtract_bytes(a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi8(a, b) }
        fn shift_left(a: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: __m512i, bits: usize) -> __m512i { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn spread_byte(a: __m512i, byte: usize) -> __m512i {
            let first = _mm512_broadcast_i32x4(read(&FIRST_BYTES));
            _mm512_shuffle_epi8(a, _mm512_add_epi8(first, _mm512_set1_epi8(byte as i8)))
        }
        fn select_bytes(a: __m512i, mask: u32, set: __m512i, clear: __m512i) -> __m512i {
            _mm512_mask_blend_epi8(_mm512_test_epi8_mask(a, _mm512_set1_epi32(mask as i32)), clear, set)
        }
        fn look_up(table: [u8; 16], indices: __m512i) -> __m512i {
            _mm512_permutexvar_epi8(indices, _mm512_broadcast_i32x4(read(&table)))
        }
        fn widen_bytes(bytes: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(read(bytes)) }

        fn splat_float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn convert(signed: __m512i) -> __m512 { _mm512_cvtepi32_ps(signed) }
        fn reinterpret(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
        fn widen_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(read(bytes)) }
        fn split_f16(a: __m512i) -> [__m512; 2] {
            let sorted = _mm512_permutexvar_epi8(read(&EVEN_THEN_ODD_WORDS), a);
            [_mm512_cvtph_ps(_mm512_castsi512_si256(sorted)), _mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(sorted))]
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn multiply(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn settle(a: __m512) -> __m512 { touch(a) }

        fn dot(codes: &[Words<Self>], coding: Coding, x: &[u32], sum: f32) -> __m512 {
            let mut total = _mm512_setzero_si512();
            for word in 0..codes.len() {
                total = _mm512_dpbusd_epi32(total, codes[word].1, _mm512_set1_epi32(x[word] as i32));
            }
            remove_zero(codes[0].0, total, coding, sum)
        }
    }

    /// Byte permutes find 64 entries at once, which beats gathers.
    #[inline(always)]
    fn entries<const N: usize>(
        self,
        book: &Codebook<N>,
        &Indices([low, high]): &Indices<Self, N>,
        _: bool,
    ) -> [__m512i; 4] {
        let [first, second] = unrolled!(plane in [0, 1] => self.look_up_bytes(&book.planes[plane], low, high));
        let pairs = self.pair_bytes(first, second);
        unrolled!(byte in [0, 1, 2, 3] => {
            let nibbles = 0x2c28_2420_0c08_0400 + (byte / 2 * 16) as i64 * 0x0101_0101_0101_0101;
            // SAFETY: `detect` found the instructions.
            unsafe { _mm512_multishift_epi64_epi8(_mm512_set1_epi64(nibbles), pairs[byte % 2]) }
        })
    }
}

//! Sixteen lanes, a whole tile, on AVX-512 with VNNI.

use std::arch::x86_64::*;

use super::avx2::FIRST_BYTES;
use super::{Coding, Lanes, Words, intrinsics, read, remove_zero};

#[derive(Debug, Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

// SAFETY: both types are sixteen plain 32-bit values.
unsafe impl Lanes for Avx512 {
    const WIDTH: usize = 16;
    type W = __m512i;
    type F = __m512;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl,avx512vnni")]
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
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(read(&table)), indices)
        }
        fn widen_bytes(bytes: &[u8]) -> __m512i { _mm512_cvtepi8_epi32(read(bytes)) }

        fn splat_float(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn convert(signed: __m512i) -> __m512 { _mm512_cvtepi32_ps(signed) }
        fn reinterpret(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
        fn widen_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(read(bytes)) }
        fn split_f16(a: __m512i) -> [__m512; 2] {
            let high = _mm512_srli_epi32::<16>(a);
            [_mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)), _mm512_cvtph_ps(_mm512_cvtepi32_epi16(high))]
        }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn multiply(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn multiply_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn dot(codes: &[Words<Self>], coding: Coding, x: &[u32], sum: f32) -> __m512 {
            let mut total = _mm512_setzero_si512();
            for word in 0..codes.len() {
                total = _mm512_dpbusd_epi32(total, codes[word].1, _mm512_set1_epi32(x[word] as i32));
            }
            remove_zero(Self(()), total, coding, sum)
        }
    }

    #[inline(always)]
    fn gather<const N: usize>(self, table: &[u32; N], indices: __m512i) -> __m512i {
        // SAFETY: `detect` found the instruction, and the masked indices lie within the table.
        unsafe { _mm512_i32gather_epi32::<4>(self.and(indices, self.splat_word(N as u32 - 1)), table.as_ptr().cast()) }
    }
}

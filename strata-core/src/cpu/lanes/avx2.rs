//! Eight lanes on AVX2, FMA and F16C, with or without AVX-VNNI.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Codebook, Coding, Indices, Lanes, Words, intrinsics, read, remove_zero, unrolled};
use crate::cpu::codebook::{IQ2_CODES, IQ3_S_CODES};

#[derive(Debug, Clone, Copy)]
pub struct Avx2<const VNNI: bool = false>(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct AvxVnni {
    pub plain: Avx2,
    pub lanes: Avx2<true>,
}

impl AvxVnni {
    pub fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(|plain| Self { plain, lanes: Avx2(()) })
    }
}

/// The shuffle that copies the first byte of each word to all four.
pub(super) const FIRST_BYTES: [u8; 16] = [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12];

#[inline]
#[target_feature(enable = "avx")]
fn touch(mut value: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

// SAFETY: both types are eight plain 32-bit values.
unsafe impl<const VNNI: bool> Lanes for Avx2<VNNI> {
    const WIDTH: usize = 8;
    const FLIPS_WIDE_CODES: bool = !VNNI;
    type W = __m256i;
    type F = __m256;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce(Self) -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<L, R>(lanes: L, body: impl FnOnce(L) -> R) -> R {
            body(lanes)
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<L, R>(lanes: L, body: impl FnOnce(L) -> R) -> R {
            body(lanes)
        }
        // SAFETY: `detect` found these instructions.
        unsafe { if const { VNNI } { with_vnni(self, body) } else { with_avx2(self, body) } }
    }

    intrinsics! {
        fn splat_word(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn subtract_bytes(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi8(a, b) }
        fn shift_left(a: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(a: __m256i, bits: usize) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn spread_byte(a: __m256i, byte: usize) -> __m256i {
            let first = _mm256_broadcastsi128_si256(read(&FIRST_BYTES));
            _mm256_shuffle_epi8(a, _mm256_add_epi8(first, _mm256_set1_epi8(byte as i8)))
        }
        fn select_bytes(a: __m256i, mask: u32, set: __m256i, clear: __m256i) -> __m256i {
            let is_clear = _mm256_cmpeq_epi8(_mm256_and_si256(a, _mm256_set1_epi32(mask as i32)), _mm256_setzero_si256());
            _mm256_blendv_epi8(set, clear, is_clear)
        }
        fn look_up(table: [u8; 16], indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read(&table)), _mm256_and_si256(indices, _mm256_set1_epi8(15)))
        }
        fn widen_bytes(bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(bytes))) }

        fn splat_float(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn convert(signed: __m256i) -> __m256 { _mm256_cvtepi32_ps(signed) }
        fn reinterpret(bits: __m256i) -> __m256 { _mm256_castsi256_ps(bits) }
        fn widen_f16(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(read(bytes)) }
        fn split_f16(a: __m256i) -> [__m256; 2] {
            let order = _mm256_broadcastsi128_si256(read(&[0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(a, order));
            [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn multiply(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn multiply_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn settle(a: __m256) -> __m256 { touch(a) }

        fn dot(codes: &[Words<Self>], coding: Coding, x: &[u32], sum: f32) -> __m256 {
            let mut total = _mm256_setzero_si256();
            if const { VNNI } {
                for word in 0..codes.len() {
                    total = _mm256_dpbusd_avx_epi32(total, codes[word].1, _mm256_set1_epi32(x[word] as i32));
                }
                return remove_zero(codes[0].0, total, coding, sum);
            }
            // Products are added in 16 bits for as long as they cannot overflow.
            let run = i16::MAX as usize / (2 * 127 * usize::from(coding.largest));
            let mut short = _mm256_setzero_si256();
            for word in 0..codes.len() {
                let x = _mm256_set1_epi32(x[word] as i32);
                let pairs = if run > 0 {
                    _mm256_maddubs_epi16(codes[word].1, x)
                } else {
                    // Even one pair could overflow, so the code's sign moves to the activation.
                    let signed = _mm256_xor_si256(codes[word].1, _mm256_set1_epi8(i8::MIN));
                    _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(x, signed))
                };
                short = _mm256_add_epi16(short, pairs);
                if (word + 1) % run.max(1) == 0 || word + 1 == codes.len() {
                    total = _mm256_add_epi32(total, _mm256_madd_epi16(short, _mm256_set1_epi16(1)));
                    short = _mm256_setzero_si256();
                }
            }
            if run > 0 { remove_zero(codes[0].0, total, coding, sum) } else { _mm256_cvtepi32_ps(total) }
        }
    }

    /// Indices of 16 bits: those of lanes 0, 1, 4 and 5, and then those of the others.
    #[inline(always)]
    fn indices<const N: usize>(self, low: Words<Self>, high: Words<Self>) -> Indices<Self, N> {
        let high = high & ((N as u32 / 256 - 1) * 0x0101_0101);
        // SAFETY: `detect` found the instructions.
        Indices(unsafe { [_mm256_unpacklo_epi8(low.1, high.1), _mm256_unpackhi_epi8(low.1, high.1)] })
    }

    #[inline(always)]
    fn entries<const N: usize>(self, book: &Codebook<N>, indices: &Indices<Self, N>, gathers: bool) -> [__m256i; 4] {
        let words = book.words.as_ptr().cast::<i32>();
        // SAFETY: `detect` found the instructions, and `indices` kept the indices within the book. Volatile reads take
        // them through memory, which is the cheapest way out of a vector and keeps the compiler from finding them late.
        unsafe {
            if gathers {
                let [a, b] =
                    unrolled!(half in [0, 1] => _mm256_castsi256_ps((&raw const indices.0[half]).read_volatile()));
                let pairs = [_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b)];
                // A gather clears its mask. Copying a hidden one is free, where making a new one is not.
                let all = _mm256_castps_si256(touch(_mm256_castsi256_ps(self.splat_word(!0))));
                unrolled!(byte in [0, 1, 2, 3] => {
                    let pair = Words(self, _mm256_castps_si256(pairs[byte / 2]));
                    _mm256_mask_i32gather_epi32::<4>(self.splat_word(0), words, pair.field(16 * (byte % 2), 16).1, all)
                })
            } else {
                let [[a, b], [c, d]] = unrolled!(pair in [0, 1] => {
                    let [low, high] = unrolled!(first in [0, 2] => {
                        let pairs = unrolled!(place in [0, 1, 4, 5] => {
                            indices.0.as_ptr().cast::<u32>().add(2 * (first + place) + pair).read_volatile()
                        });
                        unrolled!(shift in [0, 16] => {
                            let [a, b, c, d] = unrolled!(lane in [0, 1, 2, 3] => {
                                words.add((pairs[lane] >> shift & 0xffff) as usize).read_volatile()
                            });
                            _mm_setr_epi32(a, b, c, d)
                        })
                    });
                    unrolled!(half in [0, 1] => _mm256_setr_m128i(low[half], high[half]))
                });
                [a, b, c, d]
            }
        }
    }

    #[inline(always)]
    fn iq2_codes(self, entry: Words<Self>, signs: Words<Self>, byte: usize) -> [Words<Self>; 2] {
        let nibbles = entry ^ (signs.spread(byte) & 0x8844_2211);
        [nibbles.look_up(IQ2_CODES), (nibbles >> 4).look_up(IQ2_CODES)]
    }

    #[inline(always)]
    fn iq3_codes(self, codes: [u8; 16], entry: Words<Self>, signs: Words<Self>, first: usize) -> Words<Self> {
        let bits = (signs.spread(first / 8) & 0x0804_0201 << (first % 8)).1;
        let all = self.splat_word(0x0f0f_0f0f);
        // SAFETY: `detect` found the instructions, and the table is as long as what is read.
        unsafe {
            let flips = if first.is_multiple_of(8) { _mm256_sign_epi8(all, bits) } else { _mm256_min_epu8(all, bits) };
            let places = self.xor(entry.1, flips);
            let table = _mm256_broadcastsi128_si256(read(&codes));
            Words(self, if codes[15] == IQ3_S_CODES[15] { places } else { _mm256_shuffle_epi8(table, places) })
        }
    }
}

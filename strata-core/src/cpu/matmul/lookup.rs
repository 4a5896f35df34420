//! The choice between gathers and plain loads for codebook entries on AVX2.
//!
//! Gathers are much the faster on Intel's recent large cores, and much the slower on its small ones, on AMD's, and
//! under the microcode for Downfall. One CPU may have cores of both kinds, so each thread measures for itself.

use std::array::from_fn;
use std::hint::black_box;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::{Packed, multiply};
use crate::config::SimdChoice;
use crate::cpu::activations::{Input, Quantised};
use crate::cpu::lanes::{Lookup, Simd};
use crate::quant::arithmetic::GROUP;
use crate::quant::{Format, TILE, packed_bytes};

impl Lookup {
    /// Whether the calling thread should gather.
    pub fn gathers(self) -> bool {
        thread_local!(static ARE_FASTER: bool = gathers_are_faster());
        self == Self::Gathers || self == Self::Fastest && ARE_FASTER.with(bool::clone)
    }
}

/// Times one small tile both ways, in turns, for about 0.1 ms in all.
fn gathers_are_faster() -> bool {
    const COLUMNS: usize = 1024;
    const BYTES: usize = packed_bytes(Format::IQ3_S, TILE, COLUMNS);
    let Ok(Simd::Avx2(lanes, _)) = Simd::choose(SimdChoice::Avx2) else { return false };
    let bytes: [u8; BYTES] = from_fn(|byte| (byte % 251) as u8);
    let tile = Packed::new(Format::IQ3_S, TILE, COLUMNS, &bytes);
    let input = Input { values: &[], groups: &[Quantised::zeroed(); COLUMNS / GROUP] };
    let mut least = [Duration::MAX; 2];
    for _ in 0..32 {
        for (least, lookup) in least.iter_mut().zip([Lookup::Gathers, Lookup::Loads]) {
            let start = Instant::now();
            multiply(Simd::Avx2(lanes, lookup), black_box(&mut [0.0; TILE]), TILE, tile, &[input]);
            *least = start.elapsed().min(*least);
        }
    }
    least[0] < least[1]
}

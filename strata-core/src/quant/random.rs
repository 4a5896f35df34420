//! Repeatable random weights in any format, for the self-check and the tests.

use half::{bf16, f16};

use super::{Format, decode};

/// SplitMix64.
fn random_words(seed: u64) -> impl Iterator<Item = u64> {
    (1..).map(move |step: u64| {
        let word = seed.rotate_left(32).wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    })
}

/// Values spread evenly from -1 to 1.
pub fn random_values(count: usize, seed: u64) -> Vec<f32> {
    random_words(seed).take(count).map(|word| word as i32 as f32 / i32::MAX as f32).collect()
}

/// The file bytes of `values` weights: random codes, under scales that keep the weights within about ±0.25.
pub fn random_blocks(format: Format, values: usize, seed: u64) -> Vec<u8> {
    let mut bytes: Vec<u8> = random_words(seed).flat_map(u64::to_le_bytes).take(format.bytes(values)).collect();
    let sizes = random_values(values / format.block_values(), !seed);
    let mut decoded = vec![0.0; format.block_values()];
    for (block, size) in bytes.chunks_exact_mut(format.block_bytes()).zip(sizes) {
        let size = size / 4.0;
        match format {
            Format::F32 => block.copy_from_slice(&size.to_le_bytes()),
            Format::F16 => block.copy_from_slice(&f16::from_f32(size).to_le_bytes()),
            Format::BF16 => block.copy_from_slice(&bf16::from_f32(size).to_le_bytes()),
            Format::F8_E4M3 => block[0] &= 0b1001_1111,
            Format::MXFP4 => block[0] = 119 + block[0] % 4,
            Format::NVFP4 => block[..4].iter_mut().for_each(|scale| *scale %= 19),
            _ => {
                set_scales(format, block, 1.0);
                decode(format, block, &mut decoded);
                set_scales(format, block, size / decoded.iter().fold(1.0, |largest, value| value.abs().max(largest)));
            }
        }
    }
    bytes
}

pub fn set_scales(format: Format, block: &mut [u8], scale: f32) {
    let mut set = |offset: usize, value| block[offset..offset + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match format {
        Format::Q4_1 | Format::Q5_1 => [(0, scale), (2, -9.0 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::Q4_K | Format::Q5_K => [(0, scale), (2, 9.0 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::Q2_K => [(80, scale), (82, 1.5 * scale)].into_iter().for_each(|(at, x)| set(at, x)),
        Format::TQ1_0 => set(52, scale),
        Format::TQ2_0 => set(64, scale),
        Format::Q3_K => set(108, scale),
        Format::Q6_K => set(208, scale),
        Format::IQ1_M => {
            for k in 0..4 {
                let nibble = (f16::from_f32(scale).to_bits() >> (4 * k)) as u8 & 15;
                block[49 + 2 * k] = block[49 + 2 * k] & 15 | nibble << 4;
            }
        }
        _ => set(0, scale),
    }
}

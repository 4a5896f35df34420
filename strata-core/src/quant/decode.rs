//! What the bytes of each format mean.

use std::array::from_fn;

use half::{bf16, f16};

use super::arithmetic::GROUP;
use super::{Format, grids};

/// An NVFP4 scale that is read as an f16 is 256 times too small, and its codes are twice their levels.
pub(super) const NVFP4_UNIT: f32 = 128.0;

/// Decodes whole blocks, as they lie in a file, to exactly the values that ggml gives.
pub fn decode(format: Format, bytes: &[u8], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(format.block_values()) && bytes.len() == format.bytes(out.len()));
    match format {
        Format::F32 => convert(bytes, out, f32::from_le_bytes),
        Format::F16 => convert(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Format::BF16 => convert(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Format::F8_E4M3 => convert(bytes, out, |[byte]| e4m3(byte)),
        _ => {
            for (group, out) in groups(format, bytes).zip(out.chunks_exact_mut(GROUP)) {
                for (i, value) in out.iter_mut().enumerate() {
                    let scale = group.scale * group.multipliers[i / 16];
                    *value = scale * f32::from(group.codes[i]) - group.mins[i / 16];
                }
            }
        }
    }
}

fn convert<const BYTES: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; BYTES]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}

pub(super) fn e4m3(byte: u8) -> f32 {
    // In an f16's fields the same bits stand for 1/256 of the value, subnormals included.
    let bits = u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7f) << 7;
    if byte & 0x7f == 0x7f { f32::NAN } else { f16::from_bits(bits).to_f32() * 256.0 }
}

/// An NVFP4 scale as ggml reads it: its sign is ignored, and NaN is zero.
pub(super) fn unsigned_e4m3(byte: u8) -> u8 {
    if byte == 0x7f { 0 } else { byte & 0x7f }
}

/// 32 weights as the arithmetic sees them: `scale * multiplier * code - min`, the pairs being for the two halves.
pub(super) struct Group {
    pub codes: [i8; GROUP],
    pub scale: f32,
    pub multipliers: [f32; 2],
    pub mins: [f32; 2],
}

impl Group {
    /// Group `a` of a block, from the code of the block's value `i`.
    fn new(a: usize, scale: f32, code: impl Fn(usize) -> i32) -> Self {
        Self { codes: from_fn(|i| code(GROUP * a + i) as i8), scale, multipliers: [1.0; 2], mins: [0.0; 2] }
    }

    fn less(self, min: f32) -> Self {
        Self { mins: [min; 2], ..self }
    }

    /// Adds the sub-scales of group `a`, from that of the block's sixteen values number `b`.
    fn times(self, a: usize, multiplier: impl Fn(usize) -> i32) -> Self {
        Self { multipliers: from_fn(|half| multiplier(2 * a + half) as f32), ..self }
    }
}

/// The groups of some whole blocks of a quantised format.
pub(super) fn groups(format: Format, bytes: &[u8]) -> impl Iterator<Item = Group> {
    let per_block = format.block_values() / GROUP;
    bytes
        .chunks_exact(format.block_bytes())
        .flat_map(move |block| (0..per_block).map(move |a| Block(block).group(format, a)))
}

#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    fn byte(self, offset: usize) -> i32 {
        self.0[offset].into()
    }

    fn half(self, offset: usize) -> f32 {
        f16::from_le_bytes([self.0[offset], self.0[offset + 1]]).to_f32()
    }

    /// Field `n` of `width` bits in the little-endian bit string at `offset`.
    fn field(self, offset: usize, width: usize, n: usize) -> i32 {
        let (first, last) = (n * width, (n + 1) * width - 1);
        let bits = self.byte(offset + first / 8) | self.byte(offset + last / 8) << 8;
        bits >> (first % 8) & ((1 << width) - 1)
    }

    /// Field `n` where each `run` bytes hold their first `run` fields in the low bits, the next above them, and so on.
    fn plane(self, offset: usize, width: usize, run: usize, n: usize) -> i32 {
        let planes = 8 / width;
        self.field(offset + run * (n / (run * planes)) + n % run, width, n / run % planes)
    }

    /// Digit `n` where each of `run` bytes is a fraction in base three, and their first digits come before their second.
    fn trit(self, offset: usize, run: usize, n: usize) -> i32 {
        (self.byte(offset + n % run) * 3_i32.pow((n / run) as u32) % 256 * 3) >> 8
    }

    /// The six-bit scale and min of a Q4_K or Q5_K group.
    fn scale_and_min(self, a: usize) -> (f32, f32) {
        let (scale, min) = if a < 4 {
            (self.byte(4 + a) & 63, self.byte(8 + a) & 63)
        } else {
            let low = self.byte(8 + a);
            ((low & 15) + 16 * (self.byte(a) >> 6), (low >> 4) + 16 * (self.byte(4 + a) >> 6))
        };
        (self.half(0) * scale as f32, self.half(2) * min as f32)
    }

    fn group(self, format: Format, a: usize) -> Group {
        let nibble = |offset, i| self.plane(offset, 4, 16, i);
        let level = |levels: [i8; 16], offset, i| i32::from(levels[nibble(offset, i) as usize]);
        match format {
            Format::Q1_0 => Group::new(a, self.half(0), |i| 2 * self.field(2, 1, i) - 1),
            Format::TQ1_0 => Group::new(a, self.half(52), |i| match i {
                ..160 => self.trit(0, 32, i) - 1,
                160..240 => self.trit(32, 16, i - 160) - 1,
                _ => self.trit(48, 4, i - 240) - 1,
            }),
            Format::TQ2_0 => Group::new(a, self.half(64), |i| self.plane(0, 2, 32, i) - 1),
            Format::Q2_0 => Group::new(a, self.half(0), |i| self.field(2, 2, i) - 1),
            Format::Q4_0 => Group::new(a, self.half(0), |i| nibble(2, i) - 8),
            Format::Q4_1 => Group::new(a, self.half(0), |i| nibble(4, i)).less(-self.half(2)),
            Format::Q5_0 => Group::new(a, self.half(0), |i| nibble(6, i) + 16 * self.field(2, 1, i) - 16),
            Format::Q5_1 => {
                Group::new(a, self.half(0), |i| nibble(8, i) + 16 * self.field(4, 1, i)).less(-self.half(2))
            }
            Format::Q8_0 => Group::new(a, self.half(0), |i| self.byte(2 + i)),
            Format::IQ4_NL => Group::new(a, self.half(0), |i| level(grids::IQ4, 2, i)),
            Format::MXFP4 => {
                let exponent = u32::from(self.0[0]);
                let bits = if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 };
                Group::new(a, f32::from_bits(bits), |i| level(grids::FP4, 1, i))
            }
            Format::NVFP4 => Group {
                multipliers: from_fn(|half| {
                    f16::from_bits(u16::from(unsigned_e4m3(self.0[2 * a + half])) << 7).to_f32()
                }),
                ..Group::new(a, NVFP4_UNIT, |i| grids::FP4[self.plane(4, 4, 8, i) as usize].into())
            },
            Format::Q2_K => Group {
                mins: from_fn(|half| self.half(82) * (self.byte(2 * a + half) >> 4) as f32),
                ..Group::new(a, self.half(80), |i| self.plane(16, 2, 32, i)).times(a, |b| self.byte(b) & 15)
            },
            Format::Q3_K => {
                Group::new(a, self.half(108), |i| self.plane(32, 2, 32, i) + 4 * self.plane(0, 1, 32, i) - 4)
                    .times(a, |b| self.plane(96, 4, 8, b) + 16 * self.plane(104, 2, 4, b) - 32)
            }
            Format::Q4_K => {
                let (scale, min) = self.scale_and_min(a);
                Group::new(a, scale, |i| self.plane(16, 4, 32, i)).less(min)
            }
            Format::Q5_K => {
                let (scale, min) = self.scale_and_min(a);
                Group::new(a, scale, |i| self.plane(48, 4, 32, i) + 16 * self.plane(16, 1, 32, i)).less(min)
            }
            Format::Q6_K => {
                Group::new(a, self.half(208), |i| self.plane(0, 4, 64, i) + 16 * self.plane(128, 2, 32, i) - 32)
                    .times(a, |b| (self.0[192 + b] as i8).into())
            }
            Format::IQ4_XS => {
                let scale = self.field(4, 4, a) + 16 * self.field(2, 2, a) - 32;
                Group::new(a, self.half(0) * scale as f32, |i| level(grids::IQ4, 8, i))
            }
            _ => self.grid_group(format, a),
        }
    }

    fn grid_group(self, format: Format, a: usize) -> Group {
        let odd = |offset, width, n| 2 * self.field(offset, width, n) + 1;
        let scale = |sub_scale: i32, power: f32| self.half(0) * sub_scale as f32 * power;
        let of_eight = |grid: &[u8], entry: i32, i: usize| i32::from(grid[8 * entry as usize + i % 8] as i8);
        let of_four = |grid: &[u8], entry: i32, i: usize| i32::from(grid[4 * entry as usize + i % 4]);
        let sign = |bits: i32, i: usize| 1 - 2 * (bits >> (i % 8) & 1);
        let parity_sign = |bits: i32, i| sign(bits | (bits.count_ones() as i32 & 1) << 7, i);
        match format {
            Format::IQ2_XXS => Group::new(a, scale(odd(6 + 8 * a, 4, 7), 0.125), |i| {
                let g = i / 8 % 4;
                of_eight(grids::IQ2_XXS, self.byte(2 + 8 * a + g), i) * parity_sign(self.field(6 + 8 * a, 7, g), i)
            }),
            Format::IQ2_XS => Group::new(a, scale(1, 0.125), |i| {
                let bits = self.field(2, 16, i / 8);
                of_eight(grids::IQ2_XS, bits & 511, i) * parity_sign(bits >> 9, i)
            })
            .times(a, |b| odd(66, 4, b)),
            Format::IQ2_S => Group::new(a, scale(1, 0.125), |i| {
                let g = i / 8;
                of_eight(grids::IQ2_S, self.byte(2 + g) + 256 * self.field(66, 2, g), i) * sign(self.byte(34 + g), i)
            })
            .times(a, |b| odd(74, 4, b)),
            Format::IQ3_XXS => Group::new(a, scale(odd(66 + 4 * a, 4, 7), 0.25), |i| {
                of_four(grids::IQ3_XXS, self.byte(2 + i / 4), i) * parity_sign(self.field(66 + 4 * a, 7, i / 8 % 4), i)
            }),
            Format::IQ3_S => Group::new(a, scale(odd(106, 4, a), 1.0), |i| {
                let entry = self.byte(2 + i / 4) + 256 * self.field(66, 1, i / 4);
                of_four(grids::IQ3_S, entry, i) * sign(self.byte(74 + i / 8), i)
            }),
            Format::IQ1_S => Group::new(a, scale(odd(34 + 2 * a, 3, 4), 0.125), |i| {
                let entry = self.byte(2 + i / 8) + 256 * self.field(34 + 2 * a, 3, i / 8 % 4);
                8 * of_eight(grids::IQ1_S, entry, i) + 1 - 2 * self.field(34 + 2 * a, 1, 15)
            }),
            Format::IQ1_M => {
                let bits = (0..4).map(|k| (self.field(48, 4, 4 * k + 3) as u16) << (4 * k)).sum();
                Group::new(a, f16::from_bits(bits).to_f32() * 0.125, |i| {
                    let high = self.field(32, 4, i / 8);
                    8 * of_eight(grids::IQ1_S, self.byte(i / 8) + 256 * (high & 7), i) + 1 - 2 * (high >> 3)
                })
                .times(a, |b| odd(48 + 2 * (b / 4), 3, b % 4))
            }
            _ => unreachable!("{format:?} has no groups"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_decodes_to_the_bits_that_ggml_gives() {
        for &format in Format::ALL.iter().filter(|&&format| format != Format::F32) {
            let path = format!("{}/../fixtures/quants/{}", env!("CARGO_MANIFEST_DIR"), format.name());
            let expected = std::fs::read(format!("{path}.f32")).unwrap();
            let mut values = vec![0.0; expected.len() / 4];
            decode(format, &std::fs::read(format!("{path}.bin")).unwrap(), &mut values);
            assert!(bytemuck::cast_slice::<f32, u8>(&values) == expected, "{format:?}");
        }
    }
}

//! What the bytes of each format mean. Every token's embeddings are decoded here, so codes are taken in runs.

use std::array::from_fn;

use bytemuck::cast;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::arithmetic::GROUP;
use super::{Format, grids};

/// An NVFP4 scale that is read as an f16 is 256 times too small, and its codes are twice their levels.
pub(super) const NVFP4_UNIT: f32 = 128.0;
/// Halves are converted this many at a time.
const HALVES: usize = 256;

/// Decodes whole blocks, as they lie in a file, to exactly the values that ggml gives.
pub fn decode(format: Format, bytes: &[u8], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(format.block_values()) && bytes.len() == format.bytes(out.len()));
    match format {
        Format::F32 => convert(bytes, out, f32::from_le_bytes),
        Format::F16 => bytes.chunks(2 * HALVES).zip(out.chunks_mut(HALVES)).for_each(|(bytes, out)| widen(bytes, out)),
        Format::BF16 => convert(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Format::F8_E4M3 => convert(bytes, out, |[byte]| e4m3(byte)),
        _ => {
            let blocks = bytes.chunks_exact(format.block_bytes()).map(Block);
            for (block, out) in blocks.zip(out.chunks_exact_mut(format.block_values())) {
                (0..).zip(out.as_chunks_mut().0).for_each(|(a, out)| block.group(format, a).write(out));
            }
        }
    }
}

fn convert<const BYTES: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; BYTES]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = value(bytes);
    }
}

fn widen(bytes: &[u8], out: &mut [f32]) {
    let aligned = &mut [f16::ZERO; HALVES][..out.len()];
    aligned.iter_mut().zip(bytes.as_chunks().0).for_each(|(half, &bytes)| *half = f16::from_le_bytes(bytes));
    aligned.convert_to_f32_slice(out);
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
    /// Group `a` of a block, from the block's run of `N` codes number `n`.
    fn new<const N: usize>(a: usize, scale: f32, run: impl Fn(usize) -> [i8; N]) -> Self {
        let mut codes = [0; GROUP];
        for (n, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            *codes = run(GROUP / N * a + n);
        }
        Self { codes, scale, multipliers: [1.0; 2], mins: [0.0; 2] }
    }

    fn less(self, min: f32) -> Self {
        Self { mins: [min; 2], ..self }
    }

    /// Adds the sub-scales of group `a`, from that of the block's sixteen values number `b`.
    fn times(self, a: usize, multiplier: impl Fn(usize) -> i32) -> Self {
        Self { multipliers: from_fn(|half| multiplier(2 * a + half) as f32), ..self }
    }

    // Inlined, it is not vectorised.
    #[inline(never)]
    fn write(&self, out: &mut [f32; GROUP]) {
        for (half, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let (scale, min) = (self.scale * self.multipliers[half], self.mins[half]);
            for (value, &code) in out.iter_mut().zip(&self.codes[16 * half..]) {
                *value = scale * f32::from(code) - min;
            }
        }
    }
}

/// The groups of some whole blocks of a quantised format.
pub(super) fn groups(format: Format, bytes: &[u8]) -> impl Iterator<Item = Group> {
    let per_block = format.block_values() / GROUP;
    bytes
        .chunks_exact(format.block_bytes())
        .flat_map(move |block| (0..per_block).map(move |a| Block(block).group(format, a)))
}

fn in_each_byte(byte: u8) -> u128 {
    u128::from_le_bytes([byte; 16])
}

/// The codes that are these bytes less `zero`. All are below 128, so a set top bit stops each borrow.
fn codes(bytes: u128, zero: u8) -> [i8; 16] {
    cast(((bytes | in_each_byte(0x80)) - in_each_byte(zero)) ^ in_each_byte(0x80))
}

/// The codes that these bytes pick.
fn levels(levels: &[i8; 16], bytes: u128) -> [i8; 16] {
    bytes.to_le_bytes().map(|byte| levels[usize::from(byte & 15)])
}

/// An entry of a grid.
fn entry<const N: usize>(grid: &[u8], number: i32) -> [i8; N] {
    grid.as_chunks().0[number as usize].map(|byte| byte as i8)
}

/// Negates the codes whose bits are set.
fn signed<const N: usize>(codes: [i8; N], bits: i32) -> [i8; N] {
    from_fn(|i| if bits >> i & 1 == 1 { -codes[i] } else { codes[i] })
}

#[derive(Clone, Copy)]
struct Block<'a>(&'a [u8]);

impl Block<'_> {
    fn byte(self, offset: usize) -> i32 {
        self.0[offset].into()
    }

    fn half(self, offset: usize) -> f32 {
        f16::from_le_bytes([self.0[offset], self.0[offset + 1]]).to_f32_const()
    }

    /// Field `n` of `width` bits in the little-endian bit string at `offset`.
    fn field(self, offset: usize, width: usize, n: usize) -> i32 {
        let (first, last) = (n * width, (n + 1) * width - 1);
        let bits = self.byte(offset + first / 8) | self.byte(offset + last / 8) << 8;
        bits >> (first % 8) & ((1 << width) - 1)
    }

    /// The same for the sixteen fields number `b`, one in each byte.
    #[inline(always)]
    fn fields(self, offset: usize, width: usize, b: usize) -> u128 {
        let bits =
            self.0[offset + 2 * width * b..][..2 * width].iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        u128::from_le_bytes(from_fn(|i| (bits >> (i * width)) as u8 & ((1 << width) - 1)))
    }

    /// Field `n` where each `run` bytes hold their first `run` fields in the low bits, the next above them, and so on.
    fn plane(self, offset: usize, width: usize, run: usize, n: usize) -> i32 {
        let planes = 8 / width;
        self.field(offset + run * (n / (run * planes)) + n % run, width, n / run % planes)
    }

    /// The same for the sixteen fields number `b`, one in each byte.
    #[inline(always)]
    fn planes(self, offset: usize, width: usize, run: usize, b: usize) -> u128 {
        let (planes, n) = (8 / width, 16 * b);
        let bytes = self.0[offset + run * (n / (run * planes)) + n % run..].first_chunk().expect("a run has sixteen");
        u128::from_le_bytes(*bytes) >> (n / run % planes * width) & in_each_byte(u8::MAX >> (8 - width))
    }

    /// Digit `n` where each of `run` bytes is a fraction in base three, and their first digits come before their second.
    fn trit(self, offset: usize, run: usize, n: usize) -> i8 {
        ((self.byte(offset + n % run) * 3_i32.pow((n / run) as u32) % 256 * 3) >> 8) as i8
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
        let nibbles = |offset, b| self.planes(offset, 4, 16, b);
        match format {
            Format::Q1_0 => Group::new(a, self.half(0), |b| codes(self.fields(2, 1, b) << 1, 1)),
            Format::TQ1_0 => Group::new(a, self.half(52), |i| match i {
                ..160 => [self.trit(0, 32, i) - 1],
                160..240 => [self.trit(32, 16, i - 160) - 1],
                _ => [self.trit(48, 4, i - 240) - 1],
            }),
            Format::TQ2_0 => Group::new(a, self.half(64), |b| codes(self.planes(0, 2, 32, b), 1)),
            Format::Q2_0 => Group::new(a, self.half(0), |b| codes(self.fields(2, 2, b), 1)),
            Format::Q4_0 => Group::new(a, self.half(0), |b| codes(nibbles(2, b), 8)),
            Format::Q4_1 => Group::new(a, self.half(0), |b| codes(nibbles(4, b), 0)).less(-self.half(2)),
            Format::Q5_0 => Group::new(a, self.half(0), |b| codes(nibbles(6, b) | self.fields(2, 1, b) << 4, 16)),
            Format::Q5_1 => {
                Group::new(a, self.half(0), |b| codes(nibbles(8, b) | self.fields(4, 1, b) << 4, 0)).less(-self.half(2))
            }
            Format::Q8_0 => Group::new(a, self.half(0), |b| cast::<_, [i8; 16]>(self.planes(2, 8, 16, b))),
            Format::IQ4_NL => Group::new(a, self.half(0), |b| levels(&grids::IQ4, nibbles(2, b))),
            Format::MXFP4 => {
                let exponent = u32::from(self.0[0]);
                let bits = if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 };
                Group::new(a, f32::from_bits(bits), |b| levels(&grids::FP4, nibbles(1, b)))
            }
            Format::NVFP4 => Group {
                multipliers: from_fn(|half| {
                    f16::from_bits(u16::from(unsigned_e4m3(self.0[2 * a + half])) << 7).to_f32()
                }),
                ..Group::new(a, NVFP4_UNIT, |i| [grids::FP4[self.plane(4, 4, 8, i) as usize]])
            },
            Format::Q2_K => Group {
                mins: from_fn(|half| self.half(82) * (self.byte(2 * a + half) >> 4) as f32),
                ..Group::new(a, self.half(80), |b| codes(self.planes(16, 2, 32, b), 0)).times(a, |b| self.byte(b) & 15)
            },
            Format::Q3_K => {
                Group::new(a, self.half(108), |b| codes(self.planes(32, 2, 32, b) | self.planes(0, 1, 32, b) << 2, 4))
                    .times(a, |b| self.plane(96, 4, 8, b) + 16 * self.plane(104, 2, 4, b) - 32)
            }
            Format::Q4_K => {
                let (scale, min) = self.scale_and_min(a);
                Group::new(a, scale, |b| codes(self.planes(16, 4, 32, b), 0)).less(min)
            }
            Format::Q5_K => {
                let (scale, min) = self.scale_and_min(a);
                Group::new(a, scale, |b| codes(self.planes(48, 4, 32, b) | self.planes(16, 1, 32, b) << 4, 0)).less(min)
            }
            Format::Q6_K => {
                Group::new(a, self.half(208), |b| codes(self.planes(0, 4, 64, b) | self.planes(128, 2, 32, b) << 4, 32))
                    .times(a, |b| (self.0[192 + b] as i8).into())
            }
            Format::IQ4_XS => {
                let scale = self.field(4, 4, a) + 16 * self.field(2, 2, a) - 32;
                Group::new(a, self.half(0) * scale as f32, |b| levels(&grids::IQ4, nibbles(8, b)))
            }
            _ => self.grid_group(format, a),
        }
    }

    fn grid_group(self, format: Format, a: usize) -> Group {
        let odd = |offset, width, n| 2 * self.field(offset, width, n) + 1;
        let scale = |sub_scale: i32, power: f32| self.half(0) * sub_scale as f32 * power;
        let with_parity = |bits: i32| bits | (bits.count_ones() as i32 & 1) << 7;
        let shifted = |number, sign: i32| entry::<8>(grids::IQ1_S, number).map(|code| 8 * code + 1 - 2 * sign as i8);
        match format {
            Format::IQ2_XXS => Group::new::<8>(a, scale(odd(6 + 8 * a, 4, 7), 0.125), |n| {
                signed(
                    entry(grids::IQ2_XXS, self.byte(2 + 8 * a + n % 4)),
                    with_parity(self.field(6 + 8 * a, 7, n % 4)),
                )
            }),
            Format::IQ2_XS => Group::new::<8>(a, scale(1, 0.125), |n| {
                let bits = self.field(2, 16, n);
                signed(entry(grids::IQ2_XS, bits & 511), with_parity(bits >> 9))
            })
            .times(a, |b| odd(66, 4, b)),
            Format::IQ2_S => Group::new::<8>(a, scale(1, 0.125), |n| {
                signed(entry(grids::IQ2_S, self.byte(2 + n) + 256 * self.field(66, 2, n)), self.byte(34 + n))
            })
            .times(a, |b| odd(74, 4, b)),
            Format::IQ3_XXS => Group::new::<4>(a, scale(odd(66 + 4 * a, 4, 7), 0.25), |n| {
                let signs = with_parity(self.field(66 + 4 * a, 7, n / 2 % 4));
                signed(entry(grids::IQ3_XXS, self.byte(2 + n)), signs >> (n % 2 * 4))
            }),
            Format::IQ3_S => Group::new::<4>(a, scale(odd(106, 4, a), 1.0), |n| {
                signed(entry(grids::IQ3_S, self.byte(2 + n) + 256 * self.field(66, 1, n)), self.field(74, 4, n))
            }),
            Format::IQ1_S => Group::new(a, scale(odd(34 + 2 * a, 3, 4), 0.125), |n| {
                shifted(self.byte(2 + n) + 256 * self.field(34 + 2 * a, 3, n % 4), self.field(34 + 2 * a, 1, 15))
            }),
            Format::IQ1_M => {
                let bits = (0..4).map(|k| (self.field(48, 4, 4 * k + 3) as u16) << (4 * k)).sum();
                Group::new(a, f16::from_bits(bits).to_f32() * 0.125, |n| {
                    let high = self.field(32, 4, n);
                    shifted(self.byte(n) + 256 * (high & 7), high >> 3)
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

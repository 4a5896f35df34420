//! The layout of a matrix in RAM and VRAM: tiles of 16 rows, interleaved so that a lane or a thread is one row.

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::Format;
use super::arithmetic::GROUP;
use super::decode::{NVFP4_UNIT, e4m3, groups, unsigned_e4m3};

/// Rows in a tile.
pub const TILE: usize = 16;

/// The format of a packed matrix whose file has `format`.
pub const fn packed_format(format: Format) -> Format {
    match format {
        Format::F8_E4M3 => Format::F16,
        Format::TQ1_0 | Format::TQ2_0 => Format::Q2_0,
        _ => format,
    }
}

/// What a packed block takes for each row. In NVFP4 the rows' odd bytes together hold the tensor's scale.
pub const fn packed_block_bytes(format: Format) -> usize {
    format.block_bytes() + matches!(format, Format::NVFP4) as usize
}

/// The size of a packed matrix whose file has `format`.
pub const fn packed_bytes(format: Format, rows: usize, columns: usize) -> usize {
    rows.next_multiple_of(TILE) * padded_row_bytes(packed_format(format), columns)
}

/// Rows of 16-bit floats are filled up to a whole word.
const fn padded_row_bytes(format: Format, columns: usize) -> usize {
    let bytes = columns / format.block_values() * packed_block_bytes(format);
    if format.is_quantised() { bytes } else { bytes.next_multiple_of(4) }
}

/// Where a block's parts lie in the file. For floats a block is one word.
struct Parts {
    bytes: usize,
    /// What does not fill a word.
    odd: Range<usize>,
    words: Range<usize>,
}

impl Parts {
    fn of(format: Format) -> Self {
        let bytes = format.block_bytes().max(4);
        let odd = bytes % 4;
        match format {
            Format::Q3_K | Format::Q6_K => Self { bytes, odd: bytes - odd..bytes, words: 0..bytes - odd },
            _ => Self { bytes, odd: 0..odd, words: odd..bytes },
        }
    }
}

/// Exchanges the bits in `mask` with those `distance` above them.
fn swap_bits(word: u32, mask: u32, distance: u32) -> u32 {
    let difference = (word ^ word >> distance) & mask;
    word ^ difference ^ difference << distance
}

/// Transposes a Q2_0 word's 4 x 4 codes, so that a shift and a mask give four consecutive ones. Its own inverse.
fn transpose_codes(word: [u8; 4]) -> [u8; 4] {
    swap_bits(swap_bits(u32::from_le_bytes(word), 0x00cc_00cc, 6), 0x0000_f0f0, 12).to_le_bytes()
}

/// The same for a Q1_0 word's 8 x 4 bits.
fn transpose_bits(word: [u8; 4]) -> [u8; 4] {
    let swaps = [(0x2222_2222, 1), (0x0a0a_0a0a, 3), (0x00cc_00cc, 6), (0x0000_f0f0, 12)];
    let swap = |word, (mask, distance)| swap_bits(word, mask, distance);
    swaps.into_iter().fold(u32::from_le_bytes(word), swap).to_le_bytes()
}

/// Packs whole rows of a file into `out`, which is [`packed_bytes`] long. Tiles can be packed separately.
pub fn pack(format: Format, bytes: &[u8], columns: usize, out: &mut [u8]) {
    let row_bytes = format.bytes(columns);
    assert!(
        bytes.len().is_multiple_of(row_bytes) && out.len() == packed_bytes(format, bytes.len() / row_bytes, columns)
    );
    let tile_bytes = packed_bytes(format, TILE, columns);
    let packed = packed_format(format);
    let padded_bytes = if packed.is_quantised() { packed.bytes(columns) } else { tile_bytes / TILE };
    for (rows, out) in bytes.chunks(TILE * row_bytes).zip(out.chunks_exact_mut(tile_bytes)) {
        if rows.len() == TILE * row_bytes && row_bytes == padded_bytes && format == packed {
            pack_tile(format, rows, out);
            continue;
        }
        let mut padded = vec![0; TILE * padded_bytes];
        for (row, padded) in rows.chunks_exact(row_bytes).zip(padded.chunks_exact_mut(padded_bytes)) {
            widen(format, row, padded);
        }
        pack_tile(packed, &padded, out);
    }
}

/// Writes a row as a file would hold it in its [`packed_format`]. No value changes.
fn widen(format: Format, row: &[u8], out: &mut [u8]) {
    match format {
        Format::F8_E4M3 => {
            for (wide, &byte) in out.as_chunks_mut().0.iter_mut().zip(row) {
                *wide = f16::from_f32(e4m3(byte)).to_le_bytes();
            }
        }
        Format::TQ1_0 | Format::TQ2_0 => {
            for (number, group) in groups(format, row).enumerate() {
                let block = &mut out[number / 2 * Format::Q2_0.block_bytes()..];
                block[..2].copy_from_slice(&f16::from_f32(group.scale).to_le_bytes());
                for (byte, four) in block[2 + number % 2 * GROUP / 4..].iter_mut().zip(group.codes.chunks_exact(4)) {
                    *byte = four.iter().rfold(0, |bits, code| bits << 2 | (code + 1) as u8);
                }
            }
        }
        _ => out[..row.len()].copy_from_slice(row),
    }
}

fn pack_tile(format: Format, rows: &[u8], out: &mut [u8]) {
    let parts = Parts::of(format);
    let row_bytes = rows.len() / TILE;
    let rows: [&[u8]; TILE] = from_fn(|row| &rows[row * row_bytes..][..row_bytes]);
    let block_bytes = packed_block_bytes(format).max(parts.bytes);
    for (block, out) in out.chunks_exact_mut(TILE * block_bytes).enumerate() {
        let start = block * parts.bytes;
        let (odd, words) = out.split_at_mut(TILE * (block_bytes % 4));
        match parts.odd.len() {
            0 => {}
            1 => interleave::<1>(&rows, start + parts.odd.start, odd),
            _ => interleave::<2>(&rows, start + parts.odd.start, odd),
        }
        interleave::<4>(&rows, start + parts.words.start, words);
        let words = words.as_chunks_mut().0;
        match format {
            Format::Q1_0 => words.iter_mut().for_each(|word| *word = transpose_bits(*word)),
            Format::Q2_0 => words.iter_mut().for_each(|word| *word = transpose_codes(*word)),
            Format::NVFP4 => {
                set_tensor_scale(odd, 1.0);
                // So a shift and a mask give a group's two scales as f16 values.
                for word in &mut words[..TILE] {
                    *word = [0, 2, 1, 3].map(|sixteen| unsigned_e4m3(word[sixteen]));
                }
            }
            _ => {}
        }
    }
}

fn set_tensor_scale(nvfp4_block: &mut [u8], scale: f32) {
    nvfp4_block[..TILE].as_chunks_mut().0.fill((NVFP4_UNIT * scale).to_le_bytes());
}

/// Whether [`rescale`] takes the format. These have too little range to do without a scale for the whole tensor.
pub const fn can_rescale(format: Format) -> bool {
    matches!(format, Format::NVFP4 | Format::F8_E4M3)
}

/// Multiplies tiles that [`pack`] has just written by their tensor's scale.
pub fn rescale(format: Format, packed: &mut [u8], scale: f32) {
    assert!(can_rescale(format));
    if format == Format::NVFP4 {
        packed.chunks_exact_mut(TILE * packed_block_bytes(format)).for_each(|block| set_tensor_scale(block, scale));
        return;
    }
    for value in packed.as_chunks_mut().0 {
        *value = f16::from_f32(f16::from_le_bytes(*value).to_f32() * scale).to_le_bytes();
    }
}

/// Fills `out` with the rows' fields of `BYTES` bytes from `start` on, the same field of all rows together.
fn interleave<const BYTES: usize>(rows: &[&[u8]; TILE], start: usize, out: &mut [u8]) {
    let lines = out.as_chunks_mut::<BYTES>().0.as_chunks_mut::<TILE>().0;
    for (index, line) in lines.iter_mut().enumerate() {
        let offset = start + index * BYTES;
        for (field, row) in line.iter_mut().zip(rows) {
            field.copy_from_slice(&row[offset..offset + BYTES]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::random_blocks;

    fn packed(format: Format, bytes: &[u8], columns: usize) -> Vec<u8> {
        let mut out = vec![0xff; packed_bytes(format, bytes.len() / format.bytes(columns), columns)];
        pack(format, bytes, columns, &mut out);
        out
    }

    #[test]
    fn the_last_tile_is_filled_up_with_rows_of_zero_bytes() {
        for &format in Format::ALL {
            let columns = 3 * format.block_values();
            let mut bytes = random_blocks(format, (TILE + 3) * columns, 1);
            let found = packed(format, &bytes, columns);
            bytes.resize(2 * TILE * format.bytes(columns), 0);
            assert!(found == packed(format, &bytes, columns), "{format:?}");
        }
    }

    #[test]
    fn a_block_is_its_odd_fields_and_then_its_words() {
        let bytes = random_blocks(Format::Q6_K, TILE * 512, 2);
        let packed = packed(Format::Q6_K, &bytes, 512);
        let (in_file, in_tile) = (&bytes[5 * 420 + 210..], &packed[TILE * 210..]);
        assert_eq!(in_tile[2 * 5..][..2], in_file[208..210]);
        assert_eq!(in_tile[32 + 64 * 7 + 4 * 5..][..4], in_file[4 * 7..][..4]);
    }

    #[test]
    fn a_shift_and_a_mask_give_consecutive_codes() {
        for value in 0..32 {
            let word = u32::from_le_bytes(transpose_bits((1u32 << value).to_le_bytes()));
            assert_eq!(word, 1 << (value / 4 + 8 * (value % 4)));
        }
        for value in 0..16 {
            let word = u32::from_le_bytes(transpose_codes((3u32 << (2 * value)).to_le_bytes()));
            assert_eq!(word, 3 << (2 * (value / 4) + 8 * (value % 4)));
        }
    }
}

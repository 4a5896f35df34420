//! The layout of a matrix in RAM and VRAM: tiles of 16 rows, interleaved so that a lane or a thread is one row.

use std::array::from_fn;
use std::ops::Range;

use half::f16;

use super::Format;
use super::decode::e4m3;

/// Rows in a tile.
pub const TILE: usize = 16;

/// The format of a packed matrix whose file has `format`.
pub const fn packed_format(format: Format) -> Format {
    match format {
        Format::F8_E4M3 => Format::F16,
        _ => format,
    }
}

/// The size of a packed matrix whose file has `format`.
pub const fn packed_bytes(format: Format, rows: usize, columns: usize) -> usize {
    rows.next_multiple_of(TILE) * padded_row_bytes(packed_format(format), columns)
}

/// Rows of 16-bit floats are filled up to a whole word.
const fn padded_row_bytes(format: Format, columns: usize) -> usize {
    if format.is_quantised() { format.bytes(columns) } else { format.bytes(columns).next_multiple_of(4) }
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

/// Transposes a Q2_0 word's 4 x 4 codes, so that a shift and a mask give four consecutive ones. Its own inverse.
fn transpose_codes(word: [u8; 4]) -> [u8; 4] {
    let swap = |word: u32, mask: u32, distance: u32| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    swap(swap(u32::from_le_bytes(word), 0x00cc_00cc, 6), 0x0000_f0f0, 12).to_le_bytes()
}

/// Packs whole rows of a file into `out`, which is [`packed_bytes`] long. Tiles can be packed separately.
pub fn pack(format: Format, bytes: &[u8], columns: usize, out: &mut [u8]) {
    let row_bytes = format.bytes(columns);
    assert!(
        bytes.len().is_multiple_of(row_bytes) && out.len() == packed_bytes(format, bytes.len() / row_bytes, columns)
    );
    let tile_bytes = packed_bytes(format, TILE, columns);
    for (rows, out) in bytes.chunks(TILE * row_bytes).zip(out.chunks_exact_mut(tile_bytes)) {
        if rows.len() == tile_bytes && format != Format::F8_E4M3 {
            pack_tile(format, rows, out);
            continue;
        }
        let mut padded = vec![0; tile_bytes];
        for (row, padded) in rows.chunks_exact(row_bytes).zip(padded.chunks_exact_mut(tile_bytes / TILE)) {
            if format == Format::F8_E4M3 {
                for (wide, &byte) in padded.as_chunks_mut().0.iter_mut().zip(row) {
                    *wide = f16::from_f32(e4m3(byte)).to_le_bytes();
                }
            } else {
                padded[..row_bytes].copy_from_slice(row);
            }
        }
        pack_tile(packed_format(format), &padded, out);
    }
}

fn pack_tile(format: Format, rows: &[u8], out: &mut [u8]) {
    let parts = Parts::of(format);
    let row_bytes = rows.len() / TILE;
    let rows: [&[u8]; TILE] = from_fn(|row| &rows[row * row_bytes..][..row_bytes]);
    for (block, out) in out.chunks_exact_mut(TILE * parts.bytes).enumerate() {
        let start = block * parts.bytes;
        let (odd, words) = out.split_at_mut(TILE * parts.odd.len());
        match parts.odd.len() {
            1 => interleave::<1>(&rows, start + parts.odd.start, odd),
            _ => interleave::<2>(&rows, start + parts.odd.start, odd),
        }
        interleave::<4>(&rows, start + parts.words.start, words);
        if format == Format::Q2_0 {
            words.as_chunks_mut().0.iter_mut().for_each(|word| *word = transpose_codes(*word));
        }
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
    fn a_shift_and_a_mask_give_consecutive_q2_0_codes() {
        for value in 0..16 {
            let word = u32::from_le_bytes(transpose_codes((3u32 << (2 * value)).to_le_bytes()));
            assert_eq!(word, 3 << (2 * (value / 4) + 8 * (value % 4)));
        }
    }
}

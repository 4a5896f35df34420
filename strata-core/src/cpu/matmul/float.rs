//! Matrices of floats.

use super::{Packed, Reach};
use crate::cpu::activations::Input;
use crate::cpu::lanes::{Lanes, unrolled};
use crate::pool::{CACHE_LINE, prefetch};
use crate::quant::arithmetic::span;
use crate::quant::{Format, TILE};

#[inline(always)]
pub fn float_tiles<L: Lanes>(
    lanes: L,
    format: Format,
    out: &mut [f32],
    stride: usize,
    matrix: Packed,
    inputs: &[Input],
) {
    assert!(inputs.iter().all(|input| input.values.len() == matrix.columns));
    let matrix = Packed { format, ..matrix };
    for row in (0..matrix.rows.next_multiple_of(TILE)).step_by(2 * L::WIDTH) {
        let rows = vector_rows::<L>(matrix, row);
        let mut done = 0;
        while done < inputs.len() {
            let (out, inputs) = (&mut out[done * stride..], &inputs[done..]);
            // Eight sums at once hide the latency of a multiply-add.
            done += match inputs.len() {
                8.. if const { L::WIDTH == TILE } => float_rows::<L, 8>(lanes, out, stride, matrix, rows, inputs),
                4.. if const { L::WIDTH > 1 } => float_rows::<L, 4>(lanes, out, stride, matrix, rows, inputs),
                2.. if const { L::WIDTH > 1 } => float_rows::<L, 2>(lanes, out, stride, matrix, rows, inputs),
                _ => float_rows::<L, 1>(lanes, out, stride, matrix, rows, inputs),
            };
        }
    }
}

/// Multiplies two vectors of rows by the first `N` inputs, which all have the rows' length, and returns `N`.
#[inline(always)]
fn float_rows<L: Lanes, const N: usize>(
    lanes: L,
    out: &mut [f32],
    stride: usize,
    matrix: Packed,
    rows: [usize; 2],
    inputs: &[Input],
) -> usize {
    let Packed { format, columns, .. } = matrix;
    let inputs = &inputs[..N];
    let zero = lanes.float(0.0);
    let per_word = 4 / format.block_bytes();
    let tiles = (2 * L::WIDTH).div_ceil(TILE);
    let words = columns.div_ceil(per_word);
    let per_span = span(format) / per_word;
    let reach = Reach::new(words * CACHE_LINE, tiles);
    let vectors = rows.map(|row| (matrix.tile(row / TILE, words * CACHE_LINE), 4 * (row % TILE)));
    let mut totals = [[zero; 2]; N];
    for first in (0..words).step_by(per_span) {
        let mut partials = [[zero; 2]; N];
        for word in first..words.min(first + per_span) {
            let weights = unrolled!(vector in [0, 1] => {
                let (tile, offset) = (vectors[vector].0, word * CACHE_LINE + vectors[vector].1);
                if vector < tiles {
                    prefetch(tile.as_ptr().wrapping_add(reach.ahead(offset)));
                }
                // SAFETY: a tile has a line for each word, and the vector lies within the line.
                let word = lanes.load_words(unsafe { tile.get_unchecked(offset..offset + 4 * L::WIDTH) });
                match format {
                    Format::F16 => word.split_f16(),
                    Format::BF16 => [(word << 16).as_floats(), (word & 0xffff_0000).as_floats()],
                    _ => [word.as_floats(); 2],
                }
            });
            for value in (0..per_word).take_while(|&value| value == 0 || word * per_word + value < columns) {
                for (partials, input) in partials.iter_mut().zip(inputs) {
                    // SAFETY: every input has `columns` values.
                    let x = lanes.float(unsafe { *input.values.get_unchecked(word * per_word + value) });
                    *partials = unrolled!(vector in [0, 1] => weights[vector][value].mul_add(x, partials[vector]));
                }
            }
        }
        for (totals, partials) in totals.iter_mut().zip(partials) {
            *totals = [totals[0] + partials[0], totals[1] + partials[1]];
        }
    }
    for (input, totals) in totals.iter().enumerate() {
        totals[0].store(&mut out[input * stride + rows[0]..]);
        totals[1].store(&mut out[input * stride + rows[1]..]);
    }
    N
}

/// The first rows of two vectors from `row` on. Past the matrix's end, its last vector is simply computed again.
#[inline(always)]
fn vector_rows<L: Lanes>(matrix: Packed, row: usize) -> [usize; 2] {
    [row, (row + L::WIDTH).min(matrix.rows.next_multiple_of(TILE) - L::WIDTH)]
}

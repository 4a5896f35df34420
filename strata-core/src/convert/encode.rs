//! Packs weights into the block formats that the converter writes.

use std::array;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::fit::{Group, Levels, Line, inverse, nearest, peak};
use crate::quant::Format;

/// Fills `out` with `values` in `format`.
pub fn encode(format: Format, values: &[f32], out: &mut [u8]) {
    match format {
        Format::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        Format::F16 => {
            let mut halves = vec![f16::ZERO; values.len()];
            halves.convert_from_f32_slice(values);
            out.copy_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
        }
        Format::Q8_0 => each_block(values, out, q8_0),
        Format::Q5_0 => each_block(values, out, q5_0),
        Format::Q4_K => each_block(values, out, q4_k),
        Format::Q6_K => each_block(values, out, q6_k),
        other => unreachable!("the converter never chooses {}", other.name()),
    }
}

fn each_block<const VALUES: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    block: impl Fn(&[f32; VALUES], &mut [u8; BYTES]),
) {
    out.fill(0);
    values.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(values, out)| block(values, out));
}

/// Stores `scale` as an f16 and returns the value that a reader will see.
fn put_scale(out: &mut [u8], scale: f32) -> f32 {
    let stored = f16::from_f32(scale);
    out.copy_from_slice(&stored.to_le_bytes());
    stored.to_f32()
}

/// Stores the low `bits` of field `index`, where each run of `run` bytes holds its fields one bit plane after another.
#[inline(always)]
fn put_planar(out: &mut [u8], bits: usize, run: usize, index: usize, field: u8) {
    let planes = 8 / bits;
    out[run * (index / (run * planes)) + index % run] |= (field & ((1 << bits) - 1)) << (bits * (index / run % planes));
}

/// The four integers nearest to `ideal`, each brought within `levels`.
fn around(ideal: f32, levels: Levels) -> [i8; 4] {
    [-1.5, -0.5, 0.5, 1.5].map(|step| nearest(ideal + step * 0.999, levels) as i8)
}

fn q8_0(values: &[f32; 32], out: &mut [u8; 34]) {
    let inverse = inverse(put_scale(&mut out[..2], peak(values).abs() / 127.0));
    for (byte, value) in out[2..].iter_mut().zip(values) {
        *byte = nearest(value * inverse, (-127.0, 127.0)) as i8 as u8;
    }
}

fn q5_0(values: &[f32; 32], out: &mut [u8; 22]) {
    let group = Group::new(*values, (-16.0, 15.0));
    let scale = put_scale(&mut out[..2], group.fit_scale());
    for (index, level) in group.levels(Line { scale, offset: 0.0 }).into_iter().enumerate() {
        let field = (level + 16) as u8;
        put_planar(&mut out[6..], 4, 16, index, field);
        put_planar(&mut out[2..6], 1, 1, index, field >> 4);
    }
}

fn q4_k(values: &[f32; 256], out: &mut [u8; 144]) {
    let groups: [Group<32>; 8] = array::from_fn(|group| Group::new(values.as_chunks().0[group], (0.0, 15.0)));
    let ideals = groups.each_ref().map(Group::fit_line);
    let scale_unit = put_scale(&mut out[..2], peak(&ideals.map(|line| line.scale)) / 63.0);
    let offset_unit = put_scale(&mut out[2..4], -peak(&ideals.map(|line| line.offset)) / 63.0);
    let line = |(scale, offset): (i8, i8)| Line {
        scale: scale_unit * f32::from(scale),
        offset: -offset_unit * f32::from(offset),
    };
    for (number, (group, ideal)) in groups.iter().zip(ideals).enumerate() {
        // Rounding the scale and the offset each to its nearest code is often not the best pair.
        let offsets = around(-ideal.offset * inverse(offset_unit), (0.0, 63.0));
        let scales = around(ideal.scale * inverse(scale_unit), (0.0, 63.0));
        let codes = group.best::<_, 16>(array::from_fn(|pair| (scales[pair / 4], offsets[pair % 4])), line);
        let (scale, offset) = (codes.0 as u8, codes.1 as u8);
        if number < 4 {
            out[4 + number] = scale;
            out[8 + number] = offset;
        } else {
            out[8 + number] = (scale & 15) | (offset << 4);
            out[number] |= (scale >> 4) << 6;
            out[4 + number] |= (offset >> 4) << 6;
        }
        for (index, level) in group.levels(line(codes)).into_iter().enumerate() {
            put_planar(&mut out[16..], 4, 32, 32 * number + index, level as u8);
        }
    }
}

fn q6_k(values: &[f32; 256], out: &mut [u8; 210]) {
    let groups: [Group<16>; 16] = array::from_fn(|group| Group::new(values.as_chunks().0[group], (-32.0, 31.0)));
    let ideals = groups.each_ref().map(Group::fit_scale);
    let unit = put_scale(&mut out[208..], peak(&ideals) / -128.0);
    let line = |code: i8| Line { scale: unit * f32::from(code), offset: 0.0 };
    for (number, (group, ideal)) in groups.iter().zip(ideals).enumerate() {
        let code = group.best(around(ideal * inverse(unit), (-128.0, 127.0)), line);
        out[192 + number] = code as u8;
        for (index, level) in group.levels(line(code)).into_iter().enumerate() {
            let field = (level + 32) as u8;
            put_planar(&mut out[..128], 4, 64, 16 * number + index, field);
            put_planar(&mut out[128..192], 2, 32, 16 * number + index, field >> 4);
        }
    }
}

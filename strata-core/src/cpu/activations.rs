//! The vectors that matrices multiply: f32 values, and the same in 8 bits for quantised matrices.

use bytemuck::{Pod, Zeroable};

use super::lanes::{Simd, with_lanes};
use crate::quant::arithmetic::{GROUP, ROUNDER, activation_scales};

/// A group of activations in 8 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Quantised {
    /// Four signed bytes to a word.
    pub codes: [u32; GROUP / 4],
    pub scale: f32,
    /// Of the codes.
    pub sum: f32,
    pub half_sums: [f32; 2],
}

impl Quantised {
    #[inline(always)]
    pub fn new(values: &[f32; GROUP]) -> Self {
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let (scale, inverse) = activation_scales(largest);
        let mut codes = [0_i8; GROUP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * inverse + ROUNDER).to_bits() as i8;
        }
        let sum = |codes: &[i8]| codes.iter().map(|&code| i32::from(code)).sum::<i32>() as f32;
        let half_sums = [sum(&codes[..GROUP / 2]), sum(&codes[GROUP / 2..])];
        Self { codes: bytemuck::cast(codes), scale, sum: half_sums[0] + half_sums[1], half_sums }
    }
}

pub fn quantise(simd: Simd, out: &mut [Quantised], values: &[f32]) {
    with_lanes!(simd, |_| {
        for (out, values) in out.iter_mut().zip(values.as_chunks().0) {
            *out = Quantised::new(values);
        }
    });
}

/// One vector. Float matrices read only `values`, and quantised ones only `groups`.
#[derive(Clone, Copy, Default)]
pub struct Input<'a> {
    pub values: &'a [f32],
    pub groups: &'a [Quantised],
}

/// Vectors of one length, one after another.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub columns: usize,
    pub values: &'a [f32],
    /// Empty if no quantised matrix reads them.
    pub groups: &'a [Quantised],
}

impl<'a> Inputs<'a> {
    pub fn get(&self, index: usize) -> Input<'a> {
        let groups = if self.groups.is_empty() { 0 } else { self.columns / GROUP };
        Input {
            values: &self.values[index * self.columns..][..self.columns],
            groups: &self.groups[index * groups..][..groups],
        }
    }
}

//! A vision encoder's operations on the CPU.

use super::attention::{QUERIES, Softmax};
use super::kv_cache::{KvCache, KvFormat};
use super::ops::Normaliser;
use super::rows::{add_bias, row_of};
use crate::Result;
use crate::backend::*;
use crate::cpu::Compute;
use crate::cpu::matmul::Packed;
use crate::cpu::vector::update;
use crate::experts::read_packed;
use crate::os::Pages;
use crate::pool::Disjoint;
use crate::quant::arithmetic::exp;

/// The patches in one matmul. Their inputs stay in the cache while the weights pass.
const STRIDE: usize = 256;

/// Its memory is freed with it.
pub struct Encoding<'a> {
    pass: &'a EncoderPass<'a>,
    compute: &'a mut Compute,
    residual: Pages<f32>,
    input: Pages<f32>,
    output: Pages<f32>,
    /// The values that `input` and `output` hold now.
    input_len: usize,
    output_len: usize,
    /// For each head, its keys and values in pages.
    pages: Pages<f32>,
    matrix: Pages<u8>,
}

fn kv_cache(shape: &EncoderShape) -> KvCache {
    KvCache::new(KvFormat::F32, &AttentionShape::full(shape.heads, shape.heads, shape.head_width()))
}

fn pages_len(shape: &EncoderShape, patches: usize) -> usize {
    shape.heads * patches.div_ceil(PAGE) * kv_cache(shape).page_len()
}

/// The RAM that the largest image takes.
pub fn most_bytes(shape @ &EncoderShape { width, widest, most_patches, .. }: &EncoderShape) -> usize {
    // A table is held as it was read and as it is decoded.
    let matrices = 2 * shape.largest_matrix;
    size_of::<f32>() * (most_patches * (width + 2 * widest) + pages_len(shape, most_patches) + matrices)
}

impl<'a> Encoding<'a> {
    pub fn run(compute: &'a mut Compute, pass: &'a EncoderPass, program: EncoderProgram) -> Result<Vec<f32>> {
        let rows = |width: usize| Pages::new(pass.patches() * width);
        let mut encoding = Self {
            pass,
            compute,
            residual: rows(pass.shape.width)?,
            input: rows(pass.shape.widest)?,
            output: rows(pass.shape.widest)?,
            input_len: 0,
            output_len: 0,
            pages: Pages::new(pages_len(&pass.shape, pass.patches()))?,
            matrix: Pages::default(),
        };
        program(&mut encoding)?;
        Ok(encoding.output[..encoding.output_len].to_vec())
    }

    fn vector(&self, vector: Option<Vector>) -> Option<&'a [f32]> {
        vector.map(|vector| &self.pass.weights.vectors[vector.id][..])
    }
}

impl EncoderOps for Encoding<'_> {
    fn positions(&mut self, table: Matrix) -> Result<()> {
        let Self { pass, compute, residual, .. } = self;
        let values = read_values(&pass.weights.matrices[table.id])?;
        let (simd, side) = (compute.simd, table.rows.isqrt());
        // The two entries that a patch lies between along one axis, with their weights.
        let neighbours = |place: usize, count: usize| {
            let exact = (place * (side - 1)) as f32 / (count - 1) as f32;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
        };
        compute.pool.for_each_chunk(residual, table.columns, |patch, out| {
            let [rows, columns] = [0, 1].map(|axis| neighbours(pass.place(patch)[axis], pass.grid()[axis]));
            out.fill(0.0);
            for (row, down) in rows {
                for (column, across) in columns {
                    simd.add_scaled(out, row_of(&values, row * side + column, table.columns), down * across);
                }
            }
        });
        Ok(())
    }

    fn patches(&mut self, mean: [f32; 3], deviation: [f32; 3]) -> Result<()> {
        let pass @ EncoderPass { pixels, .. } = self.pass;
        let side = pass.shape.patch;
        self.input_len = pass.patches() * 3 * side * side;
        self.compute.pool.for_each_chunk(&mut self.input[..self.input_len], 3 * side * side, |patch, out| {
            let [top, left] = pass.place(patch).map(|place| place * side);
            for (line, out) in out.chunks_exact_mut(side).enumerate() {
                let channel = line / side;
                let row = &pixels.rgb[3 * ((top + line % side) * pixels.width + left) + channel..];
                for (out, &value) in out.iter_mut().zip(row.iter().step_by(3)) {
                    *out = (f32::from(value) / 255.0 - mean[channel]) / deviation[channel];
                }
            }
        });
        Ok(())
    }

    fn project(&mut self, &Linear { matrix: Matrix { id, rows, columns }, bias }: &Linear) -> Result<()> {
        let (source, bias) = (&self.pass.weights.matrices[id], self.vector(bias));
        let bytes = self.matrix.scratch(packed_size(source))?;
        read_packed(&mut self.compute.pool, [(source.clone(), &mut *bytes)], |_| Ok(()))?;
        let matrix = Packed::new(source.format, rows, columns, bytes);
        self.output_len = self.input_len / columns * rows;
        for (out, x) in
            self.output[..self.output_len].chunks_mut(STRIDE * rows).zip(self.input.chunks(STRIDE * columns))
        {
            check_cancelled(self.pass.cancelled)?;
            let x = &x[..out.len() / rows * columns];
            self.compute.project([(&mut *out, matrix)], x)?;
            add_bias(self.compute.simd, out, bias);
        }
        Ok(())
    }

    fn add(&mut self) -> Result<()> {
        self.compute.simd.add_scaled(&mut self.residual, &self.output, 1.0);
        Ok(())
    }

    fn norm(&mut self, norm: &Norm) -> Result<()> {
        let [weight, bias] = [norm.weight, norm.bias].map(|vector| self.vector(vector));
        let normaliser = Normaliser { simd: self.compute.simd, norm: *norm, weight, bias };
        self.input_len = self.residual.len();
        self.compute.pool.for_each_chunk(&mut self.input[..self.input_len], norm.group, |row, out| {
            normaliser.apply(out, row_of(&self.residual, row, norm.group));
        });
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let Self { pass, compute, output, .. } = self;
        let shape @ EncoderShape { heads, width, .. } = &pass.shape;
        let simd = compute.simd;
        let cache = kv_cache(shape);
        let head_width = shape.head_width();
        let patches = pass.patches();
        let rotations = pass.rotations();
        // The parts are 0 for queries, 1 for keys and 2 for values.
        let head_of =
            |patch: usize, part: usize, head: usize| row_of(output, (3 * patch + part) * heads + head, head_width);
        let turn = |out: &mut [f32], patch: usize, part: usize, head: usize| {
            let (first, second) = head_of(patch, part, head).split_at(head_width / 2);
            let turns = pass.place(patch).map(|place| row_of(&rotations, place, head_width / 4));
            for (pair, &[cos, sin]) in turns.into_iter().flatten().enumerate() {
                out[pair] = first[pair] * cos - second[pair] * sin;
                out[pair + head_width / 2] = first[pair] * sin + second[pair] * cos;
            }
        };

        let pages_per_head = patches.div_ceil(PAGE);
        let in_page = |page: usize| page * PAGE..patches.min((page + 1) * PAGE);
        compute.pool.for_each_chunk(&mut self.pages, cache.page_len(), |index, page| {
            let (head, mut key) = (index / pages_per_head, vec![0.0; head_width]);
            for patch in in_page(index % pages_per_head) {
                turn(&mut key, patch, 1, head);
                cache.store(page, patch % PAGE, &key, head_of(patch, 2, head));
            }
        });

        self.input_len = patches * width;
        let out = Disjoint::new(&mut self.input[..]);
        let sum_width = cache.padded_value_width();
        for (head, pages) in self.pages.chunks_exact(pages_per_head * cache.page_len()).enumerate() {
            check_cancelled(pass.cancelled)?;
            let scratch = [head_width, PAGE, sum_width].map(|each| QUERIES * each);
            compute.for_each_with(patches.div_ceil(QUERIES), scratch, |task, [queries, scores, sums]| {
                let own = task * QUERIES..patches.min((task + 1) * QUERIES);
                let queries = &mut queries[..own.len() * head_width];
                queries
                    .chunks_exact_mut(head_width)
                    .zip(own.clone())
                    .for_each(|(out, patch)| turn(out, patch, 0, head));
                simd.scale(queries, (head_width as f32).sqrt().recip());
                let mut softmax = Softmax::new(simd, cache, own.len(), queries, [scores, sums, &mut []]);
                for (index, page) in pages.chunks_exact(cache.page_len()).enumerate() {
                    softmax.meet(page, in_page(index).len(), |_| 0..in_page(index).len());
                }
                for ((sums, factor), patch) in softmax.results().zip(own) {
                    // SAFETY: each task has its own patches.
                    let out = unsafe { out.write(patch * width + head * head_width, head_width) };
                    update!(simd, _ in out, sum in sums => sum * factor);
                }
            })?;
        }
        Ok(())
    }

    fn gelu(&mut self, kind: Gelu) -> Result<()> {
        let simd = self.compute.simd;
        let width = self.pass.shape.widest;
        self.input_len = self.output_len;
        self.compute.pool.for_each_chunk(&mut self.input[..self.input_len], width, |row, out| {
            let values = &self.output[row * width..];
            match kind {
                Gelu::Tanh => update!(simd, _ in out, x in values => Activation::Gelu.apply(x, 1.0)),
                Gelu::Erf => update!(simd, _ in out, x in values => erf_gelu(x)),
            }
        });
        Ok(())
    }
}

/// With formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
#[inline(always)]
fn erf_gelu(x: f32) -> f32 {
    let t = (1.0 + 0.231_641_9 * x.abs()).recip();
    let series = t * (0.254_829_6 + t * (-0.284_496_74 + t * (1.421_413_8 + t * (-1.453_152 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

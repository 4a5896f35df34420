//! The layer that adds n-gram embeddings to the residual.

use super::convolution::Convolution;
use super::ops::Runner;
use super::rows::row_of;
use crate::Result;
use crate::backend::{Buffer, Ngram};
use crate::cpu::vector::update;
use crate::quant::arithmetic::sigmoid;

impl Runner<'_> {
    pub(super) fn add_ngrams(&mut self, residual: Buffer, key: Buffer, value: Buffer, layer: &Ngram) -> Result<()> {
        let simd = self.simd;
        let width = value.width;
        let wide = residual.width;
        let residual = &mut *self.write(residual);
        let keys = &*self.read(key);
        let values = &*self.read(value);
        let [key_norm, query_norm, convolution_norm] =
            [layer.key_norm, layer.query_norm, layer.convolution_norm].map(|norm| self.normaliser(&norm));
        let [gated, normed, convolved] = &mut self.workspace.temporaries;
        let len = residual.len();
        let (gated, normed, convolved) = (gated.scratch(len)?, normed.scratch(len)?, convolved.scratch(len)?);

        let pool = &mut self.compute.pool;
        pool.for_each_chunk(normed, wide, |row, queries| query_norm.apply(queries, row_of(residual, row, wide)));
        pool.for_each_chunk(gated, wide, |row, streams| {
            key_norm.apply(streams, row_of(keys, row, wide));
            for (stream, query) in streams.chunks_mut(width).zip(row_of(normed, row, wide).chunks(width)) {
                let score = simd.dot(stream, query) / (width as f32).sqrt();
                let gate = sigmoid(if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(1e-6).sqrt() });
                update!(simd, _ in stream, value in row_of(values, row, width) => gate * value);
            }
        });
        pool.for_each_chunk(normed, wide, |row, out| convolution_norm.apply(out, row_of(gated, row, wide)));

        let place = self.memories.place(layer.memory);
        let weights = self.weights.vector(layer.convolution);
        let convolution = Convolution { weights, taps: layer.taps, dilation: layer.dilation };
        let ring = |slot| place.state(slot);
        convolution.apply(self.compute, (convolved, normed), self.pass.rows, &mut self.memories.states, ring)?;
        self.compute.pool.for_each_chunk(residual, wide, |row, out| {
            update!(simd, sum in out, a in row_of(gated, row, wide), b in row_of(convolved, row, wide) => sum + (a + b));
        });
        Ok(())
    }
}

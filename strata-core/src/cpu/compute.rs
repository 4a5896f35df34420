//! The CPU as a device: its threads, its instructions, and matrix products spread over them.

use std::array::from_fn;
use std::fmt;

use super::activations::{Input, Inputs, Quantised, quantise};
use super::disjoint::Disjoint;
use super::experts::ExpertScratch;
use super::lanes::Simd;
use super::pool::{Pool, Stage};
use super::product::{BATCH, CACHE_LINE, Packed, multiply};
use crate::Result;
use crate::config::Settings;
use crate::os::Pages;
use crate::quant::arithmetic::GROUP;

/// The rows of a matrix in one task. A strip of an expert's hidden layer is then one group, which its task quantises.
pub(super) const STRIP: usize = GROUP;
/// The most matrices that share one job.
pub(super) const TOGETHER: usize = 8;

pub struct Compute {
    pub pool: Pool,
    pub(super) simd: Simd,
    /// The quantised inputs of the current job.
    pub(super) groups: Pages<Quantised>,
    pub(super) expert_scratch: ExpertScratch,
    thread_scratch: Pages<f32>,
}

impl Compute {
    /// Follows the settings `threads` and `simd`.
    pub fn new(settings: &Settings) -> Result<Self> {
        Ok(Self::with(Simd::choose(settings.simd)?, Pool::new(settings.threads)?))
    }

    pub(super) fn with(simd: Simd, pool: Pool) -> Self {
        Self {
            pool,
            simd,
            groups: Pages::default(),
            expert_scratch: ExpertScratch::default(),
            thread_scratch: Pages::default(),
        }
    }

    /// Calls `work(task, scratch)` for each task, with its thread's own room for vectors of these lengths.
    pub(super) fn for_each_with<const N: usize>(
        &mut self,
        tasks: usize,
        lengths: [usize; N],
        work: impl Fn(usize, [&mut [f32]; N]) + Sync,
    ) -> Result<()> {
        let padded = lengths.map(|len| len.next_multiple_of(CACHE_LINE / size_of::<f32>()));
        let total: usize = padded.iter().sum();
        let scratch = Disjoint::new(self.thread_scratch.scratch(self.pool.threads() * total)?);
        self.pool.for_each(tasks, |task, thread| {
            // SAFETY: each thread has its own part.
            let mut rest = unsafe { scratch.write(thread * total, total) };
            work(task, from_fn(|n| &mut rest.split_off_mut(..padded[n]).expect("they add up")[..lengths[n]]));
        });
        Ok(())
    }

    /// `out = matrix · x` for each of up to [`TOGETHER`] pairs and each of the vectors in `x`.
    pub(super) fn project<'a>(
        &mut self,
        outputs: impl IntoIterator<Item = (&'a mut [f32], Packed<'a>)>,
        x: &[f32],
    ) -> Result<()> {
        let mut outputs = outputs.into_iter().map(|(out, matrix)| (Disjoint::new(out), matrix));
        let together = [(); TOGETHER].map(|()| outputs.next());
        assert!(outputs.next().is_none());
        let Some(columns) = together[0].as_ref().map(|(_, matrix)| matrix.columns) else { return Ok(()) };
        let outputs = || together.iter().flatten();
        let (simd, count) = (self.simd, x.len() / columns);
        let groups = if outputs().any(|(_, matrix)| matrix.format.is_quantised()) { columns / GROUP } else { 0 };
        let quantised = Disjoint::new(self.groups.scratch(count * groups)?);

        // A task is one strip of one matrix for one batch: this gives the output, the first row and the vectors.
        let batches = count.div_ceil(BATCH);
        let locate = |task: usize| {
            let (mut row, first) = (task / batches * STRIP, task % batches * BATCH);
            for output in outputs() {
                match row.checked_sub(output.1.rows.next_multiple_of(STRIP)) {
                    Some(later) => row = later,
                    None => return (output, row, first..count.min(first + BATCH)),
                }
            }
            unreachable!("there is a strip for each task")
        };
        let quantise_input = |vector: usize, _| {
            // SAFETY: each task has its own vector.
            let out = unsafe { quantised.write(vector * groups, groups) };
            quantise(simd, out, &x[vector * columns..][..columns]);
        };
        let product = |task, _| {
            let ((out, matrix), row, vectors) = locate(task);
            // SAFETY: only the stage before writes it.
            let x = Inputs { columns, values: x, groups: unsafe { quantised.read() } };
            let (mut results, len) = (Strips::new(), STRIP.min(matrix.rows - row));
            let results = results.multiply(simd, *matrix, row, vectors.clone().map(|vector| x.get(vector)));
            for (vector, values) in vectors.zip(results) {
                // SAFETY: each task has its own strip of its own vectors.
                unsafe { out.write(vector * matrix.rows + row, len) }.copy_from_slice(&values[..len]);
            }
        };
        let reads = |task| {
            let ((_, matrix), row, _) = locate(task);
            matrix.slice(row..matrix.rows).bytes
        };
        let strips: usize = outputs().map(|(_, matrix)| matrix.rows.div_ceil(STRIP)).sum();
        self.pool.run(&[
            Stage { tasks: if groups > 0 { count } else { 0 }, work: &quantise_input, reads: None },
            Stage { tasks: strips * batches, work: &product, reads: Some(&reads) },
        ]);
        Ok(())
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        write!(formatter, "{}, {threads} thread{}", self.simd, if threads == 1 { "" } else { "s" })
    }
}

/// Room on the stack for one strip's products with a batch.
#[repr(align(64))]
pub(super) struct Strips([[f32; STRIP]; BATCH]);

impl Strips {
    pub fn new() -> Self {
        Self([[0.0; STRIP]; BATCH])
    }

    /// Multiplies the strip that starts at `row` by each input.
    pub fn multiply<'a>(
        &mut self,
        simd: Simd,
        matrix: Packed,
        row: usize,
        inputs: impl ExactSizeIterator<Item = Input<'a>>,
    ) -> &mut [[f32; STRIP]] {
        let (mut batch, count) = ([Input::default(); BATCH], inputs.len());
        batch.iter_mut().zip(inputs).for_each(|(slot, input)| *slot = input);
        multiply(simd, self.0.as_flattened_mut(), STRIP, matrix.slice(row..row + STRIP), &batch[..count]);
        &mut self.0[..count]
    }
}

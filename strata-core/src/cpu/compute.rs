//! The CPU as a device: its threads, its instructions, and matmuls spread over them.

use std::array::from_fn;
use std::fmt;
use std::ops::Range;

use super::activations::{Input, Inputs, Quantised, quantise};
use super::lanes::Simd;
use super::matmul::{BATCH, Packed, multiply};
use crate::Result;
use crate::config::Settings;
use crate::experts::Route;
use crate::os::Pages;
use crate::pool::{CACHE_LINE, Disjoint, Pool, Stage};
use crate::quant::arithmetic::GROUP;
use crate::quant::{TILE, packed_bytes};

/// The rows of a matrix in most tasks: two tiles, which AVX-512 multiplies by several inputs at once.
pub(super) const STRIP: usize = 2 * TILE;
/// What a task should read, and the most strips that it takes for that.
const TASK_BYTES: usize = 24 << 10;
const MOST_STRIPS: usize = 4;
/// The most matrices that share one job.
pub(super) const TOGETHER: usize = 8;

pub struct Compute {
    pub pool: Pool,
    pub(super) simd: Simd,
    /// The quantised inputs of the current job.
    pub(super) groups: Pages<Quantised>,
    pub(super) expert_scratch: ExpertScratch,
    pub(super) thread_scratch: Pages<f32>,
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

    /// Calls `work(task, scratch)` for each task, with its thread's own scratch for vectors of these lengths.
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
        self.project_heads(outputs, x, 1)
    }

    /// The same where `heads` vectors make one output. Each meets its own run of a matrix's strips.
    pub(super) fn project_heads<'a>(
        &mut self,
        outputs: impl IntoIterator<Item = (&'a mut [f32], Packed<'a>)>,
        x: &[f32],
        heads: usize,
    ) -> Result<()> {
        let mut outputs = outputs.into_iter().map(|(out, matrix)| (Disjoint::new(out), matrix));
        let together = [(); TOGETHER].map(|()| outputs.next());
        assert!(outputs.next().is_none());
        let Some(columns) = together[0].as_ref().map(|(_, matrix)| matrix.columns) else { return Ok(()) };
        let outputs = || together.iter().flatten();
        let simd = self.simd;
        let count = x.len() / columns / heads;
        let groups = if outputs().any(|(_, matrix)| matrix.format.is_quantised()) { columns / GROUP } else { 0 };
        let quantised = Disjoint::new(self.groups.scratch(count * heads * groups)?);

        // A task is one strip of one matrix for one batch: this gives the output, the first row and the vectors.
        let batches = count.div_ceil(BATCH);
        let locate = |task: usize| {
            let mut row = task / batches * STRIP;
            let first = task % batches * BATCH;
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
        let buffers = ResultBuffers::new(&mut self.thread_scratch, &self.pool)?;
        let matmul = |task, thread| {
            let ((out, matrix), row, vectors) = locate(task);
            // SAFETY: only the stage before writes the groups.
            let x = Inputs { columns, values: x, groups: unsafe { quantised.read() } };
            // SAFETY: `thread` is this one.
            let buffer = unsafe { buffers.of(thread) };
            let len = STRIP.min(matrix.rows - row);
            let head = row * heads / matrix.rows;
            let inputs = vectors.clone().map(|vector| x.get(vector * heads + head));
            let results = multiply_rows(simd, buffer, *matrix, row..row + STRIP, inputs);
            for (vector, values) in vectors.zip(results.chunks_exact(STRIP)) {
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
            Stage { tasks: if groups > 0 { count * heads } else { 0 }, work: &quantise_input, reads: None },
            Stage { tasks: strips * batches, work: &matmul, reads: Some(&reads) },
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

/// What experts need between their stages. It grows to the largest job so far.
#[derive(Default)]
pub(super) struct ExpertScratch {
    /// The routes of each expert.
    pub runs: Vec<Range<usize>>,
    /// The rows of the input that some route reads, and of the output that one writes.
    pub inputs: Vec<usize>,
    outputs: Vec<usize>,
    pub hidden: Pages<f32>,
    pub hidden_groups: Pages<Quantised>,
}

impl ExpertScratch {
    pub fn plan(&mut self, routes: &[Route]) {
        self.runs.clear();
        for run in routes.chunk_by(|a, b| a.expert == b.expert) {
            let first = self.runs.last().map_or(0, |last| last.end);
            self.runs.push(first..first + run.len());
        }
        let distinct = |rows: &mut Vec<usize>, row: fn(&Route) -> usize| {
            rows.clear();
            rows.extend(routes.iter().map(row));
            rows.sort_unstable();
            rows.dedup();
        };
        distinct(&mut self.inputs, |route| route.input);
        distinct(&mut self.outputs, |route| route.output);
        assert!(self.outputs.len() == routes.len(), "two routes share an output");
    }
}

/// The rows in a task on this matrix. Short rows take several strips, so that a task outweighs its handing out.
pub(super) fn task_rows(matrix: Packed) -> usize {
    STRIP * (TASK_BYTES / packed_bytes(matrix.format, STRIP, matrix.columns)).clamp(1, MOST_STRIPS)
}

/// Each thread's buffer for the results of one task.
pub(super) struct ResultBuffers<'a>(Disjoint<'a, f32>);

impl<'a> ResultBuffers<'a> {
    const LEN: usize = BATCH * MOST_STRIPS * STRIP;

    pub fn new(scratch: &'a mut Pages<f32>, pool: &Pool) -> Result<Self> {
        Ok(Self(Disjoint::new(scratch.scratch(pool.threads() * Self::LEN)?)))
    }

    /// # Safety
    /// `thread` must be the caller's number in the pool, and its last buffer must be out of use.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn of(&self, thread: usize) -> &mut [f32] {
        // SAFETY: the caller has this part alone.
        unsafe { self.0.write(thread * Self::LEN, Self::LEN) }
    }
}

/// Multiplies whole tiles of a matrix by each input, and returns the results one after another.
pub(super) fn multiply_rows<'a, 'b>(
    simd: Simd,
    buffer: &'a mut [f32],
    matrix: Packed,
    rows: Range<usize>,
    inputs: impl ExactSizeIterator<Item = Input<'b>>,
) -> &'a mut [f32] {
    let count = inputs.len();
    let mut batch = [Input::default(); BATCH];
    batch.iter_mut().zip(inputs).for_each(|(slot, input)| *slot = input);
    let out = &mut buffer[..count * rows.len()];
    multiply(simd, out, rows.len(), matrix.slice(rows), &batch[..count]);
    out
}

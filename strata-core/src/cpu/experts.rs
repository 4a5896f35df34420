//! Experts on the CPU, for its own backend and for those that a GPU misses.

use std::ops::Range;

use super::activations::{Inputs, quantise};
use super::compute::{Compute, ExpertScratch, ResultBuffers, STRIP, multiply_rows, task_rows};
use super::lanes::Simd;
use super::matmul::{BATCH, Packed};
use super::vector::update;
use crate::Result;
use crate::backend::ExpertLayout;
use crate::experts::{ExpertCompute, Job, Route};
use crate::pool::{Disjoint, Pool, Stage};
use crate::quant::TILE;
use crate::quant::arithmetic::{Activation, GROUP};

/// The most groups that one task quantises, so that all threads share even a single row.
const GROUPS_IN_TASK: usize = 20;
/// With fewer strips than this for each thread, they would wait too long for the last one.
const FEW_STRIPS: usize = 32;

impl ExpertCompute for Compute {
    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }

    fn compute<'a>(
        &mut self,
        job: &mut Job,
        routes: &[Route],
        ExpertLayout { columns, width, formats, offsets, bias_offsets, .. }: ExpertLayout,
        blob: &(dyn Fn(usize) -> &'a [u8] + Sync),
        poll: &mut dyn FnMut(),
    ) -> Result<()> {
        let summation = job.summation;
        let weights = |expert| {
            let blob = blob(expert);
            let matrix = |n: usize, rows, columns| Packed {
                summation,
                ..Packed::new(formats[n], rows, columns, &blob[offsets[n]..])
            };
            [matrix(0, width, columns), matrix(1, width, columns), matrix(2, columns, width)]
        };
        let bias = |expert, n: usize| {
            let len = size_of::<f32>() * if n < 2 { width } else { columns };
            Some(bytemuck::cast_slice(&blob(expert)[offsets[n] + bias_offsets?[n]..][..len]))
        };
        self.experts(job.out, job.x, routes, job.activation, &Networks { weights: &weights, bias: &bias }, poll)
    }
}

/// Some experts, which agree in shape and formats.
pub struct Networks<'a, 'b> {
    /// An expert's gate, up and down.
    pub weights: &'b (dyn Fn(usize) -> [Packed<'a>; 3] + Sync),
    /// The bias of one of those, by its number.
    pub bias: &'b (dyn Fn(usize, usize) -> Option<&'a [f32]> + Sync),
}

impl<'a, 'b> Networks<'a, 'b> {
    pub fn unbiased(weights: &'b (dyn Fn(usize) -> [Packed<'a>; 3] + Sync)) -> Self {
        Self { weights, bias: &|_, _| None }
    }
}

impl Compute {
    /// Sets each route's row of `out` to its expert's unweighted output for its row of `x`. Other rows are not touched.
    ///
    /// The routes of one expert must stand together; its weights are then read once. Only the largest job so far
    /// allocates.
    pub fn experts(
        &mut self,
        out: &mut [f32],
        x: &[f32],
        routes: &[Route],
        activation: Activation,
        &Networks { weights, bias }: &Networks,
        poll: &mut dyn FnMut(),
    ) -> Result<()> {
        let Some(first) = routes.first() else { return Ok(()) };
        let [gate, up, down] = weights(first.expert);
        let simd = self.simd;
        let Packed { columns, rows: width, .. } = gate;
        let groups = if gate.format.is_quantised() || up.format.is_quantised() { columns / GROUP } else { 0 };
        let hidden_groups = if down.format.is_quantised() { width / GROUP } else { 0 };

        self.expert_scratch.plan(routes);
        let ExpertScratch { runs, inputs, hidden, hidden_groups: quantised_hidden, .. } = &mut self.expert_scratch;
        let quantised_x = Disjoint::new(self.groups.scratch(x.len() / columns * groups)?);
        let quantised_hidden = Disjoint::new(quantised_hidden.scratch(routes.len() * hidden_groups)?);
        let hidden = Disjoint::new(hidden.scratch(routes.len() * width)?);
        let out = Disjoint::new(out);

        let buffers = ResultBuffers::new(&mut self.thread_scratch, &self.pool)?;

        // A task is some rows of one expert's matrix: this gives its routes, the rows, and the matrices.
        // With several rows for each expert, the two tiles of a strip gain more from sharing their inputs.
        let is_small = routes.len() < 2 * runs.len() && runs.len() * width < FEW_STRIPS * STRIP * self.pool.threads();
        let hidden_rows = if is_small { TILE } else { STRIP };
        let first_half = (hidden_rows, width.div_ceil(hidden_rows));
        let second_half = (task_rows(down), columns.div_ceil(task_rows(down)));
        let locate = |task: usize, (rows, tasks): (usize, usize)| {
            let run = runs[task / tasks].clone();
            let row = task % tasks * rows;
            (run.clone(), row..row + rows, weights(routes[run.start].expert))
        };
        let batches =
            |run: Range<usize>| run.clone().step_by(BATCH).map(move |first| first..run.end.min(first + BATCH));

        let add_bias = |results: &mut [f32], batch: &Range<usize>, matrix, rows: &Range<usize>| {
            let Some(bias) = bias(routes[batch.start].expert, matrix) else { return };
            let bias = &bias[rows.start..rows.end.min(bias.len())];
            results.chunks_exact_mut(rows.len()).for_each(|own| simd.add_scaled(&mut own[..bias.len()], bias, 1.0));
        };

        let input_tasks = groups.div_ceil(GROUPS_IN_TASK);
        let quantise_input = |task: usize, _| {
            let within = task % input_tasks * GROUPS_IN_TASK;
            let first = inputs[task / input_tasks] * groups + within;
            // SAFETY: each task has its own part of a row.
            let out = unsafe { quantised_x.write(first, GROUPS_IN_TASK.min(groups - within)) };
            quantise(simd, out, &x[first * GROUP..]);
        };
        let gate_and_up = |task, thread| {
            let (run, rows, [gate, up, _]) = locate(task, first_half);
            // SAFETY: only the stage before writes the groups.
            let x = Inputs { columns, values: x, groups: unsafe { quantised_x.read() } };
            // SAFETY: `thread` is this one.
            let (gates, ups) = unsafe { buffers.of(thread) }.split_at_mut(BATCH * STRIP);
            for batch in batches(run) {
                let inputs = routes[batch.clone()].iter().map(|route| x.get(route.input));
                let gates = multiply_rows(simd, gates, gate, rows.clone(), inputs.clone());
                let ups = multiply_rows(simd, ups, up, rows.clone(), inputs);
                add_bias(gates, &batch, 0, &rows);
                add_bias(ups, &batch, 1, &rows);
                activate(simd, gates, ups, activation);
                let len = rows.len().min(width - rows.start);
                for (route, values) in batch.zip(gates.chunks_exact(rows.len())) {
                    // SAFETY: each task has its own rows of its own routes.
                    unsafe { hidden.write(route * width + rows.start, len) }.copy_from_slice(&values[..len]);
                }
            }
        };
        let quantise_hidden = |route: usize, _| {
            // SAFETY: each task has its own route, and only the stage before writes the hidden layer.
            let (out, hidden) =
                unsafe { (quantised_hidden.write(route * hidden_groups, hidden_groups), hidden.read()) };
            quantise(simd, out, &hidden[route * width..]);
        };
        let down = |task, thread| {
            let (run, rows, [.., down]) = locate(task, second_half);
            // SAFETY: only the stages before write the hidden layer.
            let hidden = unsafe { Inputs { columns: width, values: hidden.read(), groups: quantised_hidden.read() } };
            // SAFETY: `thread` is this one.
            let buffer = unsafe { buffers.of(thread) };
            let len = rows.len().min(columns - rows.start);
            for batch in batches(run) {
                let results =
                    multiply_rows(simd, buffer, down, rows.clone(), batch.clone().map(|route| hidden.get(route)));
                add_bias(results, &batch, 2, &rows);
                for (route, values) in routes[batch].iter().zip(results.chunks_exact(rows.len())) {
                    // SAFETY: `plan` saw that each route has its own row, and each task has its own part of it.
                    unsafe { out.write(route.output * columns + rows.start, len) }.copy_from_slice(&values[..len]);
                }
            }
        };
        let reads = |matrix: usize, half| {
            move |task| {
                let (_, rows, matrices) = locate(task, half);
                matrices[matrix].slice(rows.start..usize::MAX).bytes
            }
        };
        let stages = [
            Stage { tasks: inputs.len() * input_tasks, work: &quantise_input, reads: None },
            Stage { tasks: runs.len() * first_half.1, work: &gate_and_up, reads: Some(&reads(0, first_half)) },
            Stage { tasks: routes.len(), work: &quantise_hidden, reads: None },
            Stage { tasks: runs.len() * second_half.1, work: &down, reads: Some(&reads(2, second_half)) },
        ];
        self.pool.run_polling(&stages, poll);
        Ok(())
    }
}

/// Turns gates into hidden values. With no choice left inside them, the loops are vectorised.
pub(super) fn activate(simd: Simd, gates: &mut [f32], ups: &[f32], activation: Activation) {
    use Activation::*;
    match activation {
        Silu => update!(simd, gate in gates, up in ups => Silu.apply(gate, up)),
        Gelu => update!(simd, gate in gates, up in ups => Gelu.apply(gate, up)),
        ClampedSwiglu { alpha, limit } => {
            update!(simd, gate in gates, up in ups => ClampedSwiglu { alpha, limit }.apply(gate, up));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::{Format, pack, packed_bytes, random_blocks, random_values, reference_expert, reference_matmul};

    #[test]
    fn an_expert_gives_the_reference_bits_at_every_width_and_thread_count() {
        use Format::*;
        let cases = [
            ([Q2_0, Q2_0, Q2_0], 320, 192),
            ([IQ3_S, IQ2_XS, IQ4_NL], 768, 96),
            ([Q4_K, F16, Q6_K], 256, 256),
            ([Q8_0, Q8_0, BF16], 96, 41),
            ([F32, F8_E4M3, Q5_1], 75, 64),
        ];
        for (formats, columns, width) in cases {
            let shapes = [(width, columns), (width, columns), (columns, width)];
            let files =
                [0, 3, 6].map(|seed| [0, 1, 2].map(|n| random_blocks(formats[n], columns * width, seed + n as u64)));
            let packed = files.each_ref().map(|files| {
                [0, 1, 2].map(|n| {
                    let mut packed = vec![0; packed_bytes(formats[n], shapes[n].0, shapes[n].1)];
                    pack(formats[n], &files[n], shapes[n].1, &mut packed);
                    packed
                })
            });
            let weights =
                |e: usize| [0, 1, 2].map(|n| Packed::new(formats[n], shapes[n].0, shapes[n].1, &packed[e][n]));

            let x = random_values((BATCH + 4) * columns, 9);
            let pairs = [(2, 7), (0, 1), (0, 7)].into_iter().chain((1..BATCH + 4).map(|input| (1, input)));
            let routes: Vec<_> =
                (0..).zip(pairs).map(|(n, (expert, input))| Route { expert, input, output: 50 - n }).collect();
            // The first three alone are a small job, which is cut into smaller tasks.
            for routes in [&routes[..3], &routes] {
                let mut expected = vec![7.0; 52 * columns];
                for &Route { expert, input, output } in routes {
                    let (x, out) = (&x[input * columns..][..columns], &mut expected[output * columns..][..columns]);
                    reference_expert([0, 1, 2].map(|n| (formats[n], &files[expert][n][..])), columns, x, out);
                }
                for (simd, threads) in Simd::available().flat_map(|simd| [(simd, 1), (simd, 3)]) {
                    let mut found = vec![7.0; expected.len()];
                    Compute::with(simd, Pool::new(Some(threads)).unwrap())
                        .experts(&mut found, &x, routes, Activation::Silu, &Networks::unbiased(&weights), &mut || ())
                        .unwrap();
                    assert!(found == expected, "{formats:?} on {simd} with {threads} threads");
                }
            }
        }
    }

    #[test]
    fn every_activation_gives_its_formulas_bits_at_every_width() {
        let (format, size) = (Format::Q8_0, 64);
        let files = [0, 1, 2].map(|seed| random_blocks(format, size * size, seed));
        let packed = files.each_ref().map(|file| {
            let mut packed = vec![0; packed_bytes(format, size, size)];
            pack(format, file, size, &mut packed);
            packed
        });
        let weights = |_| packed.each_ref().map(|bytes| Packed::new(format, size, size, bytes));
        let multiply = |n: usize, x: &[f32]| {
            let mut out = vec![0.0; size];
            reference_matmul(format, &files[n], size, x, &mut out);
            out
        };
        let x = random_values(size, 3);
        for activation in [Activation::Silu, Activation::Gelu, Activation::ClampedSwiglu { alpha: 1.7, limit: 0.1 }] {
            let hidden = multiply(0, &x).into_iter().zip(multiply(1, &x)).map(|(gate, up)| activation.apply(gate, up));
            let expected = multiply(2, &Vec::from_iter(hidden));
            for simd in Simd::available() {
                let mut found = vec![0.0; size];
                let mut compute = Compute::with(simd, Pool::new(Some(1)).unwrap());
                compute
                    .experts(&mut found, &x, &[Route::default()], activation, &Networks::unbiased(&weights), &mut || ())
                    .unwrap();
                assert!(found == expected, "{activation:?} on {simd}");
            }
        }
    }
}

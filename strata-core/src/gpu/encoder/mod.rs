//! A vision encoder's operations on a GPU, in FP16 on the matrix units.
//!
//! Its workspace is borrowed from the expert cache, as a chunk's is, and its matrices only pass through.

mod stream;
mod workspace;

pub use self::stream::MatrixStream;
pub use self::workspace::{Workspace, flash_width, matrix_halves};

use self::workspace::COLUMN_STEP;
use super::Context;
use super::args::*;
use super::gemm::multiply_halves;
use super::launcher::Grid;
use super::pointer::Ptr;
use crate::Result;
use crate::backend::{EncoderOps, EncoderPass, EncoderProgram, Gelu, Linear, Matrix, Norm, Vector, check_cancelled};
use crate::pool::Pool;

/// Rows that one step has written for the next.
#[derive(Clone, Copy, Default)]
struct Extent {
    rows: usize,
    width: usize,
    /// The values from one row to the next.
    stride: usize,
}

pub struct Encoding<'a> {
    context: &'a Context,
    pool: &'a mut Pool,
    matrices: &'a mut MatrixStream,
    workspace: Workspace,
    pass: &'a EncoderPass<'a>,
    input: Extent,
    output: Extent,
    /// The bias that the output still lacks, or null.
    bias: Ptr<f32>,
    /// Whether the output has yet to join the residual. The next norm adds it.
    is_pending: bool,
}

impl<'a> Encoding<'a> {
    /// Nothing that it has queued runs on once it returns, unless the GPU has failed.
    pub fn run(
        context: &'a Context,
        pool: &'a mut Pool,
        matrices: &'a mut MatrixStream,
        workspace: Workspace,
        pass: &'a EncoderPass,
        program: EncoderProgram,
    ) -> Result<Vec<f32>> {
        let Context { stream, copies, .. } = context;
        stream.upload(workspace.pixels.address(), &pass.pixels.rgb)?;
        stream.upload(workspace.vectors.address(), bytemuck::cast_slice(&pass.weights.vectors.concat()))?;
        stream.upload(workspace.rotations.address(), bytemuck::cast_slice(&pass.rotations()))?;
        let (input, output) = Default::default();
        let mut encoding =
            Self { context, pool, matrices, workspace, pass, input, output, bias: Ptr::NULL, is_pending: false };
        let queued = program(&mut encoding).and_then(|()| encoding.add_bias());
        copies.synchronize().and(stream.synchronize()).and(queued)?;
        let mut embeddings = vec![0.0; encoding.output.rows * encoding.output.width];
        stream.download(bytemuck::cast_slice_mut(&mut embeddings), encoding.workspace.output.address())?;
        Ok(embeddings)
    }

    fn grid(&self) -> PatchGrid {
        let [rows, columns] = self.pass.grid().map(|count| count as i32);
        PatchGrid { rows, columns }
    }

    fn vector(&self, vector: Option<Vector>) -> Ptr<f32> {
        let offset = |vector: Vector| self.pass.weights.vectors[..vector.id].iter().map(Vec::len).sum();
        vector.map_or(Ptr::NULL, |vector| self.workspace.vectors.skip(offset(vector)))
    }

    /// Says what the next kernel writes as the input, and gives its grid: a block for each row.
    fn write_input(&mut self, rows: usize, width: usize, stride: usize) -> Grid {
        self.input = Extent { rows, width, stride };
        Grid::per_vector(stride.div_ceil(4), rows)
    }

    fn add_bias(&mut self) -> Result<()> {
        let bias = std::mem::take(&mut self.bias);
        if bias.is_null() {
            return Ok(());
        }
        let Extent { rows, width, .. } = self.output;
        let args = AdjustArgs { rows: self.workspace.output, bias, width: width as i32, ..AdjustArgs::default() };
        self.context.kernels.adjust.launch(&self.context.stream, Grid::per_vector(width, rows), &args)
    }

    /// Adds any pending output to the residual, and then applies the norm in `args`.
    fn add_and_norm(&mut self, args: NormArgs) -> Result<()> {
        let width = self.pass.shape.width;
        let y = if std::mem::take(&mut self.is_pending) { self.workspace.output } else { Ptr::NULL };
        let args = NormArgs {
            x: self.workspace.residual,
            branch: Branch { y, constant: 1.0, streams: 1, sum_factor: 1.0, ..Branch::default() },
            norm: NormWeights { group: width as i32, ..args.norm },
            ..args
        };
        let grid = Grid::new([1, self.pass.patches(), 1], width.div_ceil(16).next_multiple_of(32).min(1024));
        self.context.kernels.add_and_norm.launch(&self.context.stream, grid, &args)
    }
}

impl EncoderOps for Encoding<'_> {
    fn positions(&mut self, table: Matrix) -> Result<()> {
        let (context, pass) = (self.context, self.pass);
        let (side, width) = (table.rows.isqrt() as i32, table.columns as i32);
        let args = PositionArgs { out: self.workspace.residual, table: Ptr::NULL, grid: self.grid(), side, width };
        let grid = Grid::per_vector(table.columns, pass.patches());
        let source = (&pass.weights.matrices[table.id], table.columns);
        self.matrices.with_matrix(context, self.pool, &self.workspace.matrices, source, |table| {
            context.kernels.resize_positions.launch(&context.stream, grid, &PositionArgs { table, ..args })
        })
    }

    fn patches(&mut self, mean: [f32; 3], deviation: [f32; 3]) -> Result<()> {
        let side = self.pass.shape.patch;
        let padded = (3 * side * side).next_multiple_of(COLUMN_STEP);
        let Workspace { input: out, pixels, .. } = self.workspace;
        let args =
            PatchArgs { out, pixels, grid: self.grid(), mean, deviation, side: side as i32, padded: padded as i32 };
        let grid = self.write_input(self.pass.patches(), 3 * side * side, padded);
        self.context.kernels.cut_patches.launch(&self.context.stream, grid, &args)
    }

    fn project(&mut self, &Linear { matrix, bias }: &Linear) -> Result<()> {
        check_cancelled(self.pass.cancelled)?;
        if self.is_pending {
            self.add_and_norm(NormArgs::default())?;
        }
        // Only a norm's rows are joined. They have no padding, and all have the same half scale.
        let joined = matrix.columns / self.input.width;
        let (vectors, columns) = (self.input.rows / joined, self.input.stride * joined);
        self.output = Extent { rows: vectors, width: matrix.rows, stride: matrix.rows };
        self.bias = self.vector(bias);
        let Self { context, pass, ref workspace, .. } = *self;
        let source = (&pass.weights.matrices[matrix.id], columns);
        self.matrices.with_matrix(context, self.pool, &workspace.matrices, source, |halves| {
            multiply_halves(context, workspace.output, (halves, [matrix.rows, columns]), workspace.input, vectors)
        })
    }

    fn add(&mut self) -> Result<()> {
        self.is_pending = true;
        self.add_bias()
    }

    fn norm(&mut self, norm: &Norm) -> Result<()> {
        let largest =
            |vector: Vector| self.pass.weights.vectors[vector.id].iter().fold(0.0, |most, x| x.abs().max(most));
        let bound = norm.weight.map_or(1.0, largest) * (norm.group as f32).sqrt() + norm.bias.map_or(0.0, largest);
        let [weight, bias] = [norm.weight, norm.bias].map(|vector| self.vector(vector));
        self.write_input(self.pass.patches(), norm.group, norm.group);
        let norm = NormWeights { weight, bias, epsilon: norm.epsilon, kind: LAYER_NORM, ..NormWeights::default() };
        self.add_and_norm(NormArgs { out: self.workspace.input, norm, bound, ..NormArgs::default() })
    }

    fn attention(&mut self) -> Result<()> {
        let Context { kernels, stream, .. } = self.context;
        let (shape, patches) = (self.pass.shape, self.pass.patches());
        let (padded, block_lines) = flash_width(&shape)?;
        let Workspace { input: out, output: x, rotations, heads: [queries, keys, values], capacity, .. } =
            self.workspace;
        let args = HeadArgs {
            out,
            x,
            bias: std::mem::take(&mut self.bias),
            rotations,
            queries,
            keys,
            values,
            grid: self.grid(),
            heads: shape.heads as i32,
            head_width: shape.head_width() as i32,
            padded: padded as i32,
            capacity: capacity as i32,
        };
        kernels.split_heads.launch(stream, Grid::new([capacity / 32, shape.heads, 1], 256), &args)?;

        let attention = AttentionArgs {
            partials: x,
            cache: KvLayer { kv_heads: args.heads, ..KvLayer::default() },
            rows: patches as i32,
            heads: args.heads,
            key_width: args.padded,
            value_width: args.padded,
            scale: (shape.head_width() as f32).sqrt().recip(),
            ..AttentionArgs::default()
        };
        let flash = FlashArgs {
            attention,
            queries,
            keys,
            values,
            width: args.padded,
            key_width: args.padded,
            lines: args.capacity,
            capacity: args.capacity,
            // Rows that stand after all the keys see them all.
            position: args.capacity,
            end: patches as i32,
            ..FlashArgs::default()
        };
        let kernel = match padded {
            64 => &kernels.flash_64,
            80 => &kernels.flash_80,
            _ => &kernels.flash_128,
        };
        kernel.launch(stream, Grid::new([patches.div_ceil(block_lines), shape.heads, 1], FLASH_THREADS), &flash)?;
        kernels.join_heads.launch(stream, self.write_input(patches, shape.width, shape.width), &args)
    }

    fn gelu(&mut self, kind: Gelu) -> Result<()> {
        let Extent { rows, width, .. } = self.output;
        let padded = width.next_multiple_of(COLUMN_STEP);
        let args = GeluArgs {
            out: self.workspace.input,
            x: self.workspace.output,
            bias: std::mem::take(&mut self.bias),
            width: width as i32,
            padded: padded as i32,
            is_erf: (kind == Gelu::Erf).into(),
            unused: 0,
        };
        let grid = self.write_input(rows, width, padded);
        self.context.kernels.gelu.launch(&self.context.stream, grid, &args)
    }
}

//! A matmul whose weights are plain rows of halves already.

use super::tile::Form;
use super::{Arithmetic, ExpandScratch, Matmul, Vectors};
use crate::Result;
use crate::error::error;
use crate::gpu::Context;
use crate::gpu::args::{Activations, GemmArgs, ProjectPart, Weights};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::quant::Format;

/// Queues `out = matrix · x`. The matrix has these rows and columns, and the columns are a multiple of 32.
pub fn multiply_halves(
    context: &Context,
    out: Ptr<f32>,
    (matrix, [rows, columns]): (Ptr<u16>, [usize; 2]),
    x: Activations,
    vectors: usize,
) -> Result<()> {
    let (data, format) = (matrix.cast(), Format::F16 as i32);
    let weights = Weights { data, format, rows: rows as i32, columns: columns as i32, ..Weights::default() };
    let matmul = Matmul {
        arithmetic: Arithmetic { context, is_short_prompt: false },
        scratch: ExpandScratch { weights: matrix, capacity: rows * columns, rests: Ptr::NULL },
        x,
        vectors: &Vectors::Dense(vectors),
        gathers: false,
    };
    let tile = matmul.default_tile(&[(out, weights)]);
    let (Some(kernel), Form::Expanded(shape) | Form::Warpgroup(shape)) = (matmul.kernel(tile, &weights), tile.form)
    else {
        return Err(error!(Internal, "gemm_{tile} cannot run here"));
    };
    let blocks = rows.div_ceil(shape.rows as usize);
    let mut args = GemmArgs { x, vectors: vectors as i32, ..GemmArgs::default() };
    args.parts[0] = ProjectPart { out, weights, end_block: blocks as i32, ..ProjectPart::default() };
    let grid = Grid::new([vectors.div_ceil(shape.vectors as usize), blocks, 1], shape.threads());
    kernel.launch(&context.stream, grid.sharing(shape.shared_bytes()), &args)
}

//! The operations that a vision encoder is written in.
//!
//! They form a chain over all the patches of one image. `patches`, `norm`, `attention` and `gelu` write the *input* of
//! the next `project`. That writes the *output*, which the next operation reads, and `add` joins it to the *residual*.
//! The last output is the result.
//!
//! Nothing is loaded beforehand. A backend reads each matrix from its file as its turn comes, so an engine that is
//! shown no image spends no memory on the encoder.

use std::sync::atomic::AtomicBool;

use super::{Declared, Linear, Matrix, Norm, Pairing, Rope};
use crate::Result;
use crate::images::Pixels;

/// So many patches, in a square of two by two, make a token.
pub const MERGED: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gelu {
    /// The approximation.
    Tanh,
    Erf,
}

pub trait EncoderOps {
    /// Starts the residual as a square table of positions, resized bilinearly with its corners aligned.
    fn positions(&mut self, table: Matrix) -> Result<()>;
    /// Each patch's pixels a channel at a time, as `(value / 255 - mean) / deviation`.
    fn patches(&mut self, mean: [f32; 3], deviation: [f32; 3]) -> Result<()>;
    /// A matrix that is several times as wide as the input takes so many neighbouring rows as one.
    fn project(&mut self, linear: &Linear) -> Result<()>;
    fn add(&mut self) -> Result<()>;
    /// Of the residual.
    fn norm(&mut self, norm: &Norm) -> Result<()>;
    /// Every patch attends to all. The output holds queries, keys and values, and [`EncoderPass::rotations`] apply.
    fn attention(&mut self) -> Result<()>;
    fn gelu(&mut self, kind: Gelu) -> Result<()>;
}

pub type EncoderProgram<'a> = &'a dyn Fn(&mut dyn EncoderOps) -> Result<()>;

/// All that a backend's memory for an image follows from.
#[derive(Debug, Clone, Copy)]
pub struct EncoderShape {
    /// The pixels along a patch's side.
    pub patch: usize,
    /// Of the residual.
    pub width: usize,
    pub heads: usize,
    /// Of the widest input or output, for each patch.
    pub widest: usize,
    /// The most weights in a matrix.
    pub largest_matrix: usize,
    /// The values in all vectors.
    pub vector_values: usize,
    /// In the largest image.
    pub most_patches: usize,
}

impl EncoderShape {
    /// `weights` are those of a whole encoder.
    pub fn new(weights: &Declared, patch: usize, width: usize, heads: usize, most_patches: usize) -> Self {
        Self {
            patch,
            width,
            heads,
            widest: weights.buffer_widths.iter().copied().max().unwrap_or(0),
            largest_matrix: weights.matrices.iter().map(|matrix| matrix.count * matrix.columns).max().unwrap_or(0),
            vector_values: weights.vectors.iter().map(Vec::len).sum(),
            most_patches,
        }
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }
}

/// One image on its way through an encoder.
pub struct EncoderPass<'a> {
    pub shape: EncoderShape,
    /// What the program's handles stand for.
    pub weights: &'a Declared,
    /// Each side is a whole number of tokens.
    pub pixels: &'a Pixels,
    pub rope_base: f32,
    pub cancelled: Option<&'a AtomicBool>,
}

impl EncoderPass<'_> {
    /// The rows and the columns of patches.
    pub fn grid(&self) -> [usize; 2] {
        [self.pixels.height, self.pixels.width].map(|side| side / self.shape.patch)
    }

    pub fn patches(&self) -> usize {
        self.grid().iter().product()
    }

    /// A patch's row and column. The patches of one token stand together.
    pub fn place(&self, patch: usize) -> [usize; 2] {
        let (token, across) = (patch / MERGED, self.grid()[1] / 2);
        [token / across * 2 + patch / 2 % 2, token % across * 2 + patch % 2]
    }

    /// For each row or column, the cosines and sines of a quarter of a head's width. The first half of a head's pairs
    /// turn with the patch's row, and the second half with its column.
    pub fn rotations(&self) -> Vec<[f32; 2]> {
        let rope = Rope::new(self.shape.head_width() / 4, self.rope_base, Pairing::Halves);
        let [rows, columns] = self.grid();
        (0..rows.max(columns)).flat_map(|position| rope.rotation(position, [0; 3])).collect()
    }
}

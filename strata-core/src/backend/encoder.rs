//! The operations that a vision encoder is written in.
//!
//! They form a chain over all the patches of one image. `patches`, `norm`, `attention` and `gelu` write the *input* of
//! the next `project`. That writes the *output*, which the next operation reads, and `add` joins it to the *residual*.
//! The last output is the result.
//!
//! Nothing is loaded beforehand. A backend reads each matrix from its file as its turn comes, so an engine that is
//! shown no image spends no memory on the encoder.

use std::sync::atomic::AtomicBool;

use super::{Declared, EncoderShape, Linear, Matrix, Norm, Pairing, Rope};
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

//! The VRAM that an image takes while it is encoded.

use super::stream::SLOTS;
use crate::Result;
use crate::backend::{EncoderShape, MERGED};
use crate::error::error;
use crate::gpu::args::{Activations, FLASH_THREADS};
use crate::gpu::flash::block_lines;
use crate::gpu::pointer::{Cursor, Ptr};

/// A matmul's input is padded to a multiple of this where its width would not suit the tiles.
pub const COLUMN_STEP: usize = 64;
const FLASH_WIDTHS: [usize; 3] = [64, 80, 128];

pub struct Workspace {
    pub pixels: Ptr<u8>,
    pub vectors: Ptr<f32>,
    pub rotations: Ptr<f32>,
    pub matrices: [Ptr<u16>; SLOTS],
    pub residual: Ptr<f32>,
    pub input: Activations,
    pub output: Ptr<f32>,
    /// Queries, keys and values.
    pub heads: [Ptr<u16>; 3],
    /// The patches that those hold.
    pub capacity: usize,
}

/// The width that a head is padded to, and the lines in a block of its flash kernel.
pub fn flash_width(shape: &EncoderShape) -> Result<(usize, usize)> {
    let width = shape.head_width();
    let found = FLASH_WIDTHS.into_iter().find(|&padded| padded >= width).map(|padded| (padded, block_lines(padded)));
    found
        .ok_or_else(|| error!(Config, "the vision encoder's heads have {width} values; the GPU kernels take up to 128"))
}

/// The most halves in a matrix, once its rows are padded.
pub fn matrix_halves(shape: &EncoderShape) -> usize {
    shape.largest_matrix + COLUMN_STEP * MERGED * shape.widest
}

impl Workspace {
    pub fn new(cursor: &mut Cursor, shape: &EncoderShape, patches: usize) -> Self {
        let padded = flash_width(shape).map_or(0, |(padded, _)| padded);
        let capacity = patches.next_multiple_of(FLASH_THREADS);
        Self {
            pixels: cursor.take(patches * 3 * shape.patch * shape.patch),
            vectors: cursor.take(shape.vector_values),
            // The longer side has at most half of the patches.
            rotations: cursor.take(patches * shape.head_width() / 4),
            matrices: std::array::from_fn(|_| cursor.take(matrix_halves(shape))),
            residual: cursor.take(patches * shape.width),
            input: Activations {
                halves: cursor.take(patches * (shape.widest + COLUMN_STEP)),
                half_scales: cursor.take(patches),
                ..Activations::default()
            },
            output: cursor.take(patches * shape.widest.max(shape.heads * (padded + 4))),
            heads: std::array::from_fn(|_| cursor.take(shape.heads * capacity * padded)),
            capacity,
        }
    }

    pub fn bytes(shape: &EncoderShape, patches: usize) -> usize {
        Cursor::measure(|cursor| Self::new(cursor, shape, patches))
    }
}

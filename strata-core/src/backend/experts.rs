//! Routed experts as they lie in the model's files, and packed in RAM or VRAM.

use crate::gguf::Rows;
use crate::pool::CACHE_LINE;
use crate::quant::arithmetic::Activation;
use crate::quant::{Format, packed_bytes};

/// The size of `source` once packed.
pub fn packed_size(source: &Rows) -> usize {
    packed_bytes(source.format, source.count, source.columns)
}

/// Where an expert's three matrices lie in the model's files.
#[derive(Debug, Clone)]
pub struct ExpertRows {
    pub gate: Rows,
    pub up: Rows,
    pub down: Rows,
}

impl ExpertRows {
    pub fn matrices(&self) -> [&Rows; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

/// One layer's experts, of which a row is routed to `used`.
#[derive(Clone)]
pub struct ExpertLayer {
    pub sources: Vec<ExpertRows>,
    pub used: usize,
    pub activation: Activation,
}

impl ExpertLayer {
    /// The first expert, which has the shape and formats of them all.
    pub fn shape(&self) -> &ExpertRows {
        &self.sources[0]
    }

    pub fn layout(&self) -> ExpertLayout {
        ExpertLayout::of(self.shape())
    }
}

/// How the experts of a layer lie in their blobs: packed gate, up and down, each on a cache line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ExpertLayout {
    /// Of the input and the output.
    pub columns: usize,
    /// Of the hidden layer.
    pub width: usize,
    /// Of gate, up and down in the file.
    pub formats: [Format; 3],
    /// Of gate, up and down in the blob.
    pub offsets: [usize; 3],
    /// Of a blob; a multiple of 64.
    pub bytes: usize,
}

impl ExpertLayout {
    pub fn of(source @ ExpertRows { gate, up, down }: &ExpertRows) -> Self {
        let sizes = source.matrices().map(|source| packed_size(source).next_multiple_of(CACHE_LINE));
        Self {
            columns: gate.columns,
            width: gate.count,
            formats: [gate.format, up.format, down.format],
            offsets: [0, sizes[0], sizes[0] + sizes[1]],
            bytes: sizes.iter().sum(),
        }
    }

    /// An expert's matrices with their places in its blob.
    pub fn places<'a>(&self, source: &ExpertRows, blob: &'a mut [u8]) -> [(Rows, &'a mut [u8]); 3] {
        let (front, down) = blob.split_at_mut(self.offsets[2]);
        let (gate, up) = front.split_at_mut(self.offsets[1]);
        [(source.gate.clone(), gate), (source.up.clone(), up), (source.down.clone(), down)]
    }
}

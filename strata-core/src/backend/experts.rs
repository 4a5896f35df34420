//! Routed experts as they lie in the model's files, and packed in RAM or VRAM.

use std::sync::Arc;

use crate::gguf::Rows;
use crate::pool::CACHE_LINE;
use crate::quant::arithmetic::Activation;
use crate::quant::{Format, packed_bytes};

/// The size of `source` once packed.
pub fn packed_size(source: &Rows) -> usize {
    packed_bytes(source.format, source.count, source.columns)
}

/// Each part of a blob starts on a cache line.
fn part_size(source: &Rows) -> usize {
    packed_size(source).next_multiple_of(CACHE_LINE)
}

/// Where an expert's three matrices lie in the model's files.
#[derive(Debug, Clone)]
pub struct ExpertRows {
    pub gate: Rows,
    pub up: Rows,
    pub down: Rows,
    /// Of gate, up and down. Each is one column of F32, which packing leaves a plain vector.
    pub biases: Option<Arc<[Rows; 3]>>,
}

impl ExpertRows {
    pub fn new(gate: Rows, up: Rows, down: Rows) -> Self {
        Self { gate, up, down, biases: None }
    }

    /// In the order of a blob: each matrix, followed by any bias. A GPU needs `down` later than the others.
    pub fn parts(&self) -> impl Iterator<Item = &Rows> + Clone + Send {
        let bias = |index: usize| self.biases.as_ref().map(|biases| &biases[index]);
        self.matrices().into_iter().enumerate().flat_map(move |(index, matrix)| [matrix].into_iter().chain(bias(index)))
    }

    /// The parts with their places in a blob.
    pub fn places<'a>(&self, mut blob: &'a mut [u8]) -> impl Iterator<Item = (Rows, &'a mut [u8])> + Send {
        self.parts().map(move |part| (part.clone(), blob.split_off_mut(..part_size(part)).expect("a blob holds all")))
    }

    /// The parts with their offsets in a blob.
    pub fn offsets(&self) -> impl Iterator<Item = (&Rows, usize)> {
        self.parts().scan(0, |next, part| Some((part, std::mem::replace(next, *next + part_size(part)))))
    }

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

/// How the experts of a layer lie in their blobs.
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
    /// From each of those to its bias.
    pub bias_offsets: Option<[usize; 3]>,
    /// Of a blob; a multiple of 64.
    pub bytes: usize,
}

impl ExpertLayout {
    pub fn of(source: &ExpertRows) -> Self {
        let matrices = source.matrices();
        let own = matrices.map(part_size);
        let biases = source.biases.as_deref().map_or([0; 3], |biases| biases.each_ref().map(part_size));
        let [gate, up, down] = [0, 1, 2].map(|index| own[index] + biases[index]);
        Self {
            columns: source.gate.columns,
            width: source.gate.count,
            formats: matrices.map(|matrix| matrix.format),
            offsets: [0, gate, gate + up],
            bias_offsets: source.biases.as_ref().map(|_| own),
            bytes: gate + up + down,
        }
    }
}

//! Every step of a vision encoder, on a made-up image.

use super::compare::{HALF, Reading};
use super::operation::{EPSILON, matrix};
use super::weights::{WEIGHT_RMS, WeightFile};
use crate::Result;
use crate::backend::*;
use crate::images::Pixels;
use crate::quant::Format::{self, BF16, F16};

const HEADS: usize = 4;
const PATCH: usize = 4;
const TABLE_SIDE: usize = 3;
/// It needs padding, as the real one does.
const HIDDEN: usize = 80;
const OUT: usize = 96;

type Step = Box<dyn Fn(&mut dyn EncoderOps) -> Result<()>>;

struct Weights {
    file: WeightFile,
    declared: Declared,
}

impl Weights {
    fn matrix(&mut self, format: Format, rows: usize, columns: usize) -> Result<Matrix> {
        Ok(self.declared.declare_matrix(self.file.random(matrix(format, rows, columns))?))
    }

    fn vector(&mut self, len: usize, middle: f32, spread: f32) -> Option<Vector> {
        Some(self.declared.declare_vector(self.file.values(len, middle, spread)))
    }

    fn linear(&mut self, format: Format, rows: usize, columns: usize) -> Result<Linear> {
        self.declared.declare_buffer(rows.max(columns));
        Ok(Linear { matrix: self.matrix(format, rows, columns)?, bias: self.vector(rows, 0.0, 0.5) })
    }
}

/// Makes up the weights and the image. The result runs them on a backend. A `large` image crosses the edges of the tiles.
pub fn prepare(head_width: usize, large: bool) -> Result<impl Fn(Box<dyn Loader>) -> Result<Vec<Reading>>> {
    let width = HEADS * head_width;
    let mut weights = Weights { file: WeightFile::new()?, declared: Declared::default() };
    // The outputs of a projection after it are then about 1 in size.
    let gain = (WEIGHT_RMS * (width as f32).sqrt()).recip();
    let (weight, bias) = (weights.vector(width, gain, gain / 2.0), weights.vector(width, 0.0, gain / 2.0));
    let norm = Norm { kind: NormKind::Layer, weight, bias, group: width, epsilon: EPSILON };
    let table = weights.matrix(F16, TABLE_SIDE * TABLE_SIDE, width)?;
    let embedding = weights.linear(F16, width, 3 * PATCH * PATCH)?;
    let [qkv, attended] = [weights.linear(BF16, 3 * width, width)?, weights.linear(F16, OUT, width)?];
    let [up, merge, down] = [
        weights.linear(F16, HIDDEN, width)?,
        weights.linear(F16, HIDDEN, MERGED * width)?,
        weights.linear(F16, OUT, HIDDEN)?,
    ];
    let mlp = move |up: Linear, kind| -> Step {
        Box::new(move |ops| ops.project(&up).and_then(|()| ops.gelu(kind)).and_then(|()| ops.project(&down)))
    };
    let attention: Step =
        Box::new(move |ops| ops.project(&qkv).and_then(|()| ops.attention()).and_then(|()| ops.project(&attended)));
    let branches = [("attention", attention), ("MLP", mlp(up, Gelu::Tanh)), ("merger", mlp(merge, Gelu::Erf))];

    let [rows, columns] = if large { [10, 14] } else { [2, 4] };
    let values = weights.file.values(3 * rows * columns * PATCH * PATCH, 128.0, 128.0);
    let pixels = Pixels {
        width: columns * PATCH,
        height: rows * PATCH,
        rgb: values.into_iter().map(|value| value as u8).collect(),
    };
    let weights = weights.declared;
    let shape = EncoderShape::new(&weights, PATCH, width, HEADS, rows * columns);
    Ok(move |mut loader: Box<dyn Loader>| {
        loader.declared().encoder = Some(shape);
        let mut backend = loader.load(1, &|_, _| Ok(()))?;
        let pass = EncoderPass { shape, weights: &weights, pixels: &pixels, rope_base: 100.0, cancelled: None };
        let read = |(name, branch): &(&'static str, Step)| {
            let values = backend.encode(&pass, &|ops| {
                ops.positions(table)?;
                ops.patches([0.5, 0.4, 0.6], [0.5, 0.3, 0.7])?;
                ops.project(&embedding)?;
                ops.add()?;
                ops.norm(&norm)?;
                branch(ops)
            })?;
            Ok(Reading { operation: 0, name, is_chunk: true, tolerance: HALF, width: OUT, values })
        };
        branches.iter().map(read).collect()
    })
}

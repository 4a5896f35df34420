//! Where each value of a GGUF tensor lies in the checkpoint.

use std::sync::Arc;

use crate::Result;
use crate::gguf::Rows;
use crate::quant::{Format, decode};

/// From a place in the GGUF tensor to the one in the checkpoint.
type Map = Arc<dyn Fn(usize) -> usize + Send + Sync>;

/// A tensor of the checkpoint.
#[derive(Clone)]
pub struct Stored {
    pub rows: Rows,
    /// For FP8: a factor for each block, and a block's rows and columns.
    pub scales: Option<(Rows, [usize; 2])>,
}

impl Stored {
    fn read(&self, row: usize) -> Result<Vec<f32>> {
        let mut values = read_row(&self.rows, row)?;
        if let Some((scales, [rows, columns])) = &self.scales {
            for (block, scale) in values.chunks_mut(*columns).zip(read_row(scales, row / rows)?) {
                block.iter_mut().for_each(|value| *value *= scale);
            }
        }
        Ok(values)
    }
}

fn read_bytes(rows: &Rows, row: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; rows.row_bytes()];
    rows.read(row, &mut bytes).map(|()| bytes)
}

fn read_row(rows: &Rows, row: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; rows.columns];
    decode(rows.format, &read_bytes(rows, row)?, &mut values);
    Ok(values)
}

/// Some tensors of one shape, with their rows one after another, and how to rearrange them.
#[derive(Clone)]
pub struct View {
    pub parts: Vec<Stored>,
    row: Map,
    column: Option<Map>,
    value: Option<fn(f32) -> f32>,
    /// The rows of each GGUF matrix, if those are the checkpoint's columns.
    transposed: Option<usize>,
}

impl View {
    pub fn new(parts: Vec<Stored>) -> Self {
        Self { parts, row: Arc::new(|row| row), column: None, value: None, transposed: None }
    }

    pub fn rows(self, row: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        Self { row: Arc::new(row), ..self }
    }

    pub fn columns(self, column: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        Self { column: Some(Arc::new(column)), ..self }
    }

    pub fn values(self, value: fn(f32) -> f32) -> Self {
        Self { value: Some(value), ..self }
    }

    /// Transposes each matrix, once its rows and columns are picked, to one of `rows` rows.
    pub fn transposed(self, rows: usize) -> Self {
        Self { transposed: Some(rows), ..self }
    }

    /// Fills `out` with rows of `columns` values, from row `first` on.
    pub fn read(&self, first: usize, columns: usize, out: &mut [f32]) -> Result<()> {
        if let Some(rows) = self.transposed {
            let end = first + out.len() / columns;
            for matrix in first / rows..end.div_ceil(rows) {
                for column in 0..columns {
                    let stored = self.stored_row(matrix * columns + column)?;
                    for row in first.max(matrix * rows)..end.min((matrix + 1) * rows) {
                        out[(row - first) * columns + column] = self.pick(&stored, row % rows);
                    }
                }
            }
            return Ok(());
        }
        for (row, out) in (first..).zip(out.chunks_mut(columns)) {
            let stored = self.stored_row(row)?;
            (0..).zip(out).for_each(|(column, value)| *value = self.pick(&stored, column));
        }
        Ok(())
    }

    fn stored_row(&self, row: usize) -> Result<Vec<f32>> {
        let row = (self.row)(row);
        let each = self.parts[0].rows.count;
        self.parts[row / each].read(row % each)
    }

    fn pick(&self, stored: &[f32], column: usize) -> f32 {
        let value = stored[self.column.as_ref().map_or(column, |map| map(column))];
        self.value.map_or(value, |change| change(value))
    }
}

/// Rows that are in MXFP4 already, as bytes: the codes with two neighbours in each, and the exponents apart.
pub struct Mxfp4 {
    pub codes: Rows,
    pub exponents: Rows,
    /// Row `r` of the GGUF tensor is row `first + r * step` of these.
    pub first: usize,
    pub step: usize,
}

impl Mxfp4 {
    /// Fills `out` with a row's blocks, in which a byte has codes that are 16 apart.
    pub fn read(&self, row: usize, out: &mut [u8]) -> Result<()> {
        let row = self.first + row * self.step;
        let codes = read_bytes(&self.codes, row)?;
        let blocks = out.chunks_mut(Format::MXFP4.block_bytes());
        for ((block, codes), exponent) in blocks.zip(codes.chunks(16)).zip(read_bytes(&self.exponents, row)?) {
            let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
            block[0] = exponent;
            (0..).zip(&mut block[1..]).for_each(|(index, byte)| *byte = code(index) | code(index + 16) << 4);
        }
        Ok(())
    }
}

pub enum Source {
    View(View),
    /// `None` where only the config has been read.
    Mxfp4(Option<Mxfp4>),
    /// A vector that follows from the config.
    Computed(Vec<f32>),
}

impl From<View> for Source {
    fn from(view: View) -> Self {
        Self::View(view)
    }
}

//! Where some rows of a tensor lie on disk.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Result;
use crate::error::error;
use crate::os::{self, At, Mapping};
use crate::quant::Format;

/// One open file of a model.
#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    pub file: File,
}

/// Rows of a tensor, in the file's block format. Cheap to clone, and readable from any thread.
#[derive(Debug, Clone)]
pub struct Rows {
    pub shard: Arc<Shard>,
    /// The tensor's, for errors.
    pub name: Arc<str>,
    pub offset: u64,
    pub format: Format,
    pub count: usize,
    pub columns: usize,
    /// The bytes in the file from the end of a row to the start of the next, which are other columns.
    pub gap: usize,
    /// What the stored values are multiplied by, if the tensor has a `.scale`.
    pub scales: Option<Arc<Scales>>,
    /// Each row's number from `offset` on, unless they are consecutive.
    pub picked: Option<Arc<[usize]>>,
}

/// A factor for each matrix of a tensor. Packing applies it, and [`Rows::read`] does not.
#[derive(Debug)]
pub struct Scales {
    /// Where the tensor starts in its file.
    pub offset: u64,
    pub matrix_bytes: u64,
    pub values: Vec<f32>,
}

impl Rows {
    pub fn new(shard: Arc<Shard>, name: &str, offset: u64, format: Format, count: usize, columns: usize) -> Self {
        Self { shard, name: name.into(), offset, format, count, columns, gap: 0, scales: None, picked: None }
    }

    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.count * self.row_bytes()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.count);
        if self.picked.is_some() {
            return self.pick(rows);
        }
        Self { offset: self.offset_of(rows.start), count: rows.len(), ..self.clone() }
    }

    /// Any rows of one matrix, in this order.
    pub fn pick(&self, rows: impl Iterator<Item = usize>) -> Self {
        let picked: Arc<[usize]> = rows.inspect(|&row| assert!(row < self.count)).map(|row| self.number(row)).collect();
        Self { count: picked.len(), picked: Some(picked), ..self.clone() }
    }

    /// Some whole blocks of each row.
    pub fn slice_columns(&self, columns: Range<usize>) -> Self {
        let is_whole = [columns.start, columns.end].iter().all(|end| end.is_multiple_of(self.format.block_values()));
        assert!(is_whole && columns.end <= self.columns);
        Self {
            offset: self.offset + self.format.bytes(columns.start) as u64,
            columns: columns.len(),
            gap: self.gap + self.format.bytes(self.columns - columns.len()),
            ..self.clone()
        }
    }

    /// The factor of the matrix in which these rows start, if it has one.
    pub fn scale(&self) -> Option<f32> {
        let Scales { offset, matrix_bytes, values } = self.scales.as_deref()?;
        Some(values[((self.offset - offset) / matrix_bytes) as usize])
    }

    /// The same rows for one thread's many small reads.
    pub fn for_own_thread(&self) -> Self {
        let Shard { path, file } = &*self.shard;
        let Some(file) = os::reopen(file) else { return self.clone() };
        Self { shard: Arc::new(Shard { path: path.clone(), file }), ..self.clone() }
    }

    fn number(&self, row: usize) -> usize {
        self.picked.as_ref().map_or(row, |picked| picked[row])
    }

    fn is_one_piece(&self) -> bool {
        self.gap == 0 && self.picked.is_none()
    }

    fn offset_of(&self, row: usize) -> u64 {
        self.offset + (self.number(row) * (self.row_bytes() + self.gap)) as u64
    }

    fn span(&self) -> Range<u64> {
        let count = self.picked.as_ref().and_then(|picked| picked.iter().max()).map_or(self.count, |last| last + 1);
        self.offset..self.offset + (count * (self.row_bytes() + self.gap)) as u64 - self.gap as u64
    }

    /// Has the disk start on these rows.
    pub fn will_read(&self) {
        os::will_read(&self.shard.file, self.span());
    }

    /// Fills `out` with the bytes that start at row `first`.
    pub fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        assert!(first * self.row_bytes() + out.len() <= self.bytes());
        let Shard { path, file } = &*self.shard;
        let run = if self.is_one_piece() { usize::MAX } else { self.row_bytes() };
        (out.chunks_mut(run).zip(first..).try_for_each(|(out, row)| At(file, self.offset_of(row)).read_exact(out)))
            .map_err(|cause| error!(File, "{}: {cause}", path.display()))
    }
}

/// A part of a tensor as memory.
pub struct MappedRows {
    shard: Arc<Shard>,
    mapping: Mapping,
}

impl MappedRows {
    /// Rows that are read only once, if it is better to keep them out of the file cache.
    pub fn unbuffered(rows: &Rows) -> Option<Self> {
        let mapping = rows.is_one_piece().then(|| Mapping::unbuffered(&rows.shard.file, rows.span()))??;
        Some(Self { shard: rows.shard.clone(), mapping })
    }

    /// Maps the rows from `first` to `last` where the file cache holds them.
    pub fn new(first: &Rows, last: &Rows) -> Result<Self> {
        let shard = first.shard.clone();
        let mapping = Mapping::new(&shard.file, first.offset..last.span().end)
            .map_err(|cause| error!(File, "{}: cannot map the file: {cause}", shard.path.display()))?;
        Ok(Self { shard, mapping })
    }

    /// The bytes of `rows`, if they lie here in one piece and can be read.
    pub fn get(&self, rows: &Rows) -> Option<&[u8]> {
        (Arc::ptr_eq(&self.shard, &rows.shard) && rows.is_one_piece()).then(|| self.mapping.get(rows.span()))?
    }
}

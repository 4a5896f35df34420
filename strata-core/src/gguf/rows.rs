//! Where some rows of a tensor lie on disk.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::Result;
use crate::error::error;
use crate::os::{self, Mapping};
use crate::quant::Format;

/// One open file of a model.
#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    pub file: File,
}

/// Consecutive rows of a tensor, in the file's block format. Cheap to clone, and readable from any thread.
#[derive(Debug, Clone)]
pub struct Rows {
    pub shard: Arc<Shard>,
    /// The tensor's, for errors.
    pub name: Arc<str>,
    pub offset: u64,
    pub format: Format,
    pub count: usize,
    pub columns: usize,
}

impl Rows {
    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.count * self.row_bytes()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.count);
        Self { offset: self.offset + (rows.start * self.row_bytes()) as u64, count: rows.len(), ..self.clone() }
    }

    /// The same rows for one thread's many small reads. Those through a shared open file all contend for its count.
    pub fn for_own_thread(&self) -> Self {
        let Shard { path, file } = &*self.shard;
        let Ok(file) = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())) else { return self.clone() };
        Self { shard: Arc::new(Shard { path: path.clone(), file }), ..self.clone() }
    }

    fn span(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes() as u64
    }

    /// Has the disk start on these rows.
    pub fn will_read(&self) {
        os::will_read(&self.shard.file, self.span());
    }

    /// Fills `out` with the bytes that start at row `first`.
    pub fn read(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let start = first * self.row_bytes();
        assert!(start + out.len() <= self.bytes());
        let Shard { path, file } = &*self.shard;
        file.read_exact_at(out, self.offset + start as u64).map_err(|cause| error!(File, "{}: {cause}", path.display()))
    }
}

/// A part of a tensor, read where the file cache holds it.
pub struct MappedRows {
    shard: Arc<Shard>,
    mapping: Mapping,
}

impl MappedRows {
    /// Maps the rows from `first` to `last`.
    pub fn new(first: &Rows, last: &Rows) -> Result<Self> {
        let shard = first.shard.clone();
        let mapping = Mapping::new(&shard.file, first.offset..last.span().end)
            .map_err(|cause| error!(File, "{}: cannot map the file: {cause}", shard.path.display()))?;
        Ok(Self { shard, mapping })
    }

    /// The bytes of `rows`, if they lie here and can be read.
    pub fn get(&self, rows: &Rows) -> Option<&[u8]> {
        Arc::ptr_eq(&self.shard, &rows.shard).then(|| self.mapping.get(rows.span()))?
    }
}

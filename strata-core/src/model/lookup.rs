//! Embedding tables. They stay in the file, as a token needs a few rows of gigabytes.

use std::num::NonZero;
use std::thread;

use crate::error::ensure;
use crate::gguf::Rows;
use crate::{Result, quant};

/// With fewer values than this for each, threads cost more than they save.
const VALUES_PER_THREAD: usize = 1 << 17;

pub struct Table {
    rows: Rows,
    scale: f32,
}

impl Table {
    pub fn new(rows: Rows, scale: f32) -> Self {
        Self { rows, scale }
    }

    pub fn len(&self) -> usize {
        self.rows.count
    }

    /// Replaces `out` by the scaled rows, one after another.
    pub fn look_up(&self, indices: &[usize], out: &mut Vec<f32>) -> Result<()> {
        let Rows { count, columns, .. } = self.rows;
        for &index in indices {
            ensure!(index < count, InvalidInput, "token {index} is past the vocabulary of {count}");
        }
        out.resize(indices.len() * columns, 0.0);
        let useful_threads = out.len() / VALUES_PER_THREAD;
        if useful_threads < 2 {
            return self.read(indices, out);
        }
        let share = indices.len().div_ceil(useful_threads.min(thread::available_parallelism().map_or(1, NonZero::get)));
        thread::scope(|scope| {
            let parts = indices.chunks(share).zip(out.chunks_mut(share * columns));
            let readers: Vec<_> = parts.map(|(indices, out)| scope.spawn(|| self.read(indices, out))).collect();
            readers
                .into_iter()
                .try_for_each(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn read(&self, indices: &[usize], out: &mut [f32]) -> Result<()> {
        thread_local!(static BYTES: std::cell::RefCell<Vec<u8>> = const { std::cell::RefCell::new(Vec::new()) });
        BYTES.with_borrow_mut(|bytes| {
            bytes.resize(self.rows.row_bytes(), 0);
            for (&index, row) in indices.iter().zip(out.chunks_exact_mut(self.rows.columns)) {
                self.rows.read(index, bytes)?;
                quant::decode(self.rows.format, bytes, row);
                row.iter_mut().for_each(|value| *value *= self.scale);
            }
            Ok(())
        })
    }
}

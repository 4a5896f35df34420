//! Rows that are read before a look-up selects them, while the GPU computes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use super::reader::Reader;
use crate::gguf::Rows;

/// Some rows as they lie in the file.
#[derive(Default)]
pub struct RowsAhead {
    starts: HashMap<usize, usize>,
    bytes: Vec<u8>,
}

impl RowsAhead {
    /// Adds rows for as long as they are wanted. It ends at an error too, which their look-up will meet again.
    pub fn read(&mut self, rows: &Rows, indices: &[usize], are_wanted: impl Fn() -> bool) {
        let mut reader = Reader::new(rows, indices);
        self.bytes.reserve(indices.len() * rows.row_bytes());
        for (turn, &index) in indices.iter().enumerate() {
            if self.starts.contains_key(&index) {
                continue;
            }
            let start = self.bytes.len();
            self.bytes.resize(start + rows.row_bytes(), 0);
            if !are_wanted() || reader.read(turn, &mut self.bytes[start..]).is_err() {
                return;
            }
            self.starts.insert(index, start);
        }
    }

    pub fn get(&self, rows: &Rows, index: usize) -> Option<&[u8]> {
        self.starts.get(&index).map(|&start| &self.bytes[start..][..rows.row_bytes()])
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn clear(&mut self) {
        self.starts.clear();
        self.bytes.clear();
    }
}

/// A thread that reads the rows of a prompt's next chunk.
pub struct Background {
    pub first_index: usize,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<RowsAhead>>,
}

impl Background {
    /// Without a thread, the look-up is only slower.
    pub fn start(rows: &Rows, indices: Vec<usize>) -> Option<Self> {
        let first_index = *indices.first()?;
        let is_stopped = Arc::<AtomicBool>::default();
        let (rows, flag) = (rows.for_own_thread(), is_stopped.clone());
        let thread = thread::Builder::new().name("strata-rows".into()).spawn(move || {
            let mut ahead = RowsAhead::default();
            ahead.read(&rows, &indices, || !flag.load(Ordering::Relaxed));
            ahead
        });
        Some(Self { first_index, is_stopped, thread: Some(thread.ok()?) })
    }

    /// Gives what it has read so far. Several threads read the rest sooner than this one would.
    pub fn stop(&mut self) -> RowsAhead {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }

    #[cfg(all(test, unix))]
    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stop();
    }
}

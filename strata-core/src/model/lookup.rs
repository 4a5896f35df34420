//! Embedding tables. They stay in the file, as a token needs a few rows of gigabytes.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use crate::backend::Embeddings;
use crate::error::ensure;
use crate::gguf::Rows;
use crate::{Result, os, quant};

/// With fewer values than this for each, threads cost more than they save.
const VALUES_PER_THREAD: usize = 1 << 17;

/// A read that takes this long has gone to the disk.
const DISK: Duration = Duration::from_micros(20);
/// The rows that one thread has the disk read at once.
const IN_FLIGHT: usize = 1024;
/// Rows that were read ahead look cached, so a table counts as cold for this many look-ups after a slow read.
const COLD_LOOK_UPS: u32 = 64;

pub struct Table {
    rows: Rows,
    scale: f32,
    /// The look-ups for which it still counts as cold. Hints for a table that is all in the file cache only cost time.
    cold_for: Cell<u32>,
    selected: Vec<usize>,
}

impl Table {
    pub fn new(rows: Rows, scale: f32) -> Self {
        Self { rows, scale, cold_for: Cell::new(COLD_LOOK_UPS), selected: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.rows.count
    }

    pub fn width(&self) -> usize {
        self.rows.columns
    }

    pub fn is_cold(&self) -> bool {
        self.cold_for.get() > 0
    }

    pub fn row(&self, index: usize) -> Rows {
        self.rows.slice(index..index + 1)
    }

    /// Chooses the rows that the next look-up gives.
    pub fn select(&mut self, indices: impl IntoIterator<Item = usize>) -> Result<()> {
        self.selected.clear();
        self.selected.extend(indices);
        let count = self.len();
        for &index in &self.selected {
            ensure!(index < count, InvalidInput, "token {index} is past the vocabulary of {count}");
        }
        Ok(())
    }
}

impl Embeddings for Table {
    fn floats(&self) -> usize {
        self.selected.len() * self.rows.columns
    }

    fn write(&self, out: &mut [f32]) -> Result<()> {
        let was_slow = share_out(&self.rows, self.scale, &self.selected, out)?;
        self.cold_for.set(if was_slow { COLD_LOOK_UPS } else { self.cold_for.get().saturating_sub(1) });
        Ok(())
    }
}

/// [`read`] on as many threads as pay.
fn share_out(rows: &Rows, scale: f32, indices: &[usize], out: &mut [f32]) -> Result<bool> {
    let useful_threads = out.len() / VALUES_PER_THREAD;
    if useful_threads < 2 {
        return read(rows, scale, indices, out);
    }
    let share = indices.len().div_ceil(useful_threads.min(os::allowed_threads()));
    thread::scope(|scope| {
        let parts = indices.chunks(share).zip(out.chunks_mut(share * rows.columns));
        let read = |indices, out| read(&rows.for_own_thread(), scale, indices, out);
        let readers: Vec<_> = parts.map(|(indices, out)| scope.spawn(move || read(indices, out))).collect();
        readers.into_iter().try_fold(false, |any, reader| {
            Ok(any | reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    })
}

/// Tells whether any row came from the disk. After the first that does, the disk gets the next ones all at once.
fn read(rows: &Rows, scale: f32, indices: &[usize], out: &mut [f32]) -> Result<bool> {
    thread_local!(static BYTES: std::cell::RefCell<Vec<u8>> = const { std::cell::RefCell::new(Vec::new()) });
    BYTES.with_borrow_mut(|bytes| {
        bytes.resize(rows.row_bytes(), 0);
        let mut hinted = 0;
        let mut was_slow = false;
        for (turn, row) in out.chunks_exact_mut(rows.columns).enumerate() {
            let start = Instant::now();
            rows.read(indices[turn], bytes)?;
            if start.elapsed() >= DISK {
                let end = indices.len().min(turn + IN_FLIGHT);
                let next = &indices[hinted.max(turn + 1)..end];
                next.iter().for_each(|&index| rows.slice(index..index + 1).will_read());
                (hinted, was_slow) = (end, true);
            }
            quant::decode(rows.format, bytes, row);
            row.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(was_slow)
    })
}

// Only Linux can be told to drop a file from its cache.
#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use rustix::fs::{Advice, fadvise};

    use super::*;
    use crate::gguf::{ReadAhead, Shard};
    use crate::quant::{Format, random_blocks};

    /// The real table's rows, in a file on the build's disk that is not in the file cache.
    fn cold_table(count: usize) -> (Table, Vec<u8>) {
        let format = Format::IQ4_NL;
        let columns = 160;
        let period = 4099;
        let block = random_blocks(format, period * columns, 1);
        let mut file = tempfile::tempfile_in(strata_sim::repository().join("target")).unwrap();
        (0..count.div_ceil(period)).for_each(|_| file.write_all(&block).unwrap());
        file.sync_all().unwrap();
        let shard = Arc::new(Shard { path: "table".into(), file });
        let table = Table::new(Rows::new(shard, "table", 0, format, count, columns), 0.5);
        evict(&table);
        (table, block)
    }

    fn evict(table: &Table) {
        fadvise(&table.rows.shard.file, 0, None, Advice::DontNeed).unwrap();
    }

    fn random_rows(table: &Table, count: usize) -> Vec<usize> {
        (0..count).map(|_| fastrand::usize(..table.len())).collect()
    }

    #[test]
    fn rows_are_the_same_from_the_disk_and_from_the_cache() {
        let (mut table, block) = cold_table(200_000);
        let mut period = vec![0.0; block.len() / 90 * 160];
        quant::decode(table.rows.format, &block, &mut period);
        for count in [1, 3 * IN_FLIGHT, 64] {
            let indices = random_rows(&table, count);
            let values = indices.iter().flat_map(|index| &period[index * 160 % period.len()..][..160]);
            let expected: Vec<_> = values.map(|value| 0.5 * value).collect();
            table.select(indices).unwrap();
            evict(&table);
            for _ in 0..2 {
                let mut found = vec![0.0; table.floats()];
                table.write(&mut found).unwrap();
                assert!(found == expected, "{count} rows");
            }
        }
    }

    #[test]
    #[ignore = "a benchmark, which writes 8 GB"]
    fn benchmark_a_cold_table() {
        let mut table = cold_table(90_000_000).0;
        let mut ahead = ReadAhead::default();
        for (tokens, repeats) in [(4, 200), (4096, 3)].repeat(2) {
            let (mut times, mut found) = ([Duration::ZERO; 4], vec![1.0; 16 * tokens * 160]);
            for _ in 0..repeats {
                let indices = random_rows(&table, 16 * tokens);
                for (way, time) in times.iter_mut().enumerate() {
                    if way < 3 {
                        evict(&table);
                    }
                    if way == 2 {
                        ahead.request(indices.iter().map(|&index| table.row(index)).collect());
                        // About what an H100 takes for as many tokens.
                        thread::sleep(Duration::from_micros(200) * tokens as u32);
                    }
                    let start = Instant::now();
                    match way {
                        0 => indices.iter().for_each(|&index| table.rows.read(index, &mut [0; 90]).unwrap()),
                        _ => table.select(indices.iter().copied()).and_then(|()| table.write(&mut found)).unwrap(),
                    }
                    *time += start.elapsed() / repeats;
                }
            }
            let [serial, cold, ahead, cached] = times;
            println!(
                "{tokens} tokens: one by one {serial:.2?}, cold {cold:.2?}, read ahead {ahead:.2?}, cached {cached:.2?}"
            );
        }
    }
}

//! Embedding tables. They stay in the file, as a token needs a few rows of gigabytes.

mod ahead;
mod reader;

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};

use self::ahead::{Background, RowsAhead};
use self::reader::{IN_FLIGHT, Reader};
use crate::backend::Embeddings;
use crate::error::ensure;
use crate::gguf::Rows;
use crate::pool::Pool;
use crate::{Result, quant};

/// With fewer values than this for each, threads cost more than they save.
const VALUES_PER_THREAD: usize = 1 << 16;
/// A read from the file cache takes as long as decoding about this many values.
const VALUES_PER_READ: usize = 512;
/// One thread reads about so many rows in a draft step. The look-up's threads are quicker with any more.
const READS_PER_STEP: usize = 256;
/// Rows that were read ahead look cached, so a table counts as cold for this many look-ups after a slow read.
const COLD_LOOK_UPS: u32 = 64;

pub struct Table {
    rows: Rows,
    scale: f32,
    /// The look-ups for which it still counts as cold. Hints for a table that is all in the file cache only cost time.
    cold_for: Cell<u32>,
    selected: Vec<usize>,
    /// For the next look-up: the rows that are yet to be read ahead, and those that have been.
    expected: RefCell<Vec<usize>>,
    ahead: RefCell<RowsAhead>,
    /// For a later one, before which others may come.
    background: RefCell<Option<Background>>,
}

impl Table {
    pub fn new(rows: Rows, scale: f32) -> Self {
        Self {
            rows,
            scale,
            cold_for: Cell::new(COLD_LOOK_UPS),
            selected: Vec::new(),
            expected: RefCell::default(),
            ahead: RefCell::default(),
            background: RefCell::default(),
        }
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

    /// Names rows of the table for [`Table::look_ahead`].
    pub fn expect(&mut self, indices: &[usize]) {
        self.expected.get_mut().extend(indices);
    }

    /// Reads the first of the expected rows, so that the next look-up need not.
    pub fn look_ahead(&self) {
        let mut expected = self.expected.borrow_mut();
        self.ahead.borrow_mut().read(&self.rows, &expected[..expected.len().min(READS_PER_STEP)], || true);
        expected.clear();
    }

    /// Has a thread read rows of the table, for the look-up that starts with the first of them.
    pub fn read_in_background(&self, indices: Vec<usize>) {
        if !indices.is_empty() {
            self.background.replace(Background::start(&self.rows, indices));
        }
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

    /// [`read`] on as many threads as pay.
    fn share_out(&self, ahead: &RowsAhead, out: &mut [f32], pool: &mut Pool) -> Result<bool> {
        let Self { rows, scale, selected, .. } = self;
        let reads = selected.len().saturating_sub(ahead.len());
        let threads = pool.threads().min((out.len() + reads * VALUES_PER_READ) / VALUES_PER_THREAD);
        if threads < 2 {
            return read(rows, *scale, selected, ahead, out);
        }
        // Some threads are slower than others, so a long look-up has more tasks than threads.
        let share = selected.len().div_ceil(threads).min(2 * IN_FLIGHT);
        let has_met_the_disk = AtomicBool::new(false);
        pool.try_for_each_chunk(out, share * rows.columns, |task, out| {
            let indices = &selected[task * share..][..out.len() / rows.columns];
            if read(&rows.for_own_thread(), *scale, indices, ahead, out)? {
                has_met_the_disk.store(true, Ordering::Relaxed);
            }
            Ok(())
        })?;
        Ok(has_met_the_disk.into_inner())
    }
}

impl Embeddings for Table {
    fn floats(&self) -> usize {
        self.selected.len() * self.rows.columns
    }

    fn write(&self, out: &mut [f32], pool: &mut Pool) -> Result<()> {
        let is_for_this = |background: &mut Background| self.selected.first() == Some(&background.first_index);
        let from_background = self.background.borrow_mut().take_if(is_for_this).map(|mut thread| thread.stop());
        let mut ahead = self.ahead.borrow_mut();
        let written = self.share_out(from_background.as_ref().unwrap_or(&ahead), out, pool);
        ahead.clear();
        self.expected.borrow_mut().clear();
        self.cold_for.set(if written? { COLD_LOOK_UPS } else { self.cold_for.get().saturating_sub(1) });
        Ok(())
    }
}

/// Tells whether rows came from the disk.
fn read(rows: &Rows, scale: f32, indices: &[usize], ahead: &RowsAhead, out: &mut [f32]) -> Result<bool> {
    thread_local!(static BYTES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    BYTES.with_borrow_mut(|buffer| {
        buffer.resize(rows.row_bytes(), 0);
        let mut reader = Reader::new(rows, indices);
        for (turn, row) in out.chunks_exact_mut(rows.columns).enumerate() {
            let bytes = match ahead.get(rows, indices[turn]) {
                Some(bytes) => bytes,
                None => reader.read(turn, buffer).map(|()| &buffer[..])?,
            };
            quant::decode(rows.format, bytes, row);
            row.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(reader.has_met_the_disk())
    })
}

// Only Linux can be told to drop a file from its cache.
#[cfg(test)]
#[cfg(unix)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;
    use std::thread;
    use std::time::{Duration, Instant};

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
        for (count, threads) in [(1, 3), (3 * IN_FLIGHT, 1), (3 * IN_FLIGHT + 1, 3), (64, 3), (203, 7)] {
            let pool = &mut Pool::new(Some(threads)).unwrap();
            let indices = random_rows(&table, count);
            let values = indices.iter().flat_map(|index| &period[index * 160 % period.len()..][..160]);
            let expected: Vec<_> = values.map(|value| 0.5 * value).collect();
            table.select(indices).unwrap();
            evict(&table);
            for _ in 0..2 {
                let mut found = vec![0.0; table.floats()];
                table.write(&mut found, pool).unwrap();
                assert!(found == expected, "{count} rows");
            }
        }
    }

    #[test]
    fn rows_that_were_read_ahead_serve_one_look_up_without_the_file() {
        let mut table = cold_table(10_000).0;
        let look_up = |table: &mut Table, indices: &[usize]| {
            let mut found = vec![0.0; indices.len() * table.width()];
            let pool = &mut Pool::new(Some(2)).unwrap();
            table.select(indices.iter().copied()).and_then(|()| table.write(&mut found, pool)).map(|()| found)
        };
        let (window, chunk) = ([7, 9000, 7, 3], Vec::from_iter(100..5000));
        let expected = [&window[..], &chunk].map(|indices| look_up(&mut table, indices).unwrap());
        table.expect(&[9000]);
        table.look_ahead();
        table.read_in_background(chunk.clone());
        assert!(look_up(&mut table, &window).unwrap() == expected[0], "only one row was read ahead");
        assert!(look_up(&mut table, &chunk).unwrap() == expected[1], "the thread may have been stopped");

        table.read_in_background(chunk.clone());
        for indices in [[3, 500], [9000, 7]] {
            table.expect(&indices);
            table.look_ahead();
        }
        while !table.background.get_mut().as_ref().unwrap().has_ended() {
            thread::yield_now();
        }
        table.rows.shard.file.set_len(0).unwrap();
        assert!([&window[..], &chunk].map(|indices| look_up(&mut table, indices).unwrap()) == expected);
        table.expect(&[7]);
        table.look_ahead();
        assert!(look_up(&mut table, &[7]).is_err() && look_up(&mut table, &chunk).is_err());
    }

    #[test]
    #[ignore = "a benchmark, which writes 8 GB"]
    fn benchmark_a_cold_table() {
        let mut table = cold_table(90_000_000).0;
        let mut ahead = ReadAhead::default();
        let pool = &mut Pool::new(None).unwrap();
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
                        _ => {
                            table.select(indices.iter().copied()).and_then(|()| table.write(&mut found, pool)).unwrap()
                        }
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

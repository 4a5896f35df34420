//! The file tier: reads matrices from a model's files into the packed layout.

use std::cell::RefCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::compute::Route;
use crate::Result;
use crate::backend::packed_size;
use crate::gguf::{MappedRows, ReadAhead, Rows};
use crate::os::Pages;
use crate::pool::Pool;
use crate::quant::{TILE, pack, packed_bytes, rescale};

/// About how much is read at once; it stays in the second-level cache until it is packed.
const READ_BYTES: usize = 128 << 10;
/// About how much of a matrix one thread takes before another may help.
const PIECE_BYTES: usize = 8 << 20;

/// Cuts a matrix and its place into whole tiles of about `bytes`.
fn cut(source: Rows, out: &mut [u8], bytes: usize) -> impl Iterator<Item = (Rows, &mut [u8])> {
    let rows = bytes.div_ceil(source.row_bytes()).next_multiple_of(TILE);
    let pieces = out[..packed_size(&source)].chunks_mut(packed_bytes(source.format, rows, source.columns));
    pieces.enumerate().map(move |(piece, out)| (source.slice(piece * rows..source.count.min((piece + 1) * rows)), out))
}

fn read_piece(source: &Rows, mappings: &[MappedRows], out: &mut [u8]) -> Result<()> {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    let mut pack = |bytes: &[u8]| {
        pack(source.format, bytes, source.columns, out);
        source.scale().inspect(|&scale| rescale(source.format, out, scale));
    };
    if let Some(bytes) = mappings.iter().find_map(|mapping| mapping.get(source)) {
        pack(bytes);
        return Ok(());
    }
    BUFFER.with_borrow_mut(|buffer| {
        buffer.resize(source.bytes(), 0);
        source.read(0, buffer).map(|()| pack(buffer))
    })
}

/// Reads and packs each matrix into the start of its slice, at load. `advance` is told each piece's bytes in the file,
/// by one thread at a time, and may end the load with an error.
pub fn read_packed<'a>(
    pool: &mut Pool,
    matrices: impl IntoIterator<Item = (Rows, &'a mut [u8]), IntoIter: Send>,
    advance: impl FnMut(u64) -> Result<()> + Send,
) -> Result<()> {
    read_pieces(pool, matrices, Purpose::Load, advance)
}

/// The reads of experts that RAM lacks. One serves all layers.
#[derive(Default)]
pub struct FileTier {
    pub(super) read_ahead: ReadAhead,
    pub bytes_read: u64,
    /// What such experts pass through on their way to the CPU.
    pub(super) staging: Pages<u8>,
    /// The routes of the experts that RAM holds, and of those that it lacks.
    pub(super) routes: [Vec<Route>; 2],
}

impl FileTier {
    /// [`read_packed`] for a few matrices that a pass is waiting for. It reads from `mappings` where they reach.
    pub(super) fn fetch<'a>(
        &mut self,
        pool: &mut Pool,
        matrices: impl IntoIterator<Item = (Rows, &'a mut [u8]), IntoIter: Send>,
        mappings: &[MappedRows],
    ) -> Result<()> {
        let mut fetched = 0;
        let count = |bytes| {
            fetched += bytes;
            Ok(())
        };
        read_pieces(pool, matrices, Purpose::Pass(mappings), count).map(|()| self.bytes_read += fetched)
    }
}

#[derive(Clone, Copy)]
enum Purpose<'a> {
    Load,
    Pass(&'a [MappedRows]),
}

fn read_pieces<'a>(
    pool: &mut Pool,
    matrices: impl IntoIterator<Item = (Rows, &'a mut [u8]), IntoIter: Send>,
    purpose: Purpose,
    advance: impl FnMut(u64) -> Result<()> + Send,
) -> Result<()> {
    let piece_bytes = if matches!(purpose, Purpose::Load) { PIECE_BYTES } else { READ_BYTES };
    // Pieces are taken in order, so that the disk is read nearly in sequence.
    let pieces = Mutex::new(matrices.into_iter().flat_map(|(source, out)| cut(source, out, piece_bytes)));
    let progress = Mutex::new((advance, Ok(())));
    pool.for_each(pool.threads(), |_, _| {
        let next = || lock(&pieces).next();
        while let Some((source, out)) = next() {
            let bytes = source.bytes() as u64;
            // Each row is then a read of its own.
            let source = if source.gap > 0 { source.for_own_thread() } else { source };
            let unbuffered = matches!(purpose, Purpose::Load).then(|| MappedRows::unbuffered(&source)).flatten();
            let mappings = if let Purpose::Pass(mappings) = purpose { mappings } else { unbuffered.as_slice() };
            let read = cut(source, out, READ_BYTES).try_for_each(|(source, out)| read_piece(&source, mappings, out));
            let (advance, outcome) = &mut *lock(&progress);
            *outcome = outcome.clone().and(read).and_then(|()| advance(bytes));
            if outcome.is_err() {
                return;
            }
        }
    });
    progress.into_inner().unwrap_or_else(PoisonError::into_inner).1
}

/// The pool reports the panic that poisons a lock.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::ErrorKind;
    use crate::error::error;
    use crate::gguf::Shard;
    use crate::quant::{Format, random_blocks};

    #[test]
    fn a_matrix_read_in_pieces_is_packed_whole_and_errors_end_the_load() {
        let (format, count, columns) = (Format::BF16, 4501, 1000);
        let bytes = random_blocks(format, count * columns, 1);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let shard = Arc::new(Shard { path: "weights".into(), file });
        let source = Rows::new(shard, "matrix", 0, format, count, columns);
        let (mut expected, mut found) = (vec![0; packed_size(&source)], vec![1; packed_size(&source)]);
        pack(format, &bytes, columns, &mut expected);

        let mut pool = Pool::new(Some(2)).unwrap();
        let mut pieces = Vec::new();
        let note = |bytes| {
            pieces.push(bytes);
            Ok(())
        };
        read_packed(&mut pool, [(source.clone(), &mut found[..])], note).unwrap();
        assert!(found == expected && pieces.len() > 1 && pieces.iter().sum::<u64>() == bytes.len() as u64);

        // Some columns are packed as a matrix that has no others.
        let some = source.slice_columns(64..160);
        let own = Vec::from_iter(bytes.chunks(2 * columns).map(|row| &row[128..320])).concat();
        let [mut expected_part, mut found_part] = [0, 1].map(|byte| vec![byte; packed_size(&some)]);
        pack(format, &own, some.columns, &mut expected_part);
        read_packed(&mut pool, [(some, &mut found_part[..])], |_| Ok(())).unwrap();
        assert!(found_part == expected_part);

        let cancelled =
            read_packed(&mut pool, [(source.clone(), &mut found[..])], |_| Err(error!(Cancelled, "enough")));
        assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
        let short = read_packed(&mut pool, [(Rows { offset: 1, ..source }, &mut found[..])], |_| Ok(()));
        assert!(short.unwrap_err().to_string().starts_with("weights: "));
    }
}

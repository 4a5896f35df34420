//! What changes from one replay of a graph to the next: a pass's rows, and what each conversation's state must do.

use std::ops::Range;

use super::Context;
use super::args::{PassHeader, PassRow, PassRun, WINDOW};
use super::mapped::Mapped;
use super::micro_batch::MICRO_BATCHES;
use super::pointer::Ptr;
use super::recurrent::Recurrent;
use super::workspace::header_bytes;
use crate::Result;
use crate::backend::{Pass, Stage};
use crate::error::ensure;

pub struct Headers {
    memory: Mapped,
    /// One for each micro-batch. A whole pass has the first.
    pub places: [Ptr<PassHeader>; MICRO_BATCHES],
    /// The last header's. A pass takes a number for itself and one for each expert layer.
    pub sequence: u32,
    /// Those of the whole pass.
    runs: Vec<PassRun>,
}

impl Headers {
    pub fn new(context: &Context, max_rows: usize) -> Result<Self> {
        let max_rows = max_rows.max(context.capacity.window_rows);
        let (memory, places) = Mapped::new(&context.gpu, |cursor| {
            std::array::from_fn(|index| {
                cursor.take::<u8>(header_bytes(if index == 0 { max_rows } else { WINDOW })).cast()
            })
        })?;
        Ok(Self { memory, places, sequence: 0, runs: Vec::with_capacity(WINDOW) })
    }

    /// Notes a new pass, and tells whether it could be computed twice. `prefers_log` is for [`Recurrent::advance`].
    pub fn begin(&mut self, context: &Context, pass: &Pass, state: &mut Recurrent, prefers_log: bool) -> Result<bool> {
        pass.check_rows(context.capacity.window_rows)?;
        self.runs.clear();
        for own in pass.run_rows() {
            let rows = &pass.rows[own.clone()];
            let first = rows[0];
            ensure!(
                self.runs.len() < WINDOW
                    && first.slot < context.capacity.slots
                    && rows.iter().all(|row| row.position < context.capacity.context),
                Internal,
                "a row lies outside the conversations' memory"
            );
            // The first row of a window is never a guess, so alone it can enter the state at once.
            let keep = !first.tentative || (rows.len() == 1 && context.settings.one_token_commit);
            let run = self.runs.push_mut(PassRun {
                first_row: own.start as i32,
                rows: rows.len() as i32,
                slot: first.slot as i32,
                position: first.position as i32,
                keep: keep.into(),
                ..PassRun::default()
            });
            if pass.stage == Stage::Target {
                state.advance(run, prefers_log);
            }
        }
        Ok(self.runs.iter().all(|run| state.can_repeat(run)))
    }

    /// Readies a second attempt at the pass. The first has replayed the committed rows.
    pub fn rewind(&mut self) {
        self.runs.iter_mut().for_each(|run| run.replay = 0);
    }

    /// Puts a header for each range of rows where its first kernel reads it.
    ///
    /// # Safety
    /// No pass is running.
    pub unsafe fn write(&mut self, context: &Context, pass: &Pass, ranges: impl Iterator<Item = Range<usize>>) {
        self.sequence = self.sequence.wrapping_add(context.declared.expert_layers.len() as u32 + 1);
        for (place, range) in self.places.into_iter().zip(ranges) {
            // SAFETY: the caller's promise, and the rows lie after the header.
            let (header, rows) = unsafe {
                (&mut self.memory.slice_mut(place, 1)[0], self.memory.slice_mut(place.skip(1).cast(), range.len()))
            };
            header.sequence = self.sequence;
            header.run_count = 0;
            for run in self.runs.iter().filter_map(|run| run.within(&range)) {
                let own = run.first_row as usize..(run.first_row + run.rows) as usize;
                for (place, row) in rows[own.clone()].iter_mut().zip(&pass.rows[range.start + own.start..]) {
                    let (position, source) = (row.position as i32, row.source as i32);
                    let [lags, block_lags] = [row.lags.own, row.lags.block].map(|lags| lags.map(|lag| lag as i32));
                    let (slot, run) = (run.slot, header.run_count);
                    *place = PassRow { slot, position, source, run, lags, block_lags, unused: [0; 2] };
                }
                header.runs[header.run_count as usize] = run;
                header.run_count += 1;
            }
        }
    }
}

impl PassRun {
    /// The part of this run in a range of the pass's rows, counted from that range's start.
    fn within(&self, rows: &Range<usize>) -> Option<Self> {
        let first = self.first_row.max(rows.start as i32);
        let end = (self.first_row + self.rows).min(rows.end as i32);
        let earlier = first - self.first_row;
        (first < end).then_some(Self {
            first_row: first - rows.start as i32,
            rows: end - first,
            position: self.position + earlier,
            replay: if earlier == 0 { self.replay } else { 0 },
            logged: if self.keep == 0 { earlier } else { 0 },
            ..*self
        })
    }
}

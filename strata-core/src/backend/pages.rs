//! Which pages of the pool hold each slot's KV cache. Slots with one prefix share its pages until one of them writes.

use std::ops::Range;

use super::{Capacity, PAGE};
use crate::error::error;
use crate::{Error, Result};

/// Pages are numbered from 0, and a number is used again before a new one is.
#[derive(Default)]
pub struct PageTables {
    tables: Vec<Vec<usize>>,
    /// For each page, the slots that have it.
    users: Vec<u32>,
    free: Vec<usize>,
    most_pages: usize,
}

/// For a write that nobody has reserved memory for.
pub fn pool_is_full() -> Error {
    error!(OutOfMemory, "the pool of the KV cache is full")
}

/// The places in a table at which these positions lie.
fn pages_of(positions: &Range<usize>) -> Range<usize> {
    if positions.is_empty() { 0..0 } else { positions.start / PAGE..positions.end.div_ceil(PAGE) }
}

impl PageTables {
    pub fn new(capacity: Capacity) -> Self {
        Self { tables: vec![Vec::new(); capacity.slots], most_pages: capacity.most_pages(), ..Self::default() }
    }

    pub fn most_pages(&self) -> usize {
        self.most_pages
    }

    pub fn of(&self, slot: usize) -> &[usize] {
        &self.tables[slot]
    }

    /// The pages that [`PageTables::reserve`] would take, unless the pool has too few.
    pub fn needed(&self, slot: usize, positions: &Range<usize>) -> Option<usize> {
        let table = &self.tables[slot];
        let shared = pages_of(positions).filter_map(|index| table.get(index)).filter(|&&page| self.users[page] > 1);
        let needed = shared.count() + positions.end.div_ceil(PAGE).saturating_sub(table.len());
        (self.users.len() - self.free.len() + needed <= self.most_pages).then_some(needed)
    }

    /// Gives a slot pages up to the end of `positions`, and makes those of `positions` its own. `fill` is told each new
    /// page, and the shared one that it must be a copy of.
    pub fn reserve(
        &mut self,
        slot: usize,
        positions: &Range<usize>,
        mut fill: impl FnMut(usize, Option<usize>) -> Result<()>,
    ) -> Result<()> {
        for index in pages_of(positions) {
            let Some(&shared) = self.tables[slot].get(index).filter(|&&page| self.users[page] > 1) else { continue };
            self.users[shared] -= 1;
            self.tables[slot][index] = self.take();
            fill(self.tables[slot][index], Some(shared))?;
        }
        while self.tables[slot].len() < positions.end.div_ceil(PAGE) {
            let page = self.take();
            self.tables[slot].push(page);
            fill(page, None)?;
        }
        Ok(())
    }

    fn take(&mut self) -> usize {
        let page = self.free.pop().unwrap_or(self.users.len());
        self.users.resize(self.users.len().max(page + 1), 0);
        self.users[page] = 1;
        page
    }

    /// Leaves a slot the pages of its first positions, and returns those that are free now.
    pub fn truncate(&mut self, slot: usize, positions: usize) -> &[usize] {
        let earlier = self.free.len();
        let table = &mut self.tables[slot];
        for page in table.drain(positions.div_ceil(PAGE).min(table.len())..).rev() {
            self.users[page] -= 1;
            self.free.extend((self.users[page] == 0).then_some(page));
        }
        &self.free[earlier..]
    }

    /// Gives a slot that has no pages those of another's first positions.
    pub fn share(&mut self, from: usize, to: usize, positions: usize) {
        assert!(self.tables[to].is_empty(), "slot {to} has pages");
        self.tables[to] = self.tables[from][..positions.div_ceil(PAGE)].to_vec();
        self.tables[to].iter().for_each(|&page| self.users[page] += 1);
    }
}

//! Where the conversations' recurrent states and KV pages lie in their pool.
//!
//! The pool is a run of equal blocks. Each holds one state, or as many pages as fit. A hole is filled at once from the
//! end, so the pool is never larger than it must be, and what it gives back is always its last blocks.

/// A copy within the pool.
#[derive(Debug, Clone, Copy)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct BlockShape {
    pub state: usize,
    pub page: usize,
}

impl BlockShape {
    pub fn bytes(self) -> usize {
        self.state.max(self.page).max(1)
    }

    fn pages(self) -> usize {
        self.bytes().checked_div(self.page).unwrap_or(usize::MAX)
    }

    /// The blocks that so many states and pages take.
    pub fn blocks_for(self, states: usize, pages: usize) -> usize {
        states * usize::from(self.state > 0) + pages.div_ceil(self.pages()) * usize::from(self.page > 0)
    }
}

/// Where the blocks come from. Together the first two kinds hold a whole context.
#[derive(Clone, Copy)]
pub struct PoolPlan {
    pub shape: BlockShape,
    pub own_blocks: usize,
    pub lent_blocks: usize,
    /// In the experts' region: where the lent blocks begin, and the region's size.
    pub lent_from: usize,
    pub region_bytes: usize,
}

impl PoolPlan {
    /// How many of so many blocks the expert cache lends.
    pub fn lent_of(&self, blocks: usize) -> usize {
        blocks.saturating_sub(self.own_blocks).min(self.lent_blocks)
    }

    /// The most lent blocks that leave the region's last `bytes` to a workspace.
    pub fn lendable_beside(&self, bytes: usize) -> usize {
        self.region_bytes.saturating_sub(self.lent_from + bytes) / self.shape.bytes()
    }
}

#[derive(Clone, Copy)]
enum Owner {
    State(usize),
    Group(usize),
}

pub struct Blocks {
    pub shape: BlockShape,
    owners: Vec<Owner>,
    /// For each slot, the block of its state.
    states: Vec<Option<usize>>,
    /// The pages side by side, the place of each in that list, and the block of each group of places.
    pages: Vec<usize>,
    places: Vec<usize>,
    groups: Vec<usize>,
}

impl Blocks {
    pub fn new(shape: BlockShape, slots: usize) -> Self {
        let states = vec![None; slots];
        Self { shape, owners: Vec::new(), states, pages: Vec::new(), places: Vec::new(), groups: Vec::new() }
    }

    pub fn count(&self) -> usize {
        self.owners.len()
    }

    /// The count with so many more states and pages.
    pub fn count_with(&self, states: usize, pages: usize) -> usize {
        self.count() - self.groups.len() + self.shape.blocks_for(states, self.pages.len() + pages)
    }

    pub fn lacks_state(&self, slot: usize) -> bool {
        self.shape.state > 0 && self.states[slot].is_none()
    }

    /// The offset of a slot's state.
    pub fn state(&self, slot: usize) -> Option<usize> {
        self.states[slot].map(|block| block * self.shape.bytes())
    }

    /// The offset of a page, unless pages take no VRAM.
    pub fn page(&self, page: usize) -> Option<usize> {
        self.places.get(page).map(|&place| self.offset(place))
    }

    fn offset(&self, place: usize) -> usize {
        let pages = self.shape.pages();
        self.groups[place / pages] * self.shape.bytes() + place % pages * self.shape.page
    }

    pub fn add_state(&mut self, slot: usize) {
        self.states[slot] = Some(self.count());
        self.owners.push(Owner::State(slot));
    }

    pub fn add_page(&mut self, page: usize) {
        if self.shape.page == 0 {
            return;
        }
        if self.pages.len().is_multiple_of(self.shape.pages()) {
            self.groups.push(self.count());
            self.owners.push(Owner::Group(self.groups.len() - 1));
        }
        self.places.resize(self.places.len().max(page + 1), 0);
        self.places[page] = self.pages.len();
        self.pages.push(page);
    }

    /// Removes some pages, and perhaps a slot's state. The moves that fill their holes must be made in order.
    pub fn remove(&mut self, pages: &[usize], state_of: Option<usize>) -> Vec<Move> {
        let mut places = Vec::from_iter(pages.iter().filter_map(|&page| self.places.get(page).copied()));
        let mut moves = Vec::new();
        // From the last on, so that nothing is moved only to be removed.
        places.sort_unstable();
        for place in places.into_iter().rev() {
            self.pages.swap_remove(place);
            if let Some(&moved) = self.pages.get(place) {
                self.places[moved] = place;
                let from = self.offset(self.pages.len());
                moves.push(Move { from, to: self.offset(place), bytes: self.shape.page });
            }
        }
        let mut blocks = self.groups.split_off(self.shape.blocks_for(0, self.pages.len()));
        blocks.extend(state_of.and_then(|slot| self.states[slot].take()));
        blocks.sort_unstable();
        for block in blocks.into_iter().rev() {
            self.owners.swap_remove(block);
            match self.owners.get(block) {
                Some(&Owner::State(slot)) => self.states[slot] = Some(block),
                Some(&Owner::Group(group)) => self.groups[group] = block,
                None => continue,
            }
            let bytes = self.shape.bytes();
            moves.push(Move { from: self.count() * bytes, to: block * bytes, bytes });
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Capacity, PAGE, PageTables};

    const SLOTS: usize = 4;

    #[test]
    fn fuzz_every_slot_keeps_its_bytes_in_a_pool_without_holes() {
        strata_sim::fuzz(200, |random| {
            let shape = BlockShape { state: random.usize(..9), page: random.usize(1..4) };
            let mut tables = PageTables::new(Capacity { pages: 14, ..Capacity::new(SLOTS, 8 * PAGE) });
            let mut blocks = Blocks::new(shape, SLOTS);
            let mut pool = vec![0; 64 * shape.bytes()];
            // The byte that fills each slot's state, and each of its pages.
            let mut states = [0; SLOTS];
            let mut pages = [const { Vec::new() }; SLOTS];
            for step in 1..=u8::MAX {
                let [slot, other] = [(); 2].map(|()| random.usize(..SLOTS));
                let kept = random.usize(..=pages[slot].len());
                let written = kept * PAGE..random.usize(kept..=8) * PAGE;
                if random.bool() {
                    for Move { from, to, bytes } in
                        blocks.remove(tables.truncate(slot, kept * PAGE), (kept == 0).then_some(slot))
                    {
                        pool.copy_within(from..from + bytes, to);
                    }
                    pages[slot].truncate(kept);
                } else if pages[other].is_empty() && random.bool() {
                    tables.share(slot, other, kept * PAGE);
                    pages[other] = pages[slot][..kept].to_vec();
                } else if let Some(needed) = tables.needed(slot, &written) {
                    let expected = blocks.count_with(blocks.lacks_state(slot).into(), needed);
                    if blocks.lacks_state(slot) {
                        blocks.add_state(slot);
                    }
                    let add = |page, _| {
                        blocks.add_page(page);
                        Ok(())
                    };
                    tables.reserve(slot, &written, add).unwrap();
                    assert_eq!(blocks.count(), expected);
                    states[slot] = step;
                    blocks.state(slot).into_iter().for_each(|offset| pool[offset..][..shape.state].fill(step));
                    pages[slot].resize(tables.of(slot).len(), 0);
                    for index in kept..written.end / PAGE {
                        pages[slot][index] = step;
                        pool[blocks.page(tables.of(slot)[index]).unwrap()..][..shape.page].fill(step);
                    }
                }

                let pool = &pool[..blocks.count() * shape.bytes()];
                let holds = |offset, bytes, byte| pool[offset..][..bytes].iter().all(|&found| found == byte);
                for slot in 0..SLOTS {
                    assert!(blocks.state(slot).is_none_or(|offset| holds(offset, shape.state, states[slot])));
                    let mut own = tables.of(slot).iter().zip(&pages[slot]);
                    assert!(own.all(|(&page, &byte)| holds(blocks.page(page).unwrap(), shape.page, byte)));
                }
                let distinct = std::collections::BTreeSet::from_iter((0..SLOTS).flat_map(|slot| tables.of(slot))).len();
                assert!(distinct <= tables.most_pages());
                assert_eq!(blocks.count(), shape.blocks_for(blocks.states.iter().flatten().count(), distinct));
            }
        });
    }
}

//! Joins a word's bytes or characters into tokens, best merge first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::text::Cancellation;

#[derive(Clone, Copy)]
struct Merge {
    rank: u32,
    joined: u32,
}

/// A token within a word, in a list linked by index. An index past the end means no neighbour.
#[derive(Clone, Copy)]
struct Symbol {
    token: u32,
    previous: u32,
    next: u32,
}

/// Buffers that one word leaves to the next.
#[derive(Default)]
pub(super) struct Scratch {
    symbols: Vec<Symbol>,
    /// The rank and the left index of pairs that could be joined when they were queued.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

pub(super) struct Merges(HashMap<(u32, u32), Merge>);

impl Merges {
    /// `merges` are `"left right"`, best first.
    pub fn listed(ids: &HashMap<&str, u32>, merges: &[String]) -> Self {
        let id = |name: &str| ids.get(name).copied();
        let mut pairs = HashMap::with_capacity(merges.len());
        for (rank, merge) in (0..).zip(merges) {
            if let Some((left, right)) = merge.split_once(' ')
                && let (Some(left), Some(right), Some(joined)) = (id(left), id(right), id(&[left, right].concat()))
            {
                pairs.entry((left, right)).or_insert(Merge { rank, joined });
            }
        }
        Self(pairs)
    }

    /// Any two tokens join that make up a third, and the one with the highest score is best. Equal scores are a tie.
    pub fn scored(ids: &HashMap<&str, u32>, scores: &[f32]) -> Self {
        let mut falling = scores.to_vec();
        falling.sort_unstable_by(|first, second| second.total_cmp(first));
        let mut pairs = HashMap::new();
        for (name, &joined) in ids {
            let rank = falling.partition_point(|&score| score > scores[joined as usize]) as u32;
            for (left, right) in name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut)) {
                if let (Some(&left), Some(&right)) = (ids.get(left), ids.get(right)) {
                    pairs.insert((left, right), Merge { rank, joined });
                }
            }
        }
        Self(pairs)
    }

    /// Appends what the word's tokens merge into. The queue keeps the time near linear however long the word is.
    pub fn apply(
        &self,
        word: impl Iterator<Item = u32>,
        Scratch { symbols, queue }: &mut Scratch,
        cancellation: &Cancellation,
        out: &mut Vec<u32>,
    ) {
        let tokens = (0_u32..).zip(word);
        symbols.clear();
        symbols.extend(tokens.map(|(index, token)| Symbol { token, previous: index.wrapping_sub(1), next: index + 1 }));
        let candidate = |symbols: &[Symbol], left| Some(Reverse((self.merge_at(symbols, left)?.rank, left)));
        queue.extend((0..symbols.len() as u32).filter_map(|left| candidate(symbols, left)));

        while let Some(Reverse((rank, left))) = queue.pop()
            && !cancellation.is_cancelled()
        {
            let Some(merge) = self.merge_at(symbols, left).filter(|merge| merge.rank == rank) else { continue };
            let Symbol { previous, next: right, .. } = symbols[left as usize];
            // Unlinking the right symbol voids its queued pairs.
            let next = std::mem::replace(&mut symbols[right as usize].next, u32::MAX);
            symbols[left as usize] = Symbol { token: merge.joined, previous, next };
            if let Some(after) = symbols.get_mut(next as usize) {
                after.previous = left;
            }
            queue.extend([previous, left].into_iter().filter_map(|left| candidate(symbols, left)));
        }
        out.extend(
            std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next as usize))
                .map(|symbol| symbol.token),
        );
    }

    fn merge_at(&self, symbols: &[Symbol], left: u32) -> Option<Merge> {
        let left = symbols.get(left as usize)?;
        self.0.get(&(left.token, symbols.get(left.next as usize)?.token)).copied()
    }
}

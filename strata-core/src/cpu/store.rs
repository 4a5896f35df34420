//! A layer's experts in RAM: all of them, or the most used with the others read from the model's files as needed.

use super::{Compute, ExpertLayout, Pool, Route};
use crate::Result;
use crate::backend::ExpertRows;
use crate::config::Settings;
use crate::gguf::Rows;
use crate::os::Pages;

/// RAM left to the system when experts must be rationed, and the least that must stay free if they are not.
const RESERVE: u64 = 4 << 30;
const MARGIN: u64 = 1 << 30;
/// How much more each fetch counts than the one before, so that uses are half forgotten after 140 fetches.
const RECENCY: f32 = 1.005;

/// The share of the experts that RAM is to hold, given their size and the RAM that everything else leaves.
pub fn share_in_ram(settings: &Settings, expert_bytes: u64, available: u64) -> f64 {
    let budget = match settings.resident_budget_gib {
        Some(gibibytes) => (f64::from(gibibytes) * f64::from(1 << 30)) as u64,
        None if expert_bytes <= available - MARGIN.min(available / 8) => expert_bytes,
        None => available - RESERVE.min(available / 4),
    };
    if budget >= expert_bytes { 1.0 } else { budget as f64 / expert_bytes as f64 }
}

pub struct ExpertStore {
    pub layout: ExpertLayout,
    sources: Vec<ExpertRows>,
    blobs: Pages<u8>,
    /// For each expert, its place among the blobs, and for each place, its expert.
    places: Vec<Option<usize>>,
    holders: Vec<Option<usize>>,
    /// Each expert's uses, weighted by how recent they are, and the weight of a use now.
    uses: Vec<f32>,
    weight: f32,
}

impl ExpertStore {
    /// How many of a layer's experts a store with this share holds. It needs room for those of one row.
    pub fn capacity_for(share: f64, experts: usize, used: usize) -> usize {
        ((share * experts as f64) as usize).clamp(used, experts)
    }

    /// A store with room for all experts must be filled through [`Self::matrices_to_load`]. Others start empty.
    pub fn new(sources: Vec<ExpertRows>, capacity: usize) -> Result<Self> {
        let (layout, experts) = (ExpertLayout::of(&sources[0]), sources.len());
        let own = |count| (0..count).map(|expert| (capacity == experts).then_some(expert)).collect();
        Ok(Self {
            layout,
            sources,
            blobs: Pages::new(capacity * layout.bytes)?,
            places: own(experts),
            holders: own(capacity),
            uses: vec![0.0; experts],
            weight: 1.0,
        })
    }

    pub fn holds_all(&self) -> bool {
        self.capacity() == self.experts()
    }

    pub fn experts(&self) -> usize {
        self.places.len()
    }

    pub fn capacity(&self) -> usize {
        self.holders.len()
    }

    /// Every blob; in the experts' order if the store holds all.
    pub fn blobs(&self) -> &[u8] {
        &self.blobs
    }

    /// For [`Pool::load`].
    pub fn matrices_to_load(&mut self) -> impl Iterator<Item = (Rows, &mut [u8])> + Send {
        let (layout, sources) = (self.layout, if self.holds_all() { &self.sources[..] } else { &[] });
        let blobs = sources.iter().zip(self.blobs.chunks_exact_mut(layout.bytes));
        blobs.flat_map(move |(source, blob)| layout.places(source, blob))
    }

    /// An expert that is held, as it is until the next fetch.
    pub fn blob(&self, expert: usize) -> &[u8] {
        &self.blobs[self.places[expert].expect("the expert was fetched") * self.layout.bytes..][..self.layout.bytes]
    }

    /// Makes sure that RAM holds these experts, which are distinct and no more than it can hold.
    pub fn fetch(&mut self, pool: &mut Pool, experts: impl Iterator<Item = usize> + Clone) -> Result<()> {
        self.weight *= RECENCY;
        if self.weight > 1e30 {
            self.uses.iter_mut().for_each(|uses| *uses /= self.weight);
            self.weight = 1.0;
        }
        experts.clone().for_each(|expert| self.uses[expert] += self.weight);
        let missing: Vec<_> = experts.clone().filter(|&expert| self.places[expert].is_none()).collect();
        if missing.is_empty() {
            return Ok(());
        }

        // The places that are empty or least used, and hold none of these experts.
        let mut worth: Vec<_> =
            self.holders.iter().map(|holder| holder.map_or(-1.0, |expert| self.uses[expert])).collect();
        experts.filter_map(|expert| self.places[expert]).for_each(|place| worth[place] = f32::INFINITY);
        let mut victims: Vec<_> = self.blobs.chunks_exact_mut(self.layout.bytes).enumerate().collect();
        victims.sort_by(|a, b| worth[a.0].total_cmp(&worth[b.0]));
        victims.truncate(missing.len());
        for evicted in victims.iter().filter_map(|&(place, _)| self.holders[place].take()) {
            self.places[evicted] = None;
        }
        let blobs = missing.iter().zip(&mut victims);
        pool.load(blobs.flat_map(|(&expert, (_, blob))| self.layout.places(&self.sources[expert], blob)), |_| Ok(()))?;
        for (expert, (place, _)) in missing.into_iter().zip(victims) {
            (self.places[expert], self.holders[place]) = (Some(place), Some(expert));
        }
        Ok(())
    }

    /// [`Compute::experts`] on this layer, in as many turns as it takes to have each expert in RAM.
    pub fn compute(&mut self, cpu: &mut Compute, out: &mut [f32], x: &[f32], mut routes: &[Route]) -> Result<()> {
        while !routes.is_empty() {
            let runs = routes.chunk_by(|a, b| a.expert == b.expert).take(self.capacity());
            let (turn, later) = routes.split_at(runs.clone().map(<[_]>::len).sum());
            if !self.holds_all() {
                self.fetch(&mut cpu.pool, runs.map(|run| run[0].expert))?;
            }
            cpu.experts(out, x, turn, &|expert| self.layout.matrices(self.blob(expert)))?;
            routes = later;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::ErrorKind;
    use crate::gguf::Shard;
    use crate::quant::{Format, random_blocks};

    #[test]
    fn experts_are_rationed_only_when_they_do_not_fit() {
        let share = |budget, experts: u64, available: u64| {
            let settings = Settings { resident_budget_gib: budget, ..Settings::default() };
            share_in_ram(&settings, experts << 30, available << 30)
        };
        assert_eq!([share(None, 32, 33), share(None, 32, 32), share(None, 32, 20)], [1.0, 0.875, 0.5]);
        assert_eq!([share(Some(8.0), 32, 64), share(Some(40.0), 32, 8), share(None, 0, 0)], [0.25, 1.0, 1.0]);
    }

    #[test]
    fn the_most_used_experts_stay_and_a_failed_read_loses_none_of_the_others() {
        let (format, size, mut file) = (Format::Q8_0, 32, tempfile::tempfile().unwrap());
        file.write_all(&random_blocks(format, 6 * size * size, 1)).unwrap();
        let shard = Arc::new(Shard { path: "weights".into(), file });
        // The file lacks the last expert.
        let all = Rows { shard, offset: 0, format, count: 7 * size, columns: size };
        let source = |expert: usize| all.slice(expert * size..(expert + 1) * size);
        let sources = (0..7).map(|expert| ExpertRows { gate: source(expert), up: source(0), down: source(1) });
        let (mut store, mut pool) = (ExpertStore::new(sources.collect(), 3).unwrap(), Pool::new(Some(2)).unwrap());
        let held = |store: &ExpertStore| (0..7).filter(|&expert| store.places[expert].is_some()).collect::<Vec<_>>();

        for experts in [&[4, 1][..], &[1, 4], &[0], &[2], &[3]] {
            store.fetch(&mut pool, experts.iter().copied()).unwrap();
        }
        assert_eq!(held(&store), [1, 3, 4]);
        assert_eq!(store.fetch(&mut pool, [6].into_iter()).unwrap_err().kind(), ErrorKind::File);
        assert_eq!(held(&store), [1, 4]);
        store.fetch(&mut pool, [5, 0, 2].into_iter()).unwrap();
        assert_eq!(held(&store), [0, 2, 5]);
    }
}

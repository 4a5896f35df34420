//! The RAM tier of one layer: all its experts, or the most used with the others read from the files as needed.

use std::mem::take;
use std::ptr;

use super::compute::{ExpertCompute, Job, Route};
use super::files::FileTier;
use crate::Result;
use crate::backend::{ExpertLayout, ExpertRows, ExpertUse, Tier};
use crate::gguf::{MappedRows, Rows};
use crate::os::Pages;
use crate::pool::Pool;

/// How much more each use counts than one a pass earlier, so that uses are half forgotten after 140 passes.
const RECENCY: f32 = 1.005;
/// The experts without a place that are read at a time.
pub const STAGED_EXPERTS: usize = 16;

/// Tells of an expert that VRAM holds it, so that its place in RAM is better given to any other.
pub type IsSpare<'a> = &'a dyn Fn(usize) -> bool;

pub struct RamTier {
    pub layout: ExpertLayout,
    sources: Vec<ExpertRows>,
    /// Of gates, ups and downs, if the files are mapped.
    mappings: Vec<MappedRows>,
    blobs: Pages<u8>,
    /// For each expert, its place among the blobs, and for each place, its expert.
    places: Vec<Option<usize>>,
    holders: Vec<Option<usize>>,
    /// The places that a GPU is copying from or to, each with the expert that it holds afterwards.
    busy: Vec<(usize, usize)>,
    /// Each expert's uses, weighted by how recent they are, and the weight of a use now.
    uses: Vec<f32>,
    weight: f32,
    /// The rows that have been computed with each expert.
    rows: Vec<u64>,
}

impl RamTier {
    /// A tier with a place for the `chosen` experts, the most used first. [`Self::matrices_to_load`] must fill it.
    pub fn new(sources: Vec<ExpertRows>, chosen: &[usize]) -> Result<Self> {
        let layout = ExpertLayout::of(&sources[0]);
        let mut uses = vec![0.0; sources.len()];
        // Together these count for less than one real use.
        (2..).zip(chosen).for_each(|(rank, &expert)| uses[expert] = 1.0 / rank as f32);
        let mut holders = chosen.to_vec();
        let mut places = vec![None; sources.len()];
        holders.sort_unstable();
        holders.iter().enumerate().for_each(|(place, &expert)| places[expert] = Some(place));
        Ok(Self {
            layout,
            sources,
            mappings: Vec::new(),
            blobs: Pages::new(chosen.len() * layout.bytes)?,
            places,
            holders: holders.into_iter().map(Some).collect(),
            busy: Vec::new(),
            rows: vec![0; uses.len()],
            uses,
            weight: 1.0,
        })
    }

    /// A tier that holds no expert, and maps the files.
    pub fn mapped(sources: Vec<ExpertRows>) -> Result<Self> {
        let [first, last] = [0, sources.len() - 1].map(|expert| sources[expert].matrices());
        let mappings = first.into_iter().zip(last).map(|(first, last)| MappedRows::new(first, last));
        Ok(Self { mappings: mappings.collect::<Result<_>>()?, ..Self::new(sources, &[])? })
    }

    pub fn holds_all(&self) -> bool {
        self.holders.len() == self.experts()
    }

    pub fn experts(&self) -> usize {
        self.places.len()
    }

    /// Every blob; in the experts' order if the tier holds all.
    pub fn blobs(&self) -> &[u8] {
        &self.blobs
    }

    pub fn blobs_mut(&mut self) -> &mut [u8] {
        &mut self.blobs
    }

    /// Where among the blobs an expert starts, if it is held.
    pub fn offset(&self, expert: usize) -> Option<usize> {
        self.places[expert].map(|place| place * self.layout.bytes)
    }

    /// For [`read_packed`](super::read_packed).
    pub fn matrices_to_load(&mut self) -> impl Iterator<Item = (Rows, &mut [u8])> + Send {
        let sources = &self.sources;
        let blobs = self.holders.iter().flatten().zip(self.blobs.chunks_exact_mut(self.layout.bytes));
        blobs.flat_map(move |(&expert, blob)| sources[expert].places(blob))
    }

    /// Has the disk start on those of these experts that are not held.
    pub fn read_ahead(&self, files: &mut FileTier, experts: impl Iterator<Item = usize>) {
        let missing = experts.filter(|&expert| self.places[expert].is_none());
        files.read_ahead.request(missing.flat_map(|expert| self.sources[expert].parts()).cloned().collect());
    }

    /// Reads experts from the files into `blobs`, one after another.
    pub fn read(
        &self,
        files: &mut FileTier,
        pool: &mut Pool,
        experts: impl Iterator<Item = usize> + Send,
        blobs: &mut [u8],
    ) -> Result<()> {
        let blobs = experts.zip(blobs.chunks_exact_mut(self.layout.bytes));
        files.fetch(pool, blobs.flat_map(|(expert, blob)| self.sources[expert].places(blob)), &self.mappings)
    }

    pub fn tier(&self, expert: usize) -> Tier {
        if self.offset(expert).is_some() { Tier::Ram } else { Tier::Files }
    }

    pub fn expert_uses(&self) -> Vec<ExpertUse> {
        let describe = |(expert, &rows): (usize, &u64)| ExpertUse { rows: rows as f32, tier: self.tier(expert) };
        self.rows.iter().enumerate().map(describe).collect()
    }

    pub fn count_use(&mut self, expert: usize) {
        self.uses[expert] += self.weight;
    }

    /// Empties the place that is worth least, if that is less than `worth`. Those in `taken` are passed over.
    fn vacate(&mut self, worth: f32, is_spare: IsSpare, taken: impl Fn(usize) -> bool) -> Option<usize> {
        let value = |place: usize| match self.holders[place] {
            None => f32::NEG_INFINITY,
            // The more it is used, the longer it will stay in VRAM.
            Some(expert) if is_spare(expert) => -1.0 - self.uses[expert],
            Some(expert) => self.uses[expert],
        };
        let is_free = |&place: &usize| !taken(place) && self.busy.iter().all(|&(busy, _)| busy != place);
        let values = (0..self.holders.len()).map(|place| (value(place), place));
        let (_, place) =
            values.filter(|(value, place)| *value < worth && is_free(place)).min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.holders[place].take().inspect(|&evicted| self.places[evicted] = None);
        Some(place)
    }

    /// Reads those of the routes' experts that deserve a place into one. A failure leaves those places empty.
    fn admit(&mut self, files: &mut FileTier, pool: &mut Pool, routes: &[Route], is_spare: IsSpare) -> Result<()> {
        let mut newcomers = Vec::<(usize, usize)>::new();
        for expert in experts(routes) {
            let place = self.vacate(self.uses[expert], is_spare, |place| newcomers.iter().any(|new| new.0 == place));
            newcomers.extend(place.map(|place| (place, expert)));
        }
        newcomers.sort_unstable();
        let blobs = self.blobs.chunks_exact_mut(self.layout.bytes).enumerate().filter_map(|(place, blob)| {
            let (_, expert) = newcomers[newcomers.binary_search_by_key(&place, |new| new.0).ok()?];
            Some(self.sources[expert].places(blob))
        });
        files.fetch(pool, blobs.flatten(), &self.mappings)?;
        newcomers.into_iter().for_each(|(place, expert)| self.settle(place, expert));
        Ok(())
    }

    fn settle(&mut self, place: usize, expert: usize) {
        if self.places[expert].is_none() {
            (self.places[expert], self.holders[place]) = (Some(place), Some(expert));
        }
    }

    /// Keeps an expert's place as it is until [`Self::release`], for a GPU to copy from.
    pub fn lock(&mut self, expert: usize) {
        self.busy.extend(self.places[expert].map(|place| (place, expert)));
    }

    /// The offset of a spare place for a GPU to copy an expert to, which is held from [`Self::release`] on.
    pub fn reserve(&mut self, expert: usize, is_spare: IsSpare) -> Option<usize> {
        let place = self.vacate(0.0, is_spare, |_| false)?;
        self.busy.push((place, expert));
        Some(place * self.layout.bytes)
    }

    /// Leaves a reserved place empty, as its copy could not be queued.
    pub fn unreserve(&mut self, offset: usize) {
        self.busy.retain(|&(place, _)| place * self.layout.bytes != offset);
    }

    /// Says that the GPU's copies have ended.
    pub fn release(&mut self) {
        while let Some((place, expert)) = self.busy.pop() {
            self.settle(place, expert);
        }
    }

    /// [`ExpertCompute::compute`] on this layer. Experts that are held go first, while the disk brings the others.
    /// Without `is_spare` no expert gains or loses a place, so that a GPU can read them meanwhile.
    pub fn compute(
        &mut self,
        cpu: &mut dyn ExpertCompute,
        files: &mut FileTier,
        job: &mut Job,
        routes: &[Route],
        is_spare: Option<IsSpare>,
    ) -> Result<()> {
        routes.iter().for_each(|route| self.rows[route.expert] += 1);
        if self.holds_all() {
            return self.compute_held(cpu, job, routes);
        }
        self.weight *= RECENCY;
        if self.weight > 1e30 {
            self.uses.iter_mut().for_each(|uses| *uses /= self.weight);
            self.weight = 1.0;
        }
        experts(routes).for_each(|expert| self.count_use(expert));
        self.read_ahead(files, experts(routes));

        let [mut held, mut missing] = take(&mut files.routes);
        missing.clear();
        missing.extend(routes);
        let mut compute_any_held = |tier: &Self, cpu: &mut dyn ExpertCompute, missing: &mut Vec<Route>| {
            held.clear();
            held.extend(missing.extract_if(.., |route| tier.places[route.expert].is_some()));
            tier.compute_held(cpu, job, &held)
        };
        compute_any_held(self, cpu, &mut missing)?;
        if let Some(is_spare) = is_spare.filter(|_| !missing.is_empty() && !self.holders.is_empty()) {
            self.admit(files, cpu.pool(), &missing, is_spare)?;
            compute_any_held(self, cpu, &mut missing)?;
        }
        self.compute_from_files(cpu, files, job, &missing)?;
        files.routes = [held, missing];
        Ok(())
    }

    /// Gives each expert's bytes without borrowing the tier.
    ///
    /// # Safety
    /// The tier holds every expert, and outlives the result.
    pub unsafe fn detach<'a>(&self) -> impl Fn(usize) -> &'a [u8] + Sync + use<'a> {
        // SAFETY: such a tier never writes either again, and both lie outside the struct.
        let (places, blobs) = unsafe { (&*ptr::from_ref(&self.places[..]), &*ptr::from_ref(&self.blobs[..])) };
        let bytes = self.layout.bytes;
        move |expert| &blobs[places[expert].expect("the expert is held") * bytes..]
    }

    fn compute_held(&self, cpu: &mut dyn ExpertCompute, job: &mut Job, routes: &[Route]) -> Result<()> {
        cpu.compute(
            job,
            routes,
            self.layout,
            &|expert| &self.blobs[self.offset(expert).expect("the expert is held")..],
            &mut || (),
        )
    }

    fn compute_from_files(
        &self,
        cpu: &mut dyn ExpertCompute,
        files: &mut FileTier,
        job: &mut Job,
        mut routes: &[Route],
    ) -> Result<()> {
        let size = self.layout.bytes;
        let mut staging = take(&mut files.staging);
        while !routes.is_empty() {
            let runs = routes.chunk_by(|a, b| a.expert == b.expert).take(STAGED_EXPERTS);
            let (staged, later) = routes.split_at(runs.map(<[_]>::len).sum());
            let blobs = staging.scratch(STAGED_EXPERTS * size)?;
            self.read(files, cpu.pool(), experts(staged), blobs)?;
            let mut numbers = [0; STAGED_EXPERTS];
            numbers.iter_mut().zip(experts(staged)).for_each(|(number, expert)| *number = expert);
            let place = |expert| numbers.iter().position(|&number| number == expert).expect("it is staged");
            cpu.compute(job, staged, self.layout, &|expert| &blobs[place(expert) * size..], &mut || ())?;
            routes = later;
        }
        files.staging = staging;
        Ok(())
    }
}

fn experts(routes: &[Route]) -> impl Iterator<Item = usize> {
    routes.chunk_by(|a, b| a.expert == b.expert).map(|run| run[0].expert)
}

#[cfg(test)]
pub(super) mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::ErrorKind;
    use crate::config::Settings;
    use crate::cpu::Compute;
    use crate::experts::read_packed;
    use crate::gguf::Shard;
    use crate::quant::arithmetic::{Activation, Summation};
    use crate::quant::{Format, random_blocks, random_values};

    const SIZE: usize = 32;
    /// The file lacks this last expert.
    pub const LOST: usize = 40;

    pub fn sources() -> Vec<ExpertRows> {
        let format = Format::Q8_0;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&random_blocks(format, LOST * SIZE * SIZE, 1)).unwrap();
        let shard = Arc::new(Shard { path: "weights".into(), file });
        let all = Rows::new(shard, "experts", 0, format, (LOST + 9) * SIZE, SIZE);
        let source = |expert: usize| all.slice(expert * SIZE..(expert + 1) * SIZE);
        let gate = |expert| source(if expert == LOST { LOST + 8 } else { expert });
        (0..=LOST).map(|expert| ExpertRows::new(gate(expert), source(0), source(1))).collect()
    }

    pub fn loaded(chosen: &[usize]) -> RamTier {
        let mut tier = RamTier::new(sources(), chosen).unwrap();
        read_packed(&mut Pool::new(Some(1)).unwrap(), tier.matrices_to_load(), |_| Ok(())).unwrap();
        tier
    }

    fn run(tier: &mut RamTier, experts: &[usize], is_spare: Option<IsSpare>) -> Result<Vec<f32>> {
        let mut cpu = Compute::new(&Settings { threads: Some(2), ..Settings::default() })?;
        let routes: Vec<_> = (0..).zip(experts).map(|(output, &expert)| Route { expert, input: 0, output }).collect();
        let mut out = vec![0.0; routes.len() * SIZE];
        let x = &random_values(SIZE, 2);
        let mut job = Job { out: &mut out, x, activation: Activation::Silu, summation: Summation::BySpan };
        tier.compute(&mut cpu, &mut FileTier::default(), &mut job, &routes, is_spare).map(|()| out)
    }

    fn held(tier: &RamTier) -> Vec<usize> {
        (0..=LOST).filter(|&expert| tier.offset(expert).is_some()).collect()
    }

    #[test]
    fn every_tier_gives_the_same_bits_and_an_error_for_a_short_file() {
        let all: Vec<_> = (0..LOST).collect();
        let expected = run(&mut loaded(&all), &all, None).unwrap();
        // Windows maps nothing past a file's end.
        let mapped = cfg!(unix).then(|| RamTier::mapped(sources()).unwrap());
        for mut tier in [loaded(&[7, 3, 30]), loaded(&[])].into_iter().chain(mapped) {
            for is_spare in [None, Some(&(|expert: usize| expert == 3) as IsSpare), None] {
                assert!(run(&mut tier, &all, is_spare).unwrap() == expected);
            }
            assert_eq!(run(&mut tier, &[LOST], None).unwrap_err().kind(), ErrorKind::File);
        }
    }

    #[test]
    fn the_most_used_experts_stay_and_spare_ones_go_first() {
        let mut tier = loaded(&[4, 1, 9]);
        let none: Option<IsSpare> = Some(&|_| false);
        run(&mut tier, &[2, 4], none).unwrap();
        assert_eq!(held(&tier), [1, 2, 4]);
        // A prompt, which uses every expert, displaces none.
        run(&mut tier, &(0..LOST).collect::<Vec<_>>(), none).unwrap();
        run(&mut tier, &[5], None).unwrap();
        assert_eq!(held(&tier), [1, 2, 4]);
        run(&mut tier, &[6], Some(&|expert| expert == 4)).unwrap();
        assert_eq!(held(&tier), [1, 2, 6]);
        assert!(run(&mut tier, &[LOST], Some(&|expert| expert == 6)).is_err());
        assert_eq!(held(&tier), [1, 2]);
    }

    #[test]
    fn places_that_a_gpu_is_copying_are_left_alone() {
        let mut tier = loaded(&[1, 2]);
        let all: IsSpare = &|_| true;
        tier.lock(1);
        assert_eq!((tier.reserve(8, &|_| false), tier.reserve(8, all)), (None, Some(tier.layout.bytes)));
        run(&mut tier, &[3], Some(all)).unwrap();
        assert_eq!(held(&tier), [1]);
        tier.release();
        assert_eq!(held(&tier), [1, 8]);
    }
}

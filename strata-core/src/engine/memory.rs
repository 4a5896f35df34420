//! The most RAM that an engine takes, and how the settings that the user left alone give way when there is less.

use crate::backend::{Capacity, Footprint, PAGE};
use crate::config::{Settings, Source};
use crate::decode::window_rows;
use crate::prefill::Cache;
use crate::text::TOKEN_CACHE_BYTES;

const MIB: u64 = 1 << 20;
const GIB: f64 = (1 << 30) as f64;
/// The program's code, and what its allocator holds back.
const PROCESS_BYTES: u64 = 48 * MIB;
/// A stack, a read buffer and scratch.
const THREAD_BYTES: u64 = MIB;
/// What a slot's sampler holds: so much in all, and so much for each token of the vocabulary.
const SAMPLER_BYTES: u64 = 256 << 10;
const SAMPLER_TOKEN_BYTES: u64 = 16;
/// The vocabulary is held as the header's keys, as a copy while the tokenizer is built, and as its tables and trie.
const VOCABULARY_COPIES: u64 = 4;
/// The most RAM that fitting leaves to other programs.
const HEADROOM: u64 = 512 * MIB;
/// The shortest that `max_context = auto` gets.
const LEAST_CONTEXT: usize = 4096;
/// What `kv_resident` is set to in turn for a context that VRAM cannot hold.
const RESIDENT: [usize; 3] = [32_768, 8192, 2048];

/// How far the caches and the requests' memory may shrink.
struct Floor {
    request_mib: usize,
    checkpoints: usize,
}

/// Below this, it is better to hold fewer experts or a shorter context.
const COMFORTABLE: Floor = Floor { request_mib: 128, checkpoints: 4 };
const LEAST: Floor = Floor { request_mib: 16, checkpoints: 1 };

/// What a declared model needs.
#[derive(Clone, Copy)]
pub struct Need {
    pub footprint: Footprint,
    pub context: usize,
    pub vocabulary: usize,
    /// The RAM that the keys of the model's files take.
    pub key_bytes: u64,
    /// The hardware threads that this process may use.
    pub allowed_threads: usize,
    pub on_gpu: bool,
}

impl Need {
    /// Of checkpoints and parked conversations.
    pub fn cache_bytes(&self, settings: &Settings) -> u64 {
        Cache::most_bytes(settings, self.context, self.footprint.checkpoint, self.footprint.page)
    }

    /// Of the requests in progress, with their samplers.
    pub fn request_bytes(&self, settings: &Settings) -> u64 {
        let sampler = SAMPLER_BYTES + SAMPLER_TOKEN_BYTES * self.vocabulary as u64;
        settings.request_memory_mib as u64 * MIB + settings.parallel as u64 * sampler
    }

    pub fn total(&self, settings: &Settings) -> u64 {
        let threads = settings.threads.unwrap_or(self.allowed_threads);
        let tokenizer = VOCABULARY_COPIES * self.key_bytes + TOKEN_CACHE_BYTES as u64;
        let process = PROCESS_BYTES + threads as u64 * THREAD_BYTES + tokenizer;
        let parts = [self.footprint.ram, self.cache_bytes(settings), self.request_bytes(settings), process];
        parts.into_iter().fold(0, u64::saturating_add)
    }
}

fn is_kv_in_vram(settings: &Settings, context: usize, on_gpu: bool) -> bool {
    on_gpu && !(1..context).contains(&settings.kv_resident)
}

/// Fits an engine into the RAM that is available. It changes no setting that the user chose.
pub struct Fitter {
    pub wishes: Settings,
    pub available: u64,
}

impl Fitter {
    fn budget(&self) -> u64 {
        self.available - HEADROOM.min(self.available / 16)
    }

    /// What a backend must hold. A pool in RAM has room for a single context unless the user has asked for more, and
    /// one in VRAM grows as far as it can.
    pub fn capacity(&self, settings: &Settings, context: usize, on_gpu: bool) -> Capacity {
        let one = context.div_ceil(PAGE);
        let pages = match settings.kv_pool {
            Some(positions) => positions.div_ceil(PAGE).max(one),
            None if is_kv_in_vram(settings, context, on_gpu) => usize::MAX,
            None if self.is_default("parallel") => one,
            None => settings.parallel * one,
        };
        let window_rows = window_rows(settings);
        Capacity { slots: Cache::slots(settings, on_gpu), context, pages, window_rows, ram: self.available }
    }

    fn kv_bytes_in_ram(&self, &Need { footprint, context, on_gpu, .. }: &Need, settings: &Settings) -> u64 {
        let pages = self.capacity(settings, context, on_gpu).most_pages() as u64;
        if is_kv_in_vram(settings, context, on_gpu) { 0 } else { pages.saturating_mul(footprint.page as u64) }
    }

    /// Settings for fewer conversations at once, if a lone one would otherwise have to do with less.
    fn lower_parallel(&self, need: &Need, settings: &Settings) -> Option<Settings> {
        let with = |parallel| Settings { parallel, ..settings.clone() };
        let state_bytes = if need.on_gpu { 0 } else { need.footprint.checkpoint };
        let fits = |&parallel: &usize| {
            need.total(&with(parallel)) - ((settings.parallel - parallel) * state_bytes) as u64 <= self.budget()
        };
        let parallel = (1..=settings.parallel).rfind(fits).unwrap_or(1);
        (parallel < settings.parallel && self.is_default("parallel")).then(|| with(parallel))
    }

    /// Settings that keep more in RAM, for when VRAM is too small with these. The KV cache goes first: it costs time
    /// only in a long conversation, and weights do for every token.
    pub fn offload(&self, settings: &Settings, context: usize) -> Option<Settings> {
        let may_move_weights = !settings.dense_in_ram && self.is_default("dense_in_ram");
        let weights_moved = may_move_weights.then(|| Settings { dense_in_ram: true, ..settings.clone() });
        self.with_fewer_resident(settings, context).or(weights_moved)
    }

    /// The same for the KV cache alone, and only for a long context that the user has asked for.
    pub fn offload_kv(&self, settings: &Settings) -> Option<Settings> {
        self.with_fewer_resident(settings, self.wishes.max_context.filter(|&context| context > RESIDENT[0])?)
    }

    fn with_fewer_resident(&self, settings: &Settings, context: usize) -> Option<Settings> {
        let resident = if settings.kv_resident == 0 { context } else { settings.kv_resident };
        let kv_resident = RESIDENT.into_iter().find(|&fewer| fewer < resident)?;
        self.is_default("kv_resident").then(|| Settings { kv_resident, ..settings.clone() })
    }

    fn is_default(&self, key: &str) -> bool {
        self.wishes.list().iter().any(|setting| setting.key == key && setting.source == Source::Default)
    }

    /// The bytes by which an engine with these settings exceeds what is available.
    pub fn missing(&self, need: &Need, settings: &Settings) -> u64 {
        need.total(settings).saturating_sub(self.available)
    }

    /// Settings for a smaller model, if this one leaves the caches too little and can be made smaller.
    pub fn shrink_model(&self, need: &Need, settings: &Settings) -> Option<Settings> {
        if let Some(fewer) = self.lower_parallel(need, settings) {
            return Some(fewer);
        }
        let excess = need.total(&self.shrink_caches(need, settings, &COMFORTABLE)).checked_sub(self.budget())?;
        let earlier_budget = settings.resident_budget_gib.map_or(u64::MAX, |gib| (f64::from(gib) * GIB) as u64);
        let experts = need.footprint.expert_ram.min(earlier_budget);
        let experts = if self.wishes.resident_budget_gib.is_none() { experts } else { 0 };
        let may_shorten = self.wishes.max_context.is_none() && need.context > LEAST_CONTEXT;
        let kv = if may_shorten { self.kv_bytes_in_ram(need, settings) } else { 0 };
        // The larger of the two gives way.
        if kv > experts {
            return Some(Settings { max_context: Some((need.context / 2).max(LEAST_CONTEXT)), ..settings.clone() });
        }
        let kept = experts.saturating_sub(excess.saturating_add(MIB)).max(if kv > 0 { kv.min(experts / 2) } else { 0 });
        (experts > 0).then(|| Settings { resident_budget_gib: Some((kept as f64 / GIB) as f32), ..settings.clone() })
    }

    /// Settings whose caches take no more than the model leaves, or else as little as they can.
    pub fn fit_caches(&self, need: &Need, settings: &Settings) -> Settings {
        self.shrink_caches(need, &self.shrink_caches(need, settings, &COMFORTABLE), &LEAST)
    }

    fn shrink_caches(&self, need: &Need, settings: &Settings, floor: &Floor) -> Settings {
        let mut fitted = settings.clone();
        let is_over = |settings: &Settings| need.total(settings) > self.budget();
        let least_parked = if self.is_default("parked_mib") { 0 } else { usize::MAX };
        let least_requests = if self.is_default("request_memory_mib") { floor.request_mib } else { usize::MAX };
        while is_over(&fitted) {
            let budgets = [(&mut fitted.parked_mib, least_parked), (&mut fitted.request_memory_mib, least_requests)];
            let largest = budgets.into_iter().filter(|(mib, least)| **mib > *least).max_by_key(|(mib, _)| **mib);
            let Some((mib, least)) = largest else { break };
            *mib = least.max(*mib * 3 / 4);
        }
        for checkpoints in [32, 16, 8, 4, 2, 1].into_iter().filter(|&count| count >= floor.checkpoints) {
            let fewer = Settings { prompt_cache: Some(checkpoints), ..fitted.clone() };
            if is_over(&fitted) && self.wishes.prompt_cache.is_none() && need.total(&fewer) < need.total(&fitted) {
                fitted = fewer;
            }
        }
        fitted
    }

    /// The settings that fitting has changed, as `key = value`.
    pub fn changes(&self, fitted: &Settings) -> Vec<String> {
        let changed = self.wishes.list().into_iter().zip(fitted.list()).filter(|(wish, now)| wish.value != now.value);
        changed.map(|(_, now)| format!("{} = {}", now.key, now.value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::driver::testing::config;

    /// Fits a model on the CPU with this many MiB of experts, and a KV cache of 48 KiB a position.
    fn fit(words: &str, expert_mib: u64, checkpoint: usize, available_mib: u64) -> (Settings, u64) {
        let mut config = config(&[], &format!("threads=1 {words}"));
        config.ignore_environment();
        let mut settings = config.resolve().unwrap();
        let fitter = Fitter { wishes: settings.clone(), available: available_mib * MIB };
        loop {
            let context = settings.max_context.unwrap_or(32_768);
            let budget = settings.resident_budget_gib.map_or(u64::MAX, |gib| (f64::from(gib) * GIB) as u64);
            let expert_ram = budget.min(expert_mib * MIB);
            let ram = 200 * MIB + expert_ram + context as u64 * (48 << 10);
            let footprint = Footprint { ram, expert_ram, checkpoint, page: PAGE * (48 << 10), ..Footprint::default() };
            let need = Need { footprint, context, vocabulary: 0, key_bytes: 0, allowed_threads: 1, on_gpu: false };
            let Some(smaller) = fitter.shrink_model(&need, &settings) else {
                let fitted = fitter.fit_caches(&need, &settings);
                return (fitted.clone(), fitter.missing(&need, &fitted));
            };
            settings = smaller;
        }
    }

    #[test]
    fn budgets_give_way_first_and_then_the_larger_of_experts_and_context() {
        let (roomy, missing) = fit("", 700, 0, 16_000);
        assert_eq!((roomy.parked_mib, roomy.max_context, roomy.resident_budget_gib, missing), (2048, None, None, 0));
        let (tight, missing) = fit("", 700, 0, 4500);
        assert!((1..2048).contains(&tight.parked_mib) && (128..1024).contains(&tight.request_memory_mib));
        assert_eq!((tight.max_context, tight.resident_budget_gib, missing), (None, None, 0));
        let (small, missing) = fit("", 700, 0, 2400);
        assert_eq!((small.max_context, small.resident_budget_gib, missing), (Some(16_384), None, 0));
        let (large, missing) = fit("", 40_000, 113_000_000, 42_000);
        assert_eq!((large.max_context, large.prompt_cache, missing), (None, Some(4), 0));
        assert!(large.resident_budget_gib.is_some_and(|gib| (37.0..39.0).contains(&gib)));
    }

    #[test]
    fn several_at_once_cost_a_lone_conversation_nothing() {
        for available_mib in (3000..60_000).step_by(1500) {
            let [several, one] = ["", "parallel=1"].map(|words| fit(words, 40_000, 113_000_000, available_mib).0);
            let caches = |fitted: &Settings| (fitted.max_context, fitted.prompt_cache, fitted.parked_mib);
            assert_eq!(caches(&several), caches(&one), "{available_mib} MiB");
            assert_eq!(several.resident_budget_gib, one.resident_budget_gib, "{available_mib} MiB");
            assert!(several.parallel == 8 || available_mib < 56_000);
        }
    }

    #[test]
    fn the_kv_cache_leaves_vram_before_any_matrix_and_neither_against_the_users_wish() {
        let steps = |words| {
            let fitter = Fitter { wishes: config(&[], words).resolve().unwrap(), available: u64::MAX };
            let next = |settings: &Settings| fitter.offload(settings, settings.max_context.unwrap_or(32_768));
            let steps = std::iter::successors(next(&fitter.wishes), next);
            Vec::from_iter(steps.map(|settings| (settings.kv_resident, settings.dense_in_ram)))
        };
        assert_eq!(steps("max_context=2048"), [(0, true)]);
        assert_eq!(steps(""), [(8192, false), (2048, false), (2048, true)]);
        assert_eq!(steps("max_context=262144"), [(32_768, false), (8192, false), (2048, false), (2048, true)]);
        assert_eq!(steps("max_context=262144 kv_resident=0 dense_in_ram=false"), []);
    }

    #[test]
    fn what_the_user_set_stays_and_does_not_fit() {
        for word in ["max_context=1000000", "parked_mib=8000", "request_memory_mib=8000", "resident_budget_gib=20"] {
            let (fitted, missing) = fit(word, 20_000, 0, 3000);
            let stays = fitted.list().iter().any(|setting| format!("{}={}", setting.key, setting.value) == word);
            assert!(missing > 0 && stays, "{word}: {missing}");
        }
    }
}

//! The models that setup knows by name, from `data/models.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use strata_core::Survey;

#[derive(Deserialize)]
struct Family {
    draft: Option<String>,
    draft_size: Option<f64>,
    cache_values: u64,
    context: u64,
    pack: Vec<Pack>,
}

#[derive(Deserialize)]
struct Pack {
    name: String,
    source: String,
    download: f64,
    experts: f64,
    dense: f64,
}

/// A model as the plan sees it. The sizes count its draft head.
#[derive(Clone)]
pub struct Summary {
    /// What finds it again: a name in the catalogue or on the hub, or an absolute path.
    pub name: String,
    pub survey: Survey,
    pub download_bytes: u64,
}

pub struct Entry {
    pub summary: Summary,
    /// Its name on the hub.
    pub source: String,
    /// The same for its draft head. Only the large models have one.
    pub draft: Option<String>,
}

/// Every model, the best first.
pub static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let data: BTreeMap<String, Vec<Family>> = toml::from_str(include_str!("../../data/models.toml")).expect("valid");
    let entry = |family: &Family, pack: &Pack| {
        let with_draft = |size: f64| ((size + family.draft_size.unwrap_or(0.0)) * 1e9) as u64;
        let mut survey = Survey::default();
        survey.expert_bytes = (pack.experts * 1e9) as u64;
        survey.dense_bytes = with_draft(pack.dense);
        survey.cache_values = family.cache_values;
        survey.trained_context = family.context;
        survey.draft_head = family.draft.is_some();
        let summary = Summary { name: pack.name.clone(), survey, download_bytes: with_draft(pack.download) };
        Entry { summary, source: pack.source.clone(), draft: family.draft.clone() }
    };
    data["family"].iter().flat_map(|family| family.pack.iter().map(|pack| entry(family, pack))).collect()
});

pub fn find(name: &str) -> Option<&'static Entry> {
    ENTRIES.iter().find(|entry| entry.summary.name.eq_ignore_ascii_case(name))
}

pub fn large() -> impl Iterator<Item = &'static Entry> {
    ENTRIES.iter().filter(|entry| entry.draft.is_some())
}

pub fn small_default() -> &'static str {
    &ENTRIES.iter().find(|entry| entry.draft.is_none()).expect("the catalogue has a small model").summary.name
}

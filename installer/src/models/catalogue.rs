//! The models that setup knows by name, from `data/models.toml`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use strata_core::Survey;

/// What `--yes` alone installs, and what a machine gets that runs no other well.
pub const SMALL_DEFAULT: &str = "granite";

#[derive(Deserialize)]
struct Family {
    architecture: String,
    /// How many of a layer's experts a token uses, and how many there are.
    experts_used: Option<[u64; 2]>,
    draft: Option<String>,
    draft_size: Option<f64>,
    /// Whether the pack itself holds a draft head.
    #[serde(default)]
    has_draft: bool,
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
    /// The part of `dense` that a model without experts can keep in RAM.
    #[serde(default)]
    feed_forward: f64,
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
    /// The same for its draft head, if that is a file of its own.
    pub draft: Option<String>,
    /// The value of `general.architecture` in its header.
    pub architecture: String,
    /// Packs of one family differ only in their precision.
    pub family: usize,
    /// The share of its experts that one token reads.
    pub expert_share: f64,
}

/// Every model, the best first.
pub static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    let data: BTreeMap<String, Vec<Family>> = toml::from_str(include_str!("../../data/models.toml")).expect("valid");
    let entry = |index, family: &Family, pack: &Pack| {
        let with_draft = |size: f64| ((size + family.draft_size.unwrap_or(0.0)) * 1e9) as u64;
        let mut survey = Survey::default();
        survey.expert_bytes = (pack.experts * 1e9) as u64;
        survey.dense_bytes = with_draft(pack.dense);
        survey.feed_forward_bytes = (pack.feed_forward * 1e9) as u64;
        survey.cache_values = family.cache_values;
        survey.trained_context = family.context;
        survey.draft_head = family.has_draft || family.draft.is_some();
        let summary = Summary { name: pack.name.clone(), survey, download_bytes: with_draft(pack.download) };
        let expert_share = family.experts_used.map_or(0.0, |[used, all]| used as f64 / all as f64);
        let (draft, architecture) = (family.draft.clone(), family.architecture.clone());
        Entry { summary, source: pack.source.clone(), draft, architecture, family: index, expert_share }
    };
    let families = data["family"].iter().enumerate();
    families.flat_map(|(index, family)| family.pack.iter().map(move |pack| entry(index, family, pack))).collect()
});

pub fn find(name: &str) -> Option<&'static Entry> {
    ENTRIES.iter().find(|entry| entry.summary.name.eq_ignore_ascii_case(name))
}

/// The name that a mistyped one may stand for.
pub fn nearest(typed: &str) -> Option<&'static str> {
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&typed.to_lowercase(), name);
    let names = ENTRIES.iter().map(|entry| &*entry.summary.name).filter(|name| likeness(name) >= 0.6);
    names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::models::name::HubName;

    #[test]
    fn it_has_just_the_architectures_that_the_engine_runs() {
        let mut model = std::fs::read(strata_sim::released("granite.gguf")).unwrap();
        for at in 0..model.len() {
            if model[at..].starts_with(b"granitemoe") {
                model[at] = b'?';
            }
        }
        let unknown = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&unknown, model).unwrap();
        let refusal = crate::models::survey_of(unknown.path()).unwrap_err().to_string();
        let (_, known) = refusal.split_once("Strata runs ").expect(&refusal);
        let listed = BTreeSet::from_iter(ENTRIES.iter().map(|entry| &*entry.architecture));
        assert_eq!(listed, BTreeSet::from_iter(known.split(", ")));
    }

    #[test]
    fn every_pack_has_a_name_of_its_own_a_source_and_sizes_that_add_up() {
        assert!(find(SMALL_DEFAULT).is_some());
        for entry @ Entry { summary: Summary { name, survey, download_bytes }, .. } in ENTRIES.iter() {
            assert!(std::ptr::eq(find(name).unwrap(), entry), "{name}");
            assert!(entry.draft.iter().chain([&entry.source]).all(|source| HubName::parse(source).is_some()), "{name}");
            assert!(survey.expert_bytes + survey.dense_bytes <= download_bytes + 1000, "{name}");
            assert_eq!(survey.expert_bytes > 0, entry.expert_share > 0.0, "{name}");
        }
    }
}

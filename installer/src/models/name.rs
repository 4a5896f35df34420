//! How models are named on the hub, and which of a repository's GGUF files a name means.

use std::collections::BTreeMap;

use anyhow::Result;

use super::hub::is_plain_path;
use crate::error::refusal;

/// `owner/repository`, with `:VARIANT` or `/path/file.gguf` after it, or the address of its page.
#[derive(Debug, PartialEq, Eq)]
pub struct HubName {
    pub repository: String,
    pub variant: Option<String>,
    pub file: Option<String>,
}

impl HubName {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.split('?').next()?.trim().trim_start_matches("https://");
        let text = text.trim_start_matches("huggingface.co/").trim_start_matches("hf.co/").trim_end_matches('/');
        let (path, variant) = text.split_once(':').map_or((text, None), |(path, variant)| (path, Some(variant.into())));
        let [owner, repository, rest @ ..] = &path.split('/').collect::<Vec<_>>()[..] else { return None };
        let (["blob" | "resolve" | "tree", "main", file @ ..] | file) = rest;
        let file = Some(file.join("/")).filter(|file| !file.is_empty());
        // A mistyped path is not sent to the hub if it can be told from a name.
        let is_name = file.as_ref().map_or(!repository.ends_with(".gguf"), |file| file.ends_with(".gguf"));
        (is_name && is_plain_path(path)).then(|| Self { repository: format!("{owner}/{repository}"), variant, file })
    }
}

/// A GGUF file's name without its ending and shard number, and its number of shards if it is split.
fn stem(file: &str) -> Option<(&str, Option<usize>)> {
    let name = file.strip_suffix(".gguf")?;
    let split = name.rsplit_once("-of-").and_then(|(start, count)| {
        let (stem, number) = start.rsplit_once('-')?;
        number.parse::<usize>().ok().filter(|_| number.len() == 5 && count.len() == 5)?;
        Some((stem, Some(count.parse().ok().filter(|&count| count > 0)?)))
    });
    split.or(Some((name, None)))
}

/// Every shard of the model that `file` belongs to, in order.
pub fn shards(file: &str) -> Vec<String> {
    let Some((stem, Some(count))) = stem(file) else { return vec![file.to_owned()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// A file of the one model in `place` whose name ends in `variant`. Draft heads and vision files are no models.
pub fn choose<'a>(place: &str, files: &'a [String], variant: Option<&str>) -> Result<&'a str> {
    let is_model =
        |stem: &str| !stem.contains("mmproj") && !stem.rsplit('/').next().unwrap_or(stem).starts_with("mtp-");
    let all: BTreeMap<_, _> = files.iter().filter_map(|file| Some((stem(file)?.0, file.as_str()))).collect();
    let all: Vec<_> = all.into_iter().filter(|(stem, _)| is_model(stem)).collect();
    let is_variant = |stem: &str, variant: &str| {
        let stem = stem.to_lowercase();
        let start = stem.strip_suffix(&variant.to_lowercase());
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '/']))
    };
    let wanted: Vec<_> = all.iter().filter(|(stem, _)| variant.is_none_or(|name| is_variant(stem, name))).collect();
    let list: String = all.iter().map(|(_, file)| format!("\n  {place}/{}", shards(file)[0])).collect();
    match (wanted.as_slice(), variant) {
        ([(_, file)], _) => Ok(file),
        _ if all.is_empty() => Err(refusal!("{place} holds neither a GGUF model nor a safetensors checkpoint")),
        ([], Some(variant)) => Err(refusal!("{place} has no model {variant}; name one of these:{list}")),
        _ => Err(refusal!("{place} holds several models; name one of these:{list}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_paste_them() {
        let parts = |text| HubName::parse(text).map(|it| format!("{} {:?} {:?}", it.repository, it.variant, it.file));
        for (text, expected) in [
            (" a/b:Q4_K_M ", r#"a/b Some("Q4_K_M") None"#),
            ("https://huggingface.co/a/b/tree/main", "a/b None None"),
            ("https://hf.co/a/b/resolve/main/c/d.gguf?download=true", r#"a/b None Some("c/d.gguf")"#),
        ] {
            assert_eq!(parts(text).unwrap(), expected);
        }
        for path in ["word", "models/typo.gguf", "/a/b", "./a/b", "a/b/c", "a b/c", "a/../b/c.gguf"] {
            assert_eq!(parts(path), None, "{path}");
        }
    }

    #[test]
    fn a_variant_picks_one_model_with_all_its_shards() {
        let files =
            ["S/m-IQ3_S-00002-of-00002.gguf", "m-Q3_S.gguf", "MTP/mtp-m-Q3_S.gguf", "mmproj-Q3_S.gguf", "README.md"];
        let files = files.map(String::from);
        assert_eq!(choose("a/b", &files, Some("q3_s")).unwrap(), "m-Q3_S.gguf");
        let split = shards(choose("a/b", &files, Some("IQ3_S")).unwrap());
        assert_eq!(split, ["S/m-IQ3_S-00001-of-00002.gguf", "S/m-IQ3_S-00002-of-00002.gguf"]);
        let message = choose("a/b", &files, None).unwrap_err().to_string();
        assert!(message.ends_with("these:\n  a/b/S/m-IQ3_S-00001-of-00002.gguf\n  a/b/m-Q3_S.gguf"), "{message}");
    }
}

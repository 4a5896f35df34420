//! How models are named on the hub, and which of a repository's GGUF files a name means.

use std::collections::BTreeMap;

use anyhow::Result;
use percent_encoding::percent_decode_str;

use crate::error::{Ambiguous, refusal};
use crate::os;

pub const MAIN: &str = "main";

/// Whether `name` is a relative path that stays below its folder, and that this system can give a file.
pub fn is_safe_path(name: &str) -> bool {
    !name.contains(char::is_control)
        && name.split('/').all(|part| !["", ".", ".."].contains(&part) && os::is_file_name(part))
}

/// Whether it is also made of plain words, as the names of repositories and revisions are.
pub fn is_plain_path(name: &str) -> bool {
    let is_word = |part: &str| part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.+".contains(letter));
    is_safe_path(name) && name.split('/').all(|part| !part.starts_with('.') && is_word(part))
}

/// `owner/repository`, with `:VARIANT` or `/path/file.gguf` after it, or the address of its page.
#[derive(Debug, PartialEq, Eq)]
pub struct HubName {
    pub repository: String,
    /// A branch, tag or commit.
    pub revision: String,
    pub variant: Option<String>,
    pub file: Option<String>,
}

impl HubName {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.split('?').next()?.trim();
        let address = text.strip_prefix("https://");
        let text = address.unwrap_or(text).trim_start_matches("huggingface.co/").trim_start_matches("hf.co/");
        let text = text.trim_end_matches('/');
        let (path, variant) = text.split_once(':').map_or((text, None), |(path, variant)| (path, Some(variant.into())));
        let [owner, repository, rest @ ..] = &path.split('/').collect::<Vec<_>>()[..] else { return None };
        let (revision, file) = match rest {
            ["blob" | "resolve" | "tree", revision, file @ ..] if !revision.ends_with(".gguf") => (*revision, file),
            file => (MAIN, file),
        };
        let decode = |part: &str| match address {
            Some(_) => percent_decode_str(part).decode_utf8_lossy().into_owned(),
            None => part.to_owned(),
        };
        let file = Some(decode(&file.join("/"))).filter(|file| !file.is_empty());
        let name = Self { repository: format!("{owner}/{repository}"), revision: decode(revision), variant, file };
        // A mistyped path is not sent to the hub if it can be told from a name.
        let is_gguf = |file: &String| file.ends_with(".gguf") && is_safe_path(file);
        let is_name = name.file.as_ref().map_or(!repository.ends_with(".gguf"), is_gguf);
        (is_name && is_plain_path(&name.repository) && is_plain_path(&name.revision)).then_some(name)
    }

    /// What the names of its files start with.
    pub fn place(&self) -> String {
        let Self { repository, revision, .. } = self;
        if revision == MAIN { repository.clone() } else { format!("{repository}/resolve/{revision}") }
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

/// The same stem, unless the file is a draft head or a vision encoder, which are no models.
pub fn model_stem(file: &str) -> Option<&str> {
    let (stem, _) = stem(file)?;
    (!stem.contains("mmproj") && !stem.rsplit('/').next()?.starts_with("mtp-")).then_some(stem)
}

/// Every shard of the model that `file` belongs to, in order.
pub fn shards(file: &str) -> Vec<String> {
    let Some((stem, Some(count))) = stem(file) else { return vec![file.to_owned()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// A file of the one model in `place` whose name ends in `variant`.
pub fn choose<'a>(place: &str, files: &'a [String], variant: Option<&str>) -> Result<&'a str> {
    let all: BTreeMap<_, _> = files.iter().filter_map(|file| Some((model_stem(file)?, file.as_str()))).collect();
    let all = Vec::from_iter(all);
    let is_variant = |stem: &str, variant: &str| {
        let stem = stem.to_lowercase();
        let start = stem.strip_suffix(&variant.to_lowercase());
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '/']))
    };
    let wanted: Vec<_> = all.iter().filter(|(stem, _)| variant.is_none_or(|name| is_variant(stem, name))).collect();
    let whole_name = |(_, file): &(&str, &str)| format!("{place}/{}", shards(file)[0]);
    match (wanted.as_slice(), variant) {
        ([(_, file)], _) => Ok(file),
        _ if all.is_empty() => Err(refusal!("{place} holds neither a GGUF model nor a safetensors checkpoint")),
        ([], Some(variant)) => {
            let list = Vec::from_iter(all.iter().map(whole_name)).join("\n  ");
            Err(refusal!("{place} has no model {variant}; name one of these:\n  {list}"))
        }
        _ => {
            let choices = wanted.into_iter().map(whole_name).collect();
            Err(Ambiguous { title: format!("{place} holds several models"), choices }.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_paste_them() {
        let parts = |text| HubName::parse(text).map(|it| format!("{} {:?} {:?}", it.place(), it.variant, it.file));
        for (text, expected) in [
            (" a/b:Q4_K_M ", r#"a/b Some("Q4_K_M") None"#),
            ("https://huggingface.co/a/b/tree/main", "a/b None None"),
            ("https://hf.co/a/b/resolve/main/c/d.gguf?download=true", r#"a/b None Some("c/d.gguf")"#),
            ("https://hf.co/a/b/blob/v2/my%20m%C3%A9.gguf", r#"a/b/resolve/v2 None Some("my mé.gguf")"#),
            ("a/b/100% (new).gguf", r#"a/b None Some("100% (new).gguf")"#),
        ] {
            assert_eq!(parts(text).unwrap(), expected);
        }
        for path in [
            "word",
            "models/typo.gguf",
            "/a/b",
            "./a/b",
            "a/b/c",
            "a b/c",
            "a/../b/c.gguf",
            "https://hf.co/a/b/%2e%2e/c.gguf",
        ] {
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

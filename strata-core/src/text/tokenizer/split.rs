//! Splits text into the words that no token may cross.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::Result;
use crate::error::error;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";

/// Every published pattern ends in `\s+(?!\S)|\s+`. Matching this instead, and giving back the last character when
/// text follows, needs no look-ahead, so the search stays linear.
const SPACES: &str = r"\s+";

pub(super) struct Splitter {
    /// The model's pattern, then [`SPACES`]. Between them they match at every character.
    regex: Regex,
    isolate_digits: bool,
}

impl Splitter {
    /// `name` is the value of `tokenizer.ggml.pre`.
    pub fn new(name: &str) -> Result<Self> {
        let (pattern, isolate_digits) = match name {
            "qwen35" => (QWEN35, false),
            "qwen2" => (QWEN2, false),
            "gpt-2" => (GPT2, false),
            "smollm" | "refact" | "starcoder" => (GPT2, true),
            _ => {
                let known = "qwen35, qwen2, gpt-2, smollm, refact and starcoder";
                return Err(error!(File, "tokenizer.ggml.pre is `{name}`, but only {known} are supported"));
            }
        };
        let regex = Regex::new_many(&[pattern, SPACES]).map_err(|cause| error!(Internal, "{cause}"))?;
        Ok(Self { regex, isolate_digits })
    }

    pub fn split(&self, text: &str, mut word: impl FnMut(&str)) {
        let mut start = 0;
        if self.isolate_digits {
            for (offset, digit) in text.match_indices(char::is_numeric) {
                self.split_by_pattern(&text[start..offset], &mut word);
                word(digit);
                start = offset + digit.len();
            }
        }
        self.split_by_pattern(&text[start..], &mut word);
    }

    fn split_by_pattern(&self, mut text: &str, word: &mut impl FnMut(&str)) {
        while let Some(found) = self.regex.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            let mut end = found.offset();
            if found.pattern().as_usize() == 1 && end < text.len() {
                end = Some(text.floor_char_boundary(end - 1)).filter(|&last| last > 0).unwrap_or(end);
            }
            word(&text[..end]);
            text = &text[end..];
        }
    }
}

//! Pre-tokenizers, which split text into the words that no token may cross.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::Result;
use crate::error::error;

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+";
const LLAMA3: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]*[\p{L}\p{M}--\p{Lu}\p{Lt}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]+[\p{L}\p{M}--\p{Lu}\p{Lt}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]*[\p{L}\p{M}--\p{Lu}\p{Lt}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}]+[\p{L}\p{M}--\p{Lu}\p{Lt}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
);
const KIMI: &str = concat!(
    r"\p{Han}+",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}\p{Han}]*[\p{L}\p{M}--\p{Lu}\p{Lt}\p{Han}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}--\p{Ll}\p{Han}]+[\p{L}\p{M}--\p{Lu}\p{Lt}\p{Han}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
);
const DEEPSEEK3: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+";
/// The letters that have a case, but for the blocks that DeepSeek's list lacks.
const DEEPSEEK_LETTERS: &str = concat!(
    r"\s?[\p{LC}&&\p{Age:14.0}--\u0560-\u0588\u10C7-\u10FF\u1C80-\u1C88\u2D00-\u2D2D\uA790-\uA7FA\uAB30-\uAB68",
    r"\x{10570}-\x{105BC}\x{16E40}-\x{1DF1E}]+",
);
const DEEPSEEK_PUNCTUATION: &str = r"\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+";
const DEEPSEEK_CJK: &str = r"[\u0800-\u9FA5\uAC00-\uD7FF]+";
const HAN_AND_KANA: &str = r"[\u4E00-\u9FA5\u3040-\u30FF]+";

/// The published patterns of words end in `\s+(?!\S)|\s+`. Matching this instead, and giving back the last character
/// when text follows, needs no look-ahead, so the search stays linear.
const SPACES: &str = r"\s+";

/// What a value of `tokenizer.ggml.pre` stands for.
pub(super) struct PreTokenizer {
    names: &'static [&'static str],
    /// Each pattern in turn splits the pieces that those before it left, into its matches and the text between them.
    isolated: &'static [&'static str],
    /// The last pattern, without its [`SPACES`].
    words: Option<&'static str>,
    /// A word that is a token becomes that token, even if the merges lead elsewhere.
    pub ignores_merges: bool,
    /// For a file that does not say.
    pub adds_bos: bool,
}

const PLAIN: PreTokenizer =
    PreTokenizer { names: &[], isolated: &[], words: None, ignores_merges: false, adds_bos: false };

static ALL: [PreTokenizer; 13] = [
    PreTokenizer { names: &["qwen35"], words: Some(QWEN35), ..PLAIN },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], words: Some(QWEN2), ..PLAIN },
    PreTokenizer { names: &["gpt-2"], words: Some(GPT2), ..PLAIN },
    PreTokenizer { names: &["smollm", "refact", "starcoder"], isolated: &[r"\p{N}"], words: Some(GPT2), ..PLAIN },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        words: Some(LLAMA3),
        ignores_merges: true,
        adds_bos: true,
        ..PLAIN
    },
    PreTokenizer { names: &["smaug-bpe", "dbrx", "chatglm-bpe"], words: Some(LLAMA3), ..PLAIN },
    PreTokenizer { names: &["glm4", "glm5"], words: Some(LLAMA3), ignores_merges: true, ..PLAIN },
    PreTokenizer { names: &["tekken", "pixtral"], words: Some(TEKKEN), ignores_merges: true, adds_bos: true, ..PLAIN },
    PreTokenizer { names: &["gpt-4o"], words: Some(GPT4O), ignores_merges: true, ..PLAIN },
    PreTokenizer { names: &["kimi-k2"], words: Some(KIMI), ignores_merges: true, ..PLAIN },
    PreTokenizer { names: &["deepseek-v3"], isolated: &[r"\p{N}{1,3}", HAN_AND_KANA], words: Some(DEEPSEEK3), ..PLAIN },
    PreTokenizer {
        names: &["deepseek-llm"],
        isolated: &[r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\p{N}+"],
        ..PLAIN
    },
    PreTokenizer {
        names: &["deepseek-coder"],
        isolated: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"],
        ..PLAIN
    },
];

impl PreTokenizer {
    pub fn find(name: &str) -> Result<&'static Self> {
        ALL.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
            let known = Vec::from_iter(ALL.iter().flat_map(|known| known.names).copied()).join(", ");
            error!(File, "tokenizer.ggml.pre is `{name}`, but only these are supported: {known}")
        })
    }

    pub fn splitter(&self) -> Result<Splitter> {
        let isolated = self.isolated.iter().map(|&pattern| vec![pattern]);
        let stages = isolated.chain(self.words.map(|pattern| vec![pattern, SPACES]));
        let compile = |patterns: Vec<&str>| Regex::new_many(&patterns).map_err(|cause| error!(Internal, "{cause}"));
        Ok(Splitter::Patterns(stages.map(compile).collect::<Result<_>>()?))
    }
}

pub(super) enum Splitter {
    Patterns(Vec<Regex>),
    /// SentencePiece has no words. A cut before a space changes nothing though, unless it follows one of these
    /// characters, which some token has before a space. They are sorted.
    BeforeSpaces(Vec<char>),
}

impl Splitter {
    pub fn split(&self, text: &str, mut word: impl FnMut(&str)) {
        match self {
            Self::Patterns(stages) => split_by(stages, text, &mut word),
            Self::BeforeSpaces(joined) => {
                let is_cut = |&end: &usize| {
                    text[..end].chars().next_back().is_some_and(|last| joined.binary_search(&last).is_err())
                };
                let mut start = 0;
                for end in text.match_indices(' ').map(|(offset, _)| offset).filter(is_cut).chain([text.len()]) {
                    word(&text[start..end]);
                    start = end;
                }
            }
        }
    }
}

fn split_by(stages: &[Regex], mut text: &str, word: &mut impl FnMut(&str)) {
    let Some((regex, later)) = stages.split_first() else { return word(text) };
    while !text.is_empty() {
        // A match usually starts at once, and then needs no search backwards for its start.
        let end = match regex.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            Some(found) if found.pattern().as_usize() == 1 && found.offset() < text.len() => {
                Some(text.floor_char_boundary(found.offset() - 1)).filter(|&last| last > 0).unwrap_or(found.offset())
            }
            Some(found) => found.offset(),
            None => regex.find(text).map_or(text.len(), |found| found.start()),
        };
        split_by(later, &text[..end], word);
        text = &text[end..];
    }
}

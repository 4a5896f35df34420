//! Encodes plain text as `tokenizer.ggml.model` says: by byte-level BPE, or by SentencePiece's BPE of characters.

use std::collections::{BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::bpe::{Merges, Scratch};
use super::spelling::{METASPACE, Spelling, byte_name, fallback_byte};
use super::split::{PreTokenizer, Splitter};
use crate::Result;
use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::text::Cancellation;

/// A longer word is cut, which bounds the memory that it takes.
const MAX_WORD_BYTES: usize = 16 << 20;
/// The merges that lead to a scored piece take its square in time to find. Real ones have under 100 bytes.
const MAX_PIECE_BYTES: usize = 512;

pub(super) struct Model {
    pub spelling: Spelling,
    /// Whether a text is encoded with a space before it.
    pub adds_space: bool,
    /// For a file that does not say.
    pub adds_bos: bool,
    normalises: bool,
    splitter: Splitter,
    /// The tokens that a word starts out as: its characters, or else their bytes.
    characters: HashMap<char, u32>,
    /// Some byte-level vocabularies lack a few rare bytes. Those are dropped, as in the reference implementation.
    bytes: [Option<u32>; 256],
    /// Stands for a character where SentencePiece has no bytes.
    unknown: Option<u32>,
    merges: Merges,
    /// The words that take no merges.
    whole_words: HashMap<Box<[u8]>, u32>,
}

/// The ids of the ordinary tokens, by name.
type Ids<'a> = HashMap<&'a str, u32>;

impl Model {
    pub fn new(gguf: &Gguf, ids: Ids, unknown: Option<u32>) -> Result<Self> {
        let name: String = gguf.require("tokenizer.ggml.model")?;
        let path = gguf.path().display();
        let mut model = match name.as_str() {
            "gpt2" => Self::byte_level(gguf, &ids)?,
            "llama" => Self::sentence_piece(gguf, ids, unknown, true)?,
            "gemma4" => Self::sentence_piece(gguf, ids, unknown, false)?,
            _ => {
                let known = "byte-level BPE (`gpt2`) and SentencePiece (`llama`, `gemma4`)";
                return Err(error!(File, "{path}: the tokenizer `{name}` is not supported, only {known}"));
            }
        };
        model.normalises = gguf.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false);
        Ok(model)
    }

    fn byte_level(gguf: &Gguf, ids: &Ids) -> Result<Self> {
        let pre = PreTokenizer::find(&gguf.require::<String>("tokenizer.ggml.pre")?);
        let pre = pre.map_err(|error| error.about(gguf.path().display()))?;
        let word = |(name, &id): (&&str, &u32)| {
            let mut bytes = Vec::new();
            Spelling::ByteLevel.append_bytes(name, &mut bytes);
            (bytes.into(), id)
        };
        Ok(Self {
            spelling: Spelling::ByteLevel,
            adds_space: false,
            adds_bos: pre.adds_bos,
            normalises: false,
            splitter: pre.splitter()?,
            characters: HashMap::new(),
            bytes: std::array::from_fn(|byte| ids.get(byte_name(byte as u8).as_str()).copied()),
            unknown: None,
            merges: Merges::listed(ids, &gguf.require::<Vec<String>>("tokenizer.ggml.merges")?),
            whole_words: if pre.ignores_merges { ids.iter().map(word).collect() } else { HashMap::new() },
        })
    }

    /// The merges follow from the pieces' scores, or are listed.
    fn sentence_piece(gguf: &Gguf, mut ids: Ids, unknown: Option<u32>, is_scored: bool) -> Result<Self> {
        let mut bytes = [None; 256];
        // Text that spells a byte's name must not merge into that byte.
        ids.retain(|name, id| fallback_byte(name).inspect(|&byte| bytes[usize::from(byte)] = Some(*id)).is_none());
        let merges = if is_scored {
            let path = gguf.path().display();
            let scores: Vec<f32> = gguf.require("tokenizer.ggml.scores")?;
            for (name, &id) in &ids {
                ensure!((id as usize) < scores.len(), File, "{path}: tokenizer.ggml.scores does not list all tokens");
                let fits = name.len() <= MAX_PIECE_BYTES;
                ensure!(fits, File, "{path}: token {id} is longer than the limit of {MAX_PIECE_BYTES} bytes");
            }
            Merges::scored(&ids, &scores)
        } else {
            Merges::listed(&ids, &gguf.require::<Vec<String>>("tokenizer.ggml.merges")?)
        };
        let single = |(name, &id): (&&str, &u32)| Some((name.parse().ok()?, id));
        let mut characters: HashMap<char, u32> = ids.iter().filter_map(single).collect();
        characters.extend(characters.get(&METASPACE).map(|&id| (' ', id)));
        let pairs = ids.keys().flat_map(|name| name.chars().zip(name.chars().skip(1)));
        let mut joined: BTreeSet<char> = pairs.filter(|pair| pair.1 == METASPACE).map(|pair| pair.0).collect();
        joined.extend(joined.contains(&METASPACE).then_some(' '));
        Ok(Self {
            spelling: Spelling::SentencePiece,
            adds_space: gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(is_scored),
            adds_bos: true,
            normalises: false,
            splitter: Splitter::BeforeSpaces(joined.into_iter().collect()),
            characters,
            unknown: unknown.filter(|_| bytes.iter().all(Option::is_none)),
            bytes,
            merges,
            whole_words: HashMap::new(),
        })
    }

    /// Appends the tokens of a text that holds no added token.
    pub fn encode(&self, text: &str, cancellation: &Cancellation, tokens: &mut Vec<u32>) {
        let normalised = self.normalises.then(|| text.nfc().collect::<String>());
        let mut scratch = Scratch::default();
        self.splitter.split(normalised.as_deref().unwrap_or(text), |mut word| {
            while !word.is_empty() && !cancellation.is_cancelled() {
                let part;
                (part, word) = word.split_at(word.floor_char_boundary(MAX_WORD_BYTES));
                match self.whole_words.get(part.as_bytes()) {
                    Some(&token) => tokens.push(token),
                    None => self.merges.apply(self.symbols(part), &mut scratch, cancellation, tokens),
                }
            }
        });
    }

    fn symbols(&self, word: &str) -> impl Iterator<Item = u32> {
        word.char_indices().flat_map(|(start, character)| {
            let whole = self.characters.get(&character).copied().or(self.unknown);
            let bytes = &word.as_bytes()[start..][..if whole.is_some() { 0 } else { character.len_utf8() }];
            whole.into_iter().chain(bytes.iter().filter_map(|&byte| self.bytes[usize::from(byte)]))
        })
    }
}

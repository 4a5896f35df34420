//! The tokenizer that a GGUF file describes.

mod bpe;
mod cache;
mod markers;
mod model;
mod spelling;
mod split;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use cache::TokenCache;
pub use cache::{ScopeId, TOKEN_CACHE_BYTES};
pub(super) use markers::Markers;
use model::Model;
#[cfg(test)]
pub(super) use spelling::byte_name;

use super::Cancellation;
use super::format::ReplyFormat;
use super::{TEMPLATE_KEY, TOOLS_TEMPLATE_KEY};
use crate::Result;
use crate::error::{Detail, ensure, error};
use crate::gguf::Gguf;

/// The limit on the names of all added tokens together. Real vocabularies stay below 100 KB.
const MAX_ADDED_BYTES: usize = 1 << 20;
/// The limit on one token's name. The longest real ones are runs of 1,024 spaces, at two bytes each.
const MAX_NAME_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    /// Read from text only when special tokens are wanted.
    Control,
    /// Read from any text but a chat's inputs.
    Marker,
    /// Always read from text.
    UserDefined,
    Padding,
}

impl Kind {
    fn new(id: u32, name: &str) -> Self {
        match id {
            2 | 3 => Self::Control,
            4 if markers::is_marker(name) => Self::Marker,
            4 => Self::UserDefined,
            5 => Self::Padding,
            _ => Self::Normal,
        }
    }

    fn marks_structure(self) -> bool {
        matches!(self, Self::Control | Self::Marker)
    }
}

/// Which stretches of text get a space before them, from a model that [adds one](Model::adds_space).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeadingSpace {
    /// The first, and each after an added token, as in llama.cpp.
    Always,
    /// The first and each after a marker, unless it has one. Some chat templates write that space, and some do not.
    UnlessPresent,
    /// None, as the text goes on from another.
    Never,
}

/// Finds the tokens of some kinds that are stored as plain text, longest first.
struct AddedTokens {
    automaton: AhoCorasick,
    ids: Vec<u32>,
}

impl AddedTokens {
    fn new(names: &[String], kinds: &[Kind], wanted: &[Kind]) -> Result<Self> {
        let mut seen = HashSet::from([""]);
        let wanted = |&id: &u32| wanted.contains(&kinds[id as usize]) && seen.insert(&names[id as usize]);
        let ids: Vec<u32> = (0..names.len() as u32).filter(wanted).collect();
        let names = ids.iter().map(|&id| &names[id as usize]);
        let bytes: usize = names.clone().map(String::len).sum();
        ensure!(
            bytes <= MAX_ADDED_BYTES,
            File,
            "the added tokens are longer than the limit of {MAX_ADDED_BYTES} bytes"
        );
        Ok(Self { automaton: automaton(names)?, ids })
    }

    fn find(&self, text: &str, within: Range<usize>) -> impl Iterator<Item = (Range<usize>, u32)> {
        let matches = self.automaton.find_iter(Input::new(text).range(within));
        matches.map(|found| (found.range(), self.ids[found.pattern().as_usize()]))
    }
}

/// A DFA would take a kilobyte for each byte of the strings.
fn automaton(strings: impl Iterator<Item: AsRef<[u8]>>) -> Result<AhoCorasick> {
    let mut builder = AhoCorasick::builder();
    builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
    builder.build(strings).map_err(|cause| error!(File, "the added tokens: {cause}"))
}

/// Turns text into a model's tokens and back.
pub struct Tokenizer {
    /// Every token's bytes, one after another; token `i` has `offsets[i]..offsets[i + 1]`.
    bytes: Vec<u8>,
    offsets: Vec<usize>,
    longest_token: usize,
    kinds: Vec<Kind>,
    control: AddedTokens,
    user_defined: AddedTokens,
    markers: Markers,
    model: Model,
    cache: TokenCache,
    bos: Option<u32>,
    /// The special tokens that a template knows by name, as in `bos_token`.
    pub(super) named: Vec<(&'static str, u32)>,
    add_bos: bool,
    /// The file's own end token comes first.
    ends: Vec<u32>,
    pub(super) format: &'static ReplyFormat,
}

impl Tokenizer {
    /// Reads only the `tokenizer.` keys, so the architecture and the tensors do not matter.
    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let path = gguf.path().display();
        let in_file = |error: crate::Error| error.about(&path);
        // Named first, as a file without a tokenizer lacks the other keys too.
        let scheme: String = gguf.require("tokenizer.ggml.model")?;
        let names: Vec<String> = gguf.require("tokenizer.ggml.tokens")?;
        let count = names.len();
        if let Some(id) = names.iter().position(|name| name.len() > MAX_NAME_BYTES) {
            return Err(error!(File, "{path}: token {id} is longer than the limit of {MAX_NAME_BYTES} bytes"));
        }
        let types = gguf.get::<Vec<u32>>("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; count]);
        ensure!(types.len() == count, File, "{path}: tokenizer.ggml.token_type does not list all {count} tokens");
        let kinds: Vec<Kind> = types.into_iter().zip(&names).map(|(id, name)| Kind::new(id, name)).collect();

        // The oldest SentencePiece files leave out the usual ids.
        let special = |name: &str, usual: Option<u32>| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            let id: Option<u32> = gguf.get(&key)?.or(usual.filter(|_| scheme == "llama"));
            ensure!(id.is_none_or(|id| (id as usize) < count), File, "{path}: {key} is not one of the {count} tokens");
            Ok(id)
        };
        let mut ends = Vec::new();
        for end in [special("eos", Some(2))?, special("eot", None)?, special("eom", None)?] {
            ends.extend(end.filter(|end| !ends.contains(end)));
        }

        let bos = special("bos", Some(1))?;
        // A wrong id of a token that Strata never writes is no reason to refuse a file.
        let [unknown, padding, mask] = [("unknown", Some(0)), ("padding", None), ("mask", None)]
            .map(|(name, usual)| special(name, usual).unwrap_or(None));
        let named = [("bos", bos), ("eos", ends.first().copied()), ("unk", unknown), ("pad", padding), ("mask", mask)];

        let mut ids = HashMap::with_capacity(count);
        for (id, name) in (0..).zip(&names).filter(|&(id, _)| kinds[id as usize] == Kind::Normal) {
            ids.entry(name.as_str()).or_insert(id);
        }
        let model = Model::new(gguf, ids, unknown)?;

        // A template that cannot be read fails only chats.
        let source = |key| gguf.get::<String>(key).ok().flatten();
        let template: String = [TEMPLATE_KEY, TOOLS_TEMPLATE_KEY].into_iter().filter_map(source).collect();
        let format = ReplyFormat::find(&template, &names);

        let mut bytes = Vec::new();
        let mut offsets = vec![0];
        for ((id, name), kind) in (0..).zip(&names).zip(&kinds) {
            match kind {
                Kind::Normal => model.spelling.append_bytes(name, &mut bytes),
                Kind::Control | Kind::Marker | Kind::UserDefined => bytes.extend(name.as_bytes()),
                Kind::Padding => {}
            }
            offsets.push(bytes.len());
            if kind.marks_structure() && format.is_end_token(name) && !ends.contains(&id) {
                ends.push(id);
            }
        }

        // Templates search for the format's markers even where they are no tokens.
        let of_format = format.markers().chain([format.result.open, format.result.close]);
        let of_format = of_format.filter(|name| markers::is_marker(name)).map(|name| (name, true));
        let added = (0..).zip(&names).zip(&kinds).filter_map(|((id, name), kind)| match kind {
            Kind::Control => Some((name.as_str(), format.markers().any(|marker| marker == name))),
            Kind::Marker => Some((name.as_str(), !ends.contains(&id))),
            _ => None,
        });

        // Harmony's markers start and end whole messages, so no message's text holds one.
        let markers = of_format.chain(added).map(|(name, in_replies)| (name, in_replies && !format.has_headers));

        Ok(Self {
            control: AddedTokens::new(&names, &kinds, &[Kind::Control]).map_err(in_file)?,
            user_defined: AddedTokens::new(&names, &kinds, &[Kind::Marker, Kind::UserDefined]).map_err(in_file)?,
            markers: Markers::new(markers).map_err(in_file)?,
            bos,
            named: named.into_iter().filter_map(|(name, id)| Some((name, id?))).collect(),
            // As in llama.cpp, Gemma 4 gets it whatever its file says.
            add_bos: gguf.get("tokenizer.ggml.add_bos_token")?.unwrap_or(model.adds_bos) || scheme == "gemma4",
            longest_token: offsets.windows(2).map(|pair| pair[1] - pair[0]).fold(1, usize::max),
            bytes,
            offsets,
            kinds,
            model,
            cache: TokenCache::default(),
            ends,
            format,
        })
    }

    /// The number of tokens; every id is below it.
    pub fn vocabulary_size(&self) -> usize {
        self.kinds.len()
    }

    /// The tokens of `text`, with no BOS. Strings such as `<|im_end|>` become control tokens only with `special`.
    pub fn encode(&self, text: &str, special: bool) -> Vec<u32> {
        let counts = |_, token| special || !self.is_control(token);
        self.encode_where(text, LeadingSpace::Always, None, &Cancellation::default(), counts)
    }

    /// The tokens of a part of a reply, in which only the markers that a reply can hold count.
    pub(super) fn encode_reply(&self, text: &str) -> Vec<u32> {
        let appears = |_, token| !self.reply_bytes(token).is_empty();
        self.encode_where(text, LeadingSpace::Never, None, &Cancellation::default(), appears)
    }

    /// The tokens of a raw prompt: control strings count, and BOS leads once if the model wants it.
    pub(crate) fn encode_prompt_until(
        &self,
        text: &str,
        scope: Option<&ScopeId>,
        cancellation: &Cancellation,
    ) -> Result<Vec<u32>> {
        let tokens = self.encode_where(text, LeadingSpace::Always, scope, cancellation, |_, _| true);
        cancellation.check().map(|()| self.with_bos(tokens))
    }

    pub(crate) fn encode_until(&self, text: &str, special: bool, cancellation: &Cancellation) -> Result<Vec<u32>> {
        let counts = |_, token| special || !self.is_control(token);
        let tokens = self.encode_where(text, LeadingSpace::Always, None, cancellation, counts);
        cancellation.check().map(|()| tokens)
    }

    /// Refuses a prompt that cannot fit in the context however it is cut, before any time goes into cutting it.
    pub(crate) fn check_length(&self, text: &str, context: usize) -> Result<()> {
        self.check_bytes(text.len(), context)
    }

    pub(super) fn check_bytes(&self, bytes: usize, context: usize) -> Result<()> {
        let tokens = bytes / self.longest_token;
        if tokens <= context {
            return Ok(());
        }
        let error = error!(
            ContextFull,
            "the prompt has {bytes} bytes, far too many for the context of {context} tokens; shorten it or raise max_context"
        );
        Err(error.with(Detail::Overflow { tokens, context }))
    }

    /// The text of `tokens`, without the spaces that encoding adds. Control tokens are spelled out only with `special`.
    pub fn decode(&self, tokens: &[u32], special: bool) -> Result<String> {
        let mut bytes = Vec::new();
        let mut previous = None;
        for &token in tokens {
            let count = self.vocabulary_size();
            ensure!((token as usize) < count, InvalidInput, "token {token} is not in the vocabulary of {count}");
            if special || !self.is_control(token) {
                bytes.extend(self.bytes_after(previous, token));
            }
            previous = Some(token);
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A token's bytes, which may begin or end inside a character. Padding and unknown ids have none.
    pub fn bytes(&self, token: u32) -> &[u8] {
        let index = token as usize;
        self.offsets.get(index + 1).map_or(&[], |&end| &self.bytes[self.offsets[index]..end])
    }

    /// What a token adds to a text. SentencePiece's space at the start, or after an added token, is not a part of it.
    pub(crate) fn bytes_after(&self, previous: Option<u32>, token: u32) -> &[u8] {
        let is_normal = |token: u32| self.kinds.get(token as usize) == Some(&Kind::Normal);
        let bytes = self.bytes(token);
        let is_added = self.model.adds_space && is_normal(token) && !previous.is_some_and(is_normal);
        bytes.strip_prefix(b" ").filter(|_| is_added).unwrap_or(bytes)
    }

    /// Whether the model starts its answer to this prompt with a space that is no part of the text.
    pub(super) fn answers_with_space(&self, prompt: &str) -> bool {
        self.model.adds_space && !prompt.ends_with(char::is_whitespace)
    }

    /// The tokens with which the model ends a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// Whether `token` is one of [`Self::end_tokens`].
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// Whether a turn of a prompt ends with `token`, so that later prompts may well share all up to it.
    pub(crate) fn ends_turn(&self, token: u32) -> bool {
        self.is_end(token) || self.format.has_headers && self.bytes(token) == self.format.reasoning.close.as_bytes()
    }

    #[cfg(test)]
    pub(crate) fn bos(&self) -> Option<u32> {
        self.bos
    }

    fn is_control(&self, token: u32) -> bool {
        self.kinds.get(token as usize) == Some(&Kind::Control)
    }

    /// What a token adds to a reply: nothing for end tokens, or for control tokens that mark no part of it.
    pub(super) fn reply_bytes(&self, token: u32) -> &[u8] {
        let bytes = self.bytes(token);
        let hidden = self.is_control(token) && !self.format.markers().any(|marker| marker.as_bytes() == bytes);
        if hidden || self.is_end(token) { &[] } else { bytes }
    }

    /// The added tokens that are markers of the reply's format.
    pub(super) fn reply_markers(&self) -> impl Iterator<Item = u32> {
        let is_marker = |&token: &u32| self.format.markers().any(|marker| marker.as_bytes() == self.bytes(token));
        self.control.ids.iter().chain(&self.user_defined.ids).copied().filter(is_marker)
    }

    pub(super) fn markers(&self) -> &Markers {
        &self.markers
    }

    /// Puts BOS first, if the model wants it and it is not there.
    pub(crate) fn with_bos(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos.filter(|bos| self.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// `counts(range, token)` decides whether the string of a control token or a marker stands for it or is text.
    /// With a `scope`, what it has sent before is not encoded again. Cancellation leaves the tokens incomplete.
    pub(super) fn encode_where(
        &self,
        text: &str,
        space: LeadingSpace,
        scope: Option<&ScopeId>,
        cancellation: &Cancellation,
        counts: impl Fn(Range<usize>, u32) -> bool,
    ) -> Vec<u32> {
        let counts = |(range, token): &(Range<usize>, u32)| {
            self.kinds[*token as usize] == Kind::UserDefined || counts(range.clone(), *token)
        };
        let mut tokens = Vec::new();
        let whole = 0..text.len();
        around(whole.clone(), self.control.find(text, whole).filter(counts), &mut tokens, |stretch, tokens| {
            around(stretch.clone(), self.user_defined.find(text, stretch).filter(counts), tokens, |plain, tokens| {
                let plain = self.with_space(&text[plain], space, tokens.last().copied());
                let encode = |tokens: &mut Vec<u32>| {
                    self.model.encode(&plain, cancellation, tokens);
                    !cancellation.is_cancelled()
                };
                match scope {
                    Some(scope) => self.cache.append(scope, &plain, tokens, encode),
                    None => _ = encode(tokens),
                }
            });
        });
        tokens
    }

    fn with_space<'a>(&self, text: &'a str, space: LeadingSpace, previous: Option<u32>) -> Cow<'a, str> {
        let follows_marker = previous.is_none_or(|last| self.kinds[last as usize].marks_structure());
        let is_due = match space {
            LeadingSpace::Always => true,
            LeadingSpace::UnlessPresent => follows_marker && !text.starts_with(' '),
            LeadingSpace::Never => false,
        };
        if self.model.adds_space && is_due && !text.is_empty() { format!(" {text}").into() } else { text.into() }
    }
}

/// Appends the tokens `found`, and has `between` encode the stretches around them.
fn around(
    within: Range<usize>,
    found: impl Iterator<Item = (Range<usize>, u32)>,
    tokens: &mut Vec<u32>,
    between: impl Fn(Range<usize>, &mut Vec<u32>),
) {
    let mut start = within.start;
    for (range, token) in found {
        between(start..range.start, tokens);
        tokens.push(token);
        start = range.end;
    }
    between(start..within.end, tokens);
}

//! The `logprobs` of a response. As JSON they take 40 bytes or more for each likely token, and as a [`Value`] a
//! kilobyte, so they stay numbers and are spelled out one token of the answer at a time.

use std::borrow::Cow;
use std::iter::once;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::text::Language;
use crate::{Token, Tokenizer};

/// A list in the `logprobs` object, with an item for each token.
#[derive(Clone, Copy)]
enum List {
    Content,
    Ids,
    Tokens,
    TokenLogprobs,
    TopLogprobs,
    TextOffset,
}

const OF_CHAT: &[(&str, List)] = &[("content", List::Content)];
const OF_COMPLETION: &[(&str, List)] = &[
    ("ids", List::Ids),
    ("tokens", List::Tokens),
    ("token_logprobs", List::TokenLogprobs),
    ("top_logprobs", List::TopLogprobs),
    ("text_offset", List::TextOffset),
];

#[derive(Serialize)]
#[serde(untagged)]
enum Item<'a> {
    Entry(Entry<'a>),
    Other(Value),
}

#[derive(Serialize)]
struct Entry<'a> {
    id: u32,
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

/// A token, and the characters of the answer before it.
pub struct Scored {
    pub token: Token,
    pub offset: usize,
}

pub struct Logprobs {
    language: Arc<Language>,
    lists: &'static [(&'static str, List)],
    tokens: Vec<Scored>,
}

impl Logprobs {
    pub fn new(language: Arc<Language>, is_chat: bool, tokens: Vec<Scored>) -> Arc<Self> {
        Arc::new(Self { language, lists: if is_chat { OF_CHAT } else { OF_COMPLETION }, tokens })
    }

    pub fn to_value(&self) -> Value {
        let items = |list| self.tokens.iter().map(|scored| json!(self.item(list, scored))).collect::<Value>();
        self.lists.iter().map(|&(name, list)| (name, items(list))).collect()
    }

    /// The JSON text, in pieces of one token at most.
    pub fn pieces(self: Arc<Self>) -> impl Iterator<Item = String> + Send {
        let lists = self.lists.iter().enumerate().flat_map(move |(index, &(name, list))| {
            let logprobs = self.clone();
            let items = (0..self.tokens.len()).map(move |index| {
                let item = serde_json::to_string(&logprobs.item(list, &logprobs.tokens[index]));
                format!("{}{}", if index == 0 { "" } else { "," }, item.expect("its keys are strings"))
            });
            once(format!("{}\"{name}\":[", if index == 0 { "{" } else { "]," })).chain(items)
        });
        lists.chain(once("]}".into()))
    }

    fn item(&self, list: List, Scored { token, offset }: &Scored) -> Item<'_> {
        let tokenizer = self.language.tokenizer();
        let entry = |&(id, logprob): &(u32, f32)| Entry {
            id,
            token: spell(tokenizer, id),
            logprob: logprob.into(),
            bytes: tokenizer.bytes(id),
            top_logprobs: None,
        };
        match list {
            List::Content => {
                let top_logprobs = Some(token.top.iter().map(entry).collect());
                Item::Entry(Entry { top_logprobs, ..entry(&(token.id, token.logprob)) })
            }
            List::Ids => Item::Other(token.id.into()),
            List::Tokens => Item::Other(spell(tokenizer, token.id).into()),
            List::TokenLogprobs => Item::Other(token.logprob.into()),
            // Nothing comes before the first token of a prompt.
            List::TopLogprobs if token.logprob.is_nan() => Item::Other(Value::Null),
            List::TopLogprobs => {
                let mut top = Map::with_capacity(token.top.len());
                // Parts of characters are all spelled alike, and the likeliest speaks for them.
                for &(id, logprob) in &token.top {
                    top.entry(spell(tokenizer, id)).or_insert(logprob.into());
                }
                Item::Other(top.into())
            }
            List::TextOffset => Item::Other((*offset).into()),
        }
    }
}

pub fn spell(tokenizer: &Tokenizer, id: u32) -> Cow<'_, str> {
    String::from_utf8_lossy(tokenizer.bytes(id))
}

//! The `logprobs` of a response. As JSON they take 40 bytes or more for each likely token, and as a [`Value`] a
//! kilobyte, so they stay numbers and are spelled out one token of the answer at a time.

use std::borrow::Cow;
use std::iter::once;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::protocol::fields::to_string;
use crate::text::Language;
use crate::{Token, Tokenizer};

/// A list in the `logprobs` object: its name, and its item for a token.
type List = (&'static str, for<'a> fn(&'a Tokenizer, &Scored) -> Item<'a>);

const OF_CHAT: &[List] = &[("content", chat_entry)];
const OF_COMPLETION: &[List] = &[
    ("ids", |_, scored| Item::Other(scored.token.id.into())),
    ("tokens", |tokenizer, scored| Item::Other(spell(tokenizer, scored.token.id).into())),
    ("token_logprobs", |_, scored| Item::Other(scored.token.logprob.into())),
    ("top_logprobs", top_by_spelling),
    ("text_offset", |_, scored| Item::Other(scored.offset.into())),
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
    lists: &'static [List],
    tokens: Vec<Scored>,
}

impl Logprobs {
    pub fn new(language: Arc<Language>, is_chat: bool, tokens: Vec<Scored>) -> Arc<Self> {
        Arc::new(Self { language, lists: if is_chat { OF_CHAT } else { OF_COMPLETION }, tokens })
    }

    pub fn to_value(&self) -> Value {
        let tokenizer = self.language.tokenizer();
        let items =
            |&(_, item): &List| Value::from_iter(self.tokens.iter().map(|scored| json!(item(tokenizer, scored))));
        self.lists.iter().map(|list| (list.0, items(list))).collect()
    }

    /// The JSON text, in pieces of one token at most.
    pub fn pieces(self: Arc<Self>) -> impl Iterator<Item = String> + Send {
        let lists = self.lists.iter().enumerate().flat_map(move |(index, &(name, item))| {
            let logprobs = self.clone();
            let items = (0..self.tokens.len()).map(move |index| {
                let item = to_string(item(logprobs.language.tokenizer(), &logprobs.tokens[index]));
                if index == 0 { item } else { format!(",{item}") }
            });
            once(format!("{}\"{name}\":[", if index == 0 { "{" } else { "]," })).chain(items)
        });
        lists.chain(once("]}".into()))
    }
}

fn chat_entry<'a>(tokenizer: &'a Tokenizer, Scored { token, .. }: &Scored) -> Item<'a> {
    let entry = |id, logprob: f32, top_logprobs| Entry {
        id,
        token: spell(tokenizer, id),
        logprob: logprob.into(),
        bytes: tokenizer.bytes(id),
        top_logprobs,
    };
    let top = token.top.iter().map(|&(id, logprob)| entry(id, logprob, None));
    Item::Entry(entry(token.id, token.logprob, Some(top.collect())))
}

fn top_by_spelling<'a>(tokenizer: &'a Tokenizer, Scored { token, .. }: &Scored) -> Item<'a> {
    let mut top = Map::with_capacity(token.top.len());
    // Parts of characters are all spelled alike, and the likeliest speaks for them.
    for &(id, logprob) in &token.top {
        top.entry(spell(tokenizer, id)).or_insert(logprob.into());
    }
    // Nothing comes before the first token of a prompt.
    Item::Other((!token.logprob.is_nan()).then_some(top).into())
}

pub fn spell(tokenizer: &Tokenizer, id: u32) -> Cow<'_, str> {
    String::from_utf8_lossy(tokenizer.bytes(id))
}

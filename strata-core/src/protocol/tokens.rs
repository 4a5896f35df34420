//! Between text and tokens without an answer, in the forms of llama.cpp and vLLM at once.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::fields::to_string;
use super::json::read;
use super::{Api, Submission};
use crate::engine::{Source, demand};
use crate::error::error;
use crate::{Request, Result, Tokenizer};

/// For a byte of a token: its text, escaped at worst in six bytes, in two fields of a buffer that doubles.
const RESPONSE_COPIES: usize = 32;
/// What stands around a token's text in a list.
const PIECE_BYTES: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizeRequest {
    content: Option<String>,
    add_special: bool,
    parse_special: Option<bool>,
    with_pieces: bool,

    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: bool,
}

#[derive(Serialize)]
struct Tokenized<'a> {
    tokens: Tokens<'a>,
    count: usize,
    max_model_len: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_strs: Option<Vec<Cow<'a, str>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Tokens<'a> {
    Ids(&'a [u32]),
    Pieces(Vec<Piece<'a>>),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text { id: u32, piece: &'a str },
    PartOfCharacter { id: u32, piece: &'a [u8] },
}

#[derive(Deserialize)]
struct DetokenizeRequest {
    tokens: Vec<u32>,
}

/// Each gives the JSON text of the response.
impl Submission {
    /// The tokens of `content`, of `prompt` or of `messages`.
    pub fn tokenize(&mut self, json: Value) -> Result<String> {
        let wire: TokenizeRequest = read("", &json)?;
        let (text, adds_bos) = match (&wire.content, &wire.prompt) {
            _ if !json["messages"].is_null() => {
                let tokens = self.render(&Api::ChatCompletions.request(json)?)?.tokens;
                return self.tokenized(&tokens, &wire, None);
            }
            (Some(content), _) => (content, wire.add_special),
            (None, Some(prompt)) => (prompt, wire.add_special_tokens != Some(false)),
            (None, None) => return Err(error!(InvalidInput, "a request needs content, a prompt or messages")),
        };
        self.reserve(demand::rendering(&Source::Text(text), &Request::default(), usize::MAX))?;
        let tokenizer = self.engine.tokenizer();
        let tokens = tokenizer.encode_until(text, wire.parse_special != Some(false), &self.cancellation)?;
        let tokens = if adds_bos { tokenizer.with_bos(tokens) } else { tokens };
        self.tokenized(&tokens, &wire, None)
    }

    /// The text of `tokens`, with the control tokens spelled out.
    pub fn detokenize(&mut self, json: Value) -> Result<String> {
        let DetokenizeRequest { tokens } = read("", &json)?;
        self.reserve(demand::translating(&json) + RESPONSE_COPIES * length(self.engine.tokenizer(), &tokens))?;
        let text = &self.engine.tokenizer().decode(&tokens, true)?;
        Ok(json!({"content": text, "prompt": text}).to_string())
    }

    /// The prompt that the model would read for a request, as text and as tokens.
    pub fn apply_template(&mut self, api: Api, json: Value) -> Result<String> {
        let request = self.read(api, json)?;
        let prompt = self.render(&request)?;
        self.tokenized(&prompt.tokens, &TokenizeRequest::default(), Some(&prompt.text))
    }

    fn tokenized(&mut self, tokens: &[u32], wanted: &TokenizeRequest, prompt: Option<&str>) -> Result<String> {
        if wanted.with_pieces || wanted.return_token_strs {
            self.reserve(RESPONSE_COPIES * length(self.engine.tokenizer(), tokens) + 2 * PIECE_BYTES * tokens.len())?;
        }
        let tokenizer = self.engine.tokenizer();
        let piece = |&id: &u32| match str::from_utf8(tokenizer.bytes(id)) {
            Ok(piece) => Piece::Text { id, piece },
            Err(_) => Piece::PartOfCharacter { id, piece: tokenizer.bytes(id) },
        };
        let strings = tokens.iter().map(|&id| String::from_utf8_lossy(tokenizer.bytes(id)));
        Ok(to_string(Tokenized {
            tokens: if wanted.with_pieces {
                Tokens::Pieces(tokens.iter().map(piece).collect())
            } else {
                Tokens::Ids(tokens)
            },
            count: tokens.len(),
            max_model_len: self.engine.plan().context,
            token_strs: wanted.return_token_strs.then(|| strings.collect()),
            prompt,
        }))
    }
}

fn length(tokenizer: &Tokenizer, tokens: &[u32]) -> usize {
    tokens.iter().map(|&token| tokenizer.bytes(token).len()).sum()
}

//! Remembers the tokens of the text between two markers, so that a conversation that comes again with one more turn
//! costs only that turn. No token crosses a marker, so the result is exactly that of encoding it all.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

/// What the cache takes at most: room for some 2 million tokens that stay in use.
pub const TOKEN_CACHE_BYTES: usize = 16 << 20;
/// An entry's place in a table that may be half empty, and its allocation.
const ENTRY_BYTES: usize = 128;
/// A shorter text is encoded as fast as it is looked up.
const SHORTEST_TEXT: usize = 16;

/// A scope of the prefix cache. Only its own requests find an entry, so their speed tells no other what they sent.
pub type ScopeId = [u8; 32];

/// A hash of the scope and the text.
type Key = [u8; 32];

/// Entries that are used move into the recent half. When that is full, it takes the place of the older half.
#[derive(Default)]
struct Halves {
    recent: HashMap<Key, Box<[u32]>>,
    recent_bytes: usize,
    older: HashMap<Key, Box<[u32]>>,
}

impl Halves {
    fn get(&mut self, key: &Key) -> Option<&[u32]> {
        if let Some(tokens) = self.older.remove(key) {
            self.insert(*key, tokens);
        }
        self.recent.get(key).map(AsRef::as_ref)
    }

    fn insert(&mut self, key: Key, tokens: Box<[u32]>) {
        let bytes = ENTRY_BYTES + size_of_val(&*tokens);
        if bytes > TOKEN_CACHE_BYTES / 2 {
            return;
        }
        if self.recent_bytes + bytes > TOKEN_CACHE_BYTES / 2 {
            self.older = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        self.recent_bytes += bytes;
        self.recent.insert(key, tokens);
    }
}

#[derive(Default)]
pub(super) struct TokenCache(Mutex<Halves>);

impl TokenCache {
    /// Appends the tokens of `text`. If they are not known, `encode` does, and returns whether it got to the end.
    pub fn append(
        &self,
        scope: &ScopeId,
        text: &str,
        tokens: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> bool,
    ) {
        if text.len() < SHORTEST_TEXT {
            encode(tokens);
            return;
        }
        let key = Sha256::new().chain_update(scope).chain_update(text).finalize().into();
        if let Some(known) = self.lock().get(&key) {
            return tokens.extend(known);
        }
        let start = tokens.len();
        if encode(tokens) {
            self.lock().insert(key, tokens[start..].into());
        }
    }

    fn lock(&self) -> MutexGuard<'_, Halves> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::{Message, Role};
    use crate::text::Chat;
    use crate::text::testing::{PLAIN_TEMPLATE, XML_TEMPLATE, keys, load, sentence_piece_keys};
    use crate::{Config, Engine, Input, Request};

    /// Whether text number `text` had to be encoded, into this many tokens.
    fn misses(cache: &TokenCache, scope: u8, text: usize, count: usize, finishes: bool) -> bool {
        let mut tokens = vec![7];
        let mut missed = false;
        cache.append(&[scope; 32], &format!("{text:20}"), &mut tokens, |tokens| {
            tokens.extend(vec![1; count]);
            missed = true;
            finishes
        });
        assert_eq!(tokens.len(), 1 + count);
        missed
    }

    #[test]
    fn only_its_own_scope_finds_a_text_and_only_a_whole_one() {
        let cache = TokenCache::default();
        let missed = [(1, false), (1, true), (1, true), (2, true)]
            .map(|(scope, finishes)| misses(&cache, scope, 0, 3, finishes));
        assert_eq!(missed, [true, true, false, true]);
    }

    #[test]
    fn it_stays_within_its_bytes_and_keeps_what_is_in_use() {
        let cache = TokenCache::default();
        assert!(misses(&cache, 0, 0, 9, true) && misses(&cache, 0, 1, TOKEN_CACHE_BYTES / 4, true));
        for text in 2..40 {
            assert!(misses(&cache, 0, text, 1 << 18, true) && !misses(&cache, 0, 0, 9, true));
            let halves = cache.lock();
            let held: usize = halves.recent.values().chain(halves.older.values()).map(|tokens| 4 * tokens.len()).sum();
            assert!(held <= TOKEN_CACHE_BYTES);
        }
        assert!(misses(&cache, 0, 2, 1 << 18, true));
    }

    #[test]
    fn an_engine_keeps_a_prompts_tokens_once_for_each_salt() {
        let model = strata_sim::repository().join("fixtures/qwen3-tiny/model.gguf");
        let mut config = Config::new();
        for (key, value) in [("model", model.to_str().unwrap()), ("backend", "cpu"), ("max_context", "64")] {
            config.set(key, value).unwrap();
        }
        let engine = Engine::open(&config).unwrap();
        let entries = ["a", "a", "b"].map(|salt| {
            let request = Request::new(Input::Text("long enough to be kept".into()));
            engine.submit(&Request { cache_salt: Some(salt.into()), ..request }).unwrap();
            engine.tokenizer().cache.lock().recent.len()
        });
        assert_eq!(entries, [1, 1, 2]);
    }

    #[test]
    fn a_growing_chat_gets_the_same_tokens_and_only_its_new_turn_is_encoded() {
        let pieces = ["abc", " a", "aa", "  ", "\n", "é", "<s>", "<|im_end|>", "<think>", "Zürich"];
        let spaced = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}";
        for keys in [keys(XML_TEMPLATE), keys(PLAIN_TEMPLATE), sentence_piece_keys(spaced)] {
            let language = load(&keys).unwrap();
            let mut random = fastrand::Rng::with_seed(1);
            let mut chat = Chat::default();
            for turn in 0..20 {
                let text: String = (0..random.usize(..30)).map(|_| *random.choice(&pieces).unwrap()).collect();
                chat.messages.push(Message::new(Role::User, format!("{text} and that was turn {turn}")));
                let entries = || language.tokenizer.cache.lock().recent.len();
                let before = entries();
                let cached = language.chat_until(&chat, &Default::default(), Some(&[1; 32]), &Default::default());
                assert_eq!(cached.unwrap().0, language.render(&chat).unwrap().tokens);
                assert!((1..=1 + text.matches("Zürich").count()).contains(&(entries() - before)));
            }
        }
    }
}

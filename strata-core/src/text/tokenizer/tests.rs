//! The tokenizer against a plain reading of its rules, and against the reference's tokens for real models.

use serde_json::json;

use super::Tokenizer;
use super::split::PreTokenizer;
use crate::gguf::Value;
use crate::text::testing::{Sum, keys, language, load, messages, sentence_piece_keys};
use crate::text::{Chat, Constraint, Rules};

fn spelled(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
    tokens.iter().map(|&token| String::from_utf8_lossy(tokenizer.bytes(token)).into()).collect()
}

fn pieces(text: &str, special: bool) -> Vec<String> {
    let language = language("");
    spelled(language.tokenizer(), &language.tokenizer().encode(text, special))
}

fn words(pre: &str, text: &str) -> Vec<String> {
    let mut words = Vec::new();
    PreTokenizer::find(pre).unwrap().splitter().unwrap().split(text, |word| words.push(word.to_owned()));
    words
}

#[test]
fn the_best_pair_joins_first_and_the_leftmost_on_a_tie() {
    assert_eq!(pieces("abc", false), ["a", "bc"]);
    assert_eq!(pieces("aaaaaaa", false), ["aaaa", "aa", "a"]);
    assert_eq!(pieces(" aab a", false), [" ", "aa", "b", " a"]);
}

#[test]
fn white_space_leaves_its_last_character_to_the_next_word() {
    assert_eq!(words("qwen35", "a   b \u{a0}\u{a0}1  "), ["a", "  ", " b", " \u{a0}", "\u{a0}", "1", "  "]);
    assert_eq!(words("qwen35", "I'M 12 \n\n x!\n"), ["I", "'M", " ", "1", "2", " \n\n", " x", "!\n"]);
    assert_eq!(words("gpt-2", "a   12"), ["a", "  ", " 12"]);
    assert_eq!(words("refact", "a   12"), ["a", "   ", "1", "2"]);
}

#[test]
fn only_the_newer_qwen_pattern_keeps_marks_in_their_word() {
    assert_eq!(words("qwen35", "e\u{301}e"), ["e\u{301}e"]);
    assert_eq!(words("qwen2", "e\u{301}e"), ["e", "\u{301}e"]);
}

/// The expected words are those of the published patterns, in the `tokenizers` library.
#[test]
fn each_family_splits_by_its_own_pattern() {
    let text = "getURL's  12345 中文a!/\n/ .b\u{1}Ωր  ";
    for (pre, expected) in [
        ("llama-bpe", "getURL|'s| | |123|45| 中文a|!/\n|/| .|b|\u{1}Ωր|  "),
        ("tekken", "get|URL|'s| | |1|2|3|4|5| 中文a|!/\n/| .|b|\u{1}Ωր|  "),
        ("gpt-4o", "get|URL's| | |123|45| 中文a|!/\n/| .|b|\u{1}Ωր|  "),
        ("kimi-k2", "get|URL's| | |123|45| |中文|a|!/\n|/| .|b|\u{1}Ωր|  "),
        ("deepseek-v3", "getURL|'s|  |123|45| |中文|a|!/\n|/| .|b|\u{1}Ωր|  "),
        ("deepseek-llm", "getURL|'|s|  |12345| |中文|a|!/|\n|/| .|b|\u{1}|Ω|ր|  "),
        ("deepseek-coder", "getURL|'|s|  |1|2|3|4|5| |中文|a|!/|\n|/| .|b|\u{1}|Ωր|  "),
    ] {
        assert_eq!(words(pre, text).join("|"), expected, "{pre}");
    }
}

#[test]
fn a_word_that_is_a_token_skips_the_merges_where_the_family_says_so() {
    for (pre, tokens, adds_bos) in [("llama-bpe", 1, true), ("gpt-4o", 1, false), ("qwen2", 2, false)] {
        let language = load(keys("").key("tokenizer.ggml.pre", pre).key("tokenizer.ggml.merges", vec!["b c"])).unwrap();
        assert_eq!(language.tokenizer().encode("ab", false).len(), tokens);
        assert_eq!(language.tokenizer().with_bos(Vec::new()).len(), usize::from(adds_bos));
    }
}

#[test]
fn sentence_piece_joins_by_score_and_falls_back_to_bytes() {
    let language = load(&sentence_piece_keys("")).unwrap();
    let tokenizer = language.tokenizer();
    let pieces = |text, special| spelled(tokenizer, &tokenizer.encode(text, special)).join("|");
    assert_eq!(pieces("abc aaaa   é> b", false), " a|bc| a|aa|a|  | |é|> |b");
    assert_eq!(pieces("<s>a<s> b", true), "<s>| a|<s>|  |b");
    assert_eq!(pieces("<s>", false), " |<s|>");
    assert_eq!(tokenizer.encode("ü", false)[1..], [3 + 0xC3, 3 + 0xBC]);
    assert_eq!(tokenizer.encode("", false), [0; 0]);
    assert_eq!((tokenizer.with_bos(Vec::new()), tokenizer.end_tokens()), (vec![1], &[2][..]));
}

#[test]
fn gemma_lists_its_merges_and_adds_no_space() {
    let mut keys = sentence_piece_keys("");
    keys.key("tokenizer.ggml.model", "gemma4").key("tokenizer.ggml.merges", vec!["a b", "b c", "▁ a"]);
    let language = load(&keys).unwrap();
    assert_eq!(spelled(language.tokenizer(), &language.tokenizer().encode("abc a\n", false)), ["ab", "c", " a", "\n"]);
}

#[test]
fn sentence_piece_s_space_comes_once_in_a_chat_and_never_in_its_answer() {
    let question = json!({"role": "user", "content": "a"});
    let chat = Chat { messages: messages(json!([question])), ..Chat::default() };
    for template in ["<s>{{ messages[0].content }}>", "<s> {{ messages[0].content }}>"] {
        let language = load(&sentence_piece_keys(template)).unwrap();
        let tokenizer = language.tokenizer();
        assert_eq!(spelled(tokenizer, &language.render(&chat).unwrap().tokens), ["<s>", " a", ">"]);
        let answer = tokenizer.encode("{} a", false);
        assert_eq!(Sum::of(language.reply(&chat), &answer).text, "{} a");
        assert_eq!(Sum::of(language.completion(&Rules::default()).unwrap(), &answer).text, " {} a");
        let rules = Rules { constraint: Some(Constraint::Regex(r"\{\} a".into())), ..Rules::default() };
        assert_eq!(Sum::of(language.chat(&chat, &rules).unwrap().1, &answer).text, "{} a");

        let messages = messages(json!([question, {"role": "assistant", "content": "{}"}]));
        let begun = Chat { messages, ..Chat::default() };
        assert!(language.render(&begun).unwrap().text.ends_with("> {}"));
        assert_eq!(Sum::of(language.chat(&begun, &rules).unwrap().1, &tokenizer.encode("a", false)).text, " a");
    }
}

#[test]
fn control_strings_count_only_when_wanted() {
    assert_eq!(pieces("<s><think>", true), ["<s>", "<think>"]);
    assert_eq!(pieces("<s><think>", false), ["<", "s", ">", "<think>"]);
}

#[test]
fn fuzz_any_text_comes_back_unchanged() {
    let families = ["qwen35", "tekken", "deepseek-v3", "deepseek-llm"];
    let byte_level = families.map(|pre| load(keys("").key("tokenizer.ggml.pre", pre)).unwrap());
    for language in byte_level.into_iter().chain(load(&sentence_piece_keys(""))) {
        let tokenizer = language.tokenizer();
        strata_sim::fuzz(300, |random| {
            let highest = ['c', '\u{ff}', char::MAX][random.usize(..3)];
            let text: String = (0..random.usize(..40)).map(|_| random.char(..=highest)).collect();
            // SentencePiece cannot tell its own sign from a space.
            let text = text.replace('▁', " ").replace('a', "<s>");
            assert_eq!(tokenizer.decode(&tokenizer.encode(&text, random.bool()), true).unwrap(), text);
        });
        assert!(tokenizer.decode(&[9999], false).unwrap_err().to_string().contains("9999"));
    }
}

#[test]
fn megabyte_long_words_are_encoded() {
    let language = language("");
    for (character, count) in [("a", 1 << 18), (" ", 1 << 19), ("\n", 1 << 19), ("!", 1 << 20)] {
        assert_eq!(language.tokenizer().encode(&character.repeat(1 << 20), false).len(), count);
    }
}

#[test]
fn text_is_normalised_only_if_the_file_asks() {
    let normalising = load(keys("").key("tokenizer.ggml.normalizer.nfc", true)).unwrap();
    assert_eq!(normalising.tokenizer().encode("e\u{301}", false), [0xC3, 0xA9]);
    assert_eq!(language("").tokenizer().encode("e\u{301}", false), [0x65, 0xCC, 0x81]);
}

#[test]
fn both_of_qwens_end_tokens_end_a_reply() {
    let language = language("");
    assert_eq!(language.tokenizer().end_tokens(), language.tokenizer().encode("<|im_end|><|endoftext|>", true));
}

#[test]
fn a_tokenizer_that_cannot_work_is_refused_by_key() {
    let cases: [(&str, Value, &str); 7] = [
        ("model", "bert".into(), "`bert` is not supported"),
        ("model", "llama".into(), "tokenizer.ggml.scores"),
        ("pre", "viking".into(), "tokenizer.ggml.pre is `viking`"),
        ("tokens", vec!["a".repeat(5000)].into(), "token 0 is longer than the limit"),
        ("token_type", vec![1].into(), "token_type does not list all"),
        ("eos_token_id", 9999.into(), "eos_token_id is not one of"),
        ("merges", 3.into(), "merges must be a list"),
    ];
    for (key, value, cause) in cases {
        let error = load(keys("").key(format!("tokenizer.ggml.{key}"), value)).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

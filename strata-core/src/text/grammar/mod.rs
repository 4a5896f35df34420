//! Holds a reply to a grammar, by masking the tokens that would leave it.

mod gbnf;
mod pattern;
mod relax;
mod rules;
mod schema;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
pub(super) use relax::relax;
pub(super) use rules::{Rules, in_sequence, literal, regex};
pub(super) use schema::{Layout, rule as schema_rule, with_definitions};
use serde_json::Value;

use super::{Cancellation, Tokenizer};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// An object takes four for each optional property.
const MAX_OPEN_RULES: usize = 20_000;
/// llguidance numbers symbols in 16 bits, and panics past that.
const MAX_SYMBOLS: usize = 65_000;
/// Its trie of tokens panics on longer ones, so those are never allowed.
const MAX_TOKEN_BYTES: usize = 1023;

/// The form that an answer must have.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// The answer is JSON that fits this schema.
    JsonSchema(Value),
    /// Matches the whole answer.
    Regex(String),
    /// A grammar in llama.cpp's GBNF, whose rule `root` matches the whole answer.
    Grammar(String),
}

/// An expression for `gap`, and then `calls`, or `lead` and an answer that fits the constraint.
pub(super) fn start(
    rules: &mut Rules,
    gap: &str,
    lead: &str,
    constraint: Option<&Constraint>,
    calls: Option<String>,
) -> Result<String> {
    let answer = match constraint {
        Some(Constraint::JsonSchema(schema)) => {
            let schema = relax(rules, schema, "the answer's schema");
            Some(schema_rule(rules, &schema, Layout::Free)?)
        }
        Some(Constraint::Regex(pattern)) => Some(regex(pattern)),
        Some(Constraint::Grammar(source)) => Some(gbnf::rule(rules, source).map_err(|error| error.about("grammar"))?),
        None => None,
    };
    let answer = answer.map(|answer| format!("{} {answer}", in_sequence(lead)));
    let answer = rules.define("answer", &Vec::from_iter(answer.into_iter().chain(calls)).join(" | "))?;
    Ok(format!("{} {answer}", in_sequence(gap)))
}

/// The tokens as they appear in a reply.
struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that the grammar forces is cut into the tokens that the model is used to.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let tokens = self.tokenizer.encode_reply(text);
            // Normalisation may have changed the text.
            if self.trie.decode_raw(&tokens) == text.as_bytes() {
                tokens
            } else {
                self.trie.greedy_tokenize(text.as_bytes())
            }
        })
    }
}

pub(super) struct GrammarCompiler {
    factory: ParserFactory,
    /// The added tokens that mark the parts of a reply.
    markers: Vec<u32>,
}

/// Both functions recurse deeply, so they need a large stack.
impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let ends = tokenizer.end_tokens();
        let end = ends.first().ok_or_else(|| error!(InvalidInput, "this model has no end token to end a grammar"))?;
        let count = tokenizer.vocabulary_size() as u32;
        // A token without bytes is never allowed, but for the end tokens once the grammar is satisfied.
        let word = |token| Some(tokenizer.reply_bytes(token)).filter(|bytes| bytes.len() <= MAX_TOKEN_BYTES);
        let words: Vec<Vec<u8>> = (0..count).map(|token| word(token).unwrap_or_default().to_vec()).collect();
        let trie = TokTrie::from(&TokRxInfo::new(count, *end), &words).with_eos_tokens(ends);
        let markers = tokenizer.reply_markers().collect();
        let vocabulary: TokEnv = Arc::new(Vocabulary { tokenizer, trie });
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(|cause| error!(Internal, "{cause}"))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_OPEN_RULES;
        Ok(Self { factory, markers })
    }

    pub fn compile(&self, mut rules: Rules, start: &str, cancellation: &Cancellation) -> Result<Grammar> {
        let refusal = |cause: &dyn Display| {
            error!(
                InvalidInput,
                "the schema, regex, grammar or tools cannot be enforced: {}",
                summary(&cause.to_string())
            )
        };
        cancellation.check()?;
        let source = GrammarInit::Serialized(TopLevelGrammar::from_lark(format!("start: {start}\n{}", rules.text)));
        let parsed = source.to_internal(Some(self.factory.tok_env().clone()), self.factory.limits().clone());
        let (grammar, lexer) = parsed.map_err(|cause| refusal(&cause))?;
        let fits = grammar.num_symbols() <= MAX_SYMBOLS || grammar.optimize().num_symbols() <= MAX_SYMBOLS;
        ensure!(
            fits,
            InvalidInput,
            "the schemas or tools make a grammar of more than the limit of {MAX_SYMBOLS} symbols"
        );
        cancellation.check()?;
        let mut matcher =
            Matcher::new(self.factory.create_parser_from_init_default(GrammarInit::Internal(grammar, lexer)));
        matcher.get_error().map_or(Ok(()), |cause| Err(refusal(&cause)))?;
        matcher.grammar_warnings().into_iter().for_each(|warning| rules.warn(warning));
        Ok(Grammar { matcher, markers: self.markers.clone(), warnings: rules.warnings })
    }
}

/// A grammar, and how far a reply has come in it.
pub(super) struct Grammar {
    matcher: Matcher,
    markers: Vec<u32>,
    /// What the request's schemas demand and this does not.
    pub warnings: Vec<String>,
}

impl Grammar {
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<()> {
        let mut allowed = self.matcher.compute_mask_or_eos().map_err(stuck)?;
        // Where one of two markers must follow, llguidance would force the start that they share as plain text.
        if allowed.num_set() == 1 && !self.matcher.is_stopped() {
            for &marker in &self.markers {
                if self.matcher.validate_tokens(&[marker]).map_err(stuck)? == 1 {
                    allowed.allow_token(marker);
                }
            }
        }
        allowed.iter_unset_entries(|token| logits[token] = f32::NEG_INFINITY);
        Ok(())
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if self.matcher.is_stopped() { Ok(()) } else { self.matcher.consume_token(token).map_err(stuck) }
    }

    pub fn allows(&mut self, token: u32) -> Result<bool> {
        Ok(!self.matcher.is_stopped() && self.matcher.validate_tokens(&[token]).map_err(stuck)? == 1)
    }

    pub fn restart(&mut self) -> Result<()> {
        self.matcher.reset().map_err(stuck)
    }

    /// Moves past text that the model does not write, such as the start of the answer in the prompt.
    pub fn skip(&mut self, begun: &str) -> Result<()> {
        let tokens = self.matcher.tok_env().map_err(stuck)?.tokenize(begun);
        let misfit =
            |_| error!(InvalidInput, "the last message does not start as the schema, regex or grammar demands");
        self.matcher.consume_tokens(&tokens).map_err(misfit)
    }
}

fn stuck(cause: impl ToString) -> Error {
    error!(InvalidInput, "the reply cannot be held to the schema, regex or tools: {}", summary(&cause.to_string()))
}

/// Leaves out the excerpt of the generated grammar, which the user has never seen.
fn summary(message: &str) -> String {
    // llguidance asserts some of its limits, and reports the panic with a backtrace.
    if message.starts_with("panic:") {
        return "the grammar is past what llguidance can handle".into();
    }
    let is_excerpt = |line: &&str| {
        line.split_once('|').is_some_and(|(number, _)| number.chars().all(|c| c == ' ' || c.is_ascii_digit()))
    };
    message
        .lines()
        .filter(|line| !is_excerpt(line))
        .map(|line| format!("{:.300}", line.trim()))
        .collect::<Vec<_>>()
        .join(" ")
}

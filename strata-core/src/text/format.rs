//! How a model marks the parts of a reply. The tokenizer, the reply's parser, the grammar and the template's
//! fallbacks all read this one description. Each family's is in `families.rs`.

#[derive(Clone, Copy)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
}

/// Where a prompt leaves off, and so where the reply starts.
#[derive(Debug, PartialEq)]
pub enum Opening {
    /// The model may yet open its reasoning.
    Answer,
    /// The same, after a space that is no part of the text.
    SpacedAnswer,
    Reasoning,
    WithinReasoning,
    /// Right after the reasoning's closing tag.
    AfterReasoning,
    /// After this much of the answer.
    WithinAnswer(String),
}

/// How one call is written.
#[derive(Clone, Copy)]
pub enum CallSyntax {
    /// `{"name": NAME, "arguments": {KEY: VALUE}}`, with this key for the arguments.
    Json(&'static str),
    /// `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
    Xml,
    /// The name, and then each key and each value between tags.
    Pairs(&'static PairTags),
    /// The name, and then one object of arguments.
    Named(&'static Header),
}

/// Strings stand bare between these, and other values as JSON. A reader forgives the white space at their ends.
pub struct PairTags {
    pub name: Tags,
    pub key: Tags,
    pub string_open: &'static str,
    pub json_open: &'static str,
    pub value_close: &'static str,
    pub call_close: &'static str,
}

/// What stands around a tool's name, before its arguments.
pub struct Header {
    /// Those of these that a reader finds before the name, in this order, are no part of it.
    pub before: &'static [&'static str],
    pub after: &'static str,
    /// A regular expression for all that the model may write in place of `after`.
    pub after_pattern: &'static str,
    pub notation: Notation,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    Json,
    /// JSON with bare keys, and with strings unescaped between two `<|"|>`.
    Gemma,
}

/// How a model was trained to write its calls: `open`, the calls with `separator` between them, and `close`.
pub struct CallLayout {
    pub syntax: CallSyntax,
    pub open: &'static str,
    /// A model without one makes a single call in a turn.
    pub separator: Option<&'static str>,
    pub close: &'static str,
}

/// The ids that the calls in a history must have.
#[derive(Clone, Copy)]
pub enum CallIds {
    Any,
    /// Nine letters or digits, and no two alike.
    NineCharacters,
    /// `functions.NAME:NUMBER`, counting through the conversation.
    Numbered,
}

pub struct ReplyFormat {
    /// What gives the format away, if all of it is in a chat template or else among the tokens.
    pub signs: &'static [&'static str],
    pub reasoning: Tags,
    /// What the model writes before the opening tag of its reasoning, just within both tags, and after the closing one.
    pub lead: &'static str,
    pub padding: &'static str,
    pub gap: &'static str,
    pub answer_open: &'static str,
    /// The reply is a series of Harmony messages, each with a header that says what it is.
    pub has_headers: bool,
    /// Markers that are no text even within an answer.
    pub breaks: &'static [&'static str],
    /// What the grammar enforces, and what a prompt shows if its template cannot.
    pub calls: CallLayout,
    /// The markers that the parser takes for the start of a call, and the syntaxes that it reads. Models slip into
    /// the forms of their relatives, so these may go beyond `calls`.
    pub call_openers: &'static [&'static str],
    pub call_syntaxes: &'static [CallSyntax],
    /// What may follow a call and is no text.
    pub call_closers: &'static [&'static str],
    /// The model usually writes a call without an opener, as the whole answer.
    pub has_bare_calls: bool,
    /// The other markers that a call holds.
    pub call_markers: &'static [&'static str],
    pub call_ids: CallIds,
    pub result: Tags,
    /// The assistant's turn, where a template may close it after a result and then open no other.
    pub turn: Option<Tags>,
    /// The tokens that end a reply in this family alone.
    pub end_tokens: &'static [&'static str],
}

/// A file names only one or two end tokens, but a model ends a reply with any of these that it has.
const END_TOKENS: [&str; 12] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "</s>",
    "<eos>",
    "<turn|>",
    "<end_of_turn>",
    "<|EOT|>",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];

impl ReplyFormat {
    /// The markers that a reply may hold. They show in it even if they are control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let lists = [self.breaks, self.call_openers, self.call_closers, self.call_markers];
        [self.reasoning.open, self.reasoning.close].into_iter().chain(lists.into_iter().flatten().copied())
    }

    pub fn is_end_token(&self, name: &str) -> bool {
        END_TOKENS.contains(&name) || self.end_tokens.contains(&name)
    }
}

/// Where the longest ending of `text` starts that could still grow into one of `patterns`.
pub(super) fn partial_start(text: &str, patterns: &[impl AsRef<str>]) -> usize {
    let longest = patterns.iter().map(|pattern| pattern.as_ref().len()).max().unwrap_or(0);
    (text.len().saturating_sub(longest)..text.len())
        .filter(|&start| text.is_char_boundary(start))
        .find(|&start| patterns.iter().any(|pattern| pattern.as_ref().starts_with(&text[start..])))
        .unwrap_or(text.len())
}

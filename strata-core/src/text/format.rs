//! How a model marks the parts of a reply. The tokenizer, the reply's parser, the grammar and the template's
//! fallbacks all read this one description.
//!
//! A new family adds an entry to [`FORMATS`]. If it writes a call in a new way, it also adds a [`CallSyntax`], with a
//! file in `calls/`.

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
    /// After this much of the answer.
    WithinAnswer(String),
}

/// How one call is written.
#[derive(Clone, Copy)]
pub enum CallSyntax {
    /// `{"name": NAME, "arguments": {KEY: VALUE}}`.
    Json,
    /// `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
    Xml,
}

/// How a model was trained to write its calls: `open`, the calls with `separator` between them, and `close`.
pub struct CallLayout {
    pub syntax: CallSyntax,
    pub open: &'static str,
    pub separator: &'static str,
    pub close: &'static str,
}

pub struct ReplyFormat {
    /// What gives the format away, in a chat template or as a token.
    pub sign: &'static str,
    pub reasoning: Tags,
    /// Stands between the reasoning and an answer that a grammar shapes.
    pub gap: &'static str,
    /// What the grammar enforces, and what a prompt shows if its template cannot.
    pub calls: CallLayout,
    /// The markers that the parser takes for the start of a call, and the syntaxes that it reads. Models slip into
    /// the forms of their relatives, so these may go beyond `calls`.
    pub call_openers: &'static [&'static str],
    pub call_syntaxes: &'static [CallSyntax],
    pub call_closer: &'static str,
    pub result: Tags,
    /// A file names only one end token, but the model ends a reply with any of these.
    pub end_tokens: &'static [&'static str],
}

/// Qwen 3 and most other models.
const HERMES: ReplyFormat = ReplyFormat {
    sign: "<tool_call>",
    reasoning: Tags { open: "<think>", close: "</think>" },
    gap: "\n\n",
    calls: CallLayout {
        syntax: CallSyntax::Json,
        open: "<tool_call>\n",
        separator: "\n</tool_call>\n<tool_call>\n",
        close: "\n</tool_call>",
    },
    call_openers: &["<tool_call>", "<|tool_call|>"],
    call_syntaxes: &[CallSyntax::Json, CallSyntax::Xml],
    call_closer: "</tool_call>",
    result: Tags { open: "<tool_response>", close: "</tool_response>" },
    end_tokens: &["<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>"],
};

/// Qwen 3.5 and later.
const QWEN_XML: ReplyFormat =
    ReplyFormat { sign: "<function=", calls: CallLayout { syntax: CallSyntax::Xml, ..HERMES.calls }, ..HERMES };

/// Granite 3, which writes one JSON list of calls.
const GRANITE: ReplyFormat = ReplyFormat {
    sign: "<|tool_call|>",
    calls: CallLayout { syntax: CallSyntax::Json, open: "<|tool_call|>[", separator: ", ", close: "]" },
    ..HERMES
};

/// The most particular comes first.
static FORMATS: [ReplyFormat; 3] = [QWEN_XML, GRANITE, HERMES];

impl ReplyFormat {
    /// The most particular format that the template shows, or else the commonest that the vocabulary has a token for.
    pub fn find(template: &str, vocabulary: &[String]) -> &'static Self {
        let in_template = FORMATS.iter().find(|format| template.contains(format.sign));
        let in_vocabulary = || FORMATS.iter().rfind(|format| vocabulary.iter().any(|name| name == format.sign));
        in_template.or_else(in_vocabulary).unwrap_or(&HERMES)
    }

    /// The markers that a reply may hold. They show in it even if they are control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        [self.reasoning.open, self.reasoning.close, self.call_closer]
            .into_iter()
            .chain(self.call_openers.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_decides_and_then_the_vocabulary() {
        let find = |template, tokens: &[&str]| {
            ReplyFormat::find(template, &Vec::from_iter(tokens.iter().map(|name| name.to_string()))).sign
        };
        assert_eq!(find("<tool_call><function=", &["<|tool_call|>"]), QWEN_XML.sign);
        assert_eq!(find("<tool_call>", &["<|tool_call|>"]), HERMES.sign);
        assert_eq!(find("", &["<|tool_call|>"]), GRANITE.sign);
        assert_eq!(find("", &["<|tool_call|>", "<tool_call>"]), HERMES.sign);
        assert_eq!(find("", &[]), HERMES.sign);
    }
}

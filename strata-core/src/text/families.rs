//! Each family's [`ReplyFormat`], and how a model's is found.
//!
//! A new family adds an entry to [`FORMATS`]. If it writes a call in a new way, it also adds a [`CallSyntax`], with a
//! file in `calls/`.

use super::format::{CallIds, CallLayout, CallSyntax, Header, Notation, PairTags, ReplyFormat, Tags};

const JSON: CallSyntax = CallSyntax::Json("arguments");

/// Qwen 3 and most other models.
pub const HERMES: ReplyFormat = ReplyFormat {
    signs: &["<tool_call>"],
    reasoning: Tags { open: "<think>", close: "</think>" },
    lead: "",
    padding: "\n",
    gap: "\n\n",
    answer_open: "",
    has_headers: false,
    breaks: &[],
    calls: CallLayout {
        syntax: JSON,
        open: "<tool_call>\n",
        separator: Some("\n</tool_call>\n<tool_call>\n"),
        close: "\n</tool_call>",
    },
    call_openers: &["<tool_call>", "<|tool_call|>"],
    call_syntaxes: &[JSON, CallSyntax::Xml],
    call_closers: &["</tool_call>"],
    has_bare_calls: false,
    call_markers: &[],
    call_ids: CallIds::Any,
    result: Tags { open: "<tool_response>", close: "</tool_response>" },
    turn: None,
    end_tokens: &[],
};

/// Qwen 3.5 and later.
const QWEN_XML: ReplyFormat =
    ReplyFormat { signs: &["<function="], calls: CallLayout { syntax: CallSyntax::Xml, ..HERMES.calls }, ..HERMES };

/// Granite 3, which writes one JSON list of calls.
const GRANITE: ReplyFormat = ReplyFormat {
    signs: &["<|tool_call|>"],
    calls: CallLayout { syntax: JSON, open: "<|tool_call|>[", separator: Some(", "), close: "]" },
    ..HERMES
};

/// Llama 3.1 to 3.3.
const LLAMA3: ReplyFormat = ReplyFormat {
    signs: &["<|python_tag|>"],
    calls: CallLayout { syntax: CallSyntax::Json("parameters"), open: "<|python_tag|>", separator: None, close: "" },
    call_openers: &["<|python_tag|>"],
    call_syntaxes: &[JSON],
    call_closers: &[";"],
    has_bare_calls: true,
    ..HERMES
};

const MISTRAL_CALL: CallSyntax = CallSyntax::Named(&Header {
    before: &[],
    after: "[ARGS]",
    after_pattern: r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]",
    notation: Notation::Json,
});

/// Mistral Nemo, which writes one JSON list of calls.
const MISTRAL_LIST: ReplyFormat = ReplyFormat {
    signs: &["[TOOL_CALLS]"],
    calls: CallLayout { open: "[TOOL_CALLS][", ..GRANITE.calls },
    call_openers: &["[TOOL_CALLS]"],
    call_syntaxes: &[JSON, MISTRAL_CALL],
    call_closers: &[],
    call_markers: &["[CALL_ID]", "[ARGS]"],
    call_ids: CallIds::NineCharacters,
    ..HERMES
};

/// Mistral 7B and Mixtral, with SentencePiece's space.
const MISTRAL_SPACED: ReplyFormat = ReplyFormat {
    signs: &["[TOOL_CALLS] ["],
    calls: CallLayout { open: "[TOOL_CALLS] [", ..GRANITE.calls },
    ..MISTRAL_LIST
};

/// Mistral Small 3.2 and later.
const MISTRAL: ReplyFormat = ReplyFormat {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    calls: CallLayout { syntax: MISTRAL_CALL, open: "[TOOL_CALLS]", separator: Some("[TOOL_CALLS]"), close: "" },
    ..MISTRAL_LIST
};

const MAGISTRAL: ReplyFormat = ReplyFormat {
    signs: &["[THINK]"],
    reasoning: Tags { open: "[THINK]", close: "[/THINK]" },
    padding: "",
    gap: "",
    ..MISTRAL
};

const GLM_TAGS: PairTags = PairTags {
    name: Tags { open: "", close: "" },
    key: Tags { open: "<arg_key>", close: "</arg_key>" },
    string_open: "<arg_value>",
    json_open: "<arg_value>",
    value_close: "</arg_value>",
    call_close: "</tool_call>",
};

const GLM_47: ReplyFormat = ReplyFormat {
    signs: &["</arg_key><arg_value>"],
    padding: "",
    gap: "",
    calls: CallLayout {
        syntax: CallSyntax::Pairs(&GLM_TAGS),
        open: "<tool_call>",
        separator: Some("<tool_call>"),
        close: "",
    },
    call_openers: &["<tool_call>"],
    call_syntaxes: &[JSON, CallSyntax::Pairs(&GLM_TAGS)],
    call_markers: &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    end_tokens: &["<|user|>", "<|observation|>"],
    ..HERMES
};

/// GLM-4.5 and 4.6, which put line breaks between the same tags.
const GLM_45: ReplyFormat = ReplyFormat {
    signs: &["<arg_key>"],
    lead: "\n",
    gap: "\n",
    calls: CallLayout {
        syntax: CallSyntax::Pairs(&PairTags {
            name: Tags { open: "", close: "\n" },
            string_open: "\n<arg_value>",
            json_open: "\n<arg_value>",
            value_close: "</arg_value>\n",
            ..GLM_TAGS
        }),
        separator: Some("\n<tool_call>"),
        ..GLM_47.calls
    },
    ..GLM_47
};

const DEEPSEEK_CALL: CallSyntax = CallSyntax::Named(&Header {
    before: &["<｜tool▁call▁begin｜>"],
    after: "<｜tool▁sep｜>",
    after_pattern: "<｜tool▁sep｜>",
    notation: Notation::Json,
});

const DEEPSEEK_V31: ReplyFormat = ReplyFormat {
    signs: &["<｜tool▁sep｜>"],
    padding: "",
    gap: "",
    calls: CallLayout {
        syntax: DEEPSEEK_CALL,
        open: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
        separator: Some("<｜tool▁call▁end｜><｜tool▁call▁begin｜>"),
        close: "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    call_openers: &["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    call_syntaxes: &[DEEPSEEK_CALL],
    call_closers: &["<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    call_markers: &["<｜tool▁sep｜>"],
    ..HERMES
};

const DEEPSEEK_FENCED_CALL: CallSyntax = CallSyntax::Named(&Header {
    before: &["<｜tool▁call▁begin｜>", "function<｜tool▁sep｜>"],
    after: "\n```json\n",
    after_pattern: "\n```json\n",
    notation: Notation::Json,
});

/// DeepSeek V2.5, V3 and R1.
const DEEPSEEK_V3: ReplyFormat = ReplyFormat {
    signs: &["<｜tool▁sep｜>", "```json"],
    padding: "\n",
    gap: "\n\n",
    calls: CallLayout {
        syntax: DEEPSEEK_FENCED_CALL,
        open: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        separator: Some("\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>"),
        close: "\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    call_syntaxes: &[DEEPSEEK_FENCED_CALL],
    call_closers: &["```", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    ..DEEPSEEK_V31
};

const DSML_CALL: CallSyntax = CallSyntax::Pairs(&PairTags {
    name: Tags { open: "<｜DSML｜invoke name=\"", close: "\">\n" },
    key: Tags { open: "<｜DSML｜parameter name=\"", close: "\"" },
    string_open: " string=\"true\">",
    json_open: " string=\"false\">",
    value_close: "</｜DSML｜parameter>\n",
    call_close: "</｜DSML｜invoke>",
});

const DEEPSEEK_V32: ReplyFormat = ReplyFormat {
    signs: &["｜DSML｜", "function_calls>"],
    padding: "",
    gap: "",
    calls: CallLayout {
        syntax: DSML_CALL,
        open: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"",
        separator: Some("\n<｜DSML｜invoke name=\""),
        close: "\n</｜DSML｜function_calls>",
    },
    call_openers: &["<｜DSML｜function_calls>", "<｜DSML｜invoke name=\""],
    call_syntaxes: &[DSML_CALL],
    call_closers: &["</｜DSML｜function_calls>"],
    call_markers: &["｜DSML｜"],
    ..HERMES
};

const KIMI_CALL: CallSyntax = CallSyntax::Named(&Header {
    before: &["<|tool_call_begin|>", "functions."],
    after: ":0<|tool_call_argument_begin|>",
    after_pattern: r":[0-9]{1,6} ?<\|tool_call_argument_begin\|>",
    notation: Notation::Json,
});

const KIMI_K2: ReplyFormat = ReplyFormat {
    signs: &["<|tool_calls_section_begin|>"],
    padding: "",
    gap: "",
    calls: CallLayout {
        syntax: KIMI_CALL,
        open: "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        separator: Some("<|tool_call_end|><|tool_call_begin|>functions."),
        close: "<|tool_call_end|><|tool_calls_section_end|>",
    },
    call_openers: &["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
    call_syntaxes: &[KIMI_CALL],
    call_closers: &["<|tool_call_end|>", "<|tool_calls_section_end|>"],
    call_markers: &["<|tool_call_argument_begin|>"],
    call_ids: CallIds::Numbered,
    ..HERMES
};

const GEMMA_CALL: CallSyntax =
    CallSyntax::Named(&Header { before: &["call:"], after: "", after_pattern: "", notation: Notation::Gemma });

const GEMMA4: ReplyFormat = ReplyFormat {
    signs: &["<|tool_call>"],
    reasoning: Tags { open: "<|channel>thought", close: "<channel|>" },
    gap: "",
    breaks: &["<|channel>thought", "<channel|>"],
    calls: CallLayout {
        syntax: GEMMA_CALL,
        open: "<|tool_call>call:",
        separator: Some("<tool_call|><|tool_call>call:"),
        close: "<tool_call|>",
    },
    call_openers: &["<|tool_call>"],
    call_syntaxes: &[GEMMA_CALL],
    call_closers: &["<tool_call|>"],
    call_markers: &["<|\"|>", "<|channel>"],
    // Its template prints no ids, but finds the name of a result's tool by them.
    call_ids: CallIds::Numbered,
    turn: Some(Tags { open: "<|turn>model\n", close: "<turn|>\n" }),
    end_tokens: &["<|tool_response>"],
    ..HERMES
};

/// gpt-oss.
const HARMONY: ReplyFormat = ReplyFormat {
    signs: &["<|channel|>", "<|message|>"],
    reasoning: Tags { open: "<|channel|>analysis<|message|>", close: "<|end|>" },
    padding: "",
    gap: "<|start|>assistant",
    answer_open: "<|channel|>final<|message|>",
    has_headers: true,
    breaks: &["<|end|>", "<|start|>", "<|channel|>"],
    calls: CallLayout {
        syntax: CallSyntax::Named(&Header {
            before: &[],
            after: " <|constrain|>json<|message|>",
            after_pattern: r"(<\|channel\|>(commentary|analysis))? ?(<\|constrain\|>)?(json)?<\|message\|>",
            notation: Notation::Json,
        }),
        open: "<|channel|>commentary to=functions.",
        separator: None,
        close: "",
    },
    call_openers: &["to=functions."],
    call_syntaxes: &[],
    call_closers: &["<|end|>"],
    call_markers: &["<|constrain|>", "<|message|>"],
    end_tokens: &["<|return|>", "<|call|>"],
    ..HERMES
};

/// The most particular comes first.
static FORMATS: [ReplyFormat; 17] = [
    HARMONY,
    GEMMA4,
    KIMI_K2,
    DEEPSEEK_V32,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GLM_47,
    GLM_45,
    MAGISTRAL,
    MISTRAL,
    MISTRAL_SPACED,
    MISTRAL_LIST,
    QWEN_XML,
    ReplyFormat { signs: &["<|start_header_id|>ipython"], ..LLAMA3 },
    LLAMA3,
    GRANITE,
    HERMES,
];

impl ReplyFormat {
    /// The most particular format that the template shows, or else the commonest that the vocabulary has tokens for.
    pub fn find(template: &str, vocabulary: &[String]) -> &'static Self {
        let in_template = FORMATS.iter().find(|format| format.signs.iter().all(|sign| template.contains(sign)));
        let is_token = |sign: &&str| vocabulary.iter().any(|name| name == sign);
        let in_vocabulary = || FORMATS.iter().rfind(|format| format.signs.iter().all(is_token));
        in_template.or_else(in_vocabulary).unwrap_or(&HERMES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_decides_and_then_the_vocabulary() {
        let find = |template: &str, tokens: &[&str]| {
            ReplyFormat::find(template, &Vec::from_iter(tokens.iter().map(|name| name.to_string()))).signs
        };
        assert_eq!(find("<tool_call><function=", &["<|tool_call|>"]), QWEN_XML.signs);
        assert_eq!(find("<tool_call>", &["<|tool_call|>", "<|python_tag|>"]), HERMES.signs);
        assert_eq!(find("", &["<|tool_call|>"]), GRANITE.signs);
        assert_eq!(find("", &["<|tool_call|>", "<tool_call>"]), HERMES.signs);
        assert_eq!(find("", &[]), HERMES.signs);
        FORMATS.iter().for_each(|format| assert_eq!(find(&format.signs.join(" "), &[]), format.signs));
    }
}

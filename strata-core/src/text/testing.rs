//! A small made-up language for the tests of this module.

use serde_json::{Value, json};

use super::tokenizer::byte_name;
use super::{Cancellation, Chat, Language, Part, Prompt, Reply, Rules, Template, Tokenizer};
use crate::chat::{Message, Tool};
use crate::gguf::{Gguf, Writer};
use crate::{Request, Result};

pub const CONTROL: [&str; 5] = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<s>", "<|tool_call|>"];
pub const MARKERS: [&str; 7] =
    ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "[PLAN]"];
/// Added tokens that are ordinary text.
pub const ADDED_TEXT: [&str; 3] = ["\t\t\t", "Zürich", "~~~"];
const MERGES: [&str; 8] = ["a a", "aa aa", "Ġ a", "b c", "a b", "Ġ Ġ", "Ċ Ċ", "> x"];

/// Needs most of what Qwen's template needs, and writes prompts of the same form.
pub const XML_TEMPLATE: &str = include_str!("chat/xml_calls.jinja");
/// Knows nothing of tools or reasoning.
pub const PLAIN_TEMPLATE: &str =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}";

/// Token `n` below 256 is the byte `n`.
pub fn keys(template: &str) -> Writer {
    keys_with(template, [])
}

/// With further control tokens.
pub fn keys_with<'a>(template: &str, control: impl IntoIterator<Item = &'a str>) -> Writer {
    let mut names: Vec<String> = (0..=255).map(byte_name).chain(MERGES.map(|merge| merge.replace(' ', ""))).collect();
    let first_control = names.len() as u32;
    let mut types =
        [vec![1; names.len()], vec![3; CONTROL.len()], vec![4; MARKERS.len() + ADDED_TEXT.len()], vec![5]].concat();
    names.extend(CONTROL.iter().chain(&MARKERS).chain(&ADDED_TEXT).chain(&["[PAD]"]).map(|name| name.to_string()));
    names.extend(control.into_iter().map(String::from));
    types.resize(names.len(), 3);
    let mut writer = Writer::default();
    writer
        .key("tokenizer.ggml.model", "gpt2")
        .key("tokenizer.ggml.pre", "qwen35")
        .key("tokenizer.ggml.tokens", names)
        .key("tokenizer.ggml.token_type", types)
        .key("tokenizer.ggml.merges", MERGES.to_vec())
        .key("tokenizer.ggml.eos_token_id", first_control)
        .key("tokenizer.ggml.bos_token_id", first_control + 3)
        .key("tokenizer.chat_template", template);
    writer
}

/// Llama 2's kind of vocabulary. Token `n` from 3 to 258 is the byte `n - 3`.
pub fn sentence_piece_keys(template: &str) -> Writer {
    let pieces = ["▁", "a", "b", "c", "é", ">", "<", "s", "<s", "bc", "ab", "▁a", "aa", "▁▁", ">▁", "{", "▁{"];
    let mut names = Vec::from(["<unk>", "<s>", "</s>"].map(String::from));
    names.extend((0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(pieces.map(String::from)));
    let scores = Vec::from_iter((0..names.len()).map(|id| -(id as f32)));
    let mut writer = Writer::default();
    writer
        .key("tokenizer.ggml.model", "llama")
        .key("tokenizer.ggml.tokens", names)
        .key("tokenizer.ggml.scores", scores)
        .key("tokenizer.ggml.token_type", [vec![2, 3, 3], vec![6; 256], vec![1; pieces.len()]].concat())
        .key("tokenizer.chat_template", template);
    writer
}

pub fn load(keys: &Writer) -> Result<Language> {
    let file = strata_sim::TempFile::default();
    keys.create(file.path())?.finish()?;
    Language::from_gguf(&Gguf::open(file.path())?)
}

pub fn language(template: &str) -> Language {
    load(&keys(template)).unwrap()
}

/// Shorthands. Nobody cancels their work.
impl Language {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        Ok(Self::new(Tokenizer::from_gguf(gguf)?, Template::from_gguf(gguf)))
    }

    pub fn render(&self, chat: &Chat) -> Result<Prompt> {
        self.render_until(chat, &Cancellation::default())
    }

    pub fn chat(&self, chat: &Chat, rules: &Rules) -> Result<(Vec<u32>, Reply)> {
        self.chat_until(chat, rules, None, &Cancellation::default())
    }

    /// The reader of a reply that has no rules.
    pub fn reply(&self, chat: &Chat) -> Reply {
        self.chat(chat, &Rules::default()).unwrap().1
    }

    pub fn completion(&self, rules: &Rules) -> Result<Reply> {
        self.completion_until(rules, &Cancellation::default())
    }
}

/// Messages and tools are shortest to write as JSON.
pub fn messages(list: Value) -> Vec<Message> {
    Request::from_value(json!({"messages": list})).unwrap().conversation().unwrap().messages
}

pub fn tools(list: impl IntoIterator<Item = Value>) -> Vec<Tool> {
    Request { tools: Vec::from_iter(list), ..Request::default() }.conversation().unwrap().tools
}

/// A question, with a tool whose parameters have every kind of schema and one that has none.
pub fn chat_with_tools() -> Chat {
    let write = json!({"type": "function", "function": {"name": "write", "parameters": {
        "type": "object",
        "properties": {
            "path": {"type": "string", "pattern": "^[a-z]+\\.txt$", "maxLength": 9},
            "text": {"type": "string"},
            "mode": {"enum": ["new", "append"]},
            "line": {"type": "integer", "minimum": 1, "maximum": 99},
            "force": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
            "tags": {"$ref": "#/$defs/tags"},
        },
        "required": ["path", "line"],
        "additionalProperties": false,
        "$defs": {"tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2}, "tag": {"enum": ["x", "y"]}},
    }}});
    Chat {
        messages: messages(json!([{"role": "user", "content": "Hi"}])),
        tools: tools([write, json!({"name": "now"})]),
        thinking: Some(false),
        ..Chat::default()
    }
}

/// What the parts of a reply add up to.
#[derive(Debug, Default, PartialEq)]
pub struct Sum {
    pub reasoning: String,
    pub text: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, Value)>,
    /// The arguments of a streamed call, until they are whole.
    pub partial: String,
}

impl Sum {
    pub fn add(&mut self, parts: Vec<Part>) {
        for part in parts {
            assert!(!matches!(&part, Part::Reasoning(text) | Part::Text(text) if text.is_empty()));
            match part {
                Part::Reasoning(text) => self.reasoning += &text,
                Part::Text(text) => self.text += &text,
                Part::CallStart(call) => {
                    self.calls.push((call.name, Value::Null));
                    self.add(vec![Part::Arguments(call.arguments)]);
                }
                Part::Arguments(more) => {
                    self.partial += &more;
                    if let Ok(arguments) = serde_json::from_str(&self.partial) {
                        self.calls.last_mut().unwrap().1 = arguments;
                        self.partial.clear();
                    }
                }
                Part::CallEnd => unreachable!("a reply keeps it to itself"),
                Part::ToolCall(call) => self.calls.push((call.name, serde_json::from_str(&call.arguments).unwrap())),
            }
        }
    }

    pub fn of(mut reply: Reply, tokens: &[u32]) -> Self {
        let mut sum = Self::default();
        for &token in tokens {
            sum.add(reply.push(token).unwrap());
            if reply.is_stopped() {
                break;
            }
        }
        sum.add(reply.finish());
        sum
    }
}

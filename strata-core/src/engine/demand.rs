//! The most RAM that a request takes at each stage, from its JSON text to its answer's events.

use serde_json::{Map, Value};

use super::request::Source;
use super::{Event, Request};
use crate::chat::{ContentPart, Message, Tool, ToolChoice};
use crate::text::Constraint;

/// What the allocator adds to a small block.
const ALLOCATION: usize = 32;
const ITEM: usize = size_of::<Value>();
/// A field of an object, with its hash and its share of the index.
const FIELD: usize = size_of::<(u64, String, Value)>() + 16;
/// A list or an object starts with a capacity of this many, and then doubles.
const FIRST_CAPACITY: usize = 4;

/// Parsed JSON, the types of its wire format, and the request that is made of them.
const COPIES_WHILE_TRANSLATING: usize = 3;
/// A chat as the caller holds it, typed, escaped, as the template's values, rendered, and the steps between.
const COPIES_WHILE_RENDERING: usize = 8;
/// For each byte of text: its tokens, and the heap that merges a word's bytes.
const TOKENIZING: usize = 40;
/// A compiled grammar takes this much, and `GRAMMAR_COPIES` times its schemas or its regular expression.
const GRAMMAR: usize = 2 << 20;
const GRAMMAR_COPIES: usize = 24;
/// One that would take more is past the limits on grammars, which refuse it by name before it is compiled.
const LARGEST_GRAMMAR: usize = 512 << 20;

/// A request that asks for nothing: its stream, its sampler and the like.
const ANSWER: usize = 16 << 10;
/// For each token of a prompt or a bias: its place in the prompt, the turns' ends and the penalties.
const INPUT_TOKEN: usize = 48;
/// An entry of the backlog, which doubles as it grows.
const EVENT: usize = 16;
/// Text in the backlog, in a response, and as JSON.
const TEXT_COPIES: usize = 4;
/// Tokens are shorter on average. An answer of longer ones reserves more as it goes.
const TOKEN_BYTES: usize = 8;

/// What parsing this JSON takes, whether or not it is valid.
pub fn parsing(text: &[u8]) -> usize {
    let mut bytes = text.iter();
    let mut in_string = false;
    // Strings are unescaped in a buffer that doubles, and then copied.
    let mut total = 3 * text.len();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => {
                in_string = !in_string;
                total += ALLOCATION / 2;
            }
            (b'\\', true) => _ = bytes.next(),
            (b'{', false) => total += 2 * ALLOCATION + FIRST_CAPACITY * FIELD,
            (b'[', false) => total += ALLOCATION + FIRST_CAPACITY * ITEM,
            (b',', false) => total += 2 * FIELD,
            _ => {}
        }
    }
    total
}

/// A request's parsed JSON while it is translated.
pub fn translating(json: &Value) -> usize {
    COPIES_WHILE_TRANSLATING * Size::of(json).bytes
}

/// What one copy of something takes as parsed JSON, which is how a chat template gets it.
#[derive(Default)]
struct Size {
    bytes: usize,
    /// About the length of its text.
    text: usize,
    /// Images are shared, but for the contents of their URLs.
    images: usize,
}

impl Size {
    fn of(value: &Value) -> Self {
        let mut size = Self::default();
        size.add(value);
        size
    }

    fn of_tools(source: &Source) -> Self {
        let mut size = Self::default();
        let Source::Chat(conversation) = source else { return size };
        for Tool { name, description, parameters, template_fields, .. } in &conversation.tools {
            size.add_object(2);
            size.add_fields(template_fields, 3);
            description.iter().chain([name]).for_each(|text| size.add_text(text));
            parameters.iter().for_each(|schema| size.add(schema));
        }
        size
    }

    fn add_message(&mut self, message: &Message) {
        let optional = [&message.reasoning, &message.tool_call_id, &message.name].into_iter().flatten();
        self.add_fields(&message.template_fields, 2 + optional.clone().count() + message.tool_calls.len().min(1));
        optional.chain(message.content.iter().filter_map(ContentPart::text)).for_each(|text| self.add_text(text));
        self.images += message.images().map(|image| 2 * image.bytes().len()).sum::<usize>();
        for call in &message.tool_calls {
            self.add_object(3);
            self.add_object(2);
            [&call.id, &call.name, &call.arguments].into_iter().for_each(|text| self.add_text(text));
            self.bytes += parsing(call.arguments.as_bytes());
        }
    }

    fn add(&mut self, value: &Value) {
        self.text += 8;
        match value {
            Value::String(text) => self.add_text(text),
            Value::Array(items) => {
                self.bytes += ALLOCATION + items.capacity() * ITEM;
                items.iter().for_each(|item| self.add(item));
            }
            Value::Object(fields) => self.add_fields(fields, 0),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    /// An object of these fields and `more` of our own.
    fn add_fields(&mut self, fields: &Map<String, Value>, more: usize) {
        self.bytes += 2 * ALLOCATION + (fields.len() + more + 1).next_power_of_two().max(FIRST_CAPACITY) * FIELD;
        self.bytes += more * 2 * ALLOCATION;
        self.text += more * 16;
        for (name, value) in fields {
            self.add_text(name);
            self.add(value);
        }
    }

    fn add_object(&mut self, fields: usize) {
        self.add_fields(&Map::new(), fields);
    }

    fn add_text(&mut self, text: &str) {
        self.bytes += ALLOCATION + text.len();
        self.text += text.len();
    }
}

/// A request while it is rendered and tokenized. Text past `most_text` bytes is refused before it is tokenized.
pub fn rendering(source: &Source, request: &Request, most_text: usize) -> usize {
    let mut size = Size::of_tools(source);
    size.add_fields(&request.template_variables, 0);
    request.stop.iter().for_each(|stop| size.add_text(stop));
    match source {
        Source::Chat(conversation) => conversation.messages.iter().for_each(|message| size.add_message(message)),
        Source::Text(text) => size.add_text(text),
        Source::Tokens(tokens) => size.bytes += size_of_val(*tokens),
    }
    COPIES_WHILE_RENDERING * size.bytes + TOKENIZING * size.text.min(most_text) + size.images
}

/// What holds the reply to its form: the grammar, its mask, and the schemas that type a call's arguments.
pub fn rules(source: &Source, request: &Request, vocabulary: usize) -> usize {
    let tools = Size::of_tools(source).bytes;
    let has_strict_tool = matches!(source, Source::Chat(chat) if chat.tools.iter().any(|tool| tool.strict));
    let enforced = match (&request.constraint, &request.tool_choice) {
        (Some(Constraint::JsonSchema(schema)), _) => Some(tools + Size::of(schema).bytes),
        // Each character may be a node of its syntax tree.
        (Some(Constraint::Regex(text) | Constraint::Grammar(text)), _) => Some(tools + 8 * text.len()),
        (None, ToolChoice::Auto | ToolChoice::None) if !has_strict_tool => None,
        (None, ToolChoice::Allowed { names, .. }) if names.is_empty() => Some(0),
        (None, _) => Some(tools),
    };
    let has_mask = enforced.is_some() || request.reasoning_budget.is_some() || request.min_tokens > 0;
    let mask = if has_mask { vocabulary * size_of::<f32>() } else { 0 };
    let stops: usize = request.stop.iter().map(|stop| 2 * ALLOCATION + stop.len()).sum();
    tools + stops + mask + enforced.map_or(0, |bytes| (GRAMMAR + GRAMMAR_COPIES * bytes).min(LARGEST_GRAMMAR))
}

/// A request that waits or is answered, besides its rules and its events.
pub fn answering(request: &Request, prompt_tokens: usize) -> usize {
    ANSWER + INPUT_TOKEN * (prompt_tokens + request.logit_bias.len())
}

/// The events of an answer of this many tokens.
pub fn events(request: &Request, prompt_tokens: usize, answer_tokens: usize) -> usize {
    let token = text_event(TOKEN_BYTES) + request.logprobs.map_or(0, token_event);
    EVENT * (prompt_tokens + 1) + token * answer_tokens
}

/// An event, first in its stream and then in a response.
pub fn event(event: &Event) -> usize {
    match event {
        Event::Progress { .. } | Event::Done(_) => EVENT,
        Event::Text(text) | Event::Reasoning(text) | Event::ToolArguments(text) => text_event(text.len()),
        Event::Token(token) => token_event(token.top.len()),
        Event::ToolCall(call) | Event::ToolCallStart(call) => {
            2 * size_of::<Event>() + text_event(call.name.len() + call.arguments.len())
        }
    }
}

fn text_event(bytes: usize) -> usize {
    EVENT + TEXT_COPIES * bytes
}

fn token_event(top: usize) -> usize {
    EVENT + 4 * size_of::<super::Token>() + ALLOCATION + top * size_of::<(u32, f32)>()
}

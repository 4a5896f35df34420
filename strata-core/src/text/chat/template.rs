//! The way from a chat to its prompt.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::escape::{self, Unescaped};
use super::fallback::{Fallback, Inputs};
use super::jinja::{Program, TOO_MUCH_WORK};
use super::message::{Message, tool_json};
use super::probe::Probe;
use super::{Chat, Prompt, prefill};
use crate::chat::{self, NextTurn, Role, ToolChoice, order_results};
use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::text::format::{Opening, ReplyFormat};
use crate::text::tokenizer::LeadingSpace;
use crate::text::{Cancellation, Tokenizer};
use crate::{Error, ErrorKind, Result};

pub struct Template {
    program: Program,
    /// What may help when the template refuses a chat.
    after_refusal: Vec<Fallback>,
    /// What its source seems to need, for a chat that cannot be probed.
    unprobed: BTreeSet<Fallback>,
    /// Qwen's templates know the highest effort only as `xhigh`, and the lowest as `low`.
    knows_xhigh: bool,
}

pub(in crate::text) struct Rendered {
    pub prompt: Prompt,
    pub opening: Opening,
}

impl Template {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let path = gguf.path().display();
        let source: String = gguf.get("tokenizer.chat_template")?.ok_or_else(|| {
            error!(InvalidInput, "{path} has no chat template; send a raw prompt instead of messages")
        })?;
        Self::new(&source).map_err(|error| error.about(format!("{path}: tokenizer.chat_template")))
    }

    fn new(source: &str) -> Result<Self> {
        let unless_named = |word: &str, fallback| (!source.contains(word)).then_some(fallback);
        let tools = unless_named("tools", Fallback::DescribeTools);
        let calls = unless_named("tool_calls", Fallback::InlineCalls);
        let results = unless_named("tool_call", Fallback::ResultsFromUser);
        let of_roles =
            [Fallback::StrayResultsFromUser, Fallback::OpenWithUser, Fallback::JoinTurns, Fallback::SystemFromUser];
        Ok(Self {
            program: Program::compile(source)?,
            after_refusal: calls.into_iter().chain([Fallback::OneSystem]).chain(results).chain(of_roles).collect(),
            unprobed: tools.into_iter().chain(calls).collect(),
            knows_xhigh: source.contains("xhigh"),
        })
    }

    /// The chat's tools have been checked.
    pub(in crate::text) fn render(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        cancellation: &Cancellation,
    ) -> Result<Rendered> {
        let context = chat.context.unwrap_or(usize::MAX);
        ensure!(!chat.messages.is_empty(), InvalidInput, "messages is empty; a chat needs at least one");
        let (history, begun) = prefill::split(&chat.messages, chat.next_turn)?;
        let inputs = inputs(history, chat, tokenizer, cancellation)?;
        let variables = self.variables(chat, tokenizer)?;
        let run = |messages: &[Message], tools: &Value| {
            let tools = (!tools.is_null()).then_some(("tools", tools));
            let variables = variables.iter().map(|(name, value)| (name.as_str(), value)).chain(tools);
            self.program.render(messages.iter().map(|message| &message.fields), variables, cancellation)
        };
        let fallbacks = Probe::new(&inputs).fallbacks(&self.after_refusal, |probe, fallbacks| {
            let (messages, tools) = rewrite(probe, fallbacks, tokenizer.format);
            run(&messages, &tools).map(Some).or_else(|error| if is_refusal(&error) { Ok(None) } else { Err(error) })
        })?;
        let (messages, tools) = rewrite(inputs, fallbacks.as_ref().unwrap_or(&self.unprobed), tokenizer.format);
        let rendered =
            run(&messages, &tools).map_err(|error| blame(error, &messages, |messages| run(messages, &tools)));
        cancellation.check()?;
        let mut rendered = rendered?;
        let opening = prefill::append(&mut rendered, begun, tokenizer);

        let unescaped = Unescaped::new(&rendered);
        tokenizer.check_length(&unescaped.text, context)?;
        let counts = |range, _| unescaped.is_marker(range);
        let tokens = tokenizer.encode_where(&unescaped.text, LeadingSpace::UnlessPresent, cancellation, counts);
        cancellation.check()?;
        Ok(Rendered { prompt: Prompt { tokens: tokenizer.with_bos(tokens), text: unescaped.text }, opening })
    }

    fn variables(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Map<String, Value>> {
        let mut variables = chat.variables.clone();
        let mut set = |name: &str, value: Value| variables.insert(name.into(), value);
        match chat.effort.as_deref() {
            None => None,
            Some("none") => set("enable_thinking", false.into()),
            Some("high" | "max") if self.knows_xhigh => set("reasoning_effort", "xhigh".into()),
            Some("minimal") if self.knows_xhigh => set("reasoning_effort", "low".into()),
            Some(effort) => set("reasoning_effort", effort.into()),
        };
        if let Some(thinking) = chat.thinking {
            set("enable_thinking", thinking.into());
        }
        variables.values_mut().for_each(|value| *value = escape::value(value, tokenizer.markers()));
        let spell = |token: Option<u32>| tokenizer.decode(token.as_slice(), true).map(Value::from);
        variables.insert("add_generation_prompt".into(), (chat.next_turn != NextTurn::Unopened).into());
        variables.insert("bos_token".into(), spell(tokenizer.bos())?);
        variables.insert("eos_token".into(), spell(tokenizer.end_tokens().first().copied())?);
        Ok(variables)
    }
}

/// The template's `messages`, and its `tools` or else null.
fn rewrite(mut inputs: Inputs, fallbacks: &BTreeSet<Fallback>, format: &ReplyFormat) -> (Vec<Message>, Value) {
    fallbacks.iter().for_each(|fallback| fallback.apply(&mut inputs, format));
    (inputs.messages, if inputs.tools.is_empty() { Value::Null } else { inputs.tools.into() })
}

/// The chat's messages and tools: checked, in order and escaped.
fn inputs(
    history: &[chat::Message],
    chat: &Chat,
    tokenizer: &Tokenizer,
    cancellation: &Cancellation,
) -> Result<Inputs> {
    let mut messages = Vec::with_capacity(history.len());
    for (index, message) in order_results(history) {
        cancellation.check()?;
        messages.push(Message::new(index, &message)?);
    }
    // A model that is only kept from a call tries it all the same. At the end, the note leaves the prefix cached.
    if let Some(names) = chat.allowed_names() {
        let note = match names {
            [] => "No tool can be called now. Answer in words.".into(),
            _ => format!("Only these tools can be called now: {}.", names.join(", ")),
        };
        messages.push(Message::new(history.len(), &chat::Message::new(Role::System, note))?);
    }

    // A template may trim a message, or cut the reasoning out of the assistant's.
    let kept = messages.iter().filter(|message| message.role() != "assistant");
    let least_bytes = kept.map(|message| message.content().trim().len()).sum();
    tokenizer.check_bytes(least_bytes, chat.context.unwrap_or(usize::MAX))?;

    let markers = tokenizer.markers();
    let escaped = |message: Message| cancellation.check().map(|()| message.escaped(markers));
    let tools = chat.tools.iter().filter(|tool| !tool.deferred && chat.tool_choice != ToolChoice::None);
    Ok(Inputs {
        messages: messages.into_iter().map(escaped).collect::<Result<_>>()?,
        tools: tools.map(|tool| escape::with_tag_keys(&tool_json(tool), markers)).collect(),
    })
}

/// Whether the template objects to the chat, so that another form of it might pass.
fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidInput && error.to_string() != TOO_MUCH_WORK
}

/// Names the message that a template refuses: the last of the shortest chat that draws the same refusal.
fn blame(refusal: Error, messages: &[Message], render: impl Fn(&[Message]) -> Result<String>) -> Error {
    if !is_refusal(&refusal) {
        return refusal;
    }
    let draws_it =
        |count: usize| render(&messages[..count]).is_err_and(|other| other.to_string() == refusal.to_string());
    let counts: Vec<usize> = (1..messages.len()).collect();
    match counts.partition_point(|&count| !draws_it(count)) {
        // With the first message alone refused, the cause may as well lie in the options.
        0 => refusal,
        place => refusal.about(format!("messages[{}]", messages[place].index)),
    }
}

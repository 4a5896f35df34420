//! The way from a chat to its prompt.

use std::collections::BTreeSet;
use std::sync::OnceLock;

use serde_json::Value;

use super::escape::{self, Unescaped};
use super::fallback::{Fallback, Inputs};
use super::jinja::{Program, TOO_MUCH_WORK};
use super::message::{Message, content_with_images, rename_calls, tool_json};
use super::probe::Probe;
use super::variables::{self, Variables};
use super::{Chat, Prompt, prefill, trials};
use crate::chat::{self, NextTurn, Role, ToolChoice, order_results};
use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::text::format::{Opening, ReplyFormat};
use crate::text::tokenizer::LeadingSpace;
use crate::text::{Cancellation, ScopeId, TEMPLATE_KEY, TOOLS_TEMPLATE_KEY, Tokenizer};
use crate::{Error, ErrorKind, Result};

pub struct Template {
    source: String,
    program: Program,
    /// Takes its place for a chat with tools.
    for_tools: Option<Box<Template>>,
    /// What every chat needs, which the first one finds out.
    always: OnceLock<BTreeSet<Fallback>>,
    /// What may help when the template refuses a chat.
    after_refusal: Vec<Fallback>,
    /// What its source seems to need, for a chat that cannot be probed.
    unprobed: BTreeSet<Fallback>,
}

pub(in crate::text) struct Rendered {
    pub prompt: Prompt,
    pub opening: Opening,
    /// Whether the model is meant to open its reasoning by itself.
    pub may_reason: bool,
}

impl Template {
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let path = gguf.path().display();
        let source: String = gguf.get(TEMPLATE_KEY)?.ok_or_else(|| {
            error!(InvalidInput, "{path} has no chat template; send a raw prompt instead of messages")
        })?;
        let mut template = Self::new(&source).map_err(|error| error.about(format!("{path}: {TEMPLATE_KEY}")))?;
        if let Some(other) = gguf.get::<String>(TOOLS_TEMPLATE_KEY)?.filter(|other| *other != source) {
            // Without it, the tools are described to the model as for any template that lacks them.
            template.for_tools = Self::new(&other).ok().map(Box::new);
        }
        Ok(template)
    }

    fn new(source: &str) -> Result<Self> {
        let unless_named = |word: &str, fallback| (!source.contains(word)).then_some(fallback);
        let tools = unless_named("tools", Fallback::DescribeTools);
        let calls = unless_named("tool_calls", Fallback::InlineCalls);
        let results = unless_named("tool_call", Fallback::ResultsFromUser);
        let of_roles = [
            Fallback::StrayResultsFromUser,
            Fallback::OpenWithUser,
            Fallback::JoinTurns,
            Fallback::AnswerResults,
            Fallback::SystemFromUser,
            Fallback::InlineCalls,
            Fallback::ResultsFromUser,
        ];
        Ok(Self {
            source: source.into(),
            program: Program::compile(source)?,
            for_tools: None,
            always: OnceLock::new(),
            after_refusal: calls.into_iter().chain([Fallback::OneSystem]).chain(results).chain(of_roles).collect(),
            unprobed: tools.into_iter().chain(calls).collect(),
        })
    }

    /// The chat's tools have been checked.
    pub(in crate::text) fn render(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        scope: Option<&ScopeId>,
        cancellation: &Cancellation,
    ) -> Result<Rendered> {
        if let Some(other) = self.for_tools.as_ref().filter(|_| !chat.tools.is_empty()) {
            return other.render(chat, tokenizer, scope, cancellation);
        }
        let format = tokenizer.format;
        let context = chat.context.unwrap_or(usize::MAX);
        ensure!(!chat.messages.is_empty(), InvalidInput, "messages is empty; a chat needs at least one");
        let (history, begun) = prefill::split(&chat.messages, chat.next_turn)?;
        let inputs = inputs(history, chat, tokenizer, cancellation)?;
        let variables = variables::of(chat, &self.source, tokenizer);
        let always = self.always(tokenizer);
        let fallbacks = Probe::new(&inputs).fallbacks(always.clone(), &self.after_refusal, |probe, fallbacks| {
            self.attempt(probe, fallbacks, &variables, format, cancellation)
        })?;
        let (messages, variables) =
            rewrite(inputs, &fallbacks.unwrap_or_else(|| always | &self.unprobed), variables, format);
        let run = |messages: &[Message]| self.run(messages, &variables, cancellation);
        let rendered = run(&messages).map_err(|error| blame(error, &messages, run));
        cancellation.check()?;
        let mut rendered = rendered?;
        if let Some(turn) =
            format.turn.filter(|turn| chat.next_turn != NextTurn::Unopened && rendered.ends_with(turn.close))
        {
            rendered += turn.open;
        }
        let opening = prefill::append(&mut rendered, begun, tokenizer);
        let is_open_to_it = opening == Opening::Answer && !rendered.trim_end().ends_with(format.reasoning.close);
        let is_wanted = format.has_headers || !chat.is_thinking_off() && self.source.contains(format.reasoning.close);

        let unescaped = Unescaped::new(&rendered);
        tokenizer.check_length(&unescaped.text, context)?;
        let counts = |range, _| unescaped.is_marker(range);
        let tokens = tokenizer.encode_where(&unescaped.text, LeadingSpace::UnlessPresent, scope, cancellation, counts);
        cancellation.check()?;
        let prompt = Prompt { tokens: tokenizer.with_bos(tokens), text: unescaped.text, images: Vec::new() };
        Ok(Rendered { prompt, opening, may_reason: is_open_to_it && is_wanted })
    }

    fn run(&self, messages: &[Message], variables: &Variables, cancellation: &Cancellation) -> Result<String> {
        let variables = variables.iter().map(|(name, value)| (name.as_str(), value));
        self.program.render(messages.iter().map(|message| &message.fields), variables, cancellation)
    }

    /// The prompt, or `None` if the template refuses the chat in this form.
    fn attempt(
        &self,
        inputs: Inputs,
        fallbacks: &BTreeSet<Fallback>,
        variables: &Variables,
        format: &ReplyFormat,
        cancellation: &Cancellation,
    ) -> Result<Option<String>> {
        let (messages, variables) = rewrite(inputs, fallbacks, variables.clone(), format);
        let rendered = self.run(&messages, &variables, cancellation);
        rendered.map(Some).or_else(|error| if is_refusal(&error) { Ok(None) } else { Err(error) })
    }

    fn always(&self, tokenizer: &Tokenizer) -> &BTreeSet<Fallback> {
        self.always.get_or_init(|| {
            let variables = variables::of(&Chat::default(), &self.source, tokenizer);
            let found = trials::find(|sample, fallbacks| {
                self.attempt(sample, fallbacks, &variables, tokenizer.format, &Cancellation::default())
            });
            // Mistral's templates read reasoning only as a part of the content.
            let is_inline = self.source.contains("[THINK]") && !self.source.contains("reasoning_content");
            found.into_iter().flatten().chain(is_inline.then_some(Fallback::InlineReasoning)).collect()
        })
    }
}

/// The template's `messages`, and its other variables with the tools among them.
fn rewrite(
    mut inputs: Inputs,
    fallbacks: &BTreeSet<Fallback>,
    mut variables: Variables,
    format: &ReplyFormat,
) -> (Vec<Message>, Variables) {
    fallbacks.iter().for_each(|fallback| fallback.apply(&mut inputs, format));
    if !inputs.tools.is_empty() {
        variables.insert("tools".into(), inputs.tools.into());
    }
    if !fallbacks.contains(&Fallback::NoNulls) {
        ["tools", "documents"].into_iter().for_each(|name| _ = variables.entry(name).or_insert(Value::Null));
    }
    (inputs.messages, variables)
}

/// The chat's messages and tools: checked, in order and escaped.
fn inputs(
    history: &[chat::Message],
    chat: &Chat,
    tokenizer: &Tokenizer,
    cancellation: &Cancellation,
) -> Result<Inputs> {
    let markers = tokenizer.markers();
    let mut messages = Vec::with_capacity(history.len());
    let mut with_images = Vec::new();
    for (index, message) in order_results(history) {
        cancellation.check()?;
        with_images.extend(content_with_images(&message, markers).map(|content| (messages.len(), content)));
        messages.push(Message::new(index, &message)?);
    }
    rename_calls(&mut messages, tokenizer.format.call_ids);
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

    let escaped = |message: Message| cancellation.check().map(|()| message.escaped(markers));
    let mut messages = messages.into_iter().map(escaped).collect::<Result<Vec<_>>>()?;
    with_images.into_iter().for_each(|(place, content)| messages[place].fields["content"] = content.into());
    let tools = chat.tools.iter().filter(|tool| !tool.deferred && chat.tool_choice != ToolChoice::None);
    Ok(Inputs { messages, tools: tools.map(|tool| escape::with_tag_keys(&tool_json(tool), markers)).collect() })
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

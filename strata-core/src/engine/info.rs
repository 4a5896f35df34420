//! What a model's file says besides its weights: enough to describe the model, and to count a prompt's tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::request::Source;
use super::{Request, plan, yarn};
use crate::chat::{Conversation, Message, Role};
use crate::config::{Pooling, Settings};
use crate::decode::Sampling;
use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::images::Placement;
use crate::input::read_text;
use crate::model::Encoder;
use crate::text::{Cancellation, Chat, Language, Prompt, TEMPLATE_KEY, TOOLS_TEMPLATE_KEY, Template, Tokenizer};
use crate::{Config, Result};

const MOST_TEMPLATE_BYTES: u64 = 1 << 20;
/// For a model whose file suggests none.
const DEFAULT_TEMPERATURE: f32 = 0.7;
/// Only a vocabulary has longer lists.
const MOST_LIST_ITEMS: usize = 1024;

/// A model without its weights. Opening one reads only the file's header, and takes no GPU.
#[derive(Clone)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The setting `model_name`, or else the name in its file.
    pub name: String,
    /// Such as `qwen4exp`.
    pub architecture: String,
    /// The positions in a conversation that the settings ask for. An engine has fewer where RAM is short.
    pub context: usize,
    /// The keys of its GGUF file. A list of over 1,024 items, such as the vocabulary, is null.
    pub keys: BTreeMap<String, Value>,
    /// The Jinja source of the chat template in use.
    pub chat_template: Option<String>,
    /// The temperature of a request that sets none.
    pub temperature: f32,
    /// The same for `top_k`.
    pub top_k: usize,
    /// The same for `top_p`.
    pub top_p: f32,
    /// The same for `min_p`.
    pub min_p: f32,
    /// The same for `repetition_penalty`.
    pub repetition_penalty: f32,
    /// The same for `presence_penalty`.
    pub presence_penalty: f32,
    /// The same for `frequency_penalty`.
    pub frequency_penalty: f32,
    /// The same for [`Request::thinking`].
    pub thinking: Option<bool>,
    /// The system message of a chat that has none.
    pub system_prompt: Option<String>,
    /// The values in an embedding, if the model gives embeddings.
    pub embedding_dimensions: Option<usize>,
    pub(super) pooling: Option<Pooling>,
    pub(super) language: Arc<Language>,
    pub(super) encoder: Option<Arc<Encoder>>,
}

/// What a model was made for, as far as its file tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// It has a chat template that works.
    pub chat: bool,
    /// That template has a place for tools. Any other model reads them in its system message, and may call them badly.
    pub tools: bool,
    /// The template provides for reasoning.
    pub thinking: bool,
    /// [`Request::thinking`] changes the prompt.
    pub thinking_switch: bool,
    /// It can be shown images, as the setting `mmproj` names its vision encoder.
    pub images: bool,
}

impl ModelInfo {
    /// Reads the header of the config's model.
    pub fn open(config: &Config) -> Result<Self> {
        let settings = config.resolve()?;
        let mut gguf = Gguf::open(plan::model_path(&settings)?)?;
        yarn::apply(&mut gguf, &settings)?;
        let template = choose_template(&mut gguf, config, &settings)?;
        Self::new(&gguf, template, Encoder::open(&settings, &gguf)?, &settings)
    }

    pub(super) fn new(
        gguf: &Gguf,
        template: Result<Template>,
        encoder: Option<Arc<Encoder>>,
        settings: &Settings,
    ) -> Result<Self> {
        let architecture: String = gguf.require("general.architecture")?;
        let count = |key: &str| gguf.get::<usize>(&format!("{architecture}.{key}"));
        let suggested = |name: &str, most: f32| {
            let value = gguf.get::<f32>(&format!("general.sampling.{name}"))?;
            Ok::<_, crate::Error>(value.filter(|value| (0.0..=most).contains(value)))
        };
        // llama.cpp's numbers. Its others stand for no pooling and for a reranker.
        let pooling = settings.pooling.or(match count("pooling_type") {
            Ok(Some(1)) => Some(Pooling::Mean),
            Ok(Some(2)) => Some(Pooling::First),
            Ok(Some(3)) => Some(Pooling::Last),
            _ => None,
        });
        Ok(Self {
            language: Arc::new(Language::new(Tokenizer::from_gguf(gguf)?, template)),
            name: plan::model_name(gguf, settings)?,
            context: plan::context(settings, count("context_length")?.unwrap_or(0)),
            keys: gguf.keys().map(|(name, value)| (name.into(), value.to_json(MOST_LIST_ITEMS))).collect(),
            chat_template: gguf.get(TEMPLATE_KEY).ok().flatten(),
            temperature: settings.temperature.or(suggested("temp", 100.0)?).unwrap_or(DEFAULT_TEMPERATURE),
            top_k: settings.top_k.unwrap_or(suggested("top_k", f32::MAX)?.unwrap_or(0.0) as usize),
            top_p: settings.top_p.or(suggested("top_p", 1.0)?).unwrap_or(1.0),
            min_p: settings.min_p.or(suggested("min_p", 1.0)?).unwrap_or(0.0),
            repetition_penalty: settings.repetition_penalty,
            presence_penalty: settings.presence_penalty,
            frequency_penalty: settings.frequency_penalty,
            thinking: settings.thinking,
            system_prompt: settings.system_prompt.clone(),
            embedding_dimensions: pooling.and(count("embedding_length")?),
            pooling,
            encoder,
            architecture,
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        self.language.tokenizer()
    }

    /// What the model can do. It tries the chat template to find out.
    pub fn capabilities(&self) -> Capabilities {
        let [with_thinking, without] = [true, false].map(|thinking| {
            let messages = vec![Message::new(Role::User, "Hello")];
            let chat = Chat { messages, thinking: Some(thinking), ..Chat::default() };
            self.language.render_until(&chat, &Cancellation::default()).ok().map(|prompt| prompt.text)
        });
        let chat = with_thinking.is_some() || without.is_some();
        let mentions = |word: &str| chat && self.chat_template.as_ref().is_some_and(|source| source.contains(word));
        let thinking_switch = with_thinking != without;
        let thinking = thinking_switch || mentions(self.language.reasoning_end()) || mentions("<think>");
        let tools = mentions("tools") || chat && self.keys.contains_key(TOOLS_TEMPLATE_KEY);
        Capabilities { chat, tools, thinking, thinking_switch, images: self.encoder.is_some() }
    }

    pub(super) fn sampling(&self, seed: u64) -> Sampling {
        let Self { temperature, top_k, top_p, min_p, .. } = *self;
        let Self { repetition_penalty, presence_penalty, frequency_penalty, .. } = *self;
        let unfiltered = Sampling { repetition_penalty, presence_penalty, frequency_penalty, ..Sampling::default() };
        Sampling { temperature, top_k, top_p, min_p, seed, ..unfiltered }
    }

    /// A request's chat, with what the settings give where it is silent, and its images.
    pub(super) fn chat(&self, request: &Request, conversation: Conversation) -> Result<(Chat, Vec<Placement>)> {
        let mut chat = request.chat(conversation);
        let images = self.take_images(&mut chat.messages)?;
        chat.thinking = chat.thinking.or(self.thinking);
        if let Some(text) = &self.system_prompt
            && !chat.messages.is_empty()
            && chat.messages.iter().all(|message| message.role != Role::System)
        {
            chat.messages.insert(0, Message::new(Role::System, text));
        }
        Ok((chat, images))
    }

    pub(crate) fn render_source(
        &self,
        source: Source,
        request: &Request,
        cancellation: &Cancellation,
    ) -> Result<Prompt> {
        let tokenizer = self.tokenizer();
        let (text, tokens) = match source {
            Source::Chat(conversation) => {
                let (chat, mut images) = self.chat(request, conversation)?;
                let Prompt { text, tokens, .. } = self.language.render_until(&chat, cancellation)?;
                return Ok(Prompt { text, tokens: self.place_images(tokens, &mut images)?, images });
            }
            Source::Text(text) => (text.into(), tokenizer.encode_prompt_until(text, None, cancellation)?),
            Source::Tokens(tokens) => (tokenizer.decode(tokens, true)?, tokens.into()),
        };
        Ok(Prompt { text, tokens, images: Vec::new() })
    }
}

/// Compiles the config's chat template, or else the file's, whose fault then fails only chats.
/// The config's takes the file's place, as the tokenizer reads from it how the model writes its calls.
pub(super) fn choose_template(gguf: &mut Gguf, config: &Config, settings: &Settings) -> Result<Result<Template>> {
    let source = match (config.chat_template(), &settings.chat_template) {
        (Some(source), _) => source.to_owned(),
        (None, Some(path)) => read_text(path, MOST_TEMPLATE_BYTES)
            .map_err(|cause| error!(Config, "chat_template: cannot read {}: {cause}", path.display()))?,
        (None, None) => return Ok(Template::from_gguf(gguf)),
    };
    ensure!(!source.trim().is_empty(), Config, "chat_template is empty");
    if gguf.has(TOOLS_TEMPLATE_KEY) {
        gguf.replace_key(TOOLS_TEMPLATE_KEY, source.clone().into());
    }
    gguf.replace_key(TEMPLATE_KEY, source.into());
    Template::from_gguf(gguf).map(Ok).map_err(|cause| error!(Config, "chat_template cannot replace that of {cause}"))
}

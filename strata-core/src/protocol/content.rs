//! The content of a message in any of the APIs, as the texts and images that the model reads. A client sends its
//! whole history with each turn, so to refuse a part once would end the conversation.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::fields::OneOrMany;
use crate::chat::{join, join_parts, unseen};
use crate::error::ensure;
use crate::{ContentPart, Error, Image, Result};

/// Claude Code opens its system prompt with this and some `key=value;` pairs, which change from request to request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
const IMAGE: &str = "An image";
const REASONING: [&str; 3] = ["thinking", "redacted_thinking", "reasoning"];
/// Fields that mean something only to the server that wrote them.
const OPAQUE: [&str; 6] = ["cache_control", "data", "encrypted_content", "encrypted_index", "result", "signature"];

pub type Content = OneOrMany<Part>;

impl Content {
    pub fn parts(self) -> impl Iterator<Item = ContentPart> {
        self.into_vec().into_iter().map(|Part(part)| part)
    }

    pub fn joined_parts(self, separator: &str) -> Vec<ContentPart> {
        join_parts(self.parts(), separator)
    }

    /// For a field that has no place for images.
    pub fn joined(self, separator: &str) -> String {
        let text = |part| if let ContentPart::Text(text) = part { text } else { unseen(IMAGE) };
        join(&Vec::from_iter(self.parts().map(text)), separator)
    }
}

/// A part of any type, as an image or as text.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Part(pub ContentPart);

impl TryFrom<Value> for Part {
    type Error = Error;

    fn try_from(part: Value) -> Result<Self> {
        if let Value::String(text) = part {
            return Ok(Self(ContentPart::Text(text)));
        }
        let kind = part["type"].as_str().unwrap_or_default();
        let is_bare = attachment(kind).is_some() && part.as_object().is_some_and(|fields| fields.len() == 1);
        ensure!(!is_bare, InvalidInput, "this part of the type {kind} has no content");
        let is_image = attachment(kind) == Some(IMAGE);
        Ok(Self(if is_image { ContentPart::Image(image(&part)) } else { ContentPart::Text(text_of(&part)) }))
    }
}

/// One that names a stored file has no URL, and is refused as any other that would have to be fetched.
fn image(part: &Value) -> Image {
    let source = &part["source"];
    let urls = [&part["image_url"]["url"], &part["image_url"], &source["url"], &part["url"], &part["image"]];
    Image::from_url(match source["data"].as_str().or(part["data"].as_str()) {
        Some(data) => format!("data:{};base64,{data}", source["media_type"].as_str().unwrap_or_default()),
        None => urls.into_iter().find_map(Value::as_str).unwrap_or_default().into(),
    })
}

pub fn text_of(part: &Value) -> String {
    let lines = |parts: &[&Value]| join(&Vec::from_iter(parts.iter().map(|part| text_of(part))), "\n");
    let unreadable = |what: &str| {
        let names = [&part["title"], &part["filename"], &part["file"]["filename"]];
        let name = names.into_iter().find(|name| name.is_string()).map(|name| format!(" named {name}"));
        unseen(&format!("{what}{}", name.unwrap_or_default()))
    };
    let source = &part["source"];
    match part {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => lines(&Vec::from_iter(parts)),
        _ => match part["type"].as_str().unwrap_or_default() {
            "text" | "input_text" | "output_text" => text_of(&part["text"]),
            "refusal" => text_of(&part["refusal"]),
            kind if REASONING.contains(&kind) => String::new(),
            "document" if source["type"] == "text" => lines(&[&part["title"], &part["context"], &source["data"]]),
            "document" if source["type"] == "content" => lines(&[&part["title"], &part["context"], &source["content"]]),
            kind if let Some(what) = attachment(kind) => unreadable(what),
            "search_result" => lines(&[&part["title"], source, &part["content"]]),
            "tool_reference" => format!("You can now call the tool {}.", text_of(&part["tool_name"])),
            "" => match part.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.get("text")) {
                Some(text) => text_of(text),
                None => part.to_string(),
            },
            _ => part["text"].as_str().map_or_else(|| readable(part).to_string(), str::to_owned),
        },
    }
}

fn attachment(kind: &str) -> Option<&'static str> {
    match kind {
        "image" | "image_url" | "input_image" | "computer_screenshot" => Some(IMAGE),
        "audio" | "audio_url" | "input_audio" => Some("A recording"),
        "video" | "video_url" | "input_video" => Some("A video"),
        "document" | "file" | "input_file" => Some("A file"),
        _ => None,
    }
}

/// The reasoning among a message's parts, where clients leave it when a chat moves on from another provider.
pub fn reasoning_in(content: &Value) -> Option<String> {
    let parts = content.as_array()?.iter().filter(|part| REASONING.iter().any(|&kind| part["type"] == kind));
    let texts = parts.flat_map(|part| ["thinking", "reasoning", "text"].map(|field| text_of(&part[field])));
    Some(join(&Vec::from_iter(texts), "\n")).filter(|text| !text.is_empty())
}

/// Without the ciphertext and the base64, which would fill the context.
fn readable(value: &Value) -> Value {
    let is_opaque = |name: &str, value: &Value| {
        OPAQUE.contains(&name) && (name == "cache_control" || value.as_str().is_some_and(is_encoded))
    };
    match value {
        Value::Array(items) => items.iter().map(readable).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter(|(name, value)| !is_opaque(name, value));
            Map::from_iter(kept.map(|(name, value)| (name.clone(), readable(value)))).into()
        }
        other => other.clone(),
    }
}

/// No word is this long.
fn is_encoded(text: &str) -> bool {
    text.len() >= 64 && !text.contains(' ')
}

/// A system prompt without what is meant for Anthropic's accounts, and would keep all that follows out of the cache.
pub fn without_billing_header(text: &str) -> Option<String> {
    let (start, _) = text.match_indices(BILLING_HEADER).find(|&(at, _)| at == 0 || text[..at].ends_with('\n'))?;
    let after = &text[start + BILLING_HEADER.len()..];
    let line = after.lines().next().unwrap_or_default();
    // A proxy may have joined the next block to it without a line break.
    let is_pair = |pair: &&str| pair.contains('=') && !pair.trim().contains(' ');
    let pairs: usize = line.split_inclusive(';').take_while(is_pair).map(str::len).sum();
    Some([&text[..start], after[if pairs == 0 { line.len() } else { pairs }..].trim_start()].concat())
}

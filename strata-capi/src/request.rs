//! `strata_request`: a prompt and how to answer it, built without JSON.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use strata_core::{
    Constraint, ContentPart, Conversation, Error, Image, Input, Message, Request, Result, Role, Tool, ToolCall,
    ToolChoice,
};

use crate::arguments::{Text, given, invalid, list, token_list};
use crate::error::{ErrorOut, call, make, quietly, strata_status};
use crate::results::release_display;

/// Wider than a row of any image. One that was negative before its cast is far wider.
const MAX_STRIDE: usize = 1 << 24;

/// A prompt and how to answer it. It belongs to no engine, and can be changed and submitted again and again.
/// Sampling options that are not set are those that the model's file suggests. Ranges are checked on submission.
#[derive(Clone)]
pub struct strata_request {
    /// The options, and the raw prompt if there is one.
    request: Request,
    /// One of an unknown role keeps its place. Like every fault of a request, it shows on submission.
    messages: Vec<Result<Message>>,
    /// They outlast a raw prompt.
    tools: Vec<Tool>,
    /// Why the messages or the tools of its JSON could not be read.
    fault: Option<Error>,
}

impl strata_request {
    fn new(mut request: Request) -> Box<Self> {
        let conversation = request.conversation();
        request.tools.clear();
        if let Input::Messages(messages) = &mut request.input {
            messages.clear();
        }
        let fault = conversation.as_ref().err().cloned();
        let Conversation { messages, tools, .. } = conversation.unwrap_or_default();
        Box::new(Self { request, messages: messages.into_iter().map(Ok).collect(), tools, fault })
    }

    pub(crate) fn finished(&self) -> Result<Request> {
        let mut request = self.request.clone();
        if let Input::Messages(_) = request.input {
            self.message_count()?;
            let message = |(index, message): (usize, &Result<Message>)| {
                message.clone().map_err(|cause| invalid(format_args!("messages[{index}]: {cause}")))
            };
            let messages = self.messages.iter().enumerate().map(message).collect::<Result<Vec<_>>>()?;
            let mut conversation = Conversation::from(messages);
            conversation.tools.clone_from(&self.tools);
            request.input = Input::Chat(conversation);
        }
        Ok(request)
    }

    fn message_count(&self) -> Result<usize> {
        self.fault.clone().map_or(Ok(self.messages.len()), Err)
    }

    fn set_raw_prompt(&mut self, prompt: Input) {
        self.request.input = prompt;
        self.messages.clear();
        self.fault = None;
    }

    /// The messages, which replace any raw prompt.
    fn messages(&mut self) -> &mut Vec<Result<Message>> {
        self.request.input = Input::default();
        &mut self.messages
    }

    /// Appends to the last message if it is the user's or a tool's, or else to a new one of the user's.
    fn add_part(&mut self, part: ContentPart) {
        let messages = self.messages();
        let takes_it = |message: &Message| matches!(message.role, Role::User | Role::Tool);
        let last = messages.pop_if(|last| last.as_ref().is_ok_and(takes_it));
        let mut message = last.and_then(Result::ok).unwrap_or_else(|| Message::new(Role::User, ""));
        message.content.push(part);
        messages.push(Ok(message));
    }

    /// Changes the last message if it is the assistant's, or else a new one that is.
    fn edit_assistant_turn(&mut self, change: impl FnOnce(&mut Message)) {
        let messages = self.messages();
        let turn = messages.pop_if(|last| last.as_ref().is_ok_and(|message| message.role == Role::Assistant));
        let mut turn = turn.and_then(Result::ok).unwrap_or_else(|| Message::new(Role::Assistant, ""));
        change(&mut turn);
        messages.push(Ok(turn));
    }
}

/// Whether the model must call a tool.
#[repr(C)]
pub enum strata_tool_choice {
    /// The model decides.
    StrataToolsAuto = 0,
    /// It is not told of the tools.
    StrataToolsNone = 1,
    /// Its reply is one or more calls that fit their schemas.
    StrataToolsRequired = 2,
}

/// The request that an export changes.
pub type Edited<'a> = Option<&'a mut strata_request>;

fn edit(request: Edited, error: ErrorOut, change: impl FnOnce(&mut strata_request) -> Result<()>) -> strata_status {
    call(error, || change(given("request", request)?))
}

/// An edit of the options.
fn try_set(request: Edited, error: ErrorOut, change: impl FnOnce(&mut Request) -> Result<()>) -> strata_status {
    edit(request, error, |handle| change(&mut handle.request))
}

/// One that cannot fail.
fn set(request: Edited, error: ErrorOut, change: impl FnOnce(&mut Request)) -> strata_status {
    call(error, || given("request", request).map(|handle| change(&mut handle.request)))
}

/// An empty chat.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_new(
    request: Option<&mut MaybeUninit<Box<strata_request>>>,
    error: ErrorOut,
) -> strata_status {
    make("request", request, error, || Ok(strata_request::new(Request::default())))
}

/// Reads an OpenAI-style request: a chat if it has "messages", a completion if it has "prompt".
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_from_json(
    json: Text,
    request: Option<&mut MaybeUninit<Box<strata_request>>>,
    error: ErrorOut,
) -> strata_status {
    make("request", request, error, || Request::from_json(json.required("json")?).map(strata_request::new))
}

/// A copy with all its messages, tools and options, which can be changed on its own.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_clone(
    request: Option<&strata_request>,
    copy: Option<&mut MaybeUninit<Box<strata_request>>>,
    error: ErrorOut,
) -> strata_status {
    make("copy", copy, error, || Ok(Box::new(given("request", request)?.clone())))
}

/// The whole request as strata_request_from_json and the server read it.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_to_json(
    request: Option<&strata_request>,
    json: Option<&mut MaybeUninit<*mut c_char>>,
    error: ErrorOut,
) -> strata_status {
    make("json", json, error, || release_display(given("request", request)?.finished()?.to_json()?))
}

/// Appends a message from "system", "user" or "assistant". Control strings such as <|im_end|> in it stay text.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_message(
    request: Edited,
    role: Text,
    content: Text,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        let role = role.required("role")?.parse();
        let content = content.required("content")?;
        request.messages().push(role.map(|role| Message::new(role, content)));
        Ok(())
    })
}

/// Appends a PNG, JPEG, WebP or GIF file to the last message, or starts one from the user if that is neither the user's
/// nor a tool's. The bytes are copied. The model needs the setting "mmproj".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_request_add_image(
    request: Edited,
    bytes: *const u8,
    size: usize,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        // SAFETY: the caller gives `size` bytes.
        let image = Image::from_bytes(unsafe { list("bytes", bytes, size) }?)?;
        request.add_part(ContentPart::Image(image));
        Ok(())
    })
}

/// The same for pixels: rows from the top that start `stride` bytes apart, with a byte each of red, green and blue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_request_add_pixels(
    request: Edited,
    rgb: *const u8,
    width: usize,
    height: usize,
    stride: usize,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        Image::check_size(width, height)?;
        if !(3 * width..=MAX_STRIDE).contains(&stride) {
            return Err(invalid(format_args!("the argument `stride` is {stride}, not {} to {MAX_STRIDE}", 3 * width)));
        }
        let mut pixels = Vec::with_capacity(3 * width * height);
        for row in 0..height {
            // SAFETY: the caller gives `height` rows. A null pointer is refused at the first.
            pixels.extend_from_slice(unsafe { list("rgb", rgb.wrapping_add(row * stride), 3 * width) }?);
        }
        request.add_part(ContentPart::Image(Image::from_pixels(width, height, pixels)?));
        Ok(())
    })
}

/// Appends text to a message in the same way, such as a question after its image.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_text(request: Edited, text: Text, error: ErrorOut) -> strata_status {
    edit(request, error, |request| text.required("text").map(|text| request.add_part(ContentPart::Text(text.into()))))
}

/// Records the reasoning behind the last message, or starts a message if that is not the assistant's.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_reasoning(request: Edited, reasoning: Text, error: ErrorOut) -> strata_status {
    edit(request, error, |request| {
        let reasoning = reasoning.required("reasoning")?;
        request.edit_assistant_turn(|turn| turn.reasoning.get_or_insert_default().push_str(reasoning));
        Ok(())
    })
}

/// Records a call that the model made, in the same way. `arguments` is a JSON object.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_tool_call(
    request: Edited,
    id: Text,
    name: Text,
    arguments: Text,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        let name = name.required("name")?;
        let arguments = match given("arguments", arguments.json("arguments")?)? {
            serde_json::Value::String(quoted) => quoted,
            object => object.to_string(),
        };
        let call = ToolCall::new(id.required("id")?, name, arguments);
        request.edit_assistant_turn(|turn| turn.tool_calls.push(call));
        Ok(())
    })
}

/// Appends the result of the call with this id.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_tool_result(
    request: Edited,
    id: Text,
    content: Text,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        let result = Message::tool_result(id.required("id")?, content.required("content")?);
        request.messages().push(Ok(result));
        Ok(())
    })
}

/// How many messages it has. A tool's result is one; reasoning and calls are parts of the assistant's.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_message_count(
    request: Option<&strata_request>,
    count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    make("count", count, error, || given("request", request)?.message_count())
}

/// Removes one message. The first has the index 0.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_remove_message(request: Edited, index: usize, error: ErrorOut) -> strata_status {
    edit(request, error, |request| match request.message_count()? {
        count if index < count => {
            drop(request.messages.remove(index));
            Ok(())
        }
        count => Err(invalid(format_args!("the argument `index` is {index}, but the request has {count} messages"))),
    })
}

/// Keeps at most the first `count` messages, such as to retry an answer or to go on from an edited question.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_truncate_messages(request: Edited, count: usize, error: ErrorOut) -> strata_status {
    edit(request, error, |request| request.message_count().map(|_| request.messages.truncate(count)))
}

/// Replaces the messages by raw text to continue. No chat template applies, and control strings count.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_text(request: Edited, text: Text, error: ErrorOut) -> strata_status {
    edit(request, error, |request| text.required("text").map(|text| request.set_raw_prompt(Input::Text(text.into()))))
}

/// Replaces the messages by token ids to continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_request_set_tokens(
    request: Edited,
    tokens: *const u32,
    count: usize,
    error: ErrorOut,
) -> strata_status {
    // SAFETY: the header's contract.
    let tokens = unsafe { token_list(tokens, count) };
    edit(request, error, |request| tokens.map(|tokens| request.set_raw_prompt(Input::Tokens(tokens.into()))))
}

/// Limits the answer, reasoning included. The end of the context limits it too.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_max_tokens(request: Edited, count: usize, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.max_tokens = Some(count))
}

/// Ends the answer before this text.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_stop(request: Edited, text: Text, error: ErrorOut) -> strata_status {
    try_set(request, error, |request| text.required("text").map(|text| request.stop.push(text.into())))
}

/// From 0, which always picks the likeliest token, to 100.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_temperature(request: Edited, temperature: f32, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.temperature = Some(temperature))
}

/// Keeps this many of the likeliest tokens; 0 keeps all.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_top_k(request: Edited, count: usize, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.top_k = Some(count))
}

/// Keeps the likeliest tokens until their probabilities add up to this; 1 keeps all.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_top_p(request: Edited, share: f32, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.top_p = Some(share))
}

/// Keeps the tokens that are at least this share as likely as the best; 0 keeps all.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_min_p(request: Edited, share: f32, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.min_p = Some(share))
}

/// Discourages tokens that have occurred; 1, 0 and 0 are off. `repetition` divides their logits and counts the prompt
/// too. `presence` is subtracted once, and `frequency` for each occurrence in the answer.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_penalties(
    request: Edited,
    repetition: f32,
    presence: f32,
    frequency: f32,
    error: ErrorOut,
) -> strata_status {
    set(request, error, |request| {
        request.repetition_penalty = Some(repetition);
        request.presence_penalty = Some(presence);
        request.frequency_penalty = Some(frequency);
    })
}

/// Adds to a token's logit. -INFINITY bans the token.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_logit_bias(
    request: Edited,
    token: u32,
    bias: f32,
    error: ErrorOut,
) -> strata_status {
    set(request, error, |request| request.logit_bias.push((token, bias)))
}

/// The same seed gives the same answer.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_seed(request: Edited, seed: u64, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.seed = Some(seed))
}

/// Asks for a STRATA_EVENT_TOKEN for each token, with the `top_count` likeliest, from 0 to 256, beside it.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_logprobs(request: Edited, top_count: usize, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.logprobs = Some(top_count))
}

/// Offers a tool. `parameters` is the JSON Schema of its arguments. That and `description` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_add_tool(
    request: Edited,
    name: Text,
    description: Text,
    parameters: Text,
    error: ErrorOut,
) -> strata_status {
    edit(request, error, |request| {
        let name = name.required("name")?;
        let tool = Tool::new(name, description.owned("description")?, parameters.json("parameters")?);
        request.tools.push(tool);
        Ok(())
    })
}

/// `choice` is a strata_tool_choice. `name` is null, or with STRATA_TOOLS_REQUIRED the one tool to call, once.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_tool_choice(
    request: Edited,
    choice: c_int,
    name: Text,
    error: ErrorOut,
) -> strata_status {
    const AUTO: c_int = strata_tool_choice::StrataToolsAuto as c_int;
    const NONE: c_int = strata_tool_choice::StrataToolsNone as c_int;
    const REQUIRED: c_int = strata_tool_choice::StrataToolsRequired as c_int;
    try_set(request, error, |request| {
        request.tool_choice = match (choice, name.optional("name")?) {
            (AUTO, None) => ToolChoice::Auto,
            (NONE, None) => ToolChoice::None,
            (REQUIRED, None) => ToolChoice::Required,
            (REQUIRED, Some(name)) => ToolChoice::Named(name.into()),
            (AUTO | NONE, Some(_)) => return Err(invalid("the argument `name` goes only with STRATA_TOOLS_REQUIRED")),
            _ => {
                return Err(invalid(format_args!("the argument `choice` is {choice}, which is no strata_tool_choice")));
            }
        };
        Ok(())
    })
}

/// Holds the answer to a JSON Schema, in place of any regex. Null frees it again.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_json_schema(request: Edited, schema: Text, error: ErrorOut) -> strata_status {
    try_set(request, error, |request| {
        schema.json("schema").map(|schema| request.constraint = schema.map(Constraint::JsonSchema))
    })
}

/// Holds the whole answer to a regular expression, in place of any schema. Null frees it again.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_regex(request: Edited, regex: Text, error: ErrorOut) -> strata_status {
    try_set(request, error, |request| {
        regex.owned("regex").map(|regex| request.constraint = regex.map(Constraint::Regex))
    })
}

/// Turns reasoning on or off, where the model's chat template can.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_thinking(request: Edited, on: bool, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.thinking = Some(on))
}

/// How hard to reason: "low", "medium", "high", another word that the template knows, or null for its default.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_reasoning_effort(request: Edited, effort: Text, error: ErrorOut) -> strata_status {
    try_set(request, error, |request| effort.owned("effort").map(|effort| request.reasoning_effort = effort))
}

/// After this many tokens of reasoning, the model is made to answer.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_reasoning_budget(request: Edited, count: usize, error: ErrorOut) -> strata_status {
    set(request, error, |request| request.reasoning_budget = Some(count))
}

/// The prompt then shares cached prefixes only with those of the same salt, within the scope of the engine's handle.
/// Null takes the salt away.
#[unsafe(no_mangle)]
pub extern "C" fn strata_request_set_cache_salt(request: Edited, salt: Text, error: ErrorOut) -> strata_status {
    try_set(request, error, |request| salt.owned("salt").map(|salt| request.cache_salt = salt))
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_request_free(request: Option<Box<strata_request>>) {
    quietly(|| drop(request));
}

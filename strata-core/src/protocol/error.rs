//! Errors as the APIs report them.

use serde_json::{Value, json};

use super::Api;
use crate::error::Detail;
use crate::{Error, ErrorKind};

/// An error with its HTTP status.
#[derive(Debug, Clone)]
pub struct ApiError {
    status: u16,
    message: String,
    detail: Option<Detail>,
}

impl ApiError {
    /// An error of the transport, such as a wrong key or an unknown route.
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), detail: None }
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// What OpenAI's clients tell errors apart by.
    pub fn code(&self) -> Option<&'static str> {
        match (self.detail, self.status) {
            (Some(Detail::Overflow { .. }), _) => Some("context_length_exceeded"),
            (Some(Detail::UnknownResponse), _) => Some("previous_response_not_found"),
            (None, 401) => Some("invalid_api_key"),
            (None, 429) => Some("rate_limit_exceeded"),
            (None, _) => None,
        }
    }

    /// The body of the response.
    pub fn body(&self, api: Api) -> Value {
        let kind = match self.status {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            413 if api == Api::Messages => "request_too_large",
            429 => "rate_limit_error",
            400..500 => "invalid_request_error",
            _ if api == Api::Messages => "api_error",
            _ => "server_error",
        };
        let message = self.message(api);
        let param = self.detail.map(|detail| match detail {
            Detail::Overflow { .. } => api.input_field(),
            Detail::UnknownResponse => "previous_response_id",
        });
        match api {
            Api::Messages => json!({"type": "error", "error": {"type": kind, "message": message}}),
            _ => json!({"error": {"message": message, "type": kind, "param": param, "code": self.code()}}),
        }
    }

    /// Agents compact their history only when they find their API's own words for an overflow.
    fn message(&self, api: Api) -> String {
        let Some(Detail::Overflow { tokens, context }) = self.detail else { return self.message.clone() };
        let limit = format!("This model's maximum context length is {context} tokens.");
        let known = match api {
            Api::Messages => format!("prompt is too long: {tokens} tokens > {context} maximum"),
            Api::ChatCompletions => format!("{limit} However, your messages resulted in {tokens} tokens."),
            Api::Completions => format!("{limit} However, you requested {tokens} tokens."),
            Api::Responses => format!("Your input exceeds the context window of this model. {limit}"),
        };
        format!("{known} ({})", self.message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::ContextFull | ErrorKind::InvalidInput => 400,
            ErrorKind::Busy => 429,
            ErrorKind::Device | ErrorKind::OutOfMemory | ErrorKind::Cancelled => 503,
            _ => 500,
        };
        Self { status, message: error.to_string(), detail: error.detail }
    }
}

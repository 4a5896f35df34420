//! Anthropic's messages.

mod request;
mod response;

pub(super) use request::request;
pub(super) use response::Response;

//! Requests and responses as OpenAI-style JSON, for chats and for completions.

mod fields;
mod request;
mod response;

pub use response::Response;

//! OpenAI's responses.

mod items;
mod output;
mod request;
mod response;
mod store;
mod tools;

pub(super) use items::Items;
pub(super) use request::request;
pub(super) use response::Response;
pub use store::ResponseStore;

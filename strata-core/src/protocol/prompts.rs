//! What takes a [`Request`] for its prompt alone. A request may hold OpenAI's JSON, so these lie in this module.

use std::path::Path;

use super::submission::source;
use crate::text::Cancellation;
use crate::{Engine, ModelInfo, Prompt, Request, Result};

impl ModelInfo {
    /// The prompt that the model would read for a request, such as to count its tokens.
    pub fn render(&self, request: &Request) -> Result<Prompt> {
        self.render_source(source(request)?, request, &Cancellation::default())
    }
}

impl Engine {
    /// Writes the state after a request's prompt to a file that only its owner can read, and returns the number of its
    /// tokens. What is not cached is prefilled first. The file appears whole or not at all, and other requests wait
    /// while it is written.
    pub fn save_conversation(&self, request: &Request, path: &Path) -> Result<usize> {
        self.save_prompt(request.cache_salt.as_deref(), self.render(request)?, path)
    }
}

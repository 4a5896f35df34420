//! Ends a text at the first stop string, holding back only what might become one.

use crate::Result;
use crate::error::ensure;
use crate::text::format::partial_start;

const MAX_STRINGS: usize = 256;
const MAX_BYTES: usize = 1024;

pub(super) struct StopStrings {
    strings: Vec<String>,
    held: String,
    /// The one that ended the text.
    pub met: Option<String>,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(strings: &[String]) -> Result<Self> {
        ensure!(strings.len() <= MAX_STRINGS, InvalidInput, "stop has more than the limit of {MAX_STRINGS} strings");
        let fits = strings.iter().all(|string| string.len() <= MAX_BYTES);
        ensure!(fits, InvalidInput, "a stop string is longer than the limit of {MAX_BYTES} bytes");
        Ok(Self {
            strings: strings.iter().filter(|string| !string.is_empty()).cloned().collect(),
            held: String::new(),
            met: None,
        })
    }

    /// The text that is now certain, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        // Character by character, so that the string that ends first wins however the text was cut.
        for character in text.chars() {
            self.held.push(character);
            let met = self.strings.iter().filter(|string| self.held.ends_with(*string)).map(String::len).max();
            if let Some(length) = met {
                self.met = Some(self.held.split_off(self.held.len() - length));
                return (self.flush(), true);
            }
        }
        (self.held.drain(..partial_start(&self.held, &self.strings)).collect(), false)
    }

    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

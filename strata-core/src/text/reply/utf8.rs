//! Joins tokens' bytes into whole characters.

/// Its outputs add up to the lossy decoding of all its inputs, however they were cut.
#[derive(Default)]
pub(super) struct Utf8Decoder {
    /// The start of a character that the next token may complete.
    pending: Vec<u8>,
}

impl Utf8Decoder {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let unfinished = self.pending.split_off(self.pending.len() - if is_unfinished { tail.len() } else { 0 });
        let text = self.finish();
        self.pending = unfinished;
        text
    }

    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

//! How a prompt is cut into passes, and which kernels read it.
//!
//! Windows give the same bits however they are cut, and chunks do if they are cut at multiples of [`CHUNK_STEP`].
//! The two round differently from each other.

use crate::backend::{CHUNK_STEP, MAX_TENTATIVE, MAX_WINDOW, SHORT_PROMPT};
use crate::config::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kernels {
    Windows,
    Chunks { is_short_prompt: bool },
}

#[derive(Debug, Clone, Copy)]
pub struct Chunking {
    most_rows: usize,
    /// Whether the settings ask for passes so short that all are windows.
    only_windows: bool,
    short_read: usize,
    /// Whether all prompts take the same kernels, so that a prefix is read alike whatever follows it.
    pub(super) reproducible: bool,
    one_token_commit: bool,
}

impl Chunking {
    pub fn new(settings: &Settings, backend_rows: usize) -> Self {
        Self {
            most_rows: settings.prefill.limit().min(backend_rows),
            only_windows: settings.prefill.limit() <= MAX_WINDOW,
            short_read: settings.short_read.max(MAX_WINDOW),
            reproducible: settings.reproducible,
            one_token_commit: settings.one_token_commit,
        }
    }

    /// The rows of a whole pass.
    pub fn most_rows(self) -> usize {
        self.most_rows
    }

    /// The kernels for a text of this many tokens.
    pub(super) fn kernels(self, tokens: usize) -> Kernels {
        if self.only_windows || (tokens <= self.short_read && !self.reproducible) {
            return Kernels::Windows;
        }
        Kernels::Chunks { is_short_prompt: tokens <= SHORT_PROMPT && !self.reproducible }
    }

    /// The rows of the next pass when `remaining` are left. Passes are even, as each has a large fixed cost.
    pub(super) fn rows(self, kernels: Kernels, remaining: usize) -> usize {
        let (limit, step) = match kernels {
            Kernels::Windows => (self.most_rows.min(MAX_WINDOW), 1),
            Kernels::Chunks { .. } => (self.most_rows, CHUNK_STEP),
        };
        if remaining <= limit {
            return remaining;
        }
        remaining.div_ceil(remaining.div_ceil(limit - limit % step)).next_multiple_of(step)
    }

    /// A window that could verify drafts is run as one, so that scoring can check the very path that decodes.
    pub(super) fn is_tentative(self, kernels: Kernels, rows: usize) -> bool {
        kernels == Kernels::Windows && rows <= MAX_TENTATIVE && (rows > 1 || !self.one_token_commit)
    }

    /// The last place at or before `position` where a cut changes no bit.
    pub(super) fn cut_before(self, position: usize) -> usize {
        if self.only_windows { position } else { position - position % CHUNK_STEP }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Prefill;

    fn passes(chunking: Chunking, mut remaining: usize) -> Vec<usize> {
        let kernels = chunking.kernels(remaining);
        let next = || {
            let rows = (remaining > 0).then(|| chunking.rows(kernels, remaining))?;
            remaining -= rows;
            Some(rows)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn passes_are_even_and_short_text_goes_through_windows() {
        let chunking = Chunking::new(&Settings::default(), 4096);
        assert_eq!(passes(chunking, 4096), [4096]);
        assert_eq!(passes(chunking, 4099), [2064, 2035]);
        assert_eq!(passes(chunking, 65), [65]);
        assert_eq!(passes(chunking, 50), [25, 25]);
        let single = Settings { prefill: Prefill::Fixed(1), ..Settings::default() };
        assert_eq!(passes(Chunking::new(&single, 4096), 3), [1, 1, 1]);
    }

    #[test]
    fn chunks_fit_and_are_cut_at_whole_steps() {
        for (most_rows, tokens) in (33..200).flat_map(|most_rows| (65..500).map(move |tokens| (most_rows, tokens))) {
            let passes = passes(Chunking::new(&Settings::default(), most_rows), tokens);
            let are_whole = passes[..passes.len() - 1].iter().all(|rows| rows % CHUNK_STEP == 0);
            assert!(are_whole && passes.iter().all(|&rows| rows <= most_rows), "{passes:?} for {most_rows} rows");
        }
    }
}

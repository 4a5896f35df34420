//! One pass over the next tokens of one prompt, or of several short ones.
//!
//! A chunk reads nearly all the experts however few its rows, so on a GPU two prompts together take far less time
//! than one after the other. Each gets the bits that it would get alone.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::Prefill;
use super::chunking::{Chunking, Kernels};
use crate::Result;
use crate::backend::MAX_WINDOW;
use crate::model::{Model, Run, is_image_token};

/// More rows would gain little, and make the first prompt wait for them.
const MOST_SHARED_ROWS: usize = 2048;

/// Chooses the prompts of a chunk, in the order in which they are offered.
pub struct SharedChunk {
    chunking: Chunking,
    kernels: Option<Kernels>,
    rows: usize,
}

impl SharedChunk {
    pub fn new(chunking: Chunking) -> Self {
        Self { chunking, kernels: None, rows: 0 }
    }

    /// Takes the prompt in if it has the others' kernels and fits.
    pub fn admit(&mut self, prefill: &Prefill) -> bool {
        let (kernels, positions) = prefill.next_pass(self.chunking);
        // The encoder keeps only so many images at once. The draft layer takes one token more.
        let mut tokens = prefill.conversation.tokens[positions.start..].iter().take(positions.len() + 1);
        let fits = kernels != Kernels::Windows
            && self.kernels.is_none_or(|others| others == kernels)
            && self.rows + positions.len() <= self.chunking.most_rows().min(MOST_SHARED_ROWS)
            && !tokens.any(|&token| is_image_token(token));
        if fits {
            self.kernels = Some(kernels);
            self.rows += positions.len();
        }
        fits
    }
}

/// What a pass has read of one prompt, and in which of its rows.
pub struct Share {
    pub positions: Range<usize>,
    pub rows: Range<usize>,
}

/// Any one prompt, or those that a [`SharedChunk`] has admitted. The first leads.
pub struct Batch<'a> {
    pub prefills: Vec<&'a mut Prefill>,
    pub chunking: Chunking,
}

impl Batch<'_> {
    /// Takes each prompt's next tokens through the target model. The leader's from `first_output` on get logits, up to a
    /// window of them. [`Prefill::remember`], or a drafter, must follow for each before any other target pass.
    ///
    /// If others wait, a chunk may take only the layers that fit in the `time` that they allow, and return nothing.
    pub fn pass(
        mut self,
        model: &mut Model,
        first_output: usize,
        cancelled: Option<&AtomicBool>,
        time: Option<Duration>,
    ) -> Result<Option<Vec<Share>>> {
        let chunking = self.chunking;
        let shares = self.shares();
        let leader = &self.prefills[0];
        let (kernels, Range { start, end }) = leader.next_pass(chunking);
        let first = first_output.clamp(start, end) - start;
        let outputs = first..(end - start).min(first + MAX_WINDOW);
        let tentative = chunking.is_tentative(kernels, end - start);
        if !leader.is_paused() {
            let tokens = &leader.conversation.tokens;
            model.expect_later(&tokens[..tokens.len().min(end + chunking.most_rows())], end);
        }
        let runs = self.prefills.iter().zip(&shares).map(|(prefill, Share { positions, .. })| Run {
            slot: prefill.conversation.slot,
            tokens: &prefill.conversation.tokens[..positions.end],
            start: positions.start,
            tentative,
        });
        let runs = Vec::from_iter(runs);

        if let Kernels::Chunks { is_short_prompt } = kernels {
            let rows = shares.iter().map(|share| share.rows.len()).sum();
            let done = leader.layers_done;
            let left = model.layers() - done;
            let count = time.map_or(left, |time| leader.pace.layers_within(time, rows).min(left));
            let began = Instant::now();
            model.prefill(&runs, done..done + count, is_short_prompt, outputs, cancelled)?;
            self.prefills[0].pace.measure(count, rows, began.elapsed());
            self.prefills.iter_mut().for_each(|prefill| prefill.layers_done = (done + count) % model.layers());
            if count < left {
                return Ok(None);
            }
        } else {
            model.forward(&runs, outputs)?;
            if tentative {
                model.backend().commit(runs[0].slot, end - start);
            }
        }
        for (prefill, share) in self.prefills.iter_mut().zip(&shares) {
            prefill.advance(chunking, share.positions.end);
        }
        Ok(Some(shares))
    }

    fn shares(&self) -> Vec<Share> {
        let mut end = 0;
        let share = |prefill: &&mut Prefill| {
            let (_, positions) = prefill.next_pass(self.chunking);
            end += positions.len();
            Share { rows: end - positions.len()..end, positions }
        };
        self.prefills.iter().map(share).collect()
    }
}

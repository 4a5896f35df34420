//! What goes into one pass over the weights, and what comes out.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Result;
use crate::error::ensure;
use crate::pool::Pool;

/// Positions in a page of the KV cache.
pub const PAGE: usize = 256;
/// A chunk's recurrent layers take this many rows at a time. Chunks that are cut at its multiples give the same bits.
pub const CHUNK_STEP: usize = 16;
/// The most tokens in a prompt whose experts the CPU helps to compute.
pub const SHORT_PROMPT: usize = 1024;
/// The most candidates in a [`Summary`].
pub const CANDIDATES: usize = 64;

/// One token's place. The rows of a slot stand together in a pass, at consecutive positions.
///
/// A row at position 0 starts its slot afresh. KV entries at later positions than a row's are stale and never read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Row {
    pub slot: usize,
    pub position: usize,
    /// Whether the row waits for [`Backend::commit`](super::Backend::commit). A slot's rows in a pass all agree.
    /// Draft rows need no commit: they are simply computed again, from at most `MAX_TENTATIVE` positions back.
    pub tentative: bool,
    /// The row of an earlier pass that [`Ops::gather`](super::Ops::gather) reads for this one.
    pub source: usize,
    pub lags: Lags,
}

/// How far each of the three axes of a rotary position is behind the position. They are 0 until there has been an image.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Lags {
    pub own: [u32; 3],
    /// Those of the first position in the row's block of the indexer.
    pub block: [u32; 3],
}

/// Which part of the model a pass runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    Target,
    /// The output matrix alone, for further rows of the last target pass.
    Head,
    /// The draft layer, fed by the last target pass.
    Draft,
    /// The draft layer, fed by its own last pass.
    Chain,
}

impl Stage {
    pub fn is_draft(self) -> bool {
        matches!(self, Self::Draft | Self::Chain)
    }
}

/// A vector for each of a pass's rows. A backend has them written where it needs them, and perhaps in mid-pass.
pub trait Embeddings {
    /// The values of all the rows.
    fn floats(&self) -> usize;
    /// Fills `out`, which is that long, with one row after another.
    fn write(&self, out: &mut [f32], pool: &mut Pool) -> Result<()>;
}

impl<Values: AsRef<[f32]>> Embeddings for Values {
    fn floats(&self) -> usize {
        self.as_ref().len()
    }

    fn write(&self, out: &mut [f32], _: &mut Pool) -> Result<()> {
        out.copy_from_slice(self.as_ref());
        Ok(())
    }
}

/// The inputs of one pass.
#[derive(Clone)]
pub struct Pass<'a> {
    pub stage: Stage,
    pub rows: &'a [Row],
    /// Whether the rows take the prefill kernels, which round differently from a decode window's. They do if a
    /// conversation has more than [`MAX_WINDOW`](super::MAX_WINDOW). They are never tentative.
    pub is_chunk: bool,
    /// Whether the chunk is part of a prompt of at most [`SHORT_PROMPT`] tokens, which may take other kernels.
    pub is_short_prompt: bool,
    /// The rows that get logits; at most [`window_rows`](super::Capacity::window_rows), perhaps none.
    pub outputs: Range<usize>,
    /// Of the rows' tokens and of their n-grams; each is empty where the stage has no use for it.
    pub embeddings: &'a dyn Embeddings,
    pub ngrams: &'a dyn Embeddings,
    /// For a chunk: set once nobody wants its result.
    pub cancelled: Option<&'a AtomicBool>,
    /// Work that a later pass would wait for. A backend does it if the host is otherwise idle during this one.
    pub meanwhile: Option<&'a dyn Fn()>,
}

/// All of a pass that its operations may depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PassShape {
    stage: Stage,
    rows: usize,
    outputs: Range<usize>,
    has_one_slot: bool,
}

impl Pass<'_> {
    pub fn shape(&self) -> PassShape {
        PassShape {
            stage: self.stage,
            rows: self.rows.len(),
            outputs: self.outputs.clone(),
            has_one_slot: self.has_one_slot(),
        }
    }

    /// Refuses a window or outputs that a backend has no memory for.
    pub fn check_rows(&self, window_rows: usize) -> Result<()> {
        let rows = if self.is_chunk { self.outputs.len() } else { self.rows.len() };
        ensure!(rows <= window_rows, Internal, "a window cannot have {rows} rows");
        Ok(())
    }

    pub fn has_one_slot(&self) -> bool {
        self.rows.first().map(|row| row.slot) == self.rows.last().map(|row| row.slot)
    }

    /// The rows of each slot.
    pub fn run_rows(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.rows.chunk_by(|a, b| a.slot == b.slot).map(move |run| {
            end += run.len();
            end - run.len()..end
        })
    }

    /// Each slot that the pass writes, and the positions.
    pub fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let runs = self.run_rows().map(|rows| &self.rows[rows]).filter(|_| self.stage != Stage::Head);
        runs.map(|rows| (rows[0].slot, rows[0].position..rows[rows.len() - 1].position + 1))
    }

    /// For a backend to call wherever it can give a pass up. The slot then keeps only its KV before the pass.
    pub fn check_cancelled(&self) -> Result<()> {
        check_cancelled(self.cancelled)
    }
}

pub fn check_cancelled(cancelled: Option<&AtomicBool>) -> Result<()> {
    ensure!(!cancelled.is_some_and(|flag| flag.load(Ordering::Relaxed)), Cancelled, "the pass was cancelled");
    Ok(())
}

/// A token and its logit.
#[derive(Debug, Clone, Copy, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

/// Enough of a row's logits for most sampling, so that the whole row seldom leaves the device.
#[derive(Debug, Clone, Copy)]
pub struct Summary<'a> {
    /// The highest logits, best first, the lower token on a tie: from one to [`CANDIDATES`] of them.
    pub best: &'a [Candidate],
    /// Over the whole row. It is not finite, and `best` means nothing, if any logit is not.
    pub log_sum_exp: f32,
}

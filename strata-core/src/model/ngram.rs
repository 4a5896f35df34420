//! Hashed n-gram embeddings (PLE): which table rows a token reads, and the layer that adds them to the residual.

use std::cell::RefCell;

use super::Run;
use super::binder::Binder;
use super::lookup::Table;
use super::vision::as_text;
use crate::Result;
use crate::backend::{Buffer, Embeddings, Linear, MemoryShape, Ngram, Ops};
use crate::gguf::ReadAhead;
use crate::pool::Pool;

/// A table that a token reads beside its embedding.
pub struct NgramTable {
    table: Table,
    /// Without one, a token reads the row of its own number.
    hash: Option<NgramHash>,
    /// The token that stands for an image's.
    pub pad: u32,
    indices: Vec<usize>,
    /// Rows to read ahead once the next look-up has its own.
    later: RefCell<Vec<usize>>,
    read_ahead: ReadAhead,
}

struct NgramHash {
    /// One for each token of the longest n-gram, the current token's first.
    multipliers: Vec<u64>,
    /// Each head's number of rows and first row. The heads of one n-gram length stand together.
    heads: Vec<(u64, u64)>,
    /// No n-gram reaches back past this token.
    cut: u32,
}

impl NgramTable {
    pub fn bind(binder: &Binder) -> Result<Self> {
        let (longest, per_length) = (binder.size("ple.ngram_size")?, binder.size("ple.heads_per_ngram")?);
        let head_width = binder.size("embedding_length_per_layer_input")?;
        let heads = (longest - 1) * per_length;
        let scale_name = "per_layer_token_embd.scale";
        let scale = if binder.has(scale_name)? { binder.values(scale_name, &[1])?[0] } else { 1.0 };
        let table = binder.table("per_layer_token_embd", head_width, scale)?;

        let multipliers: Vec<u64> = binder.key("ple.layer_multipliers")?;
        let sizes: Vec<u64> = binder.key("ple.head_vocab_sizes")?;
        let offsets: Vec<u64> = binder.key("ple.head_offsets")?;
        binder.check(
            multipliers.len() == longest
                && [sizes.len(), offsets.len()] == [heads; 2]
                && heads * head_width == binder.width()?,
            "the ple keys disagree about the number or width of the n-gram heads",
        )?;
        let heads: Vec<_> = sizes.into_iter().zip(offsets).collect();
        binder.check(
            heads.iter().all(|&(size, offset)| size > 0 && offset.saturating_add(size) <= table.len() as u64),
            "an n-gram head is empty or lies outside per_layer_token_embd",
        )?;
        let hash = NgramHash { multipliers, heads, cut: binder.key("ple.eos_token_id")? };
        Ok(Self { hash: Some(hash), ..Self::of_tokens(table) })
    }

    pub fn of_tokens(table: Table) -> Self {
        Self {
            table,
            hash: None,
            pad: 0,
            indices: Vec::new(),
            later: RefCell::default(),
            read_ahead: ReadAhead::default(),
        }
    }

    /// The values of one token's embedding, over all heads.
    pub fn width(&self) -> usize {
        self.hash.as_ref().map_or(1, |hash| hash.heads.len()) * self.table.width()
    }

    /// Chooses the embeddings of the runs' new tokens.
    pub fn select(&mut self, runs: &[Run]) -> Result<()> {
        self.indices.clear();
        runs.iter().for_each(|run| self.add_indices(run.tokens, run.start));
        self.table.select(self.indices.drain(..))
    }

    fn add_indices(&mut self, tokens: &[u32], start: usize) {
        (start..tokens.len()).for_each(|last| self.add_token(tokens[..=last].iter().rev().copied()));
    }

    fn add_token(&mut self, latest_first: impl Iterator<Item = u32>) {
        let mut latest_first = latest_first.map(|token| as_text(token, self.pad));
        match &self.hash {
            Some(hash) => hash.rows(latest_first, &mut self.indices),
            None => self.indices.extend(latest_first.next().map(|token| token as usize)),
        }
    }

    /// Has a thread read the rows of the tokens from `start` on, while the next pass computes.
    pub fn expect_later(&mut self, tokens: &[u32], start: usize) {
        self.indices.clear();
        self.add_indices(tokens, start);
        self.indices.retain(|&index| index < self.table.len());
        self.later.get_mut().clone_from(&self.indices);
    }

    /// Says that the next look-up may take a token, given with those before it from the last to the first.
    pub fn expect(&mut self, latest_first: impl Iterator<Item = u32>) {
        self.indices.clear();
        self.add_token(latest_first);
        self.indices.retain(|&index| index < self.table.len());
        // Waiting for the disk would hold up the next draft.
        if self.table.is_cold() {
            self.read_ahead.request(self.indices.iter().map(|&index| self.table.row(index)).collect());
        } else {
            self.table.expect(&self.indices);
        }
    }

    /// Reads the rows of the tokens that are expected.
    pub fn look_ahead(&self) {
        self.table.look_ahead();
    }
}

impl Embeddings for NgramTable {
    fn floats(&self) -> usize {
        self.table.floats()
    }

    fn write(&self, out: &mut [f32], pool: &mut Pool) -> Result<()> {
        self.table.write(out, pool).map(|()| self.table.read_in_background(self.later.take()))
    }
}

impl NgramHash {
    /// Appends the table rows for a token, given with those before it from the last to the first.
    fn rows(&self, mut latest_first: impl Iterator<Item = u32>, rows: &mut Vec<usize>) {
        let Some(current) = latest_first.next() else { return };
        let history = latest_first.take_while(|&token| token != self.cut);
        let history = history.chain(std::iter::repeat(self.cut));
        let lengths = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        let mut hash = u64::from(current).wrapping_mul(self.multipliers[0]);
        for ((token, &multiplier), heads) in history.zip(&self.multipliers[1..]).zip(lengths) {
            hash ^= u64::from(token).wrapping_mul(multiplier);
            rows.extend(heads.iter().map(|&(size, offset)| (hash % size + offset) as usize));
        }
    }
}

pub struct NgramBlock {
    embedding: Buffer,
    key: (Buffer, Linear),
    value: (Buffer, Linear),
    layer: Ngram,
}

impl NgramBlock {
    pub fn bind(binder: &mut Binder, streams: usize) -> Result<Self> {
        let width = binder.width()?;
        let wide = streams * width;
        let taps = binder.size("ple.conv_kernel")?;
        let dilation = binder.size("ple.ngram_size")?;
        Ok(Self {
            embedding: binder.temporary("n-gram", "ngram embedding", width),
            key: (binder.temporary("n-gram", "ngram key", wide), binder.matrix("ple_key", width, wide)?.into()),
            value: (binder.temporary("n-gram", "ngram value", width), binder.matrix("ple_value", width, width)?.into()),
            layer: Ngram {
                key_norm: binder.norm("ple_norm_key", width, streams)?,
                query_norm: binder.norm("ple_norm_query", width, streams)?,
                convolution_norm: binder.norm("ple_norm_conv", width, streams)?,
                convolution: binder.vector("ple_conv1d", &[taps, wide])?,
                taps,
                dilation,
                memory: binder
                    .loader
                    .declare_memory(MemoryShape::Ngram { width: wide, history: (taps - 1) * dilation }),
            },
        })
    }

    pub fn apply(&self, ops: &mut dyn Ops, residual: Buffer) -> Result<()> {
        ops.embed_ngrams(self.embedding)?;
        ops.project(&[self.key, self.value], self.embedding)?;
        ops.ngram(residual, self.key.0, self.value.0, &self.layer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn real_hash() -> NgramHash {
        let sizes = [3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171].map(|more| 20_000_000 + more);
        let heads = sizes.iter().scan(0, |next, &size| Some((size, std::mem::replace(next, *next + size)))).collect();
        NgramHash { multipliers: vec![23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071], heads, cut: 248_044 }
    }

    fn rows(tokens: &[u32]) -> Vec<usize> {
        let mut rows = Vec::new();
        real_hash().rows(tokens.iter().rev().copied(), &mut rows);
        rows
    }

    #[test]
    fn the_real_constants_give_the_published_rows() {
        let rows = rows(&[760, 6511, 314]);
        assert_eq!([0, 1, 8, 15].map(|head| rows[head]), [7_226_134, 32_515_132, 179_495_640, 310_036_090]);
    }

    #[test]
    fn history_ends_at_a_cut_but_a_cut_keeps_its_own() {
        assert_eq!(rows(&[5, 248_044, 9]), rows(&[9]));
        assert_ne!(rows(&[5, 6, 248_044]), rows(&[248_044]));
    }
}

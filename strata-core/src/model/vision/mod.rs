//! Images within a conversation: their tokens, their positions and their embeddings.
//!
//! A conversation holds an image as tokens beyond every vocabulary, which spell out a hash of it. So whatever compares
//! tokens tells two images apart, and need know nothing of images. An image is encoded only when a pass reaches it.

mod encoder;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::encoder::Encoder;
use crate::Result;
use crate::backend::{Backend, Embeddings, Lags, Row};
use crate::config::Settings;
use crate::images::{Grid, Pixels, Placement};
use crate::pool::Pool;

const IMAGE_BIT: u32 = 1 << 31;
/// The embeddings of the latest images are kept, up to so many tokens.
const CACHED_TOKENS: usize = 16_384;

/// A hash of an image, and of all else that its embeddings follow from.
pub type ImageId = [u8; 32];

pub fn is_image_token(token: u32) -> bool {
    token & IMAGE_BIT != 0
}

/// The token that the vocabulary has for this one.
pub(super) fn as_text(token: u32, pad: u32) -> u32 {
    if is_image_token(token) { pad } else { token }
}

/// An image of a prompt that is about to be read.
pub struct PromptImage {
    pub id: ImageId,
    pub placement: Placement,
    /// Unless they are to be decoded only if they are needed.
    pub pixels: Option<Pixels>,
}

impl PromptImage {
    /// Writes its own tokens over its pads.
    pub fn mark(&self, prompt: &mut [u32]) {
        let words = self.id.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) | IMAGE_BIT);
        prompt[self.placement.positions()].iter_mut().zip(words.cycle()).for_each(|(token, word)| *token = word);
    }
}

/// How far each axis of a token's rotary position is behind its position in the conversation.
///
/// An image that starts at the rotary position s puts its tokens at (s, s + row, s + column), and what follows it goes
/// on after the largest of those.
fn lags(images: &[PromptImage], position: usize) -> [u32; 3] {
    let mut lag = 0;
    for &Placement { start, grid: grid @ Grid { rows, columns }, .. } in images.iter().map(|image| &image.placement) {
        let Some(token) = position.checked_sub(start) else { break };
        if token < grid.tokens() {
            return [0, token / columns, token % columns].map(|ahead| (lag + token - ahead) as u32);
        }
        lag += grid.tokens() - rows.max(columns);
    }
    [lag as u32; 3]
}

/// A model's encoder, and the images of the conversations that it is reading.
pub struct Vision {
    pub(super) encoder: Arc<Encoder>,
    /// For each slot, in their order.
    slots: Vec<Vec<PromptImage>>,
    /// The least recent is first. Those of the last pass stay, however large they are.
    cache: VecDeque<(ImageId, Vec<f32>)>,
    cached_tokens: usize,
    pub(super) encoded: u64,
    /// The most RAM that embeddings and pixels take.
    pub(super) most_bytes: usize,
}

impl Vision {
    pub fn new(encoder: Arc<Encoder>, settings: &Settings) -> Self {
        let cached_tokens = if settings.prompt_cache == Some(0) { 0 } else { CACHED_TOKENS };
        let Encoder { sizing, width, .. } = *encoder;
        // A pass may reach into an image at each end, and the host holds one more while it is encoded.
        let tokens = cached_tokens.max(settings.prefill.limit() + 2 * sizing.most_tokens()) + sizing.most_tokens();
        let most_bytes = size_of::<f32>() * width * tokens + 3 * sizing.cell.pow(2) * sizing.most_tokens();
        Self { encoder, slots: Vec::new(), cache: VecDeque::new(), cached_tokens, encoded: 0, most_bytes }
    }

    fn images(&self, slot: usize) -> &[PromptImage] {
        self.slots.get(slot).map_or(&[], Vec::as_slice)
    }

    pub(super) fn replace(&mut self, slot: usize, images: Vec<PromptImage>) -> Vec<PromptImage> {
        self.slots.resize_with(self.slots.len().max(slot + 1), Vec::new);
        std::mem::replace(&mut self.slots[slot], images)
    }

    pub(super) fn place(&self, row: &mut Row) {
        let images = self.images(row.slot);
        let block = row.position - row.position % self.encoder.index_block;
        row.lags = Lags { own: lags(images, row.position), block: lags(images, block) };
    }

    /// Encodes the images at these positions, but for those that have been.
    pub(super) fn encode(
        &mut self,
        backend: &mut dyn Backend,
        slot: usize,
        positions: Range<usize>,
        cancelled: Option<&AtomicBool>,
    ) -> Result<()> {
        let Self { encoder, slots, cache, .. } = self;
        let is_needed = |image: &&mut PromptImage| {
            image.placement.start < positions.end && positions.start < image.placement.positions().end
        };
        let needed = Vec::from_iter(slots.get_mut(slot).into_iter().flatten().filter(is_needed));
        let ids = Vec::from_iter(needed.iter().map(|image| image.id));
        for PromptImage { id, placement: Placement { image, grid, .. }, pixels } in needed {
            let pixels = pixels.take();
            if let Some(index) = cache.iter().position(|(cached, _)| cached == id) {
                cache.make_contiguous()[index..].rotate_left(1);
                continue;
            }
            let held = |cache: &VecDeque<(_, Vec<f32>)>| cache.iter().map(|(_, values)| values.len()).sum::<usize>();
            while held(cache) / encoder.width + grid.tokens() > self.cached_tokens
                && let Some(oldest) = cache.iter().position(|(cached, _)| !ids.contains(cached))
            {
                cache.remove(oldest);
            }
            let cell = encoder.sizing.cell;
            let pixels = pixels.map_or_else(|| image.pixels(grid.columns * cell, grid.rows * cell), Ok)?;
            cache.push_back((*id, encoder.encode(backend, &pixels, cancelled)?));
            self.encoded += 1;
        }
        Ok(())
    }

    /// The embedding at a position, if that is within an image.
    fn embedding(&self, slot: usize, position: usize) -> Option<&[f32]> {
        let images = self.images(slot);
        let image = images[..images.partition_point(|image| image.placement.start <= position)].last();
        let image = image.filter(|image| image.placement.positions().contains(&position))?;
        let (_, values) = self.cache.iter().rfind(|(id, _)| *id == image.id).expect("it was encoded for this pass");
        Some(&values[(position - image.placement.start) * self.encoder.width..][..self.encoder.width])
    }
}

/// The embeddings of a pass's tokens, with those of images in place of their pads'.
pub struct WithImages<'a> {
    pub text: &'a dyn Embeddings,
    pub vision: Option<&'a Vision>,
    pub rows: &'a [Row],
    /// How far a row's token is after its position: 1 in a draft pass.
    pub ahead: usize,
}

impl Embeddings for WithImages<'_> {
    fn floats(&self) -> usize {
        self.text.floats()
    }

    fn write(&self, out: &mut [f32], pool: &mut Pool) -> Result<()> {
        self.text.write(out, pool)?;
        let Some(vision) = self.vision else { return Ok(()) };
        for (out, row) in out.chunks_exact_mut(vision.encoder.width).zip(self.rows) {
            vision.embedding(row.slot, row.position + self.ahead).inspect(|embedding| out.copy_from_slice(embedding));
        }
        Ok(())
    }
}

//! A chat's images on their way into its prompt. They are decoded on the caller's thread, within the RAM budget.

use std::collections::VecDeque;
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::queue::Images;
use super::{Engine, ModelInfo, lock};
use crate::chat::{ContentPart, Message, Role, order_results, unseen};
use crate::error::{ensure, error};
use crate::images::Placement;
use crate::model::{ImageId, PromptImage};
use crate::prefill::Scope;
use crate::text::Cancellation;
use crate::{Error, Result};

const MOST_IMAGES: usize = 1024;
const REMEMBERED_IMAGES: usize = 4096;
/// A request keeps so many bytes of decoded pixels. Further images are only checked now, and decoded again in their turn.
const KEPT_PIXEL_BYTES: usize = 64 << 20;

/// The latest images that were found sound. A client sends all its images with each turn, though the prefix cache has
/// the earlier ones, so these are not decoded unless the model needs them.
#[derive(Default)]
pub struct CheckedImages(Mutex<VecDeque<ImageId>>);

impl CheckedImages {
    fn contains(&self, id: &ImageId) -> bool {
        lock(&self.0).contains(id)
    }

    fn add(&self, id: ImageId) {
        let mut ids = lock(&self.0);
        ids.truncate(REMEMBERED_IMAGES - 1);
        ids.push_front(id);
    }
}

fn within(message: usize) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("messages[{message}]"))
}

impl ModelInfo {
    /// Gives the images in the order in which the model reads them, with their sizes in tokens.
    ///
    /// A note replaces an image that a client sent to a model that reads only text, as to refuse it would end the
    /// conversation. So it does in a message of the assistant's, which a template may cut.
    pub(super) fn take_images(&self, messages: &mut [Message]) -> Result<Vec<Placement>> {
        for (index, Message { role, content, .. }) in messages.iter_mut().enumerate() {
            for part in content {
                let ContentPart::Image(image) = part else { continue };
                ensure!(
                    self.encoder.is_some() || image.is_url(),
                    InvalidInput,
                    "messages[{index}] has an image, but the model reads only text; set `mmproj` to its vision encoder"
                );
                if self.encoder.is_none() || *role == Role::Assistant {
                    *part = ContentPart::Text(unseen("An image"));
                }
            }
        }
        let mut placements = Vec::new();
        let Some(encoder) = &self.encoder else { return Ok(placements) };
        for (message, ordered) in order_results(messages) {
            for image in ordered.images() {
                ensure!(placements.len() < MOST_IMAGES, InvalidInput, "a chat has a limit of {MOST_IMAGES} images");
                let image = image.unwrapped().map_err(within(message))?;
                let header = image.header().map_err(within(message))?;
                placements.push(Placement {
                    image,
                    message,
                    start: 0,
                    grid: encoder.sizing.grid(header.width, header.height),
                });
            }
        }
        Ok(placements)
    }

    /// Repeats each image's pad once for each of its tokens, and notes where those start.
    pub(super) fn place_images(&self, tokens: Vec<u32>, placements: &mut [Placement]) -> Result<Vec<u32>> {
        let Some(encoder) = self.encoder.as_ref().filter(|_| !placements.is_empty()) else { return Ok(tokens) };
        let (pads, images) = (tokens.iter().filter(|&&token| token == encoder.pad).count(), placements.len());
        if pads != images {
            return Err(error!(InvalidInput, "the model's chat template shows {pads} of the chat's {images} images"));
        }
        let mut texts = tokens.split(|&token| token == encoder.pad);
        let mut prompt = texts.next().unwrap_or_default().to_vec();
        for (placement, text) in placements.iter_mut().zip(texts) {
            placement.start = prompt.len();
            prompt.resize(placement.positions().end, encoder.pad);
            prompt.extend(text);
        }
        Ok(prompt)
    }
}

impl Engine {
    /// Checks a prompt's images, and decodes those that are new.
    pub(super) fn read_images(
        &self,
        scope: Scope,
        placements: Vec<Placement>,
        cancellation: &Cancellation,
    ) -> Result<Images> {
        let (mut images, mut reservation) = (Vec::new(), self.reservation());
        let Some(encoder) = &self.info().encoder else { return Ok(Images::default()) };
        let files: usize = placements.iter().map(|placement| placement.image.bytes().len()).sum();
        let mut kept = 0;
        for placement in placements {
            cancellation.check()?;
            let Placement { image, grid, message, .. } = &placement;
            let [width, height] = [grid.columns, grid.rows].map(|tokens| tokens * encoder.sizing.cell);
            let facts = [encoder.fingerprint, width as u64, height as u64];
            let hash = Sha256::new().chain_update(scope.id()).chain_update(bytemuck::bytes_of(&facts));
            let id = image.digest(hash).finalize().into();
            let mut pixels = None;
            if !self.inner.checked_images.contains(&id) {
                let header = image.header()?;
                // Scaling goes by way of an image of the new width and the old height.
                reservation.grow_to(files + kept + header.decoding_bytes + 3 * width * (header.height + height))?;
                let decoded = image.pixels(width, height).map_err(within(*message))?;
                self.inner.checked_images.add(id);
                pixels = Some(decoded).filter(|decoded| kept + decoded.rgb.len() <= KEPT_PIXEL_BYTES);
                kept += pixels.as_ref().map_or(0, |pixels| pixels.rgb.len());
            }
            images.push(PromptImage { id, placement, pixels });
        }
        reservation.grow_to(files + kept)?;
        reservation.shrink_to(files + kept);
        Ok(Images { list: images, reservation: Some(reservation) })
    }
}

//! Images as users give them, and as pixels of the size that a vision encoder reads. See `docs/images.md`.

mod file;
mod grid;
mod resize;
#[cfg(test)]
mod tests;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use sha2::{Digest, Sha256};

pub use self::grid::{Grid, Placement, Sizing};
use crate::Result;
use crate::error::{ensure, error};

const MOST_PIXELS: u64 = 1 << 26;
const MOST_FILE_BYTES: usize = 64 << 20;
/// The most times that one side may be as long as the other.
const MOST_ASPECT: usize = 200;

/// A picture for [`ContentPart::Image`](crate::ContentPart::Image). Clones share its bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Image(Source);

#[derive(Clone, PartialEq, Eq)]
enum Source {
    File(Arc<Vec<u8>>),
    Pixels(Arc<Pixels>),
    /// As a client sent it. It is read only for a model that takes images.
    Url(Arc<String>),
}

/// Rows from the top, with a byte each of red, green and blue for a pixel.
#[derive(Clone, PartialEq, Eq)]
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    pub rgb: Vec<u8>,
}

/// What is known of an image before it is decoded.
pub struct Header {
    /// Once it is turned upright.
    pub width: usize,
    pub height: usize,
    /// The most RAM that decoding takes.
    pub decoding_bytes: usize,
}

impl Image {
    /// Refuses an image with no pixels or too many, or one that is too narrow.
    pub fn check_size(width: usize, height: usize) -> Result<()> {
        let pixels = (width as u64).saturating_mul(height as u64);
        ensure!(pixels > 0, InvalidInput, "the image has no pixels");
        ensure!(
            pixels <= MOST_PIXELS,
            InvalidInput,
            "the image has {width} by {height} pixels, more than the limit of {MOST_PIXELS}; scale it down"
        );
        ensure!(
            width.max(height) <= MOST_ASPECT * width.min(height),
            InvalidInput,
            "the image has {width} by {height} pixels, but one side may be at most {MOST_ASPECT} times the other"
        );
        Ok(())
    }

    /// The contents of a PNG, JPEG, WebP or GIF file. Its header is checked now, and the rest on submission.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        file::header(&bytes)?;
        Ok(Self(Source::File(Arc::new(bytes))))
    }

    /// [`Image::from_bytes`] for the file at a path.
    pub fn open(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MOST_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        let image = read.map_err(|cause| error!(File, "{cause}")).and_then(|_| Self::from_bytes(bytes));
        image.map_err(|error| error.about(path.display()))
    }

    /// Rows from the top with no gaps between them, and a byte each of red, green and blue for a pixel.
    pub fn from_pixels(width: usize, height: usize, rgb: impl Into<Vec<u8>>) -> Result<Self> {
        Self::check_size(width, height)?;
        let rgb = rgb.into();
        let (given, needed) = (rgb.len(), 3 * width * height);
        ensure!(given == needed, InvalidInput, "{width} by {height} RGB pixels are {needed} bytes, not {given}");
        Ok(Self(Source::Pixels(Arc::new(Pixels { width, height, rgb }))))
    }

    /// The image as a `data:` URL, which is how JSON holds it.
    pub fn to_url(&self) -> String {
        let url = |bytes: &[u8]| format!("data:{};base64,{}", file::media_type(bytes), STANDARD.encode(bytes));
        match &self.0 {
            Source::File(bytes) => url(bytes),
            Source::Pixels(pixels) => url(&file::to_png(pixels)),
            Source::Url(url) => url.to_string(),
        }
    }

    pub(crate) fn from_url(url: String) -> Self {
        Self(Source::Url(Arc::new(url)))
    }

    pub(crate) fn is_url(&self) -> bool {
        matches!(self.0, Source::Url(_))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.0 {
            Source::File(bytes) => bytes,
            Source::Pixels(pixels) => &pixels.rgb,
            Source::Url(url) => url.as_bytes(),
        }
    }

    /// The same image, with the contents of a `data:` URL in place of that URL.
    pub(crate) fn unwrapped(&self) -> Result<Self> {
        match &self.0 {
            Source::Url(url) => Ok(Self(Source::File(Arc::new(contents_of(url)?)))),
            _ => Ok(self.clone()),
        }
    }

    pub(crate) fn header(&self) -> Result<Header> {
        match &self.0 {
            Source::File(bytes) => file::header(bytes),
            Source::Pixels(pixels) => Ok(Header { width: pixels.width, height: pixels.height, decoding_bytes: 0 }),
            Source::Url(_) => self.unwrapped()?.header(),
        }
    }

    /// Decodes it, and scales it to this size.
    pub(crate) fn pixels(&self, width: usize, height: usize) -> Result<Pixels> {
        match &self.0 {
            Source::File(bytes) => Ok(resize::bicubic(&file::decode(bytes)?, width, height)),
            Source::Pixels(pixels) => Ok(resize::bicubic(pixels, width, height)),
            Source::Url(_) => self.unwrapped()?.pixels(width, height),
        }
    }

    /// Adds all that tells it from other images to a hash.
    pub(crate) fn digest(&self, hash: Sha256) -> Sha256 {
        let width = if let Source::Pixels(pixels) = &self.0 { pixels.width } else { 0 };
        hash.chain_update(width.to_le_bytes()).chain_update(self.bytes())
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Image({} bytes)", self.bytes().len())
    }
}

/// The type that the URL names does not count, as clients often get it wrong.
fn contents_of(url: &str) -> Result<Vec<u8>> {
    let is_data = |head: &str| head.starts_with("data:") && head.ends_with(";base64");
    let Some((_, text)) = url.trim_start().split_once(',').filter(|(head, _)| is_data(&head.to_ascii_lowercase()))
    else {
        return Err(error!(
            InvalidInput,
            "Strata fetches no URL and reads no path or stored file; send the image itself in base64, as in \
             data:image/png;base64,..."
        ));
    };
    // The `base64` command breaks its lines.
    let unbroken = || text.split_ascii_whitespace().collect::<String>();
    let bytes = STANDARD_PAD_INDIFFERENT.decode(text).or_else(|_| STANDARD_PAD_INDIFFERENT.decode(unbroken()));
    bytes.map_err(|cause| error!(InvalidInput, "the image is not valid base64: {cause}"))
}

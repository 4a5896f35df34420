//! PNG, JPEG, WebP and GIF files, as upright RGB pixels.

use std::io::Cursor;

use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{
    DynamicImage, ExtendedColorType, ImageDecoder, ImageEncoder, ImageError, ImageFormat, ImageReader, Limits,
};

use super::{Header, Image, MOST_FILE_BYTES, Pixels};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// What a decoder may take for metadata, such as a colour profile.
const METADATA_BYTES: usize = 16 << 20;
/// Beside its output, for each pixel: a progressive JPEG's coefficients, or a copy that is turned or converted.
const SCRATCH_BYTES: usize = 8;

fn format(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled)
}

pub fn media_type(bytes: &[u8]) -> &'static str {
    format(bytes).map_or("application/octet-stream", |format| format.to_mime_type())
}

fn damaged(cause: ImageError) -> Error {
    error!(InvalidInput, "the image is damaged or cut short: {cause}")
}

/// Reads the file up to its pixels.
fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation, Header)> {
    let limit = MOST_FILE_BYTES >> 20;
    ensure!(bytes.len() <= MOST_FILE_BYTES, InvalidInput, "the image's file is larger than the limit of {limit} MiB");
    let format = format(bytes).ok_or_else(|| error!(InvalidInput, "this is not a PNG, JPEG, WebP or GIF image"))?;
    let limits = |bytes: usize| {
        let mut limits = Limits::no_limits();
        limits.max_alloc = Some(bytes as u64);
        limits
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits(METADATA_BYTES));
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let [mut width, mut height] = [width, height].map(|side| side as usize);
    Image::check_size(width, height)?;

    let decoding_bytes = bytes.len() + decoder.total_bytes() as usize + SCRATCH_BYTES * width * height;
    decoder.set_limits(limits(decoding_bytes + METADATA_BYTES)).map_err(damaged)?;
    let orientation = decoder.orientation().map_err(damaged)?;
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    if matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) {
        (width, height) = (height, width);
    }
    Ok((decoder, orientation, Header { width, height, decoding_bytes }))
}

pub fn header(bytes: &[u8]) -> Result<Header> {
    open(bytes).map(|(.., header)| header)
}

/// Of an animation, the first frame. White shows through whatever is transparent.
pub fn decode(bytes: &[u8]) -> Result<Pixels> {
    let (decoder, orientation, Header { width, height, .. }) = open(bytes)?;
    let is_cut = format(bytes) == Some(ImageFormat::Jpeg) && !jpeg_has_end(bytes);
    ensure!(!is_cut, InvalidInput, "the image is damaged or cut short: the JPEG has no end");
    let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
    image.apply_orientation(orientation);
    if !image.has_alpha() {
        return Ok(Pixels { width, height, rgb: image.into_rgb8().into_raw() });
    }
    let rgba = image.into_rgba8();
    let on_white = |&[red, green, blue, alpha]: &[u8; 4]| {
        [red, green, blue].map(|value| 255 - ((u16::from(255 - value) * u16::from(alpha) + 127) / 255) as u8)
    };
    Ok(Pixels { width, height, rgb: Vec::from_iter(rgba.as_chunks().0.iter().map(on_white)).into_flattened() })
}

/// The decoder would make up the rest of a JPEG that is cut short. A thumbnail's end does not count.
fn jpeg_has_end(mut bytes: &[u8]) -> bool {
    const START: u8 = 0xd8;
    const END: u8 = 0xd9;
    const SCAN: u8 = 0xda;
    loop {
        let skipped = match *bytes {
            [0xff, SCAN, ..] => return bytes.windows(2).any(|pair| pair == [0xff, END]),
            [0xff, marker @ 0xc0..=0xfe, high, low, ..] if marker != START => {
                2 + u16::from_be_bytes([high, low]) as usize
            }
            [_, ..] => 1,
            [] => return false,
        };
        bytes = bytes.get(skipped..).unwrap_or_default();
    }
}

pub fn to_png(Pixels { width, height, rgb }: &Pixels) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written = PngEncoder::new(&mut bytes).write_image(rgb, *width as u32, *height as u32, ExtendedColorType::Rgb8);
    written.expect("the size was checked, and the bytes go to memory");
    bytes
}

//! Files against what Pillow makes of them, which `fixtures/make_images.py` has recorded.

use std::fs;
use std::path::PathBuf;

use super::*;

fn path(name: &str) -> PathBuf {
    strata_sim::repository().join("fixtures/images").join(name)
}

fn decode(name: &str) -> Pixels {
    file::decode(&fs::read(path(name)).unwrap()).unwrap()
}

fn refusal(bytes: &[u8]) -> String {
    let error = Image::from_bytes(bytes).and_then(|image| image.pixels(32, 32).map(drop)).unwrap_err();
    assert_eq!(error.kind(), crate::ErrorKind::InvalidInput);
    error.to_string()
}

#[test]
fn files_look_as_they_do_to_pillow_however_they_were_saved() {
    let exact = ["alpha", "grey-alpha", "palette", "deep", "turned", "animated"].map(|stem| (format!("{stem}.png"), 0));
    let others = [("animated.webp", 0), ("animated.gif", 0)];
    // Decoders of lossy formats round, and spread the colour, in ways of their own.
    let lossy = [("turned.jpg", 4), ("grey.jpg", 1), ("cmyk.jpg", 2), ("progressive.jpg", 4), ("alpha.webp", 2)];
    for (name, most) in exact.into_iter().chain(others.into_iter().chain(lossy).map(|(name, most)| (name.into(), most)))
    {
        let (found, seen) = (decode(&name), decode(&format!("seen/{name}.png")));
        let header = Image::open(&path(&name)).unwrap().header().unwrap();
        assert_eq!(
            [(found.width, found.height), (header.width, header.height)],
            [(seen.width, seen.height); 2],
            "{name}"
        );
        let worst = found.rgb.iter().zip(&seen.rgb).map(|(found, seen)| found.abs_diff(*seen)).max().unwrap();
        assert!(worst <= most, "{name} is off by {worst}");
    }
}

#[test]
fn scaling_gives_pillows_bytes() {
    for (width, height) in [(20, 50), (131, 9)] {
        assert!(resize::bicubic(&decode("plain.png"), width, height) == decode(&format!("seen/{width}x{height}.png")));
    }
}

#[test]
fn sizes_are_those_of_transformers_and_within_the_stated_most() {
    let sizing = Sizing { cell: 32, min_tokens: 64, max_tokens: 4096 };
    for ((width, height), (columns, rows)) in [
        ((1920, 1080), (60, 34)),
        // Halves go to the even number.
        ((1040, 1072), (32, 34)),
        ((4032, 3024), (73, 55)),
        ((100, 30), (15, 5)),
        ((1, 1), (8, 8)),
        ((2000, 10), (114, 1)),
    ] {
        assert_eq!(sizing.grid(width, height), Grid { rows, columns }, "{width} by {height}");
    }
    for (min_tokens, max_tokens) in [(1, 1), (4, 36), (64, 64), (64, 4096), (4096, 4096)] {
        let sizing = Sizing { cell: 32, min_tokens, max_tokens };
        for (short, times) in
            [1, 15, 17, 333, 500, 4000].into_iter().flat_map(|side| (1..=200).map(move |times| (side, times)))
        {
            let tokens = sizing.grid(short * times, short).tokens();
            assert!((1..=sizing.most_tokens()).contains(&tokens), "{sizing:?} gives {tokens}");
        }
    }
}

#[test]
fn damaged_files_and_those_past_a_limit_are_refused() {
    for name in ["plain.png", "turned.jpg", "progressive.jpg", "alpha.webp", "small.gif"] {
        let bytes = fs::read(path(name)).unwrap();
        for length in [20, bytes.len() / 2, bytes.len() * 9 / 10] {
            assert!(refusal(&bytes[..length]).contains("damaged or cut short"), "{name} at {length}");
        }
    }
    for other in [&b""[..], b"<svg></svg>", b"BM\0\0\0\0\0\0\0\0", b"%PDF-1.7"] {
        assert!(refusal(other).contains("not a PNG, JPEG, WebP or GIF"));
    }
    let of_size = |size: [u32; 2]| {
        let mut bytes = fs::read(path("plain.png")).unwrap();
        bytes[16..24].copy_from_slice(size.map(u32::to_be_bytes).as_flattened());
        let checksum = crc32fast::hash(&bytes[12..29]);
        bytes[29..33].copy_from_slice(&checksum.to_be_bytes());
        refusal(&bytes)
    };
    assert!(of_size([60_000, 60_000]).contains("60000 by 60000 pixels, more than the limit"));
    assert!(of_size([2010, 10]).contains("at most 200 times"));
    assert!(of_size([8000, 8000]).contains("damaged"));
    assert!(Image::from_pixels(2, 2, [0; 11]).unwrap_err().to_string().contains("12 bytes, not 11"));
    assert!(Image::from_pixels(usize::MAX, usize::MAX, []).is_err() && Image::from_pixels(0, 1, []).is_err());
}

#[test]
fn a_data_url_holds_the_same_pixels_and_no_other_is_followed() {
    let plain = decode("plain.png");
    let pixels = |url: &str| Image::from_url(url.into()).pixels(plain.width, plain.height);
    let url = Image::from_pixels(plain.width, plain.height, plain.rgb.clone()).unwrap().to_url();
    let (_, text) = url.split_once(',').unwrap();
    let broken = Vec::from_iter(text.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap())).join("\r\n");
    for url in [&url, url.trim_end_matches('='), &format!("DATA:image/jpeg;BASE64,{broken}\n")] {
        assert!(pixels(url).unwrap() == plain);
    }
    let file = path("plain.png").display().to_string();
    for url in ["https://example.invalid/a,b.png", &file, &format!("file://{file}"), ""] {
        assert!(pixels(url).is_err_and(|error| error.to_string().contains("fetches no URL")), "{url}");
    }
    assert!(pixels("data:image/png;base64,?").is_err_and(|error| error.to_string().contains("not valid base64")));
}

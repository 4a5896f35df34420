//! Bicubic scaling in Pillow's arithmetic, which is what the models were trained on.
//!
//! It scales along the rows and then down the columns, and rounds to bytes after each. Filters that keep more bits, or
//! that do not clamp between the two, give other pixels along every sharp edge of a screenshot.

use std::borrow::Cow;

use super::Pixels;

/// Weights are integers with so many bits after the point.
const PRECISION: u32 = 22;
const HALF: i32 = 1 << (PRECISION - 1);

/// The inputs of one output.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// The Catmull-Rom spline.
fn cubic(x: f64) -> f64 {
    match x.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

/// When it scales down, the filter widens to cover every input.
fn taps(inputs: usize, outputs: usize) -> impl Iterator<Item = Taps> {
    let step = inputs as f64 / outputs as f64;
    let stretch = step.max(1.0);
    (0..outputs).map(move |output| {
        let centre = (output as f64 + 0.5) * step;
        let [first, end] = [-2.0, 2.0].map(|reach| ((centre + reach * stretch + 0.5) as usize).min(inputs));
        let weights = (first..end).map(|input| cubic((input as f64 - centre + 0.5) / stretch));
        let total: f64 = weights.clone().sum();
        let fixed = |weight: f64| (weight / total * f64::from(1 << PRECISION)).round() as i32;
        Taps { first, weights: weights.map(fixed).collect() }
    })
}

fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

fn along_rows(from: &Pixels, width: usize) -> Vec<u8> {
    let taps = Vec::from_iter(taps(from.width, width));
    let mut out = Vec::with_capacity(width * from.height);
    for row in from.rgb.as_chunks::<3>().0.chunks_exact(from.width) {
        out.extend(taps.iter().map(|Taps { first, weights }| {
            let mut sums = [HALF; 3];
            for (pixel, weight) in row[*first..].iter().zip(weights) {
                (0..3).for_each(|channel| sums[channel] += i32::from(pixel[channel]) * weight);
            }
            sums.map(to_byte)
        }));
    }
    out.into_flattened()
}

fn down_columns(from: &[u8], row_bytes: usize, height: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(row_bytes * height);
    let mut sums = vec![0; row_bytes];
    for Taps { first, weights } in taps(from.len() / row_bytes, height) {
        sums.fill(HALF);
        for (row, weight) in from.chunks_exact(row_bytes).skip(first).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        out.extend(sums.iter().copied().map(to_byte));
    }
    out
}

pub fn bicubic(from: &Pixels, width: usize, height: usize) -> Pixels {
    let rows = if width == from.width { Cow::from(&from.rgb) } else { along_rows(from, width).into() };
    let rgb = if height == from.height { rows.into_owned() } else { down_columns(&rows, 3 * width, height) };
    Pixels { width, height, rgb }
}

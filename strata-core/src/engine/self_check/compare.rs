//! How far two right backends may be apart, and how far they are.

/// A single value may be off by this many times as much as its row.
const OUTLIER: f32 = 5.0;

// The most that a row may be off, relative to its RMS, by the coarsest rounding in which two backends may differ.
// Each is about twice the most that is seen.

/// The order of sums in f32, and a GPU's fast exponentials. Only this one has more margin, as no fault is that small.
pub const SINGLE: f32 = 1e-4;
/// One backend uses FP16.
pub const HALF: f32 = 2.5e-3;
/// Both round nearly the same values to 8 bits, and one near the middle of two codes may fall either way.
pub const SAME_BYTES: f32 = 1e-2;
/// Only one rounds to 8 bits, or they do so with different scales.
pub const BYTES: f32 = 3e-2;

/// The rows of one output after one pass.
#[derive(Default)]
pub struct Reading {
    /// The number of its operation.
    pub operation: usize,
    pub name: &'static str,
    pub is_chunk: bool,
    pub tolerance: f32,
    pub width: usize,
    pub values: Vec<f32>,
}

impl Reading {
    /// The relative error of the worst row. It is infinite if any value is not finite.
    pub fn error(&self, expected: &Self) -> f32 {
        if self.values.len() != expected.values.len() || !self.values.iter().all(|value| value.is_finite()) {
            return f32::INFINITY;
        }
        // A row of a few values may be near zero by chance.
        let least_size = rms(&expected.values);
        let row_error = |(found, expected): (&[f32], &[f32])| {
            let errors: Vec<_> = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).collect();
            let error = errors.iter().fold(rms(&errors), |worst, error| worst.max(error / OUTLIER));
            error / rms(expected).max(least_size).max(f32::MIN_POSITIVE)
        };
        let rows = self.values.chunks(self.width).zip(expected.values.chunks(self.width));
        rows.map(row_error).map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn rms(values: &[f32]) -> f32 {
    (dot(values, values) / values.len() as f32).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_value_in_one_row_counts() {
        let reading = |values| Reading { width: 2560, values, ..Reading::default() };
        let expected = reading(vec![1.0; 100 * 2560]);
        assert_eq!(expected.error(&expected), 0.0);
        for wrong in [0.8, f32::NAN, f32::INFINITY] {
            let mut found = reading(expected.values.clone());
            found.values[77 * 2560 + 5] = wrong;
            assert!(found.error(&expected) > BYTES, "{wrong}");
        }
    }
}

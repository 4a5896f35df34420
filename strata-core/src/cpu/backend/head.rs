//! The logits of the last pass, and their summaries.

use crate::Result;
use crate::backend::{CANDIDATES, Candidate, Head, Summary};
use crate::cpu::Compute;
use crate::cpu::lanes::Simd;
use crate::cpu::matmul::Packed;
use crate::cpu::vector::update;
use crate::os::Pages;
use crate::quant::arithmetic::soft_cap;

use super::rows::row_of;

/// Values that are passed over together when none of them is among the best.
const STRETCH: usize = 128;

#[derive(Default)]
pub struct Logits {
    vocabulary: usize,
    values: Pages<f32>,
    /// The best candidates and the log-sum-exp of each row.
    summaries: Vec<([Candidate; CANDIDATES], f32)>,
}

impl Logits {
    pub fn new(vocabulary: usize, rows: usize) -> Result<Self> {
        let summaries = vec![([Candidate::default(); CANDIDATES], 0.0); rows];
        Ok(Self { vocabulary, values: Pages::new(rows * vocabulary)?, summaries })
    }

    pub fn compute(&mut self, compute: &mut Compute, matrix: Packed, x: &[f32], head: &Head) -> Result<&[f32]> {
        let simd = compute.simd;
        let vocabulary = self.vocabulary;
        let rows = x.len() / matrix.columns;
        let values = &mut self.values[..rows * vocabulary];
        compute.project([(&mut *values, matrix)], x)?;
        if head.scale != 1.0 {
            compute.pool.for_each_chunk(values, vocabulary, |_, row| simd.scale(row, head.scale));
        }
        if let Some(cap) = head.soft_cap {
            compute.pool.for_each_chunk(
                values,
                vocabulary,
                |_, row| update!(simd, logit in row => soft_cap(logit, cap)),
            );
        }
        compute.pool.for_each_chunk(&mut self.summaries[..rows], 1, |row, summary| {
            let (best, total) = &mut summary[0];
            let logits = row_of(values, row, vocabulary);
            rank(simd, best, logits);
            *total = log_sum_exp(simd, logits, best[0].logit);
        });
        Ok(values)
    }

    pub fn row(&self, output: usize) -> &[f32] {
        row_of(&self.values, output, self.vocabulary)
    }

    pub fn summary(&self, output: usize) -> Summary<'_> {
        let (best, log_sum_exp) = &self.summaries[output];
        Summary { best: &best[..CANDIDATES.min(self.vocabulary)], log_sum_exp: *log_sum_exp }
    }
}

/// Fills `best` with the largest values, the first on a tie. Places that no finite value takes get index 0 and NaN.
pub fn rank(simd: Simd, best: &mut [Candidate], values: &[f32]) {
    let last = best.len() - 1;
    let mut floor = f32::NEG_INFINITY;
    best.fill(Candidate { token: 0, logit: f32::NAN });
    for (first, values) in (0..).step_by(STRETCH).zip(values.chunks(STRETCH)) {
        if simd.largest(values) <= floor {
            continue;
        }
        for (token, &logit) in (first..).zip(values) {
            if logit > floor {
                let place = best.partition_point(|better| better.logit >= logit);
                best.copy_within(place..last, place + 1);
                best[place] = Candidate { token, logit };
                floor = floor.max(best[last].logit);
            }
        }
    }
}

/// Not finite if any logit is not.
fn log_sum_exp(simd: Simd, logits: &[f32], largest: f32) -> f32 {
    let (mut weights, mut total) = ([0.0; 8 * STRETCH], 0.0);
    for logits in logits.chunks(weights.len()) {
        let weights = &mut weights[..logits.len()];
        weights.copy_from_slice(logits);
        // The softmax alone would hide a logit of minus infinity.
        total += simd.exponentiate(weights, largest) + 0.0 * simd.sum(logits);
    }
    largest + total.ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_the_first_and_a_bad_logit_spoils_the_total() {
        let mut values = vec![-1.0; 3 * STRETCH + 5];
        (values[300], values[7], values[388], values[200]) = (2.0, 2.0, 3.0, 2.0);
        for simd in Simd::available() {
            let mut best = [Candidate::default(); 3];
            rank(simd, &mut best, &values);
            assert_eq!(best.map(|best| best.token), [388, 7, 200]);
            assert!(log_sum_exp(simd, &values, 3.0).is_finite());
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let values = [&values[..], &[bad]].concat();
                rank(simd, &mut best, &values);
                assert!(!log_sum_exp(simd, &values, best[0].logit).is_finite(), "{bad}");
            }
        }
    }
}

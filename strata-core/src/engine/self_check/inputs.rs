//! Input rows on which two right backends must agree: rounding leaves them as they are, and they lead to no near tie.

use super::compare::{dot, rms};
use crate::Result;
use crate::backend::{Declared, HeadNorms, IndexerShape, Matrix, Pairing, Rope, Router, Scoring, Vector, read_values};
use crate::error::error;
use crate::quant::arithmetic::{GROUP, sigmoid};

/// The least gap between the last score that is chosen and the first that is not, over the scores' RMS.
/// Rounding moves a score by less than a tenth of this.
const MARGIN: f32 = 0.01;
/// A row is accepted after a few tries.
const MOST_TRIES: usize = 10_000;

/// Where an operation takes the best few of many scores, this tells in plain arithmetic whether the last of some rows
/// has a clear choice. Only that row may differ from those of the last call.
pub type IsClear = Box<dyn FnMut(&[f32]) -> bool>;

/// The input of each position, one after another.
///
/// Values are multiples of 1/128, and the largest in each group is 127/128. So they are exact in FP16 and in 8 bits.
pub fn conversation(positions: usize, width: usize, choices: &mut [IsClear]) -> Result<Vec<f32>> {
    let mut random = fastrand::Rng::with_seed(width as u64);
    let mut rows = Vec::new();
    for position in 0..positions {
        let mut draw = || {
            rows.truncate(position * width);
            for _ in 0..width / GROUP {
                let largest = random.usize(..GROUP);
                let code = |index| if index == largest { 127 } else { random.i8(-127..) };
                rows.extend((0..GROUP).map(code).map(|code| f32::from(code) / 128.0));
            }
            choices.iter_mut().all(|is_clear| is_clear(&rows))
        };
        let found = (0..MOST_TRIES).find(|_| draw());
        found.ok_or_else(|| error!(Internal, "the self-check found no input that is free of near ties"))?;
    }
    Ok(rows)
}

/// For a router's choice of experts.
pub fn experts(declared: &Declared, router: Router) -> Result<IsClear> {
    let width = router.logits.matrix.columns;
    let matrix = read_values(&declared.matrices[router.logits.matrix.id])?;
    let [bias, choice_bias] = [router.logits.bias, router.choice_bias].map(|bias| values(declared, bias));
    let add = |scores: &mut [f32], bias: &[f32]| scores.iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
    Ok(Box::new(move |rows| {
        let mut scores = multiply(&matrix, &rows[rows.len() - width..]);
        add(&mut scores, &bias);
        if router.choice_bias.is_some() || router.groups.is_some() {
            let total: f32 = scores.iter().map(|logit| logit.exp()).sum();
            let is_softmax = router.scoring == Scoring::Softmax;
            scores.iter_mut().for_each(|score| *score = if is_softmax { score.exp() / total } else { sigmoid(*score) });
            add(&mut scores, &choice_bias);
        }
        let Some(groups) = router.groups else { return is_clear(scores, router.used) };
        let group_score = |members: &[f32]| best_first(members.to_vec())[..groups.ranked_by].iter().sum::<f32>();
        let mut ranked = Vec::from_iter(scores.chunks(scores.len() / groups.count));
        ranked.sort_by(|a, b| group_score(b).total_cmp(&group_score(a)));
        is_clear(ranked[..groups.used].concat(), router.used)
            && is_clear(ranked.into_iter().map(group_score).collect(), groups.used)
    }))
}

/// For an indexer's choice of blocks. The two matrices make its queries and its key of the input.
pub fn blocks(
    declared: &Declared,
    IndexerShape { block, head_width, chosen_blocks, .. }: IndexerShape,
    [query, key]: [Matrix; 2],
    norms: HeadNorms,
    rope: Rope,
) -> Result<IsClear> {
    let width = key.columns;
    let query_matrix = read_values(&declared.matrices[query.id])?;
    let key_matrix = read_values(&declared.matrices[key.id])?;
    let [query_norm, key_norm] = [norms.query, norms.key].map(|norm| values(declared, norm.weight));
    let mut keys = Vec::new();
    Ok(Box::new(move |rows| {
        let position = rows.len() / width - 1;
        if (position + 1).is_multiple_of(block) {
            // The norm undoes the difference between a sum and a mean.
            let first = position + 1 - block;
            let sum = |column| rows[first * width + column..].iter().step_by(width).sum();
            let mut key = multiply(&key_matrix, &Vec::from_iter((0..width).map(sum)));
            norm_and_rotate(&mut key, &key_norm, &rope, first);
            keys.truncate(first / block);
            keys.push(key);
        }
        let mut queries = multiply(&query_matrix, &rows[position * width..]);
        queries.chunks_mut(head_width).for_each(|query| norm_and_rotate(query, &query_norm, &rope, position));
        let score = |key: &Vec<f32>| queries.chunks(head_width).map(|query| dot(query, key).max(0.0)).sum();
        is_clear(keys.iter().map(score).collect(), chosen_blocks)
    }))
}

fn best_first(mut scores: Vec<f32>) -> Vec<f32> {
    scores.sort_by(|a, b| b.total_cmp(a));
    scores
}

fn is_clear(scores: Vec<f32>, chosen: usize) -> bool {
    let scores = best_first(scores);
    scores.len() <= chosen || scores[chosen - 1] - scores[chosen] > MARGIN * rms(&scores)
}

/// Empty where there is no vector.
fn values(declared: &Declared, vector: Option<Vector>) -> Vec<f32> {
    vector.map_or(Vec::new(), |vector| declared.vectors[vector.id].clone())
}

fn multiply(matrix: &[f32], x: &[f32]) -> Vec<f32> {
    matrix.chunks(x.len()).map(|row| dot(row, x)).collect()
}

fn norm_and_rotate(head: &mut [f32], weights: &[f32], rope: &Rope, position: usize) {
    let size = rms(head);
    head.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight / size);
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let [a, b] =
            if rope.pairing == Pairing::Halves { [pair, pair + rope.pairs()] } else { [2 * pair, 2 * pair + 1] };
        let (sin, cos) = ((position as f64 * frequency) as f32).sin_cos();
        [head[a], head[b]] = [head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos];
    }
}

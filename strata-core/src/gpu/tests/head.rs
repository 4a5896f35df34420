//! A draft's shortlist, against the whole head.

use super::*;
use crate::gguf::Gguf;

/// For each row of `input`: the summary's best tokens, and the probability of the first.
fn summaries(settings: &Settings, head: &Rows, input: &[f32]) -> Vec<(Vec<Candidate>, f32)> {
    let mut loader = open(settings, &Log::default());
    let matrix = loader.declare_matrix(head.clone());
    let x = loader.declare_buffer(head.columns);
    loader.declared().draft_head = Some(matrix);
    let mut backend = Box::new(loader).load(head.count, &|_, _| Ok(())).unwrap();
    let rows: Vec<_> = (0..input.len() / head.columns).map(|position| Row { position, ..Row::default() }).collect();
    let pass = Pass {
        stage: Stage::Draft,
        rows: &rows,
        is_chunk: false,
        is_short_prompt: false,
        outputs: 1..rows.len(),
        embeddings: &input,
        ngrams: &[],
        cancelled: None,
        meanwhile: None,
    };
    backend.run(&pass, &|ops| ops.embed(x).and_then(|()| ops.head(x, &Head { scale: 0.5, ..matrix.into() }))).unwrap();
    let summary = |Summary { best, log_sum_exp }| (best.to_vec(), (best[0].logit - log_sum_exp).exp());
    (0..rows.len() - 1).map(|output| summary(backend.summary(output))).collect()
}

/// Checks inputs that each lean towards a few tokens from anywhere in the vocabulary, and returns how many of the three
/// best tokens were on the shortlists, as a share.
fn recall(settings: &Settings, head: &Rows, count: usize) -> f32 {
    let mut random = fastrand::Rng::with_seed(3);
    let mut input = vec![0.0; (1 + count) * head.columns];
    for x in input.chunks_mut(head.columns) {
        let first = random.usize(1..head.count);
        // Two are neighbours, as digits are.
        for (token, logit) in [(first, 36.0), (first - 1, 33.0), (random.usize(..head.count), 30.0)] {
            let mut bytes = vec![0; head.format.bytes(head.columns)];
            let mut row = vec![0.0; head.columns];
            head.slice(token..token + 1).read(0, &mut bytes).unwrap();
            decode(head.format, &bytes, &mut row);
            let squares: f32 = row.iter().map(|weight| weight * weight).sum();
            x.iter_mut().zip(row).for_each(|(x, weight)| *x += logit * weight / squares);
        }
    }
    let short = summaries(settings, head, &input);
    let whole = summaries(&Settings { draft_shortlist: false, ..settings.clone() }, head, &input);
    let mut found = 0;
    for ((short, short_chance), (whole, chance)) in short.iter().zip(&whole) {
        assert!(short.is_sorted_by(|a, b| a.logit >= b.logit) && short != whole);
        for best in &whole[..3] {
            let Some(same) = short.iter().find(|candidate| candidate.token == best.token) else { continue };
            assert!((same.logit / best.logit - 1.0).abs() < 0.01, "{same:?} for {best:?}");
            found += 1;
        }
        assert!((short_chance - chance).abs() < 0.1, "{short_chance} for {chance}");
    }
    found as f32 / (3 * count) as f32
}

#[test]
fn a_shortlist_has_the_best_tokens_with_their_exact_logits() {
    for (settings, format) in gpus().iter().flat_map(|gpu| [(gpu, Format::Q6_K), (gpu, Format::Q8_0)]) {
        let head = stored(format, 256, &random_blocks(format, 16_500 * 256, 1));
        assert!(recall(settings, &head, 8) > 0.85, "{format:?}");
    }
}

#[test]
fn so_has_that_of_a_real_output_matrix() {
    let Some(path) = strata_sim::real_model("granite-q8_0") else { return };
    let head = Gguf::open(&path).unwrap().tensor("token_embd.weight").unwrap().unwrap().rows;
    for settings in gpus() {
        assert!(recall(&settings, &head, 16) > 0.9);
    }
}

#[test]
fn many_rows_take_the_whole_head() {
    let head = stored(Format::Q8_0, 128, &random_blocks(Format::Q8_0, 16_500 * 128, 1));
    let input = random_values(18 * 128, 2);
    for settings in gpus() {
        let whole = summaries(&Settings { draft_shortlist: false, ..settings.clone() }, &head, &input);
        assert!(summaries(&settings, &head, &input) == whole);
    }
}

//! Sampling and the drafting policy, on made-up logits and times. Whole answers are tested with the engine.

use std::time::Duration;

use super::cost::{CostModel, Draft};
use super::logits::{candidates, rank_best};
use super::sampler::uniform;
use super::suffix::SuffixIndex;
use super::*;
use crate::backend::{Candidate, Summary};

struct Row {
    logits: Vec<f32>,
    best: Vec<Candidate>,
    whole_reads: usize,
}

impl Row {
    fn new(logits: &[f32], summarised: usize) -> Self {
        let best = rank_best(&mut candidates(logits).collect::<Vec<_>>(), summarised).to_vec();
        Self { logits: logits.to_vec(), best, whole_reads: 0 }
    }
}

impl Logits for Row {
    fn summary(&self) -> Summary<'_> {
        Summary { best: &self.best, log_sum_exp: self.logits.iter().map(|logit| logit.exp()).sum::<f32>().ln() }
    }

    fn whole(&mut self) -> Result<&[f32]> {
        self.whole_reads += 1;
        Ok(&self.logits)
    }
}

/// Logits with a long tail and many ties.
fn made_up_logits(seed: u64) -> Vec<f32> {
    (0..700).map(|token| (-(1.0 - uniform(seed, token)).ln() * 12.0).round() as f32 / 8.0 - 2.0).collect()
}

#[test]
fn the_pick_does_not_depend_on_the_length_of_the_summary() {
    let mut from_summary = 0;
    for case in 0..1500 {
        let mut counter = 0;
        let mut one_of = |values: &[f32]| {
            counter += 1;
            values[(uniform(case + 7777, counter) * values.len() as f64) as usize]
        };
        let logits = made_up_logits(case);
        let favourites: Vec<_> = Row::new(&logits, 6).best.iter().map(|best| best.token).collect();
        let options = Sampling {
            temperature: one_of(&[0.0, 0.6, 1.0, 1.0, 2.0]),
            top_k: one_of(&[0.0, 0.0, 1.0, 20.0, 64.0, 300.0, 9000.0]) as usize,
            top_p: one_of(&[1.0, 1.0, 0.95, 0.3, 0.0]),
            min_p: one_of(&[0.0, 0.0, 0.05, 1.0]),
            repetition_penalty: one_of(&[1.0, 1.0, 1.0, 1.3, 0.8]),
            presence_penalty: one_of(&[0.0, 0.0, 0.0, 1.5, -1.0]),
            frequency_penalty: one_of(&[0.0, 0.0, 0.0, 0.7]),
            bias: [(5, one_of(&[0.0, 0.0, 0.0, 9.0])), (favourites[0], one_of(&[0.0, 0.0, -100.0]))]
                .into_iter()
                .filter(|&(_, bias)| bias != 0.0)
                .collect(),
            penalty_window: None,
            seed: case,
        };
        let picks = [1, 7, 64, 700].map(|summarised| {
            let mut sampler = Sampler::new(options.clone(), &favourites[3..]);
            let mut row = Row::new(&logits, summarised);
            [favourites[1], favourites[1], 9].into_iter().for_each(|token| sampler.accept(token));
            let token = sampler.pick(&mut row, 40).unwrap();
            from_summary += usize::from(summarised == 64 && row.whole_reads == 0);
            token
        });
        assert_eq!(picks, [picks[0]; 4], "{options:?}");
    }
    assert!(from_summary > 300, "only {from_summary} picks came from a summary");
}

#[test]
fn the_usual_options_never_read_the_whole_row() {
    let thinking = Sampling { top_k: 20, top_p: 0.95, ..Sampling::default() };
    let direct = Sampling { temperature: 0.7, top_k: 20, top_p: 0.8, presence_penalty: 1.5, ..Sampling::default() };
    for options in [Sampling { temperature: 0.0, ..Sampling::default() }, thinking, direct] {
        let mut sampler = Sampler::new(options, &[]);
        for position in 0..50 {
            let mut row = Row::new(&made_up_logits(position), 64);
            let token = sampler.pick(&mut row, position as usize).unwrap();
            sampler.accept(token);
            assert_eq!(row.whole_reads, 0);
        }
    }
}

#[test]
fn a_temperature_alone_seldom_reads_the_whole_row() {
    let mut sampler = Sampler::new(Sampling { temperature: 0.7, ..Sampling::default() }, &[]);
    let mut whole_reads = 0;
    for position in 0..500 {
        // As sure of its best tokens as a trained model is.
        let logits: Vec<_> = made_up_logits(position).iter().map(|logit| 2.0 * logit).collect();
        let (mut row, mut bare) = (Row::new(&logits, 64), Row::new(&logits, 0));
        let token = sampler.pick(&mut row, position as usize).unwrap();
        assert_eq!(token, sampler.pick(&mut bare, position as usize).unwrap());
        whole_reads += row.whole_reads;
    }
    assert!(whole_reads < 25, "{whole_reads} of 500 picks read the whole row");
}

#[test]
fn a_penalty_on_most_of_the_summary_seldom_reads_the_whole_row() {
    let direct = Sampling { temperature: 0.7, top_k: 20, top_p: 0.8, presence_penalty: 1.5, ..Sampling::default() };
    let mut sampler = Sampler::new(direct, &[]);
    (0..700).for_each(|token| sampler.accept(token));
    let mut whole_reads = 0;
    for position in 0..300 {
        // Fewer than twenty stay ahead of the summary's last.
        let logits: Vec<_> = (0..700).map(|token| -1.2 * (((token + position) % 700 + 1) as f32).ln()).collect();
        let (mut row, mut bare) = (Row::new(&logits, 64), Row::new(&logits, 0));
        assert_eq!(
            sampler.pick(&mut row, position as usize).unwrap(),
            sampler.pick(&mut bare, position as usize).unwrap()
        );
        whole_reads += row.whole_reads;
    }
    assert!(whole_reads < 30, "{whole_reads} of 300 picks read the whole row");
}

#[test]
fn a_draft_that_shares_the_picks_noise_is_right_more_often_than_its_best_token() {
    let options = Sampling { temperature: 0.7, top_k: 20, top_p: 0.8, presence_penalty: 1.5, ..Sampling::default() };
    let mut sampler = Sampler::new(options, &[]);
    let mut right = [0; 2];
    let mut by_confidence = [[0; 2]; 2];
    for position in 0..1000 {
        let logits = made_up_logits(position);
        let error = |token| uniform(!position, token) as f32 - 0.5;
        let draft = Row::new(&Vec::from_iter((0..).zip(&logits).map(|(token, logit)| logit + error(token))), 64);
        let mut row = Row::new(&logits, 64);
        let (exact, _) = sampler.guess(row.summary(), position as usize, [].into_iter()).unwrap();
        let (guess, confidence) = sampler.guess(draft.summary(), position as usize, [].into_iter()).unwrap();
        let token = sampler.pick(&mut row, position as usize).unwrap();
        assert_eq!(exact, token);
        right[0] += usize::from(draft.best[0].token == token);
        right[1] += usize::from(guess == token);
        by_confidence[usize::from(confidence > 0.3)][usize::from(guess == token)] += 1;
    }
    assert!(right[1] > 800 && right[1] > right[0] + 100, "{right:?}");
    let [unsure, sure] = by_confidence.map(|[wrong, right]| right as f32 / (wrong + right) as f32);
    assert!(sure > unsure + 0.1, "{by_confidence:?}");
}

#[test]
fn a_draft_counts_the_drafts_before_it_for_the_penalties() {
    let mut sampler = Sampler::new(Sampling { temperature: 0.0, presence_penalty: 1.0, ..Sampling::default() }, &[]);
    let row = Row::new(&[3.0, 2.5, 1.2], 3);
    let mut guess = |pending: &[u32]| sampler.guess(row.summary(), 0, pending.iter().copied()).unwrap().0;
    assert_eq!([guess(&[]), guess(&[0]), guess(&[0, 1])], [0, 1, 0]);
}

#[test]
fn picks_past_the_contenders_keep_their_share() {
    let mut sampler = Sampler::new(Sampling::default(), &[]);
    let mut row = Row::new(&Vec::from_iter((0..40).map(|token| if token < 8 { 2f32.ln() } else { 0.0 })), 40);
    let mut eighths = [0.0; 5];
    (0..20_000).for_each(|position| eighths[sampler.pick(&mut row, position).unwrap() as usize / 8] += 1.0 / 20_000.0);
    assert!(
        eighths.iter().zip([2.0f64, 1.0, 1.0, 1.0, 1.0]).all(|(share, weight)| (share - weight / 6.0).abs() < 0.012)
    );
}

#[test]
fn picks_follow_the_filtered_distribution() {
    let logits = [0.5f32, 0.25, 0.15, 0.1].map(f32::ln);
    let plain = Sampling::default;
    let cases = [
        (plain(), None, [0.5, 0.25, 0.15, 0.1]),
        (Sampling { temperature: 0.5, ..plain() }, None, [0.25, 0.0625, 0.0225, 0.01]),
        (Sampling { top_k: 3, ..plain() }, None, [0.5, 0.25, 0.15, 0.0]),
        (Sampling { top_p: 0.7, ..plain() }, None, [0.5, 0.25, 0.0, 0.0]),
        (Sampling { min_p: 0.25, ..plain() }, None, [0.5, 0.25, 0.15, 0.0]),
        (Sampling { bias: vec![(3, 4f32.ln())], ..plain() }, None, [0.5, 0.25, 0.15, 0.4]),
        (plain(), Some(0), [0.0, 0.25, 0.15, 0.1]),
    ];
    for (options, refused, weights) in cases {
        let mut sampler = Sampler::new(options.clone(), &[]);
        let mut row = Row::new(&logits, 2);
        let mut counts = [0.0; 4];
        for position in 0..20_000 {
            let mut token = sampler.pick(&mut row, position).unwrap();
            if Some(token) == refused {
                token = sampler.pick_among(&mut row, position, &|token| Some(token) != refused).unwrap();
            }
            counts[token as usize] += 1.0 / 20_000.0;
        }
        let total: f64 = weights.iter().sum();
        let close = counts.iter().zip(weights).all(|(count, weight)| (count - weight / total).abs() < 0.012);
        assert!(close, "{options:?} gave {counts:?}");
    }
}

#[test]
fn penalties_count_the_answer_and_repetition_the_prompt_too() {
    let greedy = Sampling { temperature: 0.0, ..Sampling::default() };
    let answer = |options| {
        let mut sampler = Sampler::new(options, &[0]);
        let mut row = Row::new(&[3.0, 2.5, 1.2], 3);
        [0; 5].map(|position| sampler.pick(&mut row, position).inspect(|&token| sampler.accept(token)).unwrap())
    };
    assert_eq!(answer(Sampling { presence_penalty: 1.0, ..greedy.clone() }), [0, 1, 0, 0, 0]);
    assert_eq!(answer(Sampling { frequency_penalty: 1.0, ..greedy.clone() }), [0, 1, 0, 1, 2]);
    let repetition = |penalty_window| Sampling { repetition_penalty: 3.0, penalty_window, ..greedy.clone() };
    assert_eq!(answer(repetition(None)), [1, 2, 0, 0, 0]);
    assert_eq!(answer(repetition(Some(2))), [1, 2, 0, 1, 2]);
    assert_eq!(answer(repetition(Some(0))), [0; 5]);
    assert_eq!(answer(Sampling { presence_penalty: 1.0, penalty_window: Some(1), ..greedy }), [1, 0, 1, 0, 1]);
}

#[test]
fn log_probabilities_reach_past_the_summary() {
    let mut row = Row::new(&[0.1f32, 0.6, 0.3].map(f32::ln), 1);
    assert!((log_probability(&mut row, 0).unwrap().exp() - 0.1).abs() < 1e-6);
    assert_eq!(likeliest(&mut row, 2).unwrap().iter().map(|&(token, _)| token).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn a_suffix_draft_copies_what_followed_the_last_match() {
    let mut index = SuffixIndex::default();
    let tokens = [9, 1, 2, 3, 4, 5, 6, 9, 1, 2, 3, 7, 7, 7, 7];
    let mut drafts = |end: usize| index.continuation(&tokens[..end]).take(3).collect::<Vec<_>>();
    assert_eq!(drafts(2), []);
    assert_eq!(drafts(9), []);
    assert_eq!(drafts(11), [(4, 4), (5, 5), (6, 6)]);
    assert_eq!(drafts(15), [(7, 3), (7, 4), (7, 5)]);
}

/// The rows for each conversation that the policy settles on when drafts are right with `chance` and a row costs
/// `row_cost`. The conversations come and go, from one to `most_conversations`.
fn settled_rows(chance: f64, row_cost: f64, most_conversations: usize) -> f64 {
    let mut cost = CostModel::default();
    let drafts = [Draft::from_head(1, 0.8); 7];
    let rounds = 1000 * most_conversations as u64;
    let mut late_rows = 0;
    for round in 0..rounds {
        let conversations = 1 + round as usize / 10 % most_conversations;
        cost.set_conversations(conversations);
        let rows = 1 + cost.worth_verifying(&drafts);
        let mut tokens = 0;
        while tokens < rows {
            let right = uniform(round, tokens as u64) < chance;
            cost.observe_draft(drafts[0], u32::from(right));
            tokens += 1;
            if !right {
                break;
            }
        }
        let seconds = 0.005 * (1.0 + row_cost * (rows - 1) as f64) * (0.9 + 0.2 * uniform(round, 99));
        let window = Duration::from_secs_f64(conversations as f64 * seconds);
        cost.observe_round(conversations * rows, conversations * tokens, window, Duration::ZERO, 0);
        late_rows += if 2 * round >= rounds { rows } else { 0 };
    }
    2.0 * late_rows as f64 / rounds as f64
}

#[test]
fn windows_settle_within_a_few_percent_of_the_best_size() {
    for (chance, row_cost) in [(0.75, 0.05), (0.75, 0.3), (0.75, 0.9), (0.95, 0.1), (0.5, 0.15), (0.1, 0.3)] {
        let speed = |rows: f64| (1.0 - f64::powf(chance, rows)) / (1.0 - chance) / (1.0 + row_cost * (rows - 1.0));
        let best = (1..=8).map(|rows| speed(f64::from(rows))).fold(0.0, f64::max);
        for conversations in [1, 16] {
            let rows = settled_rows(chance, row_cost, conversations);
            assert!(speed(rows) > 0.95 * best, "chance {chance}, row cost {row_cost}, {conversations}: {rows} rows");
        }
    }
}

#[test]
fn only_many_streams_get_wide_windows_and_those_have_few_sizes() {
    let rows = |parallel, spec| window_rows(&Settings { parallel, spec, ..Settings::default() });
    assert_eq!([rows(1, 8), rows(8, 8), rows(16, 8), rows(32, 8), rows(32, 2), rows(32, 1)], [32, 32, 64, 128, 64, 32]);

    let mut narrow = [4, 8, 1];
    trim_to_step(&mut narrow);
    assert_eq!(narrow, [4, 8, 1]);
    strata_sim::fuzz(100, |random| {
        let wished = Vec::from_iter((0..random.usize(9..=MAX_WINDOW)).map(|_| random.usize(1..=4)));
        let mut runs = wished.clone();
        trim_to_step(&mut runs);
        let [before, after] = [&wished, &runs].map(|runs| runs.iter().sum::<usize>());
        assert!((after <= MAX_WINDOW || after % WIDE_STEP == 0) && before - after < WIDE_STEP && !runs.contains(&0));
    });
}

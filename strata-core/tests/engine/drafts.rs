//! Drafts change the speed and nothing else.

use strata_core::{Engine, FinishReason, Request};

use crate::support::*;

on_every_backend!(
    no_window_size_or_exact_switch_changes_a_bit,
    an_end_inside_a_window_leaves_the_state_of_plain_decoding
);

/// Mostly one token and sometimes another, so that some drafts are right and some wrong.
fn stammering(seed: Option<u64>) -> Request {
    let mut request = greedy(&[40, 40, 40, 40, 41, 40, 40, 40], 16);
    request.logit_bias = vec![(40, 100.0), (41, 96.0)];
    (request.seed, request.temperature) = (seed, Some(if seed.is_some() { 3.0 } else { 0.0 }));
    request
}

fn no_window_size_or_exact_switch_changes_a_bit(machine: &Machine) {
    let requests = [stammering(None), stammering(Some(7)), dictated(&tokens(1, 3), "0120120120190120")];
    let answers = |name, settings| {
        let engine = machine.open(name, settings);
        (requests.each_ref().map(|request| ask(&engine, request)), engine.statistics())
    };
    let all = [
        "spec=8",
        "spec=2 one_token_commit=off pcie_frac=1",
        "spec=3 head_mix_multi=off expert_cache=0",
        "spec=4 mtp_shared_branch=off expert_cache=auto",
        "spec=5 sh_stream=off pcie_frac=0",
        "spec=6 spec_min_p=0.5 graphs=off",
        "spec=7 stepped=on",
    ];
    for (name, variants) in FIXTURES.into_iter().zip([&all[..], &all[..2]]) {
        let (plain, totals) = answers(name, "spec=1");
        assert_eq!((totals.drafts_offered, plain[2].text.as_str()), (0, "0120120120190120"));
        let mut rejected = 0;
        for settings in variants {
            let (drafted, totals) = answers(name, settings);
            assert_eq!(drafted, plain, "{name} with {settings}");
            assert!(totals.drafts_accepted > 0, "{name} with {settings} kept no draft");
            rejected += totals.drafts_offered - totals.drafts_accepted;
        }
        assert!(rejected > 0, "{name} rejected no draft");
    }
}

fn an_end_inside_a_window_leaves_the_state_of_plain_decoding(machine: &Machine) {
    // The prompt holds the digits already, so the first window copies them.
    let digits = "01234567890123456789";
    let request = |engine: &Engine| dictated(&engine.tokenizer().encode(&digits[..13].repeat(2), false), &digits[..13]);
    let ends: [(_, fn(&mut Request), _, _); 3] = [
        ("max_context=64", |request| request.stop = vec!["23".into()], "01", FinishReason::Stop),
        ("max_context=64", |request| request.max_tokens = Some(4), "0123", FinishReason::Length),
        ("max_context=30", |_| {}, "0123", FinishReason::Length),
    ];
    for (context, limit, text, reason) in ends {
        let [plain, drafted] = ["spec=1", "spec=8"].map(|spec| {
            let engine = machine.open(QWEN4, &format!("{context} {spec}"));
            let mut request = request(&engine);
            limit(&mut request);
            let answer = ask(&engine, &request);
            assert_eq!((answer.text.as_str(), answer.done.reason), (text, reason));
            let all = [engine.render(&request).unwrap().tokens, answer.ids()].concat();
            let next = engine.logits(&all).unwrap();
            // With room to go on, only the last token is new.
            if all.len() < engine.plan().context {
                assert_eq!(ask(&engine, &greedy(&[&all[..], &[50]].concat(), 1)).cached(), all.len());
            }
            (answer, next)
        });
        assert!(drafted.0.done.timings.drafts_accepted > 0, "the end was not inside a window");
        assert_eq!(drafted, plain);
    }
}

#[test]
fn seeds_choose_among_answers() {
    let engine = Machine::cpu().open(QWEN4, "");
    let answer = |seed| {
        let mut request = greedy(&tokens(2, 5), 12);
        (request.temperature, request.seed) = (Some(2.0), seed);
        ask(&engine, &request).ids()
    };
    assert_eq!(answer(Some(1)), answer(Some(1)));
    assert_ne!(answer(Some(1)), answer(Some(2)));
    assert_ne!(answer(None), answer(None));
}

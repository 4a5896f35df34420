//! Several requests at once: shared windows, the queue, and cancelling.

use std::sync::mpsc::channel;
use std::time::Duration;

use strata_core::{Constraint, ErrorKind, Event, FinishReason};

use crate::support::*;

on_every_backend!(
    requests_share_windows_and_keep_their_bits,
    cancelling_one_answer_leaves_another_unchanged,
    a_cancelled_prompt_leaves_the_next_request_right
);

fn requests_share_windows_and_keep_their_bits(machine: &Machine) {
    let requests = [dictated(&tokens(1, 4), "012012012012"), greedy(&tokens(2, 9), 10), greedy(&tokens(3, 2), 8)];
    let (engine, gate) = machine.open_gated("parallel=3");
    // It is held in the first answer until all the requests wait.
    let closed = gate.lock();
    let _first = engine.submit(&greedy(&[9], 1)).unwrap();
    let streams = requests.each_ref().map(|request| engine.submit(request).unwrap());
    drop(closed);

    // The last is read first: the others' readers are slow, and hold up nothing.
    let answers: Vec<_> = streams.iter().rev().map(|stream| Answer::read(stream).unwrap()).collect();
    let alone = machine.open(QWEN4, "");
    for (answer, request) in answers.iter().rev().zip(&requests) {
        assert_eq!(*answer, ask(&alone, request));
    }
    let timings = answers.iter().map(|answer| answer.done.timings);
    let in_windows: Duration = timings.map(|part| part.verifying + part.sampling + part.drafting).sum();
    assert!(in_windows > engine.statistics().decode_time, "no window was shared");
}

#[test]
fn a_sampled_answer_under_a_grammar_ignores_drafts_and_company() {
    let requests = [1, 2, 3, 4].map(|seed| {
        // The grammar forces a stretch that drafts can copy, and then leaves a choice, where they may be wrong.
        let mut request = greedy(&tokens(seed, 5), 60);
        request.constraint = Some(Constraint::Regex("(01234[5-9])+".into()));
        request.logprobs = Some(256);
        request.seed = Some(seed);
        request.temperature = Some(0.5 * seed as f32);
        request.top_p = (seed % 2 == 1).then_some(0.95);
        request.frequency_penalty = (seed > 2).then_some(0.1);
        request
    });
    let engine = Machine::cpu().open(QWEN4, "spec=8 parallel=3");
    let streams = requests.each_ref().map(|request| engine.submit(request).unwrap());
    let alone = Machine::cpu().open(QWEN4, "spec=1");
    for (stream, request) in streams.iter().zip(&requests) {
        assert_eq!(Answer::read(stream).unwrap(), ask(&alone, request));
    }
    let totals = engine.statistics();
    assert!((1..totals.drafts_offered).contains(&totals.drafts_accepted), "{totals:?}");
}

fn cancelling_one_answer_leaves_another_unchanged(machine: &Machine) {
    let (engine, request) = (machine.open(QWEN4, "parallel=2 max_context=8192"), greedy(&tokens(1, 4), 10));
    let [doomed, kept] = [&greedy(&tokens(2, 3), 8000), &request].map(|request| engine.submit(request).unwrap());
    wait_for(&doomed, |event| matches!(event, Event::Token(_)));
    doomed.cancel();
    assert_eq!(Answer::read(&doomed).unwrap().done.reason, FinishReason::Cancelled);
    assert_eq!(Answer::read(&kept).unwrap(), ask(&machine.open(QWEN4, "max_context=8192"), &request));
}

fn a_cancelled_prompt_leaves_the_next_request_right(machine: &Machine) {
    let settings = "prefill=48 max_context=8192";
    let (engine, long) = (machine.open(QWEN4, settings), tokens(1, 8000));
    let stream = engine.submit(&greedy(&long, 1)).unwrap();
    wait_for(&stream, |event| matches!(event, Event::Progress { read: 1.., .. }));
    stream.cancel();
    assert_eq!(Answer::read(&stream).unwrap().done.reason, FinishReason::Cancelled);
    let next = greedy(&long[..20], 4);
    assert_eq!(ask(&engine, &next), ask(&machine.open(QWEN4, settings), &next));
    assert_eq!((engine.statistics().answers, engine.statistics().failures), (1, 0));
}

#[test]
fn a_cancelled_turn_falls_back_to_its_last_checkpoint() {
    let settings = "prefill=512 max_context=16384";
    let (engine, fresh) = (Machine::cpu().open(QWEN4, settings), Machine::cpu().open(QWEN4, settings));
    let opening = tokens(1, 20);
    ask(&engine, &greedy(&opening, 1));
    let stream = engine.submit(&greedy(&[&opening[..], &tokens(2, 16_000)].concat(), 1)).unwrap();
    wait_for(&stream, |event| matches!(event, Event::Progress { read: 21.., .. }));
    drop(stream);
    let next = greedy(&[&opening[..], &tokens(3, 5)].concat(), 4);
    let answer = ask(&engine, &next);
    assert_eq!(answer.cached(), 20);
    assert_eq!(answer, ask(&fresh, &next));
}

#[test]
fn a_long_prompt_does_not_freeze_a_short_one() {
    let engine = Machine::cpu().open(QWEN4, "parallel=2 max_context=32768");
    let long = engine.submit(&greedy(&tokens(1, 32_000), 1)).unwrap();
    wait_for(&long, |event| matches!(event, Event::Progress { read: 1.., .. }));
    assert_eq!(ask(&engine, &greedy(&tokens(2, 5), 8)).tokens.len(), 8);
    while let Some(event) = long.next_within(Duration::ZERO).unwrap() {
        assert!(matches!(event, Event::Progress { .. }), "the long prompt ended first");
    }
}

#[test]
fn a_full_queue_refuses_until_a_request_leaves_it() {
    let engine = Machine::cpu().open(QWEN4, "max_queue=1 max_context=100000");
    let endless = greedy(&tokens(1, 3), 99_000);
    let [_active, waiting] = [(); 2].map(|()| engine.submit(&endless).unwrap());
    assert_eq!(engine.submit(&endless).err().map(|error| error.kind()), Some(ErrorKind::Busy));
    assert_eq!(waiting.next_within(Duration::from_millis(1)).unwrap(), None);
    drop(waiting);
    assert!(engine.submit(&endless).is_ok());
}

#[test]
fn a_waker_announces_every_event_and_a_stream_outlives_its_engine() {
    let stream = Machine::cpu().open(QWEN4, "").submit(&greedy(&tokens(1, 3), 20)).unwrap();
    let (wake, woken) = channel();
    stream.set_waker(move || wake.send(()).unwrap_or_default());
    let events = woken.iter().flat_map(|()| std::iter::from_fn(|| stream.next_within(Duration::ZERO).unwrap()));
    let before_the_end = events.take_while(|event| !matches!(event, Event::Done(_)));
    assert_eq!(before_the_end.filter(|event| matches!(event, Event::Token(_))).count(), 20);
}

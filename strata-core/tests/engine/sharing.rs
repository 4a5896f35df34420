//! Several requests at once: shared windows, the pool of KV pages, the queue, and cancelling.

use std::sync::mpsc::{channel, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use strata_core::{Config, Constraint, Engine, ErrorKind, Event, FinishReason, Log, Plan, Request};
use strata_sim::{Knob, Simulator};

use crate::support::*;

on_every_backend!(
    requests_share_windows_and_keep_their_bits,
    a_text_is_the_same_alone_and_among_31_others,
    a_full_pool_suspends_an_answer_and_changes_no_bit,
    conversations_share_the_pages_of_their_system_prompt,
    cancelling_one_answer_leaves_another_unchanged,
    a_cancelled_prompt_leaves_the_next_request_right
);

/// What an engine did with requests that all waited before it began any.
struct Together {
    answers: Vec<Answer>,
    shared_a_window: bool,
    log: String,
}

fn ask_together(config: &mut Config, requests: &[Request]) -> Together {
    let lines = Arc::new(Mutex::new(String::new()));
    let written = lines.clone();
    config.set("prefill_timing", "on").unwrap();
    let log = Log::new(move |_, line| *written.lock().unwrap() += line);
    let engine = Engine::open_with(config, log, |_, _| true).unwrap();
    // It stands still in the log line of the first answer.
    let closed = lines.lock();
    let _first = engine.submit(&greedy(&[9], 1)).unwrap();
    let streams = Vec::from_iter(requests.iter().map(|request| engine.submit(request).unwrap()));
    drop(closed);

    // The last is read first: the others' readers are slow, and hold up nothing.
    let mut answers = Vec::from_iter(streams.iter().rev().map(|stream| Answer::read(stream).unwrap()));
    answers.reverse();
    let timings = answers.iter().map(|answer| answer.done.timings);
    let in_windows: Duration = timings.map(|part| part.verifying + part.sampling + part.drafting).sum();
    let log = lines.lock().unwrap().clone();
    Together { answers, shared_a_window: in_windows > engine.statistics().decode_time, log }
}

fn ask_each_alone(machine: &Machine, settings: &str, requests: &[Request]) -> Vec<Answer> {
    let engine = machine.open(QWEN4, &format!("{settings} prompt_cache=0"));
    requests.iter().map(|request| ask(&engine, request)).collect()
}

fn requests_share_windows_and_keep_their_bits(machine: &Machine) {
    let requests = [dictated(&tokens(1, 4), "012012012012"), greedy(&tokens(2, 9), 10), greedy(&tokens(3, 2), 8)];
    let together = ask_together(&mut machine.qwen4("parallel=3"), &requests);
    assert_eq!(together.answers, ask_each_alone(machine, "", &requests));
    assert!(together.shared_a_window);
}

fn a_text_is_the_same_alone_and_among_31_others(machine: &Machine) {
    // Two are read in chunks while others are decoded, and one is sampled.
    let length = |seed| if seed % 16 == 15 { 70 } else { 1 + seed as usize % 2 };
    let prompt = |seed| [vec![100 + seed as u32], tokens(seed, length(seed))].concat();
    let mut requests = Vec::from_iter((0..32).map(|seed| greedy(&prompt(seed), 4)));
    requests[0] = dictated(&prompt(0), "012012012012");
    requests[1].temperature = Some(1.0);
    requests[1].seed = Some(1);
    let together = ask_together(&mut machine.qwen4("parallel=32"), &requests);
    assert_eq!(together.answers, ask_each_alone(machine, "", &requests));
    assert!(together.shared_a_window);
}

#[test]
fn short_prompts_share_a_chunk_and_keep_their_bits_and_drafts() {
    for machine in Machine::gpus() {
        // The first has a checkpoint before its last turn, so the others end while it goes on.
        let turns = [tokens(1, 64), vec![297], tokens(2, 6)].concat();
        let requests = [greedy(&turns, 3), dictated(&tokens(3, 67), "012012"), greedy(&tokens(4, 70), 3)];
        let together = ask_together(&mut machine.qwen4("parallel=4"), &requests);
        assert_eq!(together.answers, ask_each_alone(&machine, "", &requests));
        let rows = |line: &str| line.split_once(" rows: ")?.0.parse::<usize>().ok();
        assert!(together.log.split("prefill_timing: ").filter_map(rows).max() > Some(200), "{}", together.log);
    }
}

fn a_full_pool_suspends_an_answer_and_changes_no_bit(machine: &Machine) {
    // Each begins in one page and needs a second, but the pool has only two.
    let requests = [dictated(&tokens(1, 200), &"012".repeat(18)), greedy(&tokens(2, 236), 9)];
    let alone = ask_each_alone(machine, "", &requests);
    // The suspended conversation is parked, or else computed again.
    for settings in ["", "parked_mib=0"] {
        let together = ask_together(&mut machine.qwen4(&format!("parallel=2 kv_pool=512 {settings}")), &requests);
        assert_eq!(together.answers, alone, "{settings}");
        assert!(together.log.contains("the KV pool is full"), "{settings}");
    }
}

#[test]
fn any_crowd_gets_through_the_least_pool_with_the_text_that_each_has_alone() {
    strata_sim::fuzz(6, |random| {
        let systems = [0, 260, 530].map(|length| tokens(random.u64(..), length));
        let request = |_| {
            let prompt = [&systems[random.usize(..3)][..], &tokens(random.u64(..), random.usize(1..240)), &[297, 60]];
            greedy(&prompt.concat(), random.usize(1..60))
        };
        let requests = Vec::from_iter((0..6).map(request));
        let caching = random.choice(["", "parked_mib=0", "parked_mib=3", "prompt_cache=0", "reproducible=on"]).unwrap();
        // On the CPU no kind of pass rounds differently.
        let settings = format!("max_context=850 kv_pool=850 parallel={} {caching}", random.usize(1..7));
        let together = ask_together(&mut Machine::cpu().qwen4(&settings), &requests);
        assert_eq!(together.answers, ask_each_alone(&Machine::cpu(), &settings, &requests), "{settings}");
    });
}

fn conversations_share_the_pages_of_their_system_prompt(machine: &Machine) {
    // Each has three pages, so without sharing the pool would hold only one at a time.
    let settings = "reproducible=on max_context=768 kv_pool=1280";
    let requests = [2, 3, 4].map(|seed| greedy(&[tokens(1, 530), tokens(seed, 3)].concat(), 6));
    let together = ask_together(&mut machine.qwen4(&format!("{settings} parallel=3")), &requests);
    assert_eq!(Vec::from_iter(together.answers.iter().map(Answer::cached)), [0, 528, 528]);
    assert!(together.shared_a_window && !together.log.contains("the KV pool is full"));
    assert_eq!(together.answers[2..], ask_each_alone(machine, settings, &requests[2..]));
}

#[test]
fn the_pool_grows_into_the_expert_cache_and_costs_a_lone_request_no_expert() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    let machine = Machine::of(&simulator);
    let config = |more| machine.qwen4(&format!("expert_cache=auto vram_reserve_mib=0 prefill=32 adapt_swaps=8 {more}"));
    let plan = |more| Plan::new(&config(more), &Log::default());
    let requests = [1, 2, 3, 4].map(|seed| greedy(&tokens(seed, 3), 5));
    let alone = ask_each_alone(&machine, "", &requests);

    let roomy = plan("parallel=1").unwrap();
    simulator.set(Knob::VramBytes, roomy.vram_bytes as i64 * 15 / 16);
    let [one, several] = ["parallel=1", "parallel=8"].map(|more| plan(more).unwrap().experts_in_vram);
    assert!(one == several && (1..roomy.experts).contains(&one), "{one} and {several} experts");
    assert_eq!(ask_together(&mut config("parallel=8"), &requests).answers, alone);
}

#[test]
fn chunks_shrink_while_a_long_prompt_fills_the_pool_and_change_no_bit() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    let settings = "max_context=32768 prefill=128 parallel=2 expert_cache=auto vram_reserve_mib=0 kv_resident=0";
    let config = Machine::of(&simulator).qwen4(&format!("{settings} prompt_cache=0 prefill_timing=on"));
    simulator.shrink_vram_while(|| Plan::new(&config, &Log::default()).is_ok());
    let (logged, lines) = channel();
    let log = Log::new(move |_, line| logged.send(line.to_owned()).unwrap_or_default());
    let engine = Engine::open_with(&config, log, |_, _| true).unwrap();
    let took_one_chunk = || lines.try_iter().filter(|line| line.contains(": 100 rows: ")).count() > 0;

    let short = greedy(&tokens(1, 100), 3);
    let alone = ask(&engine, &short);
    assert!(took_one_chunk());
    let long = engine.submit(&greedy(&tokens(2, 32_000), 1)).unwrap();
    wait_for(&long, |event| matches!(event, Event::Progress { read: 1.., .. }));
    assert_eq!(ask(&engine, &short), alone);
    assert!(!took_one_chunk());
}

#[test]
fn a_context_that_vram_cannot_hold_lies_in_ram() {
    strata_sim::needs_simulator!();
    let simulator = Simulator::default();
    let machine = Machine::of(&simulator);
    let settings = |more| format!("max_context=262144 vram_reserve_mib=0 prefill=32 {more}");
    let request = greedy(&tokens(1, 5), 3);
    let expected = ask(&machine.open(QWEN4, &settings("")), &request);
    let whole = Plan::new(&machine.qwen4(&settings("")), &Log::default()).unwrap();
    simulator.set(Knob::VramBytes, whole.vram_bytes as i64 * 3 / 4);
    assert_eq!(ask(&machine.open(QWEN4, &settings("")), &request), expected);
    let refused = Plan::new(&machine.qwen4(&settings("kv_resident=0")), &Log::default()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn thirty_two_streams_get_drafts() {
    let requests = Vec::from_iter((0..32).map(|seed| dictated(&tokens(seed, 3), &"012".repeat(5))));
    let together = ask_together(&mut Machine::cpu().qwen4("parallel=32"), &requests);
    assert_eq!(together.answers, ask_each_alone(&Machine::cpu(), "spec=1", &requests));
    assert!(together.answers.iter().any(|answer| answer.done.timings.drafts_accepted > 0));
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
fn cancelling_prompts_in_a_shared_chunk_leaves_the_others_and_later_ones_right() {
    for machine in Machine::gpus() {
        let requests = [1, 2].map(|seed| greedy(&tokens(seed, 66), 2));
        let alone = ask_each_alone(&machine, "", &requests);
        for cancelled in [1, 2] {
            // The engine stands still in each line of the log until that is taken.
            let (logged, lines) = sync_channel(0);
            let log = Log::new(move |_, line| logged.send(line.to_owned()).unwrap_or_default());
            let config = machine.qwen4("parallel=4 prefill_timing=on max_context=8192");
            let opening = std::thread::spawn(move || Engine::open_with(&config, log, |_, _| true).unwrap());
            while !opening.is_finished() {
                lines.recv_timeout(Duration::from_millis(1)).ok();
            }
            let engine = opening.join().unwrap();
            // While an answer waits, the chunk pauses after its first layer.
            let _endless = engine.submit(&greedy(&[8], 8000)).unwrap();
            let first = engine.submit(&greedy(&[9], 1)).unwrap();
            wait_for(&first, |event| matches!(event, Event::Token(_)));
            let streams = requests.each_ref().map(|request| engine.submit(request).unwrap());
            assert!(lines.iter().any(|line| line.contains("132 rows")));
            streams[..cancelled].iter().for_each(|stream| stream.cancel());
            drop(lines);

            let answers = streams.each_ref().map(|stream| Answer::read(stream).unwrap());
            assert!(answers[..cancelled].iter().all(|answer| answer.done.reason == FinishReason::Cancelled));
            assert_eq!(answers[cancelled..], alone[cancelled..]);
            assert_eq!(ask(&engine, &requests[1]).ids(), alone[1].ids());
        }
    }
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

//! What requests and the prefix cache take from the heap at their peaks, as a counting allocator sees it.

#[allow(dead_code, unused_macros)]
#[path = "engine/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};
use strata_core::protocol::{Api, Submission};
use strata_core::{Engine, Error, ErrorKind, Log, Request, Response};
use support::{Machine, QWEN4};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static TOTAL: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        TOTAL.fetch_add(layout.size(), Relaxed);
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The counts are the process's, so tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The most bytes that `work` adds to the heap at any moment.
fn peak_of(work: impl FnOnce()) -> usize {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    work();
    PEAK.load(Relaxed) - before
}

/// It computes almost nothing.
fn granite() -> Engine {
    Machine::cpu().open_file(&strata_sim::released("granite.gguf"), "max_context=4096")
}

/// The length of the response's text.
fn answer(engine: &Engine, request: Value) -> usize {
    let request = Request::from_value(request).unwrap();
    let (mut response, mut length) = (Response::new(engine, &request), 0);
    let read = engine.submit(&request).unwrap().read_all(|event| {
        for piece in response.collect_json(event).iter().flat_map(|json| json.pieces()) {
            length += piece.len();
        }
        Ok::<_, Error>(())
    });
    read.map(|_| length).unwrap()
}

fn chat(content: &str) -> Value {
    json!([{"role": "user", "content": content}])
}

#[test]
fn top_logprobs_take_far_less_than_their_text() {
    let _alone = alone();
    let engine = granite();
    let request = json!({"messages": chat("a"), "top_logprobs": 256, "max_tokens": 2000, "ignore_eos": true});
    let mut length = 0;
    let peak = peak_of(|| length = answer(&engine, request));
    assert!(length > 5_000_000 && peak < length / 4, "{peak} bytes for a text of {length}");
}

#[test]
fn an_answer_allocates_in_proportion_to_its_length() {
    let _alone = alone();
    let engine = granite();
    let [_, short, long] = [10, 300, 3000].map(|tokens| {
        let before = TOTAL.load(Relaxed);
        let request = json!({"messages": chat("a"), "max_tokens": tokens, "ignore_eos": true, "seed": 1,
            "top_logprobs": 5, "presence_penalty": 0.1, "stop": "never", "regex": "[a-z]{3000}"});
        answer(&engine, request);
        TOTAL.load(Relaxed) - before
    });
    assert!(long < 11 * short, "{short} bytes, and {long} for ten times the tokens");
}

#[test]
fn a_request_of_any_shape_is_refused_before_it_outgrows_the_budget() {
    let _alone = alone();
    // The engine stands still in the log line of one answer, so that the others are prepared and never read.
    let config = Machine::cpu().qwen4("prefill_timing=on request_memory_mib=32 max_context=1000000");
    let gate = Arc::new(Mutex::new(()));
    let passing = gate.clone();
    let engine = Engine::open_with(&config, Log::new(move |_, _| drop(passing.lock())), |_, _| true).unwrap();
    let first = Request::from_value(json!({"prompt": [1], "max_tokens": 1})).unwrap();
    let _closed = gate.lock();
    let _first = engine.submit(&first).unwrap();
    let repeat = |value: Value, count| Value::Array(vec![value; count]);
    let nested = |count| repeat(json!([[{"": 0}]]), count);
    let properties = |count| Value::from_iter((0..count).map(|index| (format!("p{index}"), json!({"type": "string"}))));
    let tool = |index| json!({"function": {"name": format!("f{index}"), "parameters": {"properties": properties(4)}}});
    let call = |arguments: Value| json!([{"function": {"name": "f", "arguments": arguments.to_string()}}]);
    let shapes: [(&str, &dyn Fn(usize) -> Value); 10] = [
        ("a word", &|count| json!({"prompt": "he".repeat(50 * count)})),
        ("prose", &|count| json!({"messages": chat(&"the é <|im_end|>\n".repeat(5 * count))})),
        ("tokens", &|count| json!({"prompt": repeat(json!(1), 20 * count)})),
        ("messages", &|count| json!({"messages": repeat(json!({"role": "user", "content": "a"}), count)})),
        ("tools", &|count| json!({"messages": chat("a"), "tools": Value::from_iter((0..count).map(tool))})),
        ("a schema", &|count| json!({"prompt": "a", "json_schema": {"properties": properties(count)}})),
        ("nesting", &|count| json!({"messages": chat("a"), "chat_template_kwargs": {"a": nested(count)}})),
        ("an unknown field", &|count| json!({"prompt": "a", "unknown": repeat(json!({"": [0]}), count)})),
        ("blocks", &|count| {
            let block = json!({"type": "tool_result", "content": [{"type": "text", "text": "a"}]});
            json!({"system": "a", "messages": [{"role": "user", "content": repeat(block, count)}]})
        }),
        ("arguments", &|count| {
            let message = json!({"role": "assistant", "tool_calls": call(json!({"a": repeat(json!([0]), count)}))});
            json!({"messages": [{"role": "user", "content": "a"}, message]})
        }),
    ];
    for (name, shape) in shapes {
        let read = |json| if name == "blocks" { Api::Messages.request(json) } else { Request::from_value(json) };
        let sizes = std::iter::successors(Some(100), |count| Some(count * 3 / 2));
        let refusal = sizes.take(20).find_map(|count| {
            let (text, mut outcome) = (shape(count).to_string(), Ok(()));
            let peak = peak_of(|| {
                let mut submission = Submission::new(&engine);
                let request = submission.parse(&text).and_then(read);
                outcome = request.and_then(|request| submission.submit(&request)).map(drop);
            });
            assert!(peak < 28 << 20, "{name} took {peak} bytes at a size of {count}");
            outcome.err()
        });
        let refusal = refusal.unwrap_or_else(|| panic!("{name} was never refused"));
        assert!(matches!(refusal.kind(), ErrorKind::InvalidInput | ErrorKind::Busy), "{name}: {refusal}");
        assert!(refusal.to_string().contains("request_memory_mib"), "{name}: {refusal}");
    }
}

#[test]
fn parking_keeps_to_its_budget_at_its_peak() {
    let _alone = alone();
    // Two conversations take turns, and each fills most of the budget.
    let take_turns = |engine: &Engine| {
        for (token, count) in [(100, 260), (101, 260), (100, 262)] {
            answer(engine, json!({"prompt": vec![token; count], "max_tokens": 1}));
        }
    };
    let [plain, caching] =
        [0, 1].map(|count| Machine::cpu().open(QWEN4, &format!("prompt_cache={count} parked_mib=2")));
    let cached = peak_of(|| take_turns(&caching)) - peak_of(|| take_turns(&plain));
    let planned = caching.plan().cache_ram_bytes as usize;
    assert_eq!(caching.statistics().cached_tokens, 260);
    assert!((2 << 20..=planned).contains(&cached), "{cached} bytes, where the plan says {planned}");
}

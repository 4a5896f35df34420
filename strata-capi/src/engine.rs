//! `strata_engine`: a loaded model.

use std::mem::MaybeUninit;

use strata_core::protocol::Submission;
use strata_core::{Engine, Request};

use crate::arguments::{Text, given};
use crate::config::strata_config;
use crate::error::{ErrorOut, call, make, quietly, strata_status};
use crate::plan::{release_plan, strata_plan};
use crate::request::strata_request;
use crate::results::Arena;
use crate::stream::strata_stream;

/// A loaded model that answers requests, several at once if the setting "parallel" allows.
pub struct strata_engine(pub(crate) Engine);

/// An engine's totals since it opened.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_statistics {
    /// Requests that are being answered now, and those that wait.
    active: usize,
    queued: usize,
    /// Answers that have ended, and accepted requests that failed.
    answers: u64,
    failures: u64,
    prompt_tokens: u64,
    cached_tokens: u64,
    completion_tokens: u64,
    drafts_offered: u64,
    drafts_accepted: u64,
    prompt_seconds: f64,
    decode_seconds: f64,
    /// Uses of an expert: in VRAM, read by the GPU over PCIe, or computed by the CPU.
    experts_from_vram: u64,
    experts_from_link: u64,
    experts_from_cpu: u64,
    expert_swaps: u64,
}

/// Loads the config's model, which may take minutes.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_open(
    config: Option<&strata_config>,
    engine: Option<&mut MaybeUninit<Box<strata_engine>>>,
    error: ErrorOut,
) -> strata_status {
    make("engine", engine, error, || {
        let config = given("config", config)?;
        let engine = Engine::open_with(&config.settings, config.log.clone(), |loaded, all| config.report(loaded, all));
        Ok(Box::new(strata_engine(engine?)))
    })
}

/// Another handle to the same model, for one user or tenant. What is submitted or scored through it shares cached
/// prefixes only with handles of the same name, made from the same scope, so that nobody can learn another's prompt
/// from cached_tokens or from timing. It loads nothing, and is freed with strata_engine_free.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_scoped(
    engine: Option<&strata_engine>,
    name: Text,
    scoped: Option<&mut MaybeUninit<Box<strata_engine>>>,
    error: ErrorOut,
) -> strata_status {
    make("scoped", scoped, error, || {
        Ok(Box::new(strata_engine(given("engine", engine)?.0.scoped(name.required("name")?))))
    })
}

/// Checks a request and queues it. Whatever its prompt shares with an earlier one of its scope needs no prefill.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_submit(
    engine: Option<&strata_engine>,
    request: Option<&strata_request>,
    stream: Option<&mut MaybeUninit<Box<strata_stream>>>,
    error: ErrorOut,
) -> strata_status {
    make("stream", stream, error, || {
        let engine = &given("engine", engine)?.0;
        strata_stream::start(engine, &mut Submission::new(engine), &given("request", request)?.finished()?)
    })
}

/// strata_request_from_json and strata_engine_submit in one.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_submit_json(
    engine: Option<&strata_engine>,
    json: Text,
    stream: Option<&mut MaybeUninit<Box<strata_stream>>>,
    error: ErrorOut,
) -> strata_status {
    make("stream", stream, error, || {
        let engine = &given("engine", engine)?.0;
        let mut submission = Submission::new(engine);
        let request = Request::from_value(submission.parse(json.required("json")?)?)?;
        strata_stream::start(engine, &mut submission, &request)
    })
}

/// The model's facts, the device in use and the memory taken, as of the load.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_plan(
    engine: Option<&strata_engine>,
    plan: Option<&mut MaybeUninit<*mut strata_plan>>,
    error: ErrorOut,
) -> strata_status {
    make("plan", plan, error, || Ok(release_plan(given("engine", engine)?.0.plan())))
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_statistics(
    engine: Option<&strata_engine>,
    statistics: Option<&mut MaybeUninit<*mut strata_statistics>>,
    error: ErrorOut,
) -> strata_status {
    make("statistics", statistics, error, || {
        let totals = given("engine", engine)?.0.statistics();
        Ok(Arena::release_one(|_| strata_statistics {
            active: totals.active,
            queued: totals.queued,
            answers: totals.answers,
            failures: totals.failures,
            prompt_tokens: totals.prompt_tokens,
            cached_tokens: totals.cached_tokens,
            completion_tokens: totals.completion_tokens,
            drafts_offered: totals.drafts_offered,
            drafts_accepted: totals.drafts_accepted,
            prompt_seconds: totals.prompt_time.as_secs_f64(),
            decode_seconds: totals.decode_time.as_secs_f64(),
            experts_from_vram: totals.experts_from_vram,
            experts_from_link: totals.experts_from_link,
            experts_from_cpu: totals.experts_from_cpu,
            expert_swaps: totals.expert_swaps,
        }))
    })
}

/// STRATA_OK, or the fault that has stopped the engine for good, such as a failed GPU or a changed model file.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_health(engine: Option<&strata_engine>, error: ErrorOut) -> strata_status {
    call(error, || given("engine", engine)?.0.health())
}

/// Gives VRAM back for other programs, once the requests in progress have ended. What is in RAM stays there.
/// The next request takes the VRAM again, and reads only the weights that have no copy in RAM.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_release_vram(engine: Option<&strata_engine>, error: ErrorOut) -> strata_status {
    call(error, || given("engine", engine)?.0.release_vram())
}

/// Takes it again now, so that the next request need not. After STRATA_OUT_OF_MEMORY it can be tried again.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_reclaim_vram(engine: Option<&strata_engine>, error: ErrorOut) -> strata_status {
    call(error, || given("engine", engine)?.0.reclaim_vram())
}

/// The model is unloaded once the engine's streams and scoped handles are freed too. Until then they go on.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_free(engine: Option<Box<strata_engine>>) {
    quietly(|| drop(engine));
}

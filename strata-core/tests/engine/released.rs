//! What the first release wrote, and a program that was written against it. Add to this file, but change nothing.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;
use strata_core::*;
use strata_sim::released;

use crate::support::{Machine, QWEN4, ask, greedy};

#[test]
fn every_setting_is_still_read() {
    let mut config = Config::load(Some(&released("every-setting.toml"))).unwrap();
    config.ignore_environment();
    assert_eq!(config.warnings().count(), 0);
    assert_eq!(["max_context", "kv", "spec"].map(|key| config.get(key).unwrap().value), ["4096", "int8", "4"]);
}

#[test]
fn the_run_config_opens_the_converted_model_with_the_same_scores() {
    let engine = Engine::open(&Config::load(Some(&released("strata.toml"))).unwrap()).unwrap();
    let expected: Value = serde_json::from_slice(&std::fs::read(released("granite.json")).unwrap()).unwrap();
    let prompt = engine.render(&Request::ask(expected["question"].as_str().unwrap())).unwrap();
    assert_eq!(Value::from(&prompt.tokens[..]), expected["ids"]);
    let scores = engine.score(&prompt.tokens).unwrap();
    for (index, &found) in scores.logprobs.iter().enumerate() {
        let expected = expected["logprobs"][index].as_f64().unwrap();
        assert!((f64::from(found) - expected).abs() < 2e-2, "token {index} has {found}, not {expected}");
    }
}

/// The profile was learned from this very prompt.
#[test]
fn the_expert_profile_still_puts_its_experts_in_vram() {
    for machine in Machine::gpus() {
        let profile = strata_sim::TempFile::default();
        std::fs::copy(released("experts.profile"), &profile).unwrap();
        let [without, with] = [String::new(), profile.path().display().to_string()].map(|path| {
            let engine = machine.open(QWEN4, &format!("adapt_swaps=0 pcie_frac=0 spec=1 expert_profile={path}"));
            ask(&engine, &greedy(&[40; 4], 8));
            engine.statistics().experts_from_vram
        });
        assert!(with > without * 3 / 2, "{with} uses from VRAM with it, and {without} without");
    }
}

/// It has only to compile.
#[expect(dead_code, unused_variables)]
fn the_rust_api(path: &Path, json: Value) -> Result<()> {
    let (mut config, log) = (Config::load(Some(path))?, Log::new(|level: Level, message: &str| {}));
    let levels = [Level::Debug, Level::Info, Level::Warning];
    Config::new().ignore_environment();
    config.set("key", "value")?;
    let _: (Option<&Path>, &[(String, String)]) = (config.path(), config.environment());
    let _: (Vec<&str>, Vec<Setting>) = (config.warnings().collect(), config.settings()?);
    let _: unsafe fn(&Config) = Config::apply_environment;
    let Setting { key, env, value, accepts, source, output, help, .. } = config.get("key")?;
    let _ =
        [Source::Default, Source::Architecture, Source::Config, Source::ConfigEnv, Source::Environment, Source::Set];
    let _ = ([Effect::Same, Effect::Rounding, Effect::Lossy], source.name(), output.name());
    let device = Device::list(&config)?.remove(0);
    let Device { backend, index, name, architecture, vram_bytes, integrated, selected, .. } = &device;
    let _: Vec<Setting> = device.settings(&config)?;
    self_check(&config, &log)?;

    let plan = Plan::new(&config, &log)?;
    let Plan { model, architecture, vocabulary, context, trained_context, parallel, draft_head, .. } = &plan;
    let Plan { device, on_gpu, fallback, ram_bytes, vram_bytes, experts, experts_in_vram, .. } = &plan;
    let engine = Engine::open(&config).or(Engine::open_with(&config, log, |done: u64, total: u64| true))?;
    let _: (&Plan, [Result<()>; 3]) = (engine.plan(), [engine.health(), engine.release_vram(), engine.reclaim_vram()]);
    let totals: Statistics = engine.statistics();
    let Statistics { active, queued, answers, failures, prompt_tokens, cached_tokens, completion_tokens, .. } = totals;
    let Statistics { drafts_offered, drafts_accepted, prompt_time, decode_time, expert_swaps, .. } = totals;
    let Statistics { experts_from_vram, experts_from_link, experts_from_cpu, vram_released, .. } = totals;

    let tokenizer: &Tokenizer = &Tokenizer::open(&config)?;
    let ids: Vec<u32> = engine.tokenizer().encode("text", false);
    let _: (String, &[u8], &[u32]) = (tokenizer.decode(&ids, true)?, tokenizer.bytes(0), tokenizer.end_tokens());
    let _: (usize, bool, Vec<f32>) = (tokenizer.vocabulary_size(), tokenizer.is_end(0), engine.logits(&ids)?);
    let mut options = ScoreOptions::default();
    options.logits = Some(Box::new(std::io::sink()));
    (options.first, options.draft_logits) = (1, None);
    let _: f64 = engine.score(&ids)?.perplexity();
    let Scores { logprobs, top, last_logits, .. } = engine.score_with(&ids, options)?;

    let _ = [Input::Messages(vec![json.clone()]), Input::Text("text".into()), Input::Tokens(ids)].map(Request::new);
    let _ = [ToolChoice::Auto, ToolChoice::None, ToolChoice::Required, ToolChoice::Named("tool".into())];
    let _ = [Constraint::JsonSchema(json.clone()), Constraint::Regex("a+".into())];
    let mut request = Request::from_json("{}").or(Request::from_value(json)).unwrap_or(Request::ask("why"));
    request.add_message("user", "text");
    let Request { input, max_tokens, stop, ignore_eos, temperature, top_k, top_p, min_p, seed, logprobs, .. } =
        &request;
    let Request { repetition_penalty, presence_penalty, frequency_penalty, logit_bias, pcie_frac, .. } = &request;
    let Request { tools, tool_choice, single_tool_call, constraint, template_variables, .. } = &request;
    let Request { thinking, reasoning_effort, reasoning_budget, .. } = &request;
    let Prompt { text, tokens, .. } = engine.render(&request)?;

    let (stream, mut response): (Stream, _) = (engine.submit(&request)?, Response::new(&engine, &request));
    stream.set_waker(|| {});
    stream.cancel();
    let event = stream.next_within(Duration::ZERO)?.unwrap_or(stream.next()?);
    let _: [Option<Value>; 2] = [response.chunk(&event), response.collect(&event)];
    match event {
        Event::Progress { read, total } => {}
        Event::Token(Token { id, logprob, top, .. }) => {}
        Event::Reasoning(text) | Event::Text(text) => {}
        Event::ToolCall(ToolCall { id, name, arguments, .. }) => {}
        Event::Done(Done { reason, stop_string, usage, timings, .. }) => {}
        _ => {}
    }
    let done: Done = stream.read_all(|event: &Event| Ok::<_, Error>(()))?;
    let _: (f64, f64, &str) = (done.prompt_speed(), done.decode_speed(), done.reason.name());
    let _ = [FinishReason::Stop, FinishReason::Length, FinishReason::ToolCalls, FinishReason::Cancelled];
    let Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens, .. } = done.usage;
    let Timings { queued, prompt, decode, verifying, sampling, drafting, .. } = done.timings;
    let Timings { windows, drafts_offered, drafts_accepted, .. } = done.timings;

    use ErrorKind::{Busy, Cancelled, ContextFull, File, Internal, InvalidInput, Numeric, OutOfMemory};
    let _ =
        [InvalidInput, ErrorKind::Config, File, ContextFull, OutOfMemory, ErrorKind::Device, Numeric, Busy, Cancelled];
    let _: bool = Error::new(Internal, "message").kind().is_user_error();
    Ok(())
}

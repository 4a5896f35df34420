//! The lines that `prefill_timing` and `decode_timing` log for each answer.

use std::time::Duration;

use super::{Done, Timings, Usage};
use crate::backend::Counters;

pub fn prompt(done: &Done) -> String {
    let Usage { prompt_tokens, cached_tokens, .. } = done.usage;
    let milliseconds = done.timings.prompt.as_secs_f64() * 1e3;
    let speed = done.prompt_speed();
    format!("prompt: {prompt_tokens} tokens, {cached_tokens} of them cached, in {milliseconds:.1} ms; {speed:.1} tok/s")
}

/// `before` and `after` are the backend's counters at the first and the last token.
pub fn decode(done: &Done, before: &Counters, after: &Counters) -> String {
    let Timings { windows, drafts_offered, drafts_accepted, verifying, sampling, drafting, decode, .. } = done.timings;
    let per_window = |amount: f64| amount / windows.max(1) as f64;
    let milliseconds = |time: Duration| per_window(time.as_secs_f64() * 1e3);
    let [vram, pcie, cpu] = [
        after.routed_to_vram - before.routed_to_vram,
        after.routed_over_pcie - before.routed_over_pcie,
        after.routed_to_cpu - before.routed_to_cpu,
    ];
    let percent = |uses: u64| 100.0 * uses as f64 / (vram + pcie + cpu).max(1) as f64;
    let on_expert_gpus = match after.routed_to_expert_gpus - before.routed_to_expert_gpus {
        0 => String::new(),
        uses => format!("; {:.1}% in the VRAM of expert_gpus", percent(uses)),
    };
    let from_files = match after.bytes_from_files - before.bytes_from_files {
        0 => String::new(),
        bytes => format!("; {:.1} MiB a window from the files", per_window(bytes as f64 / f64::from(1 << 20))),
    };
    format!(
        "decode: {} tokens in {windows} windows; {:.1} tok/s. A window: {:.2} rows, {:.2} tokens, {:.2} ms = verify {:.2} \
         (CPU experts {:.2}) + sample {:.2} + draft {:.2}; {:.1} swaps. Experts: {:.1}% VRAM, {:.1}% PCIe, {:.1}% CPU\
         {on_expert_gpus}{from_files}",
        done.usage.completion_tokens,
        done.decode_speed(),
        per_window((windows + drafts_offered) as f64),
        per_window((windows + drafts_accepted) as f64),
        milliseconds(decode),
        milliseconds(verifying),
        per_window((after.cpu_expert_seconds - before.cpu_expert_seconds) * 1e3),
        milliseconds(sampling),
        milliseconds(drafting),
        per_window((after.swaps - before.swaps) as f64),
        percent(vram),
        percent(pcie),
        percent(cpu),
    )
}

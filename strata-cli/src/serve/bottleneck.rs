//! What limits an engine's speed, and what would help, judged from its totals since it was loaded.

use strata_core::{Activity, Plan};

use crate::console::size;

/// Bytes a second of a good SSD.
const DISK_SPEED: f64 = 3e9;
/// A share of the time, or of the VRAM, that is worth a change.
const NOTABLE: f64 = 0.15;
/// A fetch costs several times a hit, so this share of them is notable.
const NOTABLE_MISSES: f64 = 0.03;
/// Less time than this in prefill keeps nobody waiting.
const NOTABLE_SECONDS: f64 = 5.0;

pub struct Bottleneck {
    pub name: &'static str,
    pub cause: String,
    pub remedy: String,
}

#[derive(Default)]
pub struct Workload {
    on_gpu: bool,
    /// Why no GPU is used.
    fallback: Option<String>,
    has_draft_head: bool,
    waiting: usize,
    tokens: f64,
    decode_seconds: f64,
    prefill_seconds: f64,
    cpu_seconds: f64,
    bytes_from_files: f64,
    /// Shares of the experts that decoding used.
    over_pcie: f64,
    on_cpu: f64,
    /// Bytes of VRAM.
    kv_cache: u64,
    expert_cache: u64,
}

impl Workload {
    pub fn new(plan: &Plan, Activity { totals, vram, .. }: &Activity) -> Self {
        let uses = (totals.experts_from_vram + totals.experts_from_link + totals.experts_from_cpu).max(1) as f64;
        Self {
            on_gpu: plan.on_gpu,
            fallback: plan.fallback.clone(),
            has_draft_head: plan.draft_head,
            waiting: totals.queued,
            tokens: totals.completion_tokens as f64,
            decode_seconds: totals.decode_time.as_secs_f64(),
            prefill_seconds: totals.prompt_time.as_secs_f64(),
            cpu_seconds: totals.cpu_expert_time.as_secs_f64(),
            bytes_from_files: totals.bytes_from_files as f64,
            over_pcie: totals.experts_from_link as f64 / uses,
            on_cpu: totals.experts_from_cpu as f64 / uses,
            kv_cache: vram.kv_cache,
            expert_cache: vram.experts,
        }
    }

    pub fn bottleneck(&self) -> Bottleneck {
        let found = |name, cause: String, remedy: &str| Bottleneck { name, cause, remedy: remedy.into() };
        let percent = |share: f64| format!("{:.0}%", 100.0 * share.min(1.0));
        if self.waiting > 0 {
            let cause = "Requests wait for their turn.".into();
            found("queue", cause, "A higher `parallel` answers more at once, and they share each read of the weights.")
        } else if self.bytes_from_files / DISK_SPEED > NOTABLE * self.decode_seconds {
            let per_token = size((self.bytes_from_files / self.tokens.max(1.0)) as u64);
            let cause = format!("The disk limits the speed: each token reads {per_token} of experts that RAM lacks.");
            found("disk", cause, "More RAM would help most, or a higher `resident_budget_gib` if some is free.")
        } else if !self.on_gpu {
            let cause = "The CPU and its RAM limit the speed, as they compute the whole model.".into();
            let remedy = match &self.fallback {
                Some(reason) => format!("A GPU would help most, but {reason}."),
                None => "A GPU would help most: set `backend = auto`.".into(),
            };
            found("cpu", cause, &remedy)
        } else if self.decode_seconds == 0.0 {
            found("unknown", "Nothing has been decoded yet.".into(), "Ask something to see what limits the speed.")
        } else if self.prefill_seconds > self.decode_seconds.max(NOTABLE_SECONDS) {
            let share = percent(self.prefill_seconds / (self.prefill_seconds + self.decode_seconds));
            let remedy =
                "Prompts that begin alike skip their common part, and `conversation_dir` keeps it across restarts.";
            found("prefill", format!("Prefill limits the speed: prompts take {share} of the time."), remedy)
        } else if self.on_cpu >= self.over_pcie && self.cpu_seconds > NOTABLE * self.decode_seconds {
            let cause = format!(
                "The CPU limits the speed: it computes {} of the experts, and is busy with them {} of the time.",
                percent(self.on_cpu),
                percent(self.cpu_seconds / self.decode_seconds)
            );
            found("cpu_experts", cause, &self.fewer_misses("faster RAM and more cores"))
        } else if self.over_pcie > NOTABLE_MISSES {
            let cause =
                format!("PCIe limits the speed: {} of the experts are fetched from RAM.", percent(self.over_pcie));
            found("pcie", cause, &self.fewer_misses("a faster PCIe slot"))
        } else {
            let cause = "The GPU limits the speed, as few experts are missing from its VRAM.".into();
            let remedy = match self.has_draft_head {
                true => "A card with faster VRAM would help, or a smaller weight format.",
                false => "If the model has an MTP head, `mtp` with `spec` above 1 gives several tokens a pass.",
            };
            found("gpu", cause, remedy)
        }
    }

    fn fewer_misses(&self, upgrade: &str) -> String {
        if self.kv_cache as f64 > NOTABLE * self.expert_cache as f64 {
            let kv_cache = size(self.kv_cache);
            format!(
                "The KV cache takes {kv_cache} of VRAM, and `kv = int8` or a lower `max_context` leaves more to experts."
            )
        } else {
            format!("More VRAM would help most, such as a second card in `expert_gpus`, and then {upgrade}.")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_is_named_with_its_figure_and_its_remedy() {
        let gpu = || Workload {
            on_gpu: true,
            tokens: 1024.0,
            decode_seconds: 10.0,
            expert_cache: 8 << 30,
            ..Workload::default()
        };
        for (workload, name, words) in [
            (Workload { decode_seconds: 0.0, ..gpu() }, "unknown", "Ask something"),
            (Workload { waiting: 2, ..gpu() }, "queue", "`parallel`"),
            (Workload { bytes_from_files: f64::from(1 << 30) * 20.0, ..gpu() }, "disk", "20 MiB"),
            (Workload { bytes_from_files: 1e6, ..gpu() }, "gpu", "`mtp`"),
            (Workload { has_draft_head: true, on_cpu: 0.04, cpu_seconds: 1.0, ..gpu() }, "gpu", "faster VRAM"),
            (Workload { on_gpu: false, fallback: Some("none was found".into()), ..gpu() }, "cpu", "but none was found"),
            (Workload { prefill_seconds: 30.0, ..gpu() }, "prefill", "75%"),
            (Workload { on_cpu: 0.2, over_pcie: 0.1, cpu_seconds: 6.0, ..gpu() }, "cpu_experts", "60% of the time"),
            (Workload { over_pcie: 0.2, ..gpu() }, "pcie", "`expert_gpus`"),
            (Workload { over_pcie: 0.2, kv_cache: 3 << 30, ..gpu() }, "pcie", "3.0 GiB of VRAM"),
        ] {
            let found = workload.bottleneck();
            let text = format!("{} {}", found.cause, found.remedy);
            assert!(found.name == name && text.contains(words), "{name}, {words}: {text}");
        }
    }
}

//! `/live`: the figures of the page's live view. They are totals, and name no client or request.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};
use strata_core::{Activity, Engine, ExpertUse, Tier};

use super::Server;
use super::bottleneck::Workload;
use super::failure::{Failure, reply};
use super::guard::Client;

/// Looking neither loads a model nor keeps it loaded.
pub async fn live(
    State(server): State<Arc<Server>>,
    Extension(client): Extension<Client>,
    name: Option<Path<String>>,
) -> Result<Response, Failure> {
    let model = &server.models.list[server.models.find(name.as_ref().map(|name| name.as_str()))?];
    let view = model.inspect(|engine| describe(&client.engine(engine), server.guard.has_several_keys()));
    Ok(reply(view.unwrap_or_else(|| json!({"model": model.name, "loaded": false}))))
}

fn describe(engine: &Engine, is_shared: bool) -> Value {
    let plan = engine.plan();
    let activity = engine.activity();
    let bottleneck = Workload::new(plan, &activity).bottleneck();
    let Activity { totals, vram, ram, experts, .. } = activity;
    // An expert profile carries one user's routing over to the engine that is loaded for the next.
    let experts = experts.filter(|_| !is_shared);
    json!({
        "model": plan.model,
        "loaded": true,
        "device": plan.device,
        "on_gpu": plan.on_gpu,
        "draft_head": plan.draft_head,
        "bottleneck": {"name": bottleneck.name, "cause": bottleneck.cause, "remedy": bottleneck.remedy},
        "queue": {"slots": plan.parallel, "active": totals.active, "waiting": totals.queued},
        "vram": vram,
        "ram": ram,
        "prefix_cache_bytes": plan.cache_ram_bytes,
        "request_bytes": totals.request_bytes,
        "totals": {
            "completion_tokens": totals.completion_tokens,
            "decode_seconds": totals.decode_time.as_secs_f64(),
            "prompt_tokens": totals.prompt_tokens,
            "cached_tokens": totals.cached_tokens,
            "prompt_seconds": totals.prompt_time.as_secs_f64(),
            "drafts_offered": totals.drafts_offered,
            "drafts_accepted": totals.drafts_accepted,
            "experts_from_vram": totals.experts_from_vram,
            "experts_from_link": totals.experts_from_link,
            "experts_from_cpu": totals.experts_from_cpu,
        },
        "experts": experts.map(|layers| Value::from_iter(layers.into_iter().map(map_row))),
    })
}

/// A layer's experts, hottest first, with a character for each in `heat` and in `tiers`.
fn map_row(mut experts: Vec<ExpertUse>) -> Value {
    experts.sort_by(|a, b| b.rows.total_cmp(&a.rows));
    let mean = experts.iter().map(|expert| expert.rows).sum::<f32>() / experts.len() as f32;
    // The mean is 5, and a factor of two makes two steps.
    let heat = |expert: &ExpertUse| char::from(b'0' + (5.5 + 2.0 * (expert.rows / mean).log2()).clamp(0.0, 9.0) as u8);
    let tier = |expert: &ExpertUse| match expert.tier {
        Tier::Vram => 'v',
        Tier::Ram => 'r',
        _ => 'f',
    };
    json!({"heat": String::from_iter(experts.iter().map(heat)), "tiers": String::from_iter(experts.iter().map(tier))})
}

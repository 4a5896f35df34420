//! The routes that describe the server: its model, its health and its totals.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_core::Plan;

use super::Server;
use super::failure::{Failure, reply};

/// With the fields of both APIs. A model's date is unknown, for which both use the epoch.
fn describe(plan: &Plan) -> Value {
    json!({
        "id": plan.model,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "type": "model",
        "display_name": plan.model,
        "created_at": "1970-01-01T00:00:00Z",
        "context_length": plan.context,
    })
}

pub async fn models(State(server): State<Arc<Server>>) -> Response {
    let plan = server.engine.plan();
    let name = &plan.model;
    reply(json!({"object": "list", "data": [describe(plan)], "has_more": false, "first_id": name, "last_id": name}))
}

/// Every name means the one model, as it does in a request.
pub async fn model(State(server): State<Arc<Server>>) -> Response {
    reply(describe(server.engine.plan()))
}

pub async fn health(State(server): State<Arc<Server>>) -> Result<Response, Failure> {
    server.engine.health().map_err(|cause| Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause.to_string()))?;
    Ok(reply(json!({"status": "ok"})))
}

/// In Prometheus's text format.
pub async fn metrics(State(server): State<Arc<Server>>) -> Response {
    let totals = server.engine.statistics();
    let plan = server.engine.plan();
    let metrics = [
        ("slots", "Requests that can be answered at once.", plan.parallel as f64),
        ("requests_active", "Requests that have a slot.", totals.active as f64),
        ("requests_queued", "Requests that wait for a slot.", totals.queued as f64),
        ("request_memory_bytes", "RAM that requests have reserved.", totals.request_bytes as f64),
        ("answers_total", "Answers that have ended, the cancelled ones included.", totals.answers as f64),
        ("failures_total", "Accepted requests that ended in an error.", totals.failures as f64),
        ("prompt_tokens_total", "Tokens in prompts.", totals.prompt_tokens as f64),
        ("cached_tokens_total", "Prompt tokens that came from the prefix cache.", totals.cached_tokens as f64),
        ("completion_tokens_total", "Tokens in answers.", totals.completion_tokens as f64),
        ("drafts_offered_total", "Drafts that joined a window.", totals.drafts_offered as f64),
        ("drafts_accepted_total", "Drafts that were right.", totals.drafts_accepted as f64),
        ("prompt_seconds_total", "Time spent on prompts.", totals.prompt_time.as_secs_f64()),
        ("decode_seconds_total", "Time spent on windows and drafts.", totals.decode_time.as_secs_f64()),
        ("experts_from_vram_total", "Uses of an expert in VRAM while decoding.", totals.experts_from_vram as f64),
        ("experts_from_link_total", "Uses of an expert over PCIe while decoding.", totals.experts_from_link as f64),
        ("experts_from_cpu_total", "Uses of an expert on the CPU while decoding.", totals.experts_from_cpu as f64),
        ("expert_swaps_total", "Experts swapped into VRAM while decoding.", totals.expert_swaps as f64),
    ];
    let lines = metrics.map(|(name, help, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}\nstrata_{name} {value}\n")
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], lines.concat()).into_response()
}

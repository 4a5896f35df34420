//! The routes for one stored response.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use strata_core::Engine;

use super::Server;
use super::failure::{Failure, reply};

pub async fn get(
    State(server): State<Arc<Server>>,
    Extension(engine): Extension<Engine>,
    Path(id): Path<String>,
) -> Result<Response, Failure> {
    server.store.get(&engine, &id).map(reply).ok_or_else(|| unknown(&id))
}

pub async fn delete(
    State(server): State<Arc<Server>>,
    Extension(engine): Extension<Engine>,
    Path(id): Path<String>,
) -> Result<Response, Failure> {
    match server.store.delete(&engine, &id) {
        true => Ok(reply(json!({"id": id, "object": "response", "deleted": true}))),
        false => Err(unknown(&id)),
    }
}

fn unknown(id: &str) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, format!("no stored response has the id {id:.100}"))
}

//! The routes for one stored response.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;

use super::Server;
use super::failure::{Failure, reply};
use super::guard::Client;

pub async fn get(
    State(server): State<Arc<Server>>,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<Response, Failure> {
    server.store.get(client.scope(), &id).map(reply).ok_or_else(|| unknown(&id))
}

pub async fn delete(
    State(server): State<Arc<Server>>,
    Extension(client): Extension<Client>,
    Path(id): Path<String>,
) -> Result<Response, Failure> {
    match server.store.delete(client.scope(), &id) {
        true => Ok(reply(json!({"id": id, "object": "response", "deleted": true}))),
        false => Err(unknown(&id)),
    }
}

fn unknown(id: &str) -> Failure {
    Failure::new(StatusCode::NOT_FOUND, format!("no stored response has the id {id:.100}"))
}

//! The chat page. Its files are part of the program, and hold nothing that needs a key.

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::failure;

/// The page loads nothing from elsewhere and runs no script but its own, whatever a model writes.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct File {
    name: &'static str,
    media_type: &'static str,
    text: &'static str,
}

static FILES: &[File] = include!(concat!(env!("OUT_DIR"), "/page.rs"));

fn find(path: &str) -> Option<&'static File> {
    let name = if path == "/" { "index.html" } else { path.strip_prefix("/page/")? };
    FILES.iter().find(|file| file.name == name)
}

pub fn has_file(path: &str) -> bool {
    find(path).is_some()
}

pub async fn file(request: Request) -> Response {
    let Some(file) = find(request.uri().path()) else { return failure::unknown_route(request).await.into_response() };
    let headers = [
        (header::CONTENT_TYPE, file.media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, file.text).into_response()
}

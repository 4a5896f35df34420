//! Errors over HTTP, each in the shape of the API that was called.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use strata_core::Error;
use strata_core::protocol::{Api, ApiError};

/// The API in whose shape and words a request's errors come.
pub fn api_of(request: &Request) -> Api {
    match request.uri().path() {
        path if path.starts_with("/v1/messages") => Api::Messages,
        _ if request.headers().contains_key("anthropic-version") => Api::Messages,
        path if path.starts_with("/v1/responses") => Api::Responses,
        "/v1/completions" => Api::Completions,
        _ => Api::ChatCompletions,
    }
}

/// As a response it has no body yet: [`Failure::shape`] gives it one on the way out.
#[derive(Clone)]
pub struct Failure(pub ApiError);

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self(ApiError::new(status.as_u16(), message))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
    }

    /// Gives a failure its body, and leaves any other response as it is.
    pub fn shape(response: Response, api: Api) -> Response {
        let Some(failure) = response.extensions().get::<Self>() else { return response };
        let body = reply(failure.0.body(api));
        let (mut head, _) = response.into_parts();
        head.headers.remove(header::CONTENT_LENGTH);
        if head.status == StatusCode::TOO_MANY_REQUESTS {
            head.headers.insert(header::RETRY_AFTER, HeaderValue::from(1));
        }
        (head, body).into_response()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response =
            StatusCode::from_u16(self.0.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR).into_response();
        response.extensions_mut().insert(self);
        response
    }
}

pub fn reply(body: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

pub async fn unknown_route(request: Request) -> Failure {
    let hint = "the main routes are /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages and /v1/models";
    Failure::new(StatusCode::NOT_FOUND, format!("there is nothing at {}; {hint}", request.uri().path()))
}

pub async fn wrong_method(request: Request) -> Failure {
    Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {}", request.uri().path(), request.method()))
}

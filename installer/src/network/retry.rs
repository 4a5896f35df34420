//! Which failures may pass, and how long to wait for that. The statuses and pauses are those of the hub's own client.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use ureq::Body;
use ureq::http::Response;

use super::header;
use crate::environment;

const PASSING_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
const PAUSE_SECONDS: [u64; 5] = [1, 2, 4, 8, 8];
/// The hub counts requests in windows of five minutes. Nobody would sit through much more.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// A failure of the network or the server that may pass.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Outage {
    cause: String,
    /// How long the server asks to be left alone.
    wait: Option<Duration>,
}

impl Outage {
    pub(super) fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), wait: None }
    }
}

/// The response to a request, or an error that is an [`Outage`] if another try may do better.
pub fn classify(url: &str, outcome: Result<Response<Body>, ureq::Error>) -> Result<Response<Body>> {
    use ureq::Error::*;
    match outcome {
        Ok(response) if PASSING_STATUSES.contains(&response.status().as_u16()) => {
            let cause = format!("{url} answered {}", response.status());
            Err(Outage { cause, wait: requested_wait(&response, SystemTime::now()) }.into())
        }
        Ok(response) => Ok(response),
        Err(error) => {
            let cause = format!("cannot reach {url}{}: {error}", environment::network_variables());
            Err(match error {
                // This is how a refused certificate arrives.
                Io(error) if error.kind() == ErrorKind::InvalidData => anyhow!(cause),
                Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | Protocol(_) => Outage::new(cause).into(),
                _ => anyhow!(cause),
            })
        }
    }
}

/// From `Retry-After`, which holds seconds or a date, or from the hub's `RateLimit: "resolvers";r=0;t=55`.
fn requested_wait(response: &Response<Body>, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text| Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    let retry_after = header(response, "retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    let limit = header(response, "ratelimit").unwrap_or_default().split(';').map(str::trim);
    let is_used_up = limit.clone().any(|part| part == "r=0");
    let reset = limit.filter(|_| is_used_up).find_map(|part| seconds(part.strip_prefix("t=")?));
    retry_after.max(reset)
}

/// Counts the failures in a row.
#[derive(Default)]
pub struct Retries(usize);

impl Retries {
    /// Sleeps until the next try is due, or gives the error back if there is to be none.
    pub fn wait(&mut self, error: anyhow::Error) -> Result<()> {
        let (Some(outage), Some(&pause)) = (error.downcast_ref::<Outage>(), PAUSE_SECONDS.get(self.0)) else {
            return Err(error);
        };
        let wait = outage.wait.unwrap_or(Duration::from_secs(pause));
        if wait > LONGEST_WAIT {
            let minutes = wait.as_secs().div_ceil(60);
            return Err(Outage::new(format!("{outage}, and asks for a pause of {minutes} minutes")).into());
        }
        eprintln!("warning: {outage}; trying again in {:.0} s", wait.as_secs_f64());
        thread::sleep(wait);
        self.0 += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_names_its_pause_in_seconds_by_a_date_or_by_its_rate_limit() {
        let now = httpdate::parse_http_date("Wed, 21 Oct 2026 07:28:00 GMT").unwrap();
        for (name, value, seconds) in [
            ("Retry-After", "12", Some(12)),
            ("Retry-After", "Wed, 21 Oct 2026 07:29:30 GMT", Some(90)),
            ("Retry-After", "Wed, 21 Oct 2026 07:00:00 GMT", Some(0)),
            ("Retry-After", "soon", None),
            ("RateLimit", "\"resolvers\";r=0;t=55", Some(55)),
            ("RateLimit", "\"resolvers\";r=2999;t=55", None),
        ] {
            let response = Response::builder().header(name, value).body(Body::builder().data("")).unwrap();
            assert_eq!(requested_wait(&response, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}

//! The diagnostics that settings ask for: time by operation, and the first value that is not finite.

use std::time::{Duration, Instant};

use crate::Log;
use crate::backend::{MAX_WINDOW, Pass};
use crate::config::Settings;

/// The time of one kind of pass.
struct Times {
    kind: &'static str,
    wanted: bool,
    operations: Vec<(&'static str, Duration)>,
}

pub struct Watch {
    log: Log,
    check_values: bool,
    /// Of windows, and of longer passes.
    times: [Times; 2],
    // The pass in progress.
    is_long: bool,
    since: Instant,
    step: usize,
    is_finite: bool,
}

impl Watch {
    pub fn new(settings: &Settings, log: &Log) -> Self {
        let times = [("windows", settings.decode_timing), ("prompt passes", settings.prefill_timing)];
        Self {
            log: log.clone(),
            check_values: settings.dbg_nan,
            times: times.map(|(kind, wanted)| Times { kind, wanted, operations: Vec::new() }),
            is_long: false,
            since: Instant::now(),
            step: 0,
            is_finite: true,
        }
    }

    pub fn begin(&mut self, pass: &Pass) {
        self.is_long = pass.rows.len() > MAX_WINDOW;
        self.since = Instant::now();
        self.step = 0;
        self.is_finite = true;
    }

    /// An operation has ended and left these values.
    pub fn note(&mut self, operation: &'static str, values: &[f32]) {
        self.step += 1;
        if self.check_values && self.is_finite && !values.iter().all(|value| value.is_finite()) {
            self.is_finite = false;
            self.log.warn(format_args!("a value that is not finite first appears in step {}, {operation}", self.step));
        }
        if let Times { wanted: true, operations, .. } = &mut self.times[usize::from(self.is_long)] {
            let began = std::mem::replace(&mut self.since, Instant::now());
            match operations.iter_mut().find(|(name, _)| *name == operation) {
                Some((_, total)) => *total += self.since - began,
                None => operations.push((operation, self.since - began)),
            }
        }
    }

    /// Logs the times since the last report.
    pub fn report(&mut self) {
        for Times { kind, operations, .. } in self.times.iter_mut().filter(|times| !times.operations.is_empty()) {
            operations.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
            let parts: Vec<_> = operations.drain(..).map(|(name, time)| format!("{name} {time:.1?}")).collect();
            self.log.info(format_args!("CPU time in {kind}: {}", parts.join(", ")));
        }
    }
}

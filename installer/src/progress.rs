//! Progress on stderr: a bar on a terminal, an occasional line in a log, or JSON lines for a frontend.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use derive_more::Display;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::json;

/// A size in decimal units, as disks and download pages give it.
pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.1} GB", bytes / 1e9),
        bytes @ 1e6.. => format!("{:.0} MB", bytes / 1e6),
        bytes => format!("{:.0} kB", (bytes / 1e3).ceil()),
    }
}

pub const GIB: u64 = 1 << 30;

pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}

/// A fact and its source, or a choice and its reason.
#[derive(Debug, Clone, Display, Serialize)]
#[display("  {topic:<10}{text} ({reason})")]
pub struct Line {
    pub topic: String,
    pub text: String,
    pub reason: String,
}

impl Line {
    pub fn new(topic: &str, text: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { topic: topic.into(), text: text.into(), reason: reason.into() }
    }
}

/// Who reads the progress.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Person,
    /// Gets one JSON object a line, on stdout.
    Program,
}

/// Whether several steps are writing to the terminal, which lines survive and a bar does not.
static IS_TERMINAL_SHARED: AtomicBool = AtomicBool::new(false);

pub fn share_terminal(is_shared: bool) {
    IS_TERMINAL_SHARED.store(is_shared, Ordering::Relaxed);
}

/// One step of known length.
pub struct Progress {
    verb: &'static str,
    subject: String,
    audience: Audience,
    bar: Option<ProgressBar>,
    reported: Option<(Instant, u64)>,
}

impl Progress {
    pub fn new(audience: Audience, verb: &'static str, subject: impl Into<String>) -> Self {
        Self { verb, subject: subject.into(), audience, bar: None, reported: None }
    }

    /// Reports bytes done.
    pub fn bytes(&mut self, done: u64, total: u64) {
        self.report(done, total, "{decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}", size);
    }

    /// Reports items done.
    pub fn count(&mut self, done: usize, total: usize) {
        self.report(done as u64, total as u64, "{pos}/{len} {elapsed}", |count| count.to_string());
    }

    fn report(&mut self, done: u64, total: u64, figures: &str, amount: fn(u64) -> String) {
        let Self { verb, subject, .. } = self;
        let has_terminal = io::stderr().is_terminal() && !IS_TERMINAL_SHARED.load(Ordering::Relaxed);
        if self.audience == Audience::Person && has_terminal {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {figures}"));
                let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
                let bar = ProgressBar::new(total).with_finish(ProgressFinish::Abandon);
                bar.with_style(style).with_message(format!("{verb} {subject}"))
            });
            bar.set_position(done);
            return;
        }
        let pause = Duration::from_millis(if self.audience == Audience::Program { 200 } else { 5000 });
        if self.reported.is_some_and(|(when, then)| then == done || (done < total && when.elapsed() < pause)) {
            return;
        }
        self.reported = Some((Instant::now(), done));
        match self.audience {
            Audience::Person => eprintln!("{verb} {subject}: {} of {}", amount(done), amount(total)),
            Audience::Program => {
                let event = json!({"event": verb.to_lowercase(), "file": subject, "bytes": done, "total": total});
                // The work goes on if its reader has gone.
                writeln!(io::stdout(), "{event}").ok();
            }
        }
    }
}

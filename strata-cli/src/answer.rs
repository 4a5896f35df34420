//! An answer on the console: its text goes to stdout, and its progress and reasoning to stderr.

use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use strata_core::{Done, Engine, Event, FinishReason, Request, Result, Stream};

use crate::console;

/// How soon an interrupt is noticed.
const POLL: Duration = Duration::from_millis(50);

pub struct Answer {
    pub text: String,
    pub reasoning: String,
    pub done: Done,
}

/// Shows an answer as it is written. It ends early once `interrupted` is set.
pub fn show(engine: &Engine, request: &Request, interrupted: &AtomicBool) -> Result<Answer> {
    let mut printer = Printer::default();
    let done = printer.follow(&engine.submit(request)?, interrupted);
    printer.end()?;
    let done = done?;
    let context = engine.plan().context;
    if done.reason == FinishReason::Length && done.usage.prompt_tokens + done.usage.completion_tokens >= context {
        console::warn(&format!("the answer reached the end of the context of {context}; max_context raises it"));
    }
    Ok(Answer { text: printer.text, reasoning: printer.reasoning, done })
}

#[derive(Default)]
struct Printer {
    text: String,
    reasoning: String,
    is_reasoning: bool,
    is_line_open: bool,
}

impl Printer {
    fn follow(&mut self, stream: &Stream, interrupted: &AtomicBool) -> Result<Done> {
        loop {
            if interrupted.swap(false, Ordering::Relaxed) {
                stream.cancel();
            }
            match stream.next_within(POLL)? {
                Some(Event::Done(done)) => return Ok(done),
                Some(event) => self.print(event)?,
                None => {}
            }
        }
    }

    fn print(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Progress { read, total } => {
                console::progress("Reading the prompt", read as u64, total as u64, |tokens| tokens.to_string());
            }
            Event::Reasoning(text) => {
                console::aside(console::dim(&text));
                self.reasoning += &text;
                self.is_reasoning = true;
            }
            Event::Text(text) => {
                self.end_reasoning();
                console::print(&text)?;
                self.is_line_open = !text.ends_with('\n');
                self.text += &text;
            }
            Event::ToolCall(call) => {
                self.end()?;
                console::print_line(format_args!("{}({})", call.name, call.arguments))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn end_reasoning(&mut self) {
        if take(&mut self.is_reasoning) {
            console::aside("\n\n");
        }
    }

    fn end(&mut self) -> Result<()> {
        self.end_reasoning();
        if take(&mut self.is_line_open) { console::print("\n") } else { Ok(()) }
    }
}

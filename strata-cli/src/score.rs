//! `strata score`: what the model thinks of given tokens.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;
use strata_core::internal::expand_home;
use strata_core::{Result, ScoreOptions};

use crate::{Context, console, invalid};

#[derive(Args)]
pub struct Arguments {
    /// Token ids, one to a line or as a JSON array; - is standard input
    #[arg(long, value_name = "FILE")]
    ids: PathBuf,
    /// Score from this position on; the tokens before it are only read
    #[arg(long, value_name = "N", default_value_t = 0)]
    first: usize,
    /// Write the logits after each scored token here, as little-endian f32
    #[arg(long, value_name = "OUT")]
    logits: Option<PathBuf>,
    /// Write the draft head's logits here; the last three rows are chained
    #[arg(long, value_name = "OUT")]
    draft_logits: Option<PathBuf>,
    /// Accepted for uniformity: the output is always JSON
    #[arg(long, hide = true)]
    json: bool,
}

pub fn score(context: &Context, arguments: &Arguments) -> Result<()> {
    let tokens = read_ids(&arguments.ids)?;
    let sink = |path: &PathBuf| Box::new(Output { path: expand_home(path), file: None }) as Box<dyn Write + Send>;
    let mut options = ScoreOptions::default();
    options.first = arguments.first;
    options.logits = arguments.logits.as_ref().map(sink);
    options.draft_logits = arguments.draft_logits.as_ref().map(sink);
    let scores = context.open()?.score_with(&tokens, options)?;
    console::print_line(json!({"perplexity": scores.perplexity(), "logprobs": scores.logprobs, "top": scores.top}))
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let text = console::read(path)?;
    let words = text.split(|c: char| c.is_whitespace() || "[],\u{feff}".contains(c)).filter(|word| !word.is_empty());
    let ids = words.enumerate().map(|(index, word)| {
        let name = || console::name(path);
        word.parse().map_err(|_| invalid(format!("{}: entry {} is not a token id: {word:.40}", name(), index + 1)))
    });
    match ids.collect::<Result<Vec<_>>>()? {
        ids if ids.is_empty() => Err(invalid(format!("{} holds no token ids", console::name(path)))),
        ids => Ok(ids),
    }
}

/// A file that is made only once the scoring runs, so that refused input leaves an earlier result alone.
struct Output {
    path: PathBuf,
    file: Option<File>,
}

impl Output {
    fn with_file<T>(&mut self, action: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let file = self.file.take().map_or_else(|| File::create(&self.path), Ok);
        let outcome = file.and_then(|file| action(self.file.insert(file)));
        outcome.map_err(|cause| io::Error::new(cause.kind(), format!("{}: {cause}", self.path.display())))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_file(|file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.with_file(File::flush)
    }
}

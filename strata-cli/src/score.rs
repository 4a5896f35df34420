//! `strata score`: what the model thinks of given tokens.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use same_file::Handle;
use serde_json::json;
use strata_core::files::{NewFile, check_output, expand_home, follow_links, input_files, is_same_file};
use strata_core::{Error, ErrorKind, Result, ScoreOptions};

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
    let [logits, draft_logits] = output_paths(context, arguments)?;
    let mut new_files = Vec::new();
    let mut options = ScoreOptions::default();
    options.first = arguments.first;
    options.logits = logits.map(|path| open_output(&path, &mut new_files)).transpose()?;
    options.draft_logits = draft_logits.map(|path| open_output(&path, &mut new_files)).transpose()?;
    let scores = context.open()?.score_with(&tokens, options)?;
    new_files.into_iter().try_for_each(NewFile::publish)?;
    console::print_line(json!({"perplexity": scores.perplexity(), "logprobs": scores.logprobs, "top": scores.top}))
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    let text = console::read(path)?;
    let words = text.split(|c: char| c.is_whitespace() || "[],".contains(c)).filter(|word| !word.is_empty());
    let ids = words.enumerate().map(|(index, word)| {
        let name = || console::name(path);
        word.parse().map_err(|_| invalid(format!("{}: entry {} is not a token id: {word:.40}", name(), index + 1)))
    });
    match ids.collect::<Result<Vec<_>>>()? {
        ids if ids.is_empty() => Err(invalid(format!("{} holds no token ids", console::name(path)))),
        ids => Ok(ids),
    }
}

/// The places for the logits and the draft logits, once it is certain that they overwrite nothing in use.
fn output_paths(context: &Context, arguments: &Arguments) -> Result<[Option<PathBuf>; 2]> {
    let paths = [&arguments.logits, &arguments.draft_logits].map(|path| path.as_deref().map(expand_home));
    if let [Some(first), Some(second)] = &paths
        && is_same_file(first, second)
    {
        return Err(invalid(format!("--logits and --draft-logits both name {}", first.display())));
    }
    for path in paths.iter().flatten() {
        let mut inputs = input_files(&context.config)?;
        inputs.extend((arguments.ids != *"-").then(|| expand_home(&arguments.ids)));
        check_output(path, &inputs)?;
        if arguments.ids == *"-" && is_stream(path, Handle::stdin()) {
            return Err(invalid(format!(
                "the output {} would overwrite the input, which it is redirected from",
                path.display()
            )));
        }
        if is_stream(path, Handle::stdout()) {
            return Err(invalid(format!("{} is also the standard output, which takes the scores", path.display())));
        }
    }
    Ok(paths)
}

fn is_stream(path: &Path, stream: io::Result<Handle>) -> bool {
    path.is_file() && matches!((Handle::from_path(path), stream), (Ok(file), Ok(stream)) if file == stream)
}

/// A file appears only once it is whole, so a failure leaves an earlier result alone. A pipe is written as it comes.
fn open_output(path: &Path, new_files: &mut Vec<NewFile>) -> Result<Box<dyn Write + Send>> {
    let target = follow_links(path);
    // A descriptor such as /dev/fd/3 can lead to a file without a name.
    let is_file = target.is_file() || !path.exists();
    let on_wait = || console::note(format_args!("waiting for another program to finish {}", path.display()));
    let new_file = is_file.then(|| NewFile::create(&target, on_wait)).transpose()?;
    let file = File::create(new_file.as_ref().map_or(path, NewFile::scratch));
    let file = file.map_err(|cause| Error::new(ErrorKind::File, format!("{}: {cause}", path.display())))?;
    new_files.extend(new_file);
    // Its errors name the path.
    Ok(Box::new(fs_err::File::from_parts(file, path)))
}

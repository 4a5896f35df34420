//! A chat's turns, from a line editor or from plain lines.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use rustyline::completion::Completer;
use rustyline::config::{Behavior, CompletionType};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Cmd, Editor, KeyCode, KeyEvent, Modifiers};
use strata_core::Result;

use super::command;
use crate::{console, invalid, os};

const HISTORY_ENTRIES: usize = 1000;
const QUOTES: &str = "\"\"\"";

pub enum Input {
    Lines,
    Terminal { editor: Box<Editor<Commands, FileHistory>>, history: Option<PathBuf> },
}

impl Input {
    pub fn terminal(keeps_history: bool) -> Result<Self> {
        let mut editor = Box::new(editor().map_err(|cause| invalid(format!("cannot use the terminal: {cause}")))?);
        let history = os::state_folder().map(|folder| folder.join("chat_history")).filter(|_| keeps_history);
        if let Some(path) = history.as_ref().filter(|path| path.exists())
            && let Err(cause) = editor.load_history(path)
        {
            console::warn(&format!("cannot read {}: {cause}", path.display()));
        }
        Ok(Self::Terminal { editor, history })
    }

    /// `None` is the end of the input.
    pub fn read_turn(&mut self) -> Result<Option<String>> {
        match self.read_lines() {
            Ok(turn) => {
                self.remember(&turn);
                Ok(Some(turn))
            }
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => {
                console::remark("Ctrl-D or /exit leaves.");
                Ok(Some(String::new()))
            }
            Err(cause) => Err(invalid(format!("cannot read standard input: {cause}"))),
        }
    }

    /// The next line, with those that a backslash or quotes join to it.
    fn read_lines(&mut self) -> rustyline::Result<String> {
        let mut turn = self.read_line("\n> ")?;
        let is_typed = matches!(self, Self::Terminal { .. }) && !turn.contains('\n');
        if let Some(start) = turn.strip_prefix(QUOTES).filter(|start| is_typed && !start.contains(QUOTES)) {
            let mut block = start.to_owned();
            while !block.ends_with(QUOTES) {
                block.extend(["\n", &self.read_line("  ")?]);
            }
            return Ok(block[..block.len() - QUOTES.len()].trim_matches('\n').into());
        }
        while turn.ends_with('\\') {
            turn.replace_range(turn.len() - 1.., "\n");
            match self.read_line("  ") {
                Err(ReadlineError::Eof) => break,
                line => turn += &line?,
            }
        }
        Ok(turn)
    }

    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        match self {
            Self::Terminal { editor, .. } => editor.readline(prompt),
            Self::Lines => {
                Ok(io::stdin().lines().next().ok_or(ReadlineError::Eof)??.trim_start_matches('\u{feff}').into())
            }
        }
    }

    /// The file is written after each turn, as a terminal may be closed at any time. Only its owner can read it.
    fn remember(&mut self, turn: &str) {
        let Self::Terminal { editor, history } = self else { return };
        editor.add_history_entry(turn).ok();
        let Some(path) = history else { return };
        let folder = path.parent().map_or(Ok(()), fs_err::create_dir_all).map_err(ReadlineError::from);
        if let Err(cause) = folder.and_then(|()| editor.append_history(path)) {
            console::warn(&format!("cannot keep inputs in {}: {cause}", path.display()));
            *history = None;
        }
    }
}

fn editor() -> rustyline::Result<Editor<Commands, FileHistory>> {
    // The prompt must not land in a file that takes the answers.
    let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
    let config = rustyline::Config::builder().behavior(behavior).completion_type(CompletionType::List);
    let mut editor = Editor::with_config(config.max_history_size(HISTORY_ENTRIES)?.build())?;
    editor.set_helper(Some(Commands));
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    Ok(editor)
}

/// Completes the commands.
pub struct Commands;

impl Completer for Commands {
    type Candidate = String;

    fn complete(&self, line: &str, cursor: usize, _: &rustyline::Context) -> rustyline::Result<(usize, Vec<String>)> {
        Ok((0, if line.starts_with('/') { command::completions(&line[..cursor]) } else { Vec::new() }))
    }
}

impl rustyline::hint::Hinter for Commands {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Commands {}
impl rustyline::validate::Validator for Commands {}
impl rustyline::Helper for Commands {}

//! `strata chat`: a conversation in the terminal, or one line of standard input for each turn.

mod command;
mod input;
mod transcript;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use strata_core::{Done, Engine, Error, ErrorKind, FinishReason, Image, Message, Result, Role};

use self::command::Command;
use self::input::Input;
use self::transcript::Transcript;
use crate::sampling::Sampling;
use crate::{Context, answer, console, invalid, os};

#[derive(Args)]
pub struct Arguments {
    /// A system message [default: the run config's system_prompt]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Neither read nor write the file of earlier inputs
    #[arg(long)]
    no_history: bool,
    #[command(flatten)]
    sampling: Sampling,
}

struct Chat<'a> {
    engine: Engine,
    arguments: &'a Arguments,
    transcript: Transcript,
    /// For the next question.
    images: Vec<Image>,
    /// Where it was last saved, or loaded from.
    file: Option<PathBuf>,
    is_interactive: bool,
    interrupted: Arc<AtomicBool>,
}

pub fn chat(context: &Context, arguments: &Arguments) -> Result<()> {
    let mut transcript = Transcript::default();
    transcript.set_system(arguments.system.as_deref());
    arguments.sampling.apply(&mut transcript.options);
    let engine = context.open()?;
    transcript.options.check(engine.plan().vocabulary)?;

    let is_interactive = io::stdin().is_terminal();
    let mut chat = Chat {
        engine,
        arguments,
        transcript,
        images: Vec::new(),
        file: None,
        is_interactive,
        interrupted: Arc::default(),
    };
    let mut input = Input::Lines;
    if is_interactive {
        input = Input::terminal(!arguments.no_history)?;
        os::set_at_ctrl_c(chat.interrupted.clone())
            .map_err(|cause| Error::new(ErrorKind::Internal, format!("cannot handle Ctrl-C: {cause}")))?;
        console::remark("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.");
    }
    while let Some(turn) = input.read_turn()? {
        let outcome = match Command::parse(&turn) {
            Some(Command::Exit) => break,
            Some(Command::Unknown(_)) if !is_interactive => chat.ask(&turn),
            Some(command) => chat.obey(command),
            None if turn.trim().is_empty() => Ok(()),
            None => chat.ask(&turn),
        };
        match outcome {
            // The conversation so far is kept.
            Err(error) if is_interactive && error.kind().is_user_error() => {
                console::note(format_args!("error: {error}"))
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

impl Chat<'_> {
    fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Help => console::note(command::help()),
            Command::Image(name) => self.attach(name)?,
            Command::Retry => return self.retry(),
            Command::Undo => {
                self.transcript.undo()?;
                console::remark("The last turn is forgotten.");
            }
            Command::Clear => {
                self.transcript.clear();
                self.images.clear();
                self.file = None;
                console::remark("The conversation is cleared.");
            }
            Command::System("") => {
                let system = self.transcript.system().or_else(|| self.engine.info().system_prompt.clone());
                console::note(system.as_deref().unwrap_or("There is no system message."));
            }
            Command::System(text) => self.transcript.set_system(Some(text)),
            Command::Set("") => console::note(command::describe(&self.transcript.options)?),
            Command::Set(words) => {
                let mut options = self.transcript.options.clone();
                command::parse_option(words)?.apply(&mut options);
                options.check(self.engine.plan().vocabulary)?;
                self.transcript.options = options;
            }
            Command::Unset("system") => self.transcript.set_system(None),
            Command::Unset(name) => self.transcript.options = command::without(&self.transcript.options, name)?,
            Command::Save(name) => self.save(name)?,
            Command::Load(name) => self.load(name)?,
            Command::Unknown(name) => {
                return Err(invalid(format!(
                    "{name} is not a command; /help lists them, and a space before it sends it"
                )));
            }
            Command::Exit => {}
        }
        Ok(())
    }

    fn attach(&mut self, name: &str) -> Result<()> {
        let path = command::path(name).ok_or_else(|| invalid("name a file: /image FILE"))?;
        if !self.engine.info().capabilities().images {
            return Err(invalid("the model reads only text; set `mmproj` to its vision encoder"));
        }
        self.images.push(Image::open(&path)?);
        console::remark(&format!("{} goes with the next question.", path.display()));
        Ok(())
    }

    fn ask(&mut self, question: &str) -> Result<()> {
        self.transcript.add_question(Message::new(Role::User, question).after_images(self.images.drain(..)));
        self.answer()
    }

    /// The last answer stays unless a new one comes.
    fn retry(&mut self) -> Result<()> {
        let earlier = self.transcript.clone();
        self.transcript.remove_answer()?;
        let outcome = self.answer();
        if !self.transcript.is_answered() {
            self.transcript = earlier;
        }
        outcome
    }

    fn answer(&mut self) -> Result<()> {
        self.interrupted.store(false, Ordering::Relaxed);
        let context = self.engine.plan().context;
        match self.transcript.fit(context, |request| Ok(self.engine.render(request)?.tokens.len()))? {
            0 => {}
            1 => console::warn(&format!("the context of {context} is full, so the oldest turn was dropped")),
            turns => {
                console::warn(&format!("the context of {context} is full, so the {turns} oldest turns were dropped"))
            }
        }
        let answer = answer::show(&self.engine, &self.transcript.request(), &self.interrupted)?;
        if self.is_interactive {
            console::remark(&summary(&answer.done, context));
        }
        if answer.done.reason != FinishReason::Cancelled || !answer.text.is_empty() {
            let mut message = Message::new(Role::Assistant, answer.text);
            message.reasoning = Some(answer.reasoning).filter(|reasoning| !reasoning.is_empty());
            self.transcript.add_answer(message);
        }
        Ok(())
    }

    fn save(&mut self, name: &str) -> Result<()> {
        let path = command::path(name).or(self.file.clone()).ok_or_else(|| invalid("name a file: /save FILE"))?;
        if path.exists() && self.file.as_ref() != Some(&path) {
            return Err(invalid(format!("{} exists; name another file, or remove that one", path.display())));
        }
        self.transcript.save(&path)?;
        console::remark(&format!("Saved in {}.", path.display()));
        self.file = Some(path);
        Ok(())
    }

    fn load(&mut self, name: &str) -> Result<()> {
        let path = command::path(name).ok_or_else(|| invalid("name a file: /load FILE"))?;
        self.transcript = Transcript::load(&path)?;
        self.arguments.sampling.apply(&mut self.transcript.options);
        console::remark(&format!("Loaded {} messages from {}.", self.transcript.len(), path.display()));
        self.file = Some(path);
        Ok(())
    }
}

fn summary(done: &Done, context: usize) -> String {
    let used = done.usage.prompt_tokens + done.usage.completion_tokens;
    match done.reason {
        FinishReason::Cancelled => "Stopped.".into(),
        _ => format!(
            "{} tokens, {:.1} tok/s, context {used} of {context}",
            done.usage.completion_tokens,
            done.decode_speed()
        ),
    }
}

//! The commands of a chat, which begin with a slash.

use std::path::PathBuf;

use clap::{Args, FromArgMatches};
use serde_json::{Map, Value};
use strata_core::files::expand_home;
use strata_core::{Request, Result};

use crate::sampling::Sampling;
use crate::{complaint, invalid};

/// How each is typed, and what it does.
const COMMANDS: [(&str, &str); 11] = [
    ("/image FILE", "Show the model a picture with the next question"),
    ("/retry", "Answer the last question again"),
    ("/undo", "Forget the last turn"),
    ("/clear", "Start afresh"),
    ("/system [TEXT]", "Show or set the system message"),
    ("/set [OPTION VALUE]", "Show the sampling options, or set one: /set temperature 0.2"),
    ("/unset OPTION", "Return an option, or `system`, to its default"),
    ("/save [FILE]", "Save the conversation and its options as JSON"),
    ("/load FILE", "Go on from a saved conversation"),
    ("/help", "Show this"),
    ("/exit", "Leave; /bye and Ctrl-D do too"),
];

const KEYS: &str = "For several lines, paste them, press Alt-Enter, end a line with \\, or put them between \"\"\".\n\
                    Up and Ctrl-R find earlier inputs, Tab completes a command, and Ctrl-C stops an answer.";

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Image(&'a str),
    Retry,
    Undo,
    Clear,
    System(&'a str),
    Set(&'a str),
    Unset(&'a str),
    Save(&'a str),
    Load(&'a str),
    Help,
    Exit,
    Unknown(&'a str),
}

impl<'a> Command<'a> {
    /// A path such as `/etc/hosts`, or a comment in C, is no command.
    pub fn parse(turn: &'a str) -> Option<Self> {
        let (name, rest) = first_word(turn);
        let is_word = |word: &str| word == "?" || !word.is_empty() && word.chars().all(|c| c.is_ascii_alphabetic());
        Some(match (name.strip_prefix('/').filter(|word| is_word(word))?, rest) {
            ("image", file) => Self::Image(file),
            ("retry", "") => Self::Retry,
            ("undo", "") => Self::Undo,
            ("clear", "") => Self::Clear,
            ("system", text) => Self::System(text),
            ("set", words) => Self::Set(words),
            ("unset", name) => Self::Unset(name),
            ("save", file) => Self::Save(file),
            ("load", file) => Self::Load(file),
            ("help" | "?", _) => Self::Help,
            ("exit" | "bye" | "quit", "") => Self::Exit,
            _ if rest.contains('\n') => return None,
            _ => Self::Unknown(turn.trim_end()),
        })
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

pub fn help() -> String {
    let lines = COMMANDS.map(|(usage, purpose)| format!("{usage:21}{purpose}\n")).concat();
    format!("{lines}\n{KEYS}")
}

/// The lines that a start could become.
pub fn completions(start: &str) -> Vec<String> {
    let commands = COMMANDS.iter().map(|(usage, _)| first_word(usage).0.to_owned());
    let options = option_names().into_iter().flat_map(|name| [format!("/set {name} "), format!("/unset {name}")]);
    let lines = if start.contains(' ') { Vec::from_iter(options) } else { Vec::from_iter(commands) };
    lines.into_iter().filter(|line| line.starts_with(start)).collect()
}

pub fn path(name: &str) -> Option<PathBuf> {
    (!name.is_empty()).then(|| expand_home(name.trim_matches(['"', '\'']).as_ref()))
}

fn flags() -> clap::Command {
    Sampling::augment_args(clap::Command::new("set").no_binary_name(true))
}

fn option_names() -> Vec<String> {
    let flags = flags();
    let with_values = flags.get_arguments().filter(|flag| flag.get_action().takes_values());
    with_values.map(|flag| flag.get_id().to_string()).collect()
}

fn option_name(typed: &str) -> Result<String> {
    let name = typed.trim_start_matches('-').replace('-', "_");
    let names = option_names();
    match names.contains(&name) {
        true => Ok(name),
        false => Err(invalid(format!("{typed:?} is not an option; there are {}", names.join(", ")))),
    }
}

/// `OPTION VALUE` or `OPTION=VALUE`, which is read as that flag is.
pub fn parse_option(words: &str) -> Result<Sampling> {
    let (name, value) = words.split_once([' ', '=']).unwrap_or((words, ""));
    let name = option_name(name)?;
    let value = value.trim_start_matches([' ', '=']);
    if value.is_empty() {
        return Err(invalid(format!("{name} needs a value: /set {name} VALUE")));
    }
    let matches = flags().try_get_matches_from([format!("--{}={value}", name.replace('_', "-"))]);
    matches.and_then(|matches| Sampling::from_arg_matches(&matches)).map_err(|error| invalid(complaint(&error)))
}

fn fields(options: &Request) -> Result<Map<String, Value>> {
    Ok(options.to_json()?.as_object().cloned().unwrap_or_default())
}

pub fn describe(options: &Request) -> Result<String> {
    let fields = fields(options)?;
    let set = fields.iter().filter(|(name, _)| *name != "messages");
    let lines =
        String::from_iter(set.map(|(name, value)| format!("{} = {value}\n", name.trim_start_matches("enable_"))));
    Ok(format!("{lines}Options that are not set have their default. There are {}.", option_names().join(", ")))
}

pub fn without(options: &Request, name: &str) -> Result<Request> {
    let name = option_name(name)?;
    let mut fields = fields(options)?;
    fields.retain(|field, _| field.trim_start_matches("enable_") != name);
    Request::from_value(fields.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_after_a_slash_is_a_command() {
        for text in ["/etc/hosts is what?", "// a comment", "/* one */", "/no_think Why?", " /exit", "/", "/a b\nc"] {
            assert_eq!(Command::parse(text), None, "{text}");
        }
        assert_eq!(Command::parse("/bye "), Some(Command::Exit));
        assert_eq!(Command::parse("/system  Be\nbrief. "), Some(Command::System("Be\nbrief.")));
        assert_eq!(Command::parse("/clear this up"), Some(Command::Unknown("/clear this up")));
        for (usage, _) in COMMANDS {
            assert!(!matches!(Command::parse(first_word(usage).0), None | Some(Command::Unknown(_))), "{usage}");
        }
    }

    #[test]
    fn every_option_can_be_set_and_unset() {
        for name in option_names() {
            let mut options = Request::default();
            let value = if name == "logit_bias" { "1=2" } else { "1" };
            parse_option(&format!("{name} {value}")).unwrap().apply(&mut options);
            assert!(describe(&options).unwrap().contains(&format!("{name} = ")), "{name}");
            assert!(!describe(&without(&options, &name).unwrap()).unwrap().contains(&format!("{name} = ")), "{name}");
        }
    }
}

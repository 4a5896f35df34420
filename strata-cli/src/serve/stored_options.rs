//! The run config's `[serve]` table, whose keys are the server's flags. A flag or a variable goes before its key.

use std::ffi::OsString;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use strata_core::files::expand_home;
use strata_core::{Config, Result};

use super::Arguments;
use crate::{complaint, invalid};

/// `given` are the matches of the command line.
pub fn merge(given: &ArgMatches, config: &Config) -> Result<Arguments> {
    let path = config.path().unwrap_or(Path::new(""));
    let refusal = |cause: String| invalid(format!("{}: [serve]: {cause}", path.display()));
    let command = Arguments::augment_args(Command::new("serve").no_binary_name(true));
    let keys = Vec::from_iter(command.get_arguments().map(|argument| argument.get_id().as_str()));
    let stored = config.server_options();
    if let Some((key, _)) = stored.iter().find(|(key, _)| !keys.contains(&key.as_str())) {
        return Err(refusal(format!(
            "unknown key {key:?}; settings go above the table, and it takes {}",
            keys.join(", ")
        )));
    }

    let mut words = Vec::<OsString>::new();
    for key in keys {
        let mut values = Vec::from_iter(given.get_raw(key).into_iter().flatten().map(OsString::from));
        if given.value_source(key) == Some(ValueSource::DefaultValue) || values.iter().all(|value| value.is_empty()) {
            let own = stored.iter().filter(|(name, _)| name == key);
            values =
                own.map(|(_, value)| if key == "add_model" { beside(path, value) } else { value.into() }).collect();
        }
        let flag = OsString::from(format!("--{}=", key.replace('_', "-")));
        words.extend(values.into_iter().map(|value| OsString::from_iter([flag.clone(), value])));
    }
    let merged = command.try_get_matches_from(words).and_then(|matches| Arguments::from_arg_matches(&matches));
    merged.map_err(|error| refusal(complaint(&error)))
}

/// `NAME=FILE`, with the path starting at the config's folder if there is such a file.
fn beside(config: &Path, entry: &str) -> OsString {
    let Some((name, file)) = entry.split_once('=') else { return entry.into() };
    let path = config.parent().unwrap_or(config).join(expand_home(file.as_ref()));
    if path.exists() { OsString::from_iter([name.as_ref(), "=".as_ref(), path.as_os_str()]) } else { entry.into() }
}

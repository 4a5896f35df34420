//! From what a user calls a model to its files. `strata-setup` knows the short names, and where their files are.

use std::io::IsTerminal;
use std::path::{Path, is_separator};
use std::process::{self, Command, Stdio};
use std::{env, io};

use strata_core::files::expand_home;
use strata_core::{Config, Error, ErrorKind, Result, Source};

const SETUP: &str = "strata-setup";

/// Makes a GGUF file, or the model of a short name, the config's model.
pub fn choose(config: &mut Config, model: &str) -> Result<()> {
    let is_path =
        model.is_empty() || model.starts_with(['.', '~']) || Path::new(model).has_root() || model.ends_with(".gguf");
    let files = if is_path || expand_home(model.as_ref()).is_file() { None } else { locate(model)? };
    let mut files = files.as_deref().unwrap_or_default().lines();
    config.set("model", files.next().unwrap_or(model))?;
    for file in files {
        let key =
            if file.rsplit(is_separator).next().is_some_and(|name| name.contains("mmproj")) { "mmproj" } else { "mtp" };
        if config.get(key)?.source == Source::Default {
            config.set(key, file)?;
        }
    }
    Ok(())
}

/// A line with the model's file and one each for any draft head and encoder, unless the installer is not there.
fn locate(name: &str) -> Result<Option<String>> {
    let beside = env::current_exe()
        .ok()
        .map(|own| own.with_file_name(SETUP).with_extension(env::consts::EXE_EXTENSION))
        .filter(|path| path.is_file());
    let mut command = Command::new(beside.as_deref().unwrap_or(Path::new(SETUP)));
    let failure = |cause: &str| Error::new(ErrorKind::File, cause.trim().trim_start_matches("error: "));
    command.arg("locate");
    let is_attended = io::stdin().is_terminal() && io::stderr().is_terminal();
    if is_attended {
        command.arg("--offer").stdin(Stdio::inherit()).stderr(Stdio::inherit());
    }
    match command.args(["--", name]).output() {
        Ok(output) if output.status.success() => Ok(Some(String::from_utf8_lossy(&output.stdout).into())),
        // It has told the user why.
        Ok(output) if is_attended => process::exit(output.status.code().unwrap_or(1)),
        Ok(output) => Err(failure(&String::from_utf8_lossy(&output.stderr))),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(failure(&format!("cannot ask {SETUP} for the model {name}: {cause}"))),
    }
}

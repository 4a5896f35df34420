//! Questions on the terminal.

use std::io;

use anyhow::Result;

use crate::error::refusal;

/// The end of the input is no answer.
fn ask(question: &str, hint: &str) -> Result<String> {
    eprint!("{question} ");
    let mut reply = String::new();
    if io::stdin().read_line(&mut reply)? == 0 {
        eprintln!();
        return Err(refusal!("there was no answer, so nothing was changed\nhint: {hint}"));
    }
    Ok(reply.trim().to_lowercase())
}

pub fn confirm(question: &str, default: bool) -> Result<bool> {
    let question = format!("{question} [{}]", if default { "Y/n" } else { "y/N" });
    Ok(match ask(&question, "--yes goes ahead without asking")?.as_str() {
        "" => default,
        reply => ["y", "yes"].contains(&reply),
    })
}

/// Waits before a window closes, so that it can be read.
pub fn pause() {
    eprint!("\nPress Enter to close this window.");
    io::stdin().read_line(&mut String::new()).ok();
}

/// Lists `choices` under `title`, and asks until the answer is the number of one.
pub fn choose<'a>(title: &str, choices: &'a [String]) -> Result<&'a str> {
    eprintln!("{title}:");
    choices.iter().zip(1..).for_each(|(choice, number)| eprintln!("{number:>4}  {choice}"));
    loop {
        let reply = ask(&format!("Which one? [1-{}]", choices.len()), "give the whole name of one")?;
        if let Some(choice) = reply.parse::<usize>().ok().and_then(|number| choices.get(number.checked_sub(1)?)) {
            return Ok(choice);
        }
    }
}

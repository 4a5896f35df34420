//! Runs other programs, so that a failure shows the lines that matter.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fs_err as fs;

use crate::{files, os};

const SHOWN_LINES: usize = 12;
const STUCK_AFTER: Duration = Duration::from_secs(15);

fn name(command: &Command) -> String {
    files::file_name(command.get_program().as_ref())
}

/// The program of this name on the `PATH`.
pub fn find(name: &str) -> Option<PathBuf> {
    os::find_programs(name).next()
}

/// What a short command prints on stdout.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {}", name(command)))?;
    let [results, complaints] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if !output.status.success() {
        bail!("{} failed ({}):\n{}", name(command), output.status, relevant_lines(&format!("{results}{complaints}")));
    }
    Ok(results.into_owned())
}

/// The same for one that is known to hang once it has printed, whatever its exit status.
pub fn output_even_if_stuck(command: &mut Command) -> Result<String> {
    let scratch = files::plain_scratch()?;
    let printed = scratch.path().join("output");
    let mut child =
        command.stdin(Stdio::null()).stderr(Stdio::null()).stdout(std::fs::File::create(&printed)?).spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < STUCK_AFTER {
        thread::sleep(Duration::from_millis(10));
    }
    child.kill()?;
    Ok(String::from_utf8_lossy(&fs::read(printed)?).into_owned())
}

/// From the first line that reports an error, or else the end.
pub fn relevant_lines(log: &str) -> String {
    let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    let reports_error = |line: &&str| {
        let line = line.to_lowercase();
        ["error:", "error[", "error at", "#error", "fatal", "error lnk", "/ld: "].iter().any(|mark| line.contains(mark))
    };
    let first = lines.iter().position(reports_error).unwrap_or(lines.len().saturating_sub(SHOWN_LINES));
    lines.iter().skip(first).take(SHOWN_LINES).map(|line| format!("  | {line}")).collect::<Vec<_>>().join("\n")
}

/// This program again, to run one of its [`Step`](crate::cli::Step)s where a crash or stray output does no harm.
pub fn own_step(name: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["step", name]);
    Ok(command)
}

/// Runs a command to its end, copies what it prints to `log`, and shows `watch` each line.
pub fn run_logged(mut command: Command, mut log: &fs::File, mut watch: impl FnMut(&str)) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    let child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", name(&command)))?;
    let invocation = format!("$ {command:?}\n");
    // It holds the pipe's other end, which would keep the loop below from ending.
    drop(command);
    let mut printed = String::new();
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        watch(&line);
        printed.extend([&line, "\n"]);
    }
    let status = child.wait()?;
    // One write, so that commands that run side by side do not mix their lines.
    log.write_all((invocation + &printed).as_bytes())?;
    let explanation = if printed.is_empty() { status.to_string() } else { printed };
    ensure!(status.success(), "\n{}", relevant_lines(&explanation));
    Ok(())
}

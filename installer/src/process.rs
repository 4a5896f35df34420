//! Runs other programs, so that a failure shows the lines that matter.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use fs_err as fs;

use crate::files;

const SHOWN_LINES: usize = 12;

fn name(command: &Command) -> String {
    files::file_name(command.get_program().as_ref())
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

/// From the first line that reports an error, or else the end.
pub fn relevant_lines(log: &str) -> String {
    let lines: Vec<_> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    let reports_error = |line: &&str| {
        let line = line.to_lowercase();
        ["error:", "error[", "error at", "#error", "fatal"].iter().any(|mark| line.contains(mark))
    };
    let first = lines.iter().position(reports_error).unwrap_or(lines.len().saturating_sub(SHOWN_LINES));
    lines.iter().skip(first).take(SHOWN_LINES).map(|line| format!("  | {line}")).collect::<Vec<_>>().join("\n")
}

/// The file that takes a build's whole output.
pub struct BuildLog {
    path: PathBuf,
    file: fs::File,
}

impl BuildLog {
    pub fn create(path: &Path) -> Result<Self> {
        files::create_parent(path)?;
        Ok(Self { path: path.to_owned(), file: fs::File::create(path)? })
    }

    /// Runs a command to its end, and shows `watch` each line that it prints.
    pub fn run(&mut self, step: &str, mut command: Command, mut watch: impl FnMut(&str)) -> Result<()> {
        writeln!(self.file, "$ {command:?}")?;
        let (reader, writer) = std::io::pipe()?;
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let mut child = child.with_context(|| format!("cannot run {}", name(&command)))?;
        // It holds the pipe's other end, which would keep the loop below from ending.
        drop(command);
        let mut printed = String::new();
        for line in BufReader::new(reader).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            writeln!(self.file, "{line}")?;
            watch(&line);
            printed.extend([&line, "\n"]);
        }
        if !child.wait()?.success() {
            bail!("{step} failed:\n{}\nThe whole log is {}", relevant_lines(&printed), self.path.display());
        }
        Ok(())
    }
}

//! The standard streams and input files. Nothing here panics when a pipe is closed.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::LazyLock;

use strata_core::files::{expand_home, read_text, read_text_from};
use strata_core::{Error, ErrorKind, Level, Log, Result};

use crate::{invalid, os};

const MOST_INPUT_MIB: u64 = 256;
const BAR_WIDTH: usize = 16;
const ERASE_LINE: &str = "\r\x1b[K";

/// Whether stderr is a terminal on which a line can be erased.
static HAS_ESCAPES: LazyLock<bool> = LazyLock::new(|| io::stderr().is_terminal() && os::enable_escapes());

/// Writes part of a result, at once.
pub fn print(text: impl Display) -> Result<()> {
    let mut out = io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(|cause| {
        let kind = if cause.kind() == io::ErrorKind::BrokenPipe { ErrorKind::Cancelled } else { ErrorKind::Internal };
        Error::new(kind, format!("cannot write the output: {cause}"))
    })
}

pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Prints rows with their columns aligned.
pub fn print_table(rows: &[Vec<String>]) -> Result<()> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        print_line(cells.join("  ").trim_end())
    })
}

/// Writes to stderr, where a failure has nowhere to be reported.
pub fn aside(text: impl Display) {
    io::stderr().write_all(text.to_string().as_bytes()).ok();
}

/// A line on stderr, in place of any progress.
pub fn note(text: impl Display) {
    aside(format_args!("{}{text}\n", if *HAS_ESCAPES { ERASE_LINE } else { "" }));
}

/// A note that should not stand out.
pub fn remark(text: &str) {
    note(dim(text));
}

/// Text for stderr, fainter if that shows colours.
pub fn dim(text: &str) -> String {
    let has_colour = *HAS_ESCAPES && anstyle_query::term_supports_color() && !anstyle_query::no_color();
    if has_colour { format!("\x1b[2m{text}\x1b[22m") } else { text.into() }
}

/// A number of bytes, for people.
pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes.div_ceil(1 << 10)),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

/// On a terminal, shows how far some work has come, until it is done.
pub fn progress(work: &str, done: u64, total: u64, amount: fn(u64) -> String) {
    if *HAS_ESCAPES {
        let status = (done < total).then(|| {
            let bar = "#".repeat((BAR_WIDTH as u64 * done / total) as usize);
            dim(&format!("{work} [{bar:.<BAR_WIDTH$}] {}%, {} of {}", 100 * done / total, amount(done), amount(total)))
        });
        aside(format_args!("{ERASE_LINE}{}", status.unwrap_or_default()));
    }
}

pub fn log(verbose: bool) -> Log {
    Log::new(move |level, message| match level {
        Level::Debug if !verbose => {}
        Level::Warning => warn(message),
        _ => note(message),
    })
}

pub fn warn(message: &str) {
    note(format_args!("warning: {message}"));
}

/// What a message calls an input.
pub fn name(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

/// The text of a file, or of standard input for `-`.
pub fn read(path: &Path) -> Result<String> {
    let limit = MOST_INPUT_MIB << 20;
    match if path == "-" { read_text_from(io::stdin(), limit) } else { read_text(&expand_home(path), limit) } {
        Ok(text) => Ok(text),
        Err(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
            Err(invalid(format!("{} is longer than the limit of {MOST_INPUT_MIB} MiB", name(path))))
        }
        Err(cause) => Err(Error::new(ErrorKind::File, format!("cannot read {}: {cause}", name(path)))),
    }
}

//! Tuning tables, which say what computes a matmul fastest at each number of tokens. `docs/tuning.md` has the format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::{ensure, error};
use crate::input::decode_lossy;
use crate::{Log, Result};

const MOST_BYTES: u64 = 1 << 20;

/// What the rows of one kind of table are about.
pub trait Subject: Copy + Ord {
    /// What can compute it.
    type Choice: Copy + Display;
    /// The header's first word, which ends in the format's version.
    const MAGIC: &str;
    /// The setting that names such a table.
    const SETTING: &str;
    /// Whose version the header gives.
    const LIBRARY: &str;
    /// A row's fields, for messages.
    const ROW: &str;

    fn file_name(target: Target) -> String;
    /// From a row's first four fields.
    fn parse(fields: [&str; 4]) -> Result<Self>;
    fn show(self) -> String;
    fn parse_choice(text: &str) -> Option<Self::Choice>;
}

/// What a table holds for: an architecture and one build of the kernels.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub arch: &'a str,
    pub version: &'a str,
}

pub fn parse_size(text: &str) -> Result<usize> {
    let size = text.parse::<i32>().ok().filter(|&size| size > 0);
    size.map(|size| size as usize).ok_or_else(|| error!(Config, "{text} is not a positive size"))
}

/// For each subject, the choice at each measured number of tokens. `None` is the default.
pub struct Table<S: Subject>(BTreeMap<S, BTreeMap<usize, Option<S::Choice>>>);

impl<S: Subject> Table<S> {
    /// Reads a file, or the target's file in a folder.
    pub fn read(path: &Path, target: Target) -> Result<Self> {
        let path = if path.is_dir() { path.join(S::file_name(target)) } else { path.to_owned() };
        let read = || {
            let mut bytes = Vec::new();
            File::open(&path)
                .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
                .map_err(|cause| error!(Config, "{cause}"))?;
            ensure!(bytes.len() as u64 <= MOST_BYTES, Config, "a tuning table has at most {MOST_BYTES} bytes");
            Self::parse(&decode_lossy(&bytes), target)
        };
        read().map_err(|error| error.about(path.display()))
    }

    /// One bad line refuses the whole table.
    pub fn parse(text: &str, target: Target) -> Result<Self> {
        let content = text.trim_start_matches('\u{feff}').lines().map(|line| line.split('#').next().unwrap_or(line));
        let fields = content.map(|line| line.split_whitespace().collect::<Vec<_>>());
        let mut lines = (1..).zip(fields).filter(|(_, fields)| !fields.is_empty());

        let header = lines.next().map(|(_, fields)| fields).unwrap_or_default();
        let (arch, version) = match header[..] {
            [magic, arch, version] if magic == S::MAGIC => (arch, version),
            _ => return Err(error!(Config, "this tuning table starts with `{} ARCHITECTURE VERSION`", S::MAGIC)),
        };
        ensure!(arch == target.arch, Config, "it is for {arch}, and the GPU is {}", target.arch);
        ensure!(
            version == target.version,
            Config,
            "it is for {} {version}, and {} is loaded; run `strata-setup tune gemm`",
            S::LIBRARY,
            target.version
        );

        let mut table = Self(BTreeMap::new());
        for (number, fields) in lines {
            table.add(&fields).map_err(|error| error.about(format_args!("line {number}")))?;
        }
        Ok(table)
    }

    fn add(&mut self, fields: &[&str]) -> Result<()> {
        let Some((&subject, &[tokens, name])) = fields.split_first_chunk() else {
            return Err(error!(Config, "a row reads `{}`", S::ROW));
        };
        let subject = S::parse(subject)?;
        let tokens = parse_size(tokens)?;
        let choice = S::parse_choice(name);
        ensure!(choice.is_some() || name == "default", Config, "{name} is neither a kernel nor `default`");
        let earlier = self.0.entry(subject).or_default().insert(tokens, choice);
        ensure!(earlier.is_none(), Config, "an earlier row has the same sizes");
        Ok(())
    }

    /// The choice of this subject's row with the nearest number of tokens, or the smaller of two as near.
    pub fn choose(&self, subject: S, tokens: usize) -> Option<S::Choice> {
        *self.0.get(&subject)?.iter().min_by_key(|(bucket, _)| bucket.abs_diff(tokens))?.1
    }
}

/// A table in use. When it is dropped it logs how often its choices ran, and how often they could not.
pub struct Tuned<S: Subject> {
    table: Option<Table<S>>,
    launches: AtomicU64,
    fallbacks: AtomicU64,
    log: Log,
}

impl<S: Subject> Tuned<S> {
    /// Without a table that holds, it chooses nothing.
    pub fn new(path: Option<&Path>, target: Target, log: &Log) -> Self {
        let read = |path| {
            let table = Table::read(path, target);
            table.inspect_err(|cause| log.warn(format_args!("{} is ignored: {cause}", S::SETTING))).ok()
        };
        Self { table: path.and_then(read), launches: 0.into(), fallbacks: 0.into(), log: log.clone() }
    }

    pub fn choose(&self, subject: S, tokens: usize) -> Option<S::Choice> {
        self.table.as_ref()?.choose(subject, tokens)
    }

    /// Counts whether a choice ran, and passes that on.
    pub fn count(&self, ran: bool) -> bool {
        if ran { &self.launches } else { &self.fallbacks }.fetch_add(1, Ordering::Relaxed);
        ran
    }
}

impl<S: Subject> Drop for Tuned<S> {
    fn drop(&mut self) {
        if self.table.is_some() {
            let (launches, fallbacks) = (self.launches.get_mut(), self.fallbacks.get_mut());
            self.log.info(format_args!("{}: {launches} tuned launches, {fallbacks} fallbacks", S::SETTING));
        }
    }
}

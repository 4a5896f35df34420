//! `tune gemm`: has the engine measure rocBLAS's kernels, and puts the table where the run config finds it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::Config;
use strata_core::internal::{GemmCase, GemmTuning};

use crate::files;
use crate::plan::Entry;
use crate::progress::{Audience, Progress};
use crate::run_config::RunConfig;

/// Beside the run config. It holds a table for each architecture and rocBLAS that has been tuned.
const FOLDER: &str = "rocblas";

#[derive(clap::Args, Default)]
pub struct Options {
    /// Measure this product, not the model's: T tokens, N rows, K columns, and LDY between outputs
    #[arg(long = "case", value_name = "T,N,K,LDY", value_parser = case)]
    cases: Vec<GemmCase>,
    /// The numbers of tokens at which to measure the model's products
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "cases")]
    tokens: Vec<usize>,
    /// How many times faster than rocBLAS's own choice a kernel must be [default: 1.05]
    #[arg(long, value_name = "X")]
    min_gain: Option<f64>,
    /// Write to this file or folder, and leave the run config alone
    #[arg(long, value_name = "PATH")]
    tuning_out: Option<PathBuf>,
}

fn case(text: &str) -> Result<GemmCase, &'static str> {
    match text.split(',').map(|size| size.trim().parse()).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[tokens, rows, columns, stride]) => Ok(GemmCase { rows, columns, stride, tokens }),
        _ => Err("expected four whole numbers, as in 512,10240,2560,10240"),
    }
}

/// Returns the table's path.
pub fn command(prefix: &Path, options: Options) -> Result<PathBuf> {
    let (_, config) = RunConfig::installed(prefix)?;
    // SAFETY: no other thread runs.
    unsafe { config.apply_environment() };
    run(prefix, &config, options)
}

pub fn run(prefix: &Path, config: &Config, options: Options) -> Result<PathBuf> {
    let mut tuning =
        if options.tokens.is_empty() { GemmTuning::default() } else { GemmTuning::for_tokens(&options.tokens) };
    if !options.cases.is_empty() {
        tuning.cases = options.cases;
    }
    tuning.min_gain = options.min_gain.unwrap_or(tuning.min_gain);
    let destination = options.tuning_out.as_deref().map(files::typed_path).transpose()?;

    let mut progress = Progress::new(Audience::Person, "Tuning", "rocBLAS");
    let table = tuning.run(config, |done, total| progress.count(done, total))?;
    let write = |path: PathBuf| files::put(&path, table.text.as_bytes(), 0o644).map(|()| path);
    if let Some(path) = destination {
        return write(if path.is_dir() { path.join(&table.file_name) } else { path });
    }
    let mut file = RunConfig::open(prefix)?;
    let path = write(file.path.with_file_name(FOLDER).join(&table.file_name))?;
    file.set_users(&Entry::new("rocblas_tuning", FOLDER, "written by `strata-setup tune gemm`"));
    file.save().map(|_| path)
}

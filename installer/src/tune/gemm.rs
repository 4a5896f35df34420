//! `tune gemm`: has the engine measure its prefill kernels, and puts the tables where the run config finds them.

use std::path::{Path, PathBuf};

use anyhow::Result;
use strata_core::{Config, GemmCase, GemmTuning};

use crate::files;
use crate::progress::{Audience, Progress};
use crate::run_config::{CONFIG, Entry, RunConfig};

/// Beside the run config. It holds the tables of each architecture that has been tuned.
const FOLDER: &str = "tuning";

#[derive(clap::Args, Default)]
pub struct Options {
    /// Measure only this matmul: T tokens, N rows, K columns, and LDY between outputs
    #[arg(long = "case", value_name = "T,N,K,LDY", value_parser = case)]
    cases: Vec<GemmCase>,
    /// The numbers of tokens at which to measure the model's matmuls
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "cases")]
    tokens: Vec<usize>,
    /// How many times faster than the default a kernel must be [default: 1.05]
    #[arg(long, value_name = "X")]
    min_gain: Option<f64>,
    /// Write the tables into this folder, and leave the run config alone
    #[arg(long, value_name = "FOLDER")]
    tuning_out: Option<PathBuf>,
}

fn case(text: &str) -> Result<GemmCase, &'static str> {
    match text.split(',').map(|size| size.trim().parse()).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[tokens, rows, columns, stride]) => Ok(GemmCase { rows, columns, stride, tokens }),
        _ => Err("expected four whole numbers, as in 512,10240,2560,10240"),
    }
}

/// Returns the tables' paths, one to a line.
pub fn command(prefix: &Path, options: Options) -> Result<String> {
    let (file, mut config) = RunConfig::installed(prefix)?;
    // SAFETY: no other thread runs.
    unsafe { config.apply_environment() };
    config.set("kernel_dir", &files::path_text(&file.kernel_root())?)?;
    Ok(run(prefix, &config, options)?.iter().map(|path| format!("{}\n", path.display())).collect())
}

pub fn run(prefix: &Path, config: &Config, options: Options) -> Result<Vec<PathBuf>> {
    let mut tuning = GemmTuning::default();
    if !options.tokens.is_empty() {
        tuning.tokens = options.tokens;
    }
    tuning.cases = options.cases;
    tuning.min_gain = options.min_gain.unwrap_or(tuning.min_gain);
    let destination = options.tuning_out.as_deref().map(files::typed_path).transpose()?;
    files::require_writable(destination.as_deref().unwrap_or(&files::join(prefix, CONFIG).with_file_name(FOLDER)))?;

    let mut progress = Progress::new(Audience::Person, "Tuning", "matmuls");
    let tables = tuning.run(config, |done, total| progress.count(done, total))?;
    let mut file = destination.is_none().then(|| RunConfig::open(prefix)).transpose()?;
    let folder = destination.unwrap_or_else(|| files::join(prefix, CONFIG).with_file_name(FOLDER));
    for table in &tables {
        files::put(&folder.join(&table.file_name), table.text.as_bytes())?;
        let entry = Entry::new(table.setting, FOLDER, "written by `strata-setup tune gemm`");
        file.iter_mut().for_each(|file| file.set_users(&entry));
    }
    file.as_mut().map(RunConfig::save).transpose()?;
    Ok(tables.iter().map(|table| folder.join(&table.file_name)).collect())
}

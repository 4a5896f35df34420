//! Measures rocBLAS's kernels on this GPU, and writes the table that `rocblas_tuning` names.

use super::table::{self, Target};
use super::trial::Trial;
use crate::error::{ensure, error};
use crate::gpu::driver::{self, Rocblas, Shape};
use crate::{Config, Result};

const TOKENS: [usize; 8] = [256, 512, 768, 1024, 1536, 2048, 4096, 8192];

/// The rows and columns of Qwen3.8-Flash-Next's dense matrices.
#[rustfmt::skip]
const SHAPES: [(usize, usize); 14] = [
    (10240, 2560), (12288, 2560), (6144, 2560), (2560, 6144), (2560, 640), (2560, 2560), (640, 2560),
    (512, 2560), (128, 2560), (48, 2560), (320, 10240), (10240, 320), (4, 10240), (1, 2560),
];

const LARGEST_SIZE: usize = 1 << 20;
/// Every solution is timed once, and this many of the fastest again with care.
const FINALISTS: usize = 8;
const WARM_UPS: u32 = 2;
const RUNS: u32 = 3;

/// A product to tune: a matrix of `rows` by `columns` times `tokens` vectors, whose outputs lie `stride` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GemmCase {
    /// N in the table.
    pub rows: usize,
    /// K in the table.
    pub columns: usize,
    /// ldy in the table. The engine's is always `rows`.
    pub stride: usize,
    /// T in the table.
    pub tokens: usize,
}

/// A search for the fastest of rocBLAS's kernels.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GemmTuning {
    /// The products to measure.
    pub cases: Vec<GemmCase>,
    /// How many times faster than rocBLAS's own choice a kernel must be.
    pub min_gain: f64,
}

/// What a [`GemmTuning`] found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GemmTable {
    /// The name under which the engine looks for it in a folder.
    pub file_name: String,
    /// The file's content.
    pub text: String,
}

impl Default for GemmTuning {
    fn default() -> Self {
        Self::for_tokens(&TOKENS)
    }
}

impl GemmTuning {
    /// The dense matrices of Qwen3.8-Flash-Next, at each of these numbers of tokens.
    pub fn for_tokens(tokens: &[usize]) -> Self {
        let cases =
            |&(rows, columns)| tokens.iter().map(move |&tokens| GemmCase { rows, columns, stride: rows, tokens });
        Self { cases: SHAPES.iter().flat_map(cases).collect(), min_gain: 1.05 }
    }

    /// Measures on the config's GPU. `progress` gets the cases that are done and their total.
    pub fn run(&self, config: &Config, mut progress: impl FnMut(usize, usize)) -> Result<GemmTable> {
        ensure!(self.min_gain >= 1.0, InvalidInput, "the least gain is {}; it must be 1 or more", self.min_gain);
        self.cases.iter().try_for_each(GemmCase::check)?;
        let mut cases = self.cases.clone();
        cases.sort();
        cases.dedup();

        let settings = config.resolve()?;
        let gpu = driver::open(&settings)?;
        let mut rocblas = Rocblas::open(&gpu, &settings.library_dirs)?;
        let version = rocblas.version().to_owned();
        let target = Target { arch: &gpu.device().arch, version: &version };
        let mut text = target.header() + "\n";
        for (done, &GemmCase { rows, columns, stride, tokens }) in cases.iter().enumerate() {
            progress(done, cases.len());
            let trial = Trial::new(&gpu, &mut rocblas, Shape { rows, columns, stride }, tokens);
            let row = trial.and_then(|mut trial| self.best_row(&mut trial));
            text += &row.map_err(|error| error.about(format_args!("T = {tokens}, N = {rows}, K = {columns}")))?;
        }
        progress(cases.len(), cases.len());
        Ok(GemmTable { file_name: target.file_name(), text })
    }

    fn best_row(&self, trial: &mut Trial) -> Result<String> {
        let (shape, tokens) = (trial.product.shape, trial.product.vectors);
        let reference = trial.outputs(None, tokens)?.filter(|outputs| outputs.iter().all(|value| value.is_finite()));
        let reference = reference.ok_or_else(|| error!(Device, "rocBLAS's own choice of kernel is faulty"))?;
        let default = trial.time(None, WARM_UPS, RUNS)?.as_secs_f64();

        let mut ranked = trial.solutions()?.into_iter().map(|solution| (0.0, solution)).collect::<Vec<_>>();
        for (warm_ups, runs) in [(1, 1), (WARM_UPS, RUNS)] {
            for (seconds, solution) in &mut ranked {
                *seconds = trial.time(Some(*solution), warm_ups, runs)?.as_secs_f64();
            }
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
            ranked.truncate(FINALISTS);
        }
        let row = |solution| format!("{}  # default {:.3} ms", table::row(shape, tokens, solution), default * 1e3);
        for (seconds, solution) in ranked.into_iter().filter(|(seconds, _)| seconds * self.min_gain <= default) {
            if trial.is_right(solution, &reference)? {
                return Ok(format!("{}, tuned {:.3} ms\n", row(Some(solution)), seconds * 1e3));
            }
        }
        Ok(row(None) + "\n")
    }
}

impl GemmCase {
    fn check(&self) -> Result<()> {
        let Self { rows, columns, stride, tokens } = *self;
        ensure!(
            [rows, columns, stride, tokens].iter().all(|size| (1..=LARGEST_SIZE).contains(size)) && stride >= rows,
            InvalidInput,
            "T,N,K,ldy is {tokens},{rows},{columns},{stride}; each is from 1 to {LARGEST_SIZE}, and ldy is at least N"
        );
        Ok(())
    }
}

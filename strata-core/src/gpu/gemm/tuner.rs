//! Measures the kernels of this GPU, and writes the tables that `gemm_tuning` and `rocblas_tuning` name.

use std::collections::{BTreeMap, BTreeSet};

use super::blas_trial::BlasTrial;
use super::table::{Subject, Target};
use super::tile::Operand;
use super::tile_trial::{Specimen, TileTrial};
use super::trial::{Judge, Trial};
use crate::backend::{Capacity, Declared};
use crate::config::Settings;
use crate::error::ensure;
use crate::gpu::Context;
use crate::gpu::driver::{self, Rocblas, Shape};
use crate::{Log, Result};

const TOKENS: [usize; 9] = [128, 256, 512, 768, 1024, 1536, 2048, 4096, 8192];
const MOST_TOKENS: usize = 32_768;
const LARGEST_SIZE: usize = 1 << 20;

/// A matmul to tune: a matrix of `rows` by `columns` times `tokens` vectors, whose outputs lie `stride` apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GemmCase {
    /// N in a table.
    pub rows: usize,
    /// K in a table.
    pub columns: usize,
    /// ldy in rocBLAS's table. The engine's is always `rows`.
    pub stride: usize,
    /// T in a table.
    pub tokens: usize,
}

/// A search for the fastest kernels for a prompt's matmuls.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GemmTuning {
    /// The numbers of tokens at which each of the model's matrices is measured.
    pub tokens: Vec<usize>,
    /// If there are any, only these are measured. For rocBLAS they need no model.
    pub cases: Vec<GemmCase>,
    /// How many times faster than the default a kernel must be.
    pub min_gain: f64,
}

/// One of the tables that a [`GemmTuning`] found.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct GemmTable {
    /// The key of the setting that names it.
    pub setting: &'static str,
    /// The name under which the engine looks for it in a folder.
    pub file_name: String,
    /// The file's content.
    pub text: String,
}

impl Default for GemmTuning {
    fn default() -> Self {
        Self { tokens: TOKENS.into(), cases: Vec::new(), min_gain: 1.05 }
    }
}

impl GemmTuning {
    /// `declared` is what a model with this `vocabulary` declares, or nothing.
    pub(crate) fn measure(
        &self,
        settings: &Settings,
        declared: &Declared,
        vocabulary: usize,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Vec<GemmTable>> {
        self.check()?;
        let specimens = Specimen::all(declared, vocabulary);
        let mut tiles: Vec<_> = specimens.iter().map(|specimen| (specimen, self.tokens_for(specimen))).collect();
        tiles.retain(|(_, tokens)| !tokens.is_empty());
        let open = || Context::open(settings, Capacity::new(1, 1), &Log::default());
        let context = (!tiles.is_empty()).then(open).transpose()?;
        let gpu = context.as_ref().map_or_else(|| driver::open(settings), |context| Ok(context.gpu.clone()))?;
        let mut rocblas = Rocblas::open(&gpu, &settings.library_dirs);
        if let Err(cause) = &rocblas {
            let lack = "no matrix of a model is among the cases";
            ensure!(!tiles.is_empty(), Config, "there is nothing to tune: {lack}, and {cause}");
        }
        let shapes = if rocblas.is_ok() { self.blas_shapes(&specimens) } else { BTreeMap::new() };

        let total = tiles.iter().map(|(_, tokens)| tokens).chain(shapes.values()).map(BTreeSet::len).sum();
        let mut done = 0;
        let mut advance = || {
            done += 1;
            progress(done, total);
        };
        let judge = &mut Judge::new(&gpu, self.min_gain)?;
        let most = |tokens: &BTreeSet<usize>| tokens.last().copied().unwrap_or(1);
        let arch = &gpu.device().arch;
        let mut tables = Vec::new();
        if let Some(context) = &context {
            let mut table = GemmTable::new::<Operand>(Target { arch, version: &context.multipliers.identity });
            for (specimen, tokens) in &tiles {
                let trial = TileTrial::new(context, specimen, most(tokens))?;
                table.add_rows(specimen.operand(), tokens, judge, trial, &mut advance)?;
            }
            tables.push(table);
        }
        if let Ok(rocblas) = &mut rocblas {
            let mut table = GemmTable::new::<Shape>(Target { arch, version: rocblas.version() });
            for (&shape, tokens) in &shapes {
                let trial = BlasTrial::new(&gpu, rocblas, shape, most(tokens))?;
                table.add_rows(shape, tokens, judge, trial, &mut advance)?;
            }
            tables.push(table);
        }
        Ok(tables)
    }

    fn check(&self) -> Result<()> {
        ensure!(self.min_gain >= 1.0, InvalidInput, "the least gain is {}; it must be 1 or more", self.min_gain);
        for &tokens in self.tokens.iter().chain(self.cases.iter().map(|case| &case.tokens)) {
            ensure!((1..=MOST_TOKENS).contains(&tokens), InvalidInput, "{tokens} tokens is not 1 to {MOST_TOKENS}");
        }
        for &GemmCase { rows, columns, stride, .. } in &self.cases {
            ensure!(
                [rows, columns, stride].iter().all(|size| (1..=LARGEST_SIZE).contains(size)) && stride >= rows,
                InvalidInput,
                "N,K,ldy is {rows},{columns},{stride}; each is from 1 to {LARGEST_SIZE}, and ldy is at least N"
            );
        }
        Ok(())
    }

    fn tokens_for(&self, Specimen { source, .. }: &Specimen) -> BTreeSet<usize> {
        if self.cases.is_empty() {
            return self.tokens.iter().copied().collect();
        }
        let own = self.cases.iter().filter(|case| (case.rows, case.columns) == (source.count, source.columns));
        own.map(|case| case.tokens).collect()
    }

    /// The cases, or else the model's dense matrices, each with its numbers of tokens.
    fn blas_shapes(&self, specimens: &[Specimen]) -> BTreeMap<Shape, BTreeSet<usize>> {
        let mut shapes = BTreeMap::<_, BTreeSet<_>>::new();
        for &GemmCase { rows, columns, stride, tokens } in &self.cases {
            shapes.entry(Shape { rows, columns, stride }).or_default().insert(tokens);
        }
        for specimen in specimens.iter().filter(|specimen| self.cases.is_empty() && specimen.routing.is_none()) {
            let Operand { rows, columns, .. } = specimen.operand();
            shapes.insert(Shape { rows, columns, stride: rows }, self.tokens_for(specimen));
        }
        shapes
    }
}

impl GemmTable {
    fn new<S: Subject>(target: Target) -> Self {
        let text = format!("{} {} {}\n# {}\n", S::MAGIC, target.arch, target.version, S::ROW);
        Self { setting: S::SETTING, file_name: S::file_name(target), text }
    }

    fn add_rows(
        &mut self,
        subject: impl Subject,
        tokens: &BTreeSet<usize>,
        judge: &mut Judge,
        mut trial: impl Trial,
        mut advance: impl FnMut(),
    ) -> Result<()> {
        let subject = subject.show();
        for &tokens in tokens {
            let choice = judge.choose(&mut trial, tokens);
            let choice = choice.map_err(|error| error.about(format_args!("{subject} at {tokens} tokens")))?;
            self.text += &format!("{subject} {tokens} {choice}\n");
            advance();
        }
        Ok(())
    }
}

//! A chunk's dense matmuls by way of rocBLAS (`hip_prompt_f16`): expand the weights, multiply, and widen the outputs.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use super::table::{Subject, Target, Tuned, parse_size};
use super::{Matmul, Part};
use crate::config::Settings;
use crate::error::ensure;
use crate::gpu::Context;
use crate::gpu::args::{Weights, WidenArgs};
use crate::gpu::driver::{self, Gpu, Rocblas, Shape, Solution, Stream};
use crate::gpu::launcher::Grid;
use crate::{Log, Result};

/// After this many refusals of its table's solutions, a shape stays on rocBLAS's own choice.
const MOST_REFUSALS: u32 = 3;
/// FP16 in and out, with sums in FP32.
const ROW_TYPE: &str = "f16o";

/// These tables are in the original Strata's format.
impl Subject for Shape {
    type Choice = Solution;
    const MAGIC: &str = "STRATA_ROCBLAS_TUNING_V1";
    const SETTING: &str = "rocblas_tuning";
    const LIBRARY: &str = "rocBLAS";
    const ROW: &str = "f16o N K LDY TOKENS SOLUTION";

    fn file_name(target: Target) -> String {
        format!("{}-rocblas-{}.txt", target.arch, target.version.trim_end_matches('.'))
    }

    fn parse([kind, rows, columns, stride]: [&str; 4]) -> Result<Self> {
        ensure!(kind == ROW_TYPE, Config, "a row reads `{}`", Self::ROW);
        let shape = Self { rows: parse_size(rows)?, columns: parse_size(columns)?, stride: parse_size(stride)? };
        ensure!(shape.stride >= shape.rows, Config, "ldy is less than N");
        Ok(shape)
    }

    fn show(self) -> String {
        format!("{ROW_TYPE} {} {} {}", self.rows, self.columns, self.stride)
    }

    fn parse_choice(text: &str) -> Option<Solution> {
        text.parse().ok()
    }
}

pub struct Blas {
    rocblas: Rocblas,
    tuned: Tuned<Shape>,
    /// `None` for `reproducible`, under which earlier matmuls must not decide how later ones round.
    refusals: Option<BTreeMap<Shape, u32>>,
    log: Log,
}

impl Blas {
    /// `None` if the settings do not ask for rocBLAS, or it cannot be had. Strata's own kernels run then.
    pub fn open(gpu: &Gpu, settings: &Settings, log: &Log) -> Option<Self> {
        let arch = &gpu.device().arch;
        if !settings.hip_prompt_f16 || !arch.starts_with("gfx") {
            return None;
        }
        let rocblas = Rocblas::open(gpu, &settings.library_dirs)
            .inspect_err(|cause| log.info(format_args!("prompts run on Strata's own kernels, not rocBLAS: {cause}")))
            .ok()?;
        let tuned = Tuned::new(settings.rocblas_tuning.as_deref(), Target { arch, version: rocblas.version() }, log);
        Some(Self { rocblas, tuned, refusals: (!settings.reproducible).then(BTreeMap::new), log: log.clone() })
    }

    /// Queues a matmul.
    ///
    /// # Safety
    /// See [`Rocblas::multiply`].
    pub unsafe fn multiply(&mut self, stream: &Stream, matmul: driver::Matmul) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut attempt = |solution| unsafe { self.rocblas.multiply(stream, matmul, solution) };
        let Some(solution) = self.tuned.choose(matmul.shape, matmul.vectors) else { return attempt(None) };
        let refusals = self.refusals.as_mut().map(|refusals| refusals.entry(matmul.shape).or_default());
        let outcome = (refusals.as_deref() != Some(&MOST_REFUSALS)).then(|| attempt(Some(solution)));
        if self.tuned.count(matches!(outcome, Some(Ok(())))) {
            return Ok(());
        }
        if let (Some(refusals), Some(Err(cause))) = (refusals, outcome) {
            *refusals += 1;
            if *refusals == MOST_REFUSALS {
                let Shape { rows, columns, .. } = matmul.shape;
                self.log.warn(format_args!("rocblas_tuning no longer applies to N = {rows}, K = {columns}: {cause}"));
            }
        }
        attempt(None)
    }
}

/// It holds `None` once rocBLAS has refused its own choice of kernel.
pub struct BlasRoute(Mutex<Option<Blas>>);

impl BlasRoute {
    pub fn open(gpu: &Gpu, settings: &Settings, log: &Log) -> Option<Self> {
        Blas::open(gpu, settings, log).map(|blas| Self(Mutex::new(Some(blas))))
    }

    /// Queues one part of a dense matmul that can be expanded, or tells that Strata's own kernel must.
    pub fn multiply(&self, matmul: &Matmul, (out, weights): Part) -> Result<bool> {
        let Context { stream, kernels, log, .. } = matmul.arithmetic.context;
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(blas) = slot.as_mut() else { return Ok(false) };

        let rows = weights.rows as usize;
        let vectors = matmul.vectors.tokens();
        let expanded = matmul.scratch.weights;
        kernels.expand_weights(stream, &[(expanded, weights)])?;
        let shape = Shape { rows, columns: weights.columns as usize, stride: rows };
        let x = matmul.x;
        let call =
            driver::Matmul { shape, vectors, weights: expanded.address(), x: x.halves.address(), out: out.address() };
        // SAFETY: all three lie in the backend's memory, which outlives its stream's work.
        if let Err(cause) = unsafe { blas.multiply(stream, call) } {
            log.warn(format_args!("prompts now run on Strata's own kernels: {cause}"));
            // Closing rocBLAS waits for the GPU without a bound.
            stream.synchronize()?;
            *slot = None;
            return Ok(false);
        }
        let args = WidenArgs { out, weights: Weights { data: expanded.cast(), ..weights }, x };
        kernels.widen_rows.launch(stream, Grid::new([vectors, 1, 1], 256), &args).map(|()| true)
    }
}

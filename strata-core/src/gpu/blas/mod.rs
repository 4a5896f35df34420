//! Dense prompt products through rocBLAS (`hip_prompt_f16`), with a table of its fastest kernels.

mod route;
mod table;
#[cfg(test)]
mod tests;
mod trial;
mod tuner;

use std::collections::BTreeMap;

pub use route::BlasRoute;
use table::{Table, Target};
pub use tuner::{GemmCase, GemmTable, GemmTuning};

use super::driver::{Gpu, Product, Rocblas, Shape, Stream};
use crate::config::Settings;
use crate::{Log, Result};

/// After this many refusals of its table's solutions, a shape stays on rocBLAS's own choice.
const MOST_REFUSALS: u32 = 3;

struct Blas {
    rocblas: Rocblas,
    table: Table,
    refusals: BTreeMap<Shape, u32>,
    /// The products that ran on a solution from the table.
    tuned: u64,
    log: Log,
}

impl Blas {
    /// `None` if the settings do not ask for rocBLAS, or it cannot be had. Strata's own kernels run then.
    fn open(gpu: &Gpu, settings: &Settings, log: &Log) -> Option<Self> {
        let arch = &gpu.device().arch;
        if !settings.hip_prompt_f16 || !arch.starts_with("gfx") {
            return None;
        }
        let rocblas = Rocblas::open(gpu, &settings.library_dirs)
            .inspect_err(|cause| log.info(format_args!("prompts run on Strata's own kernels, not rocBLAS: {cause}")))
            .ok()?;
        let table = settings.rocblas_tuning.as_ref().and_then(|path| {
            Table::read(path, Target { arch, version: rocblas.version() })
                .inspect_err(|cause| log.warn(format_args!("rocblas_tuning is ignored: {cause}")))
                .ok()
        });
        Some(Self { rocblas, table: table.unwrap_or_default(), refusals: BTreeMap::new(), tuned: 0, log: log.clone() })
    }

    /// Queues a product.
    ///
    /// # Safety
    /// See [`Rocblas::multiply`].
    unsafe fn multiply(&mut self, stream: &Stream, product: Product) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut attempt = |solution| unsafe { self.rocblas.multiply(stream, product, solution) };
        let refusals = self.refusals.entry(product.shape).or_default();
        if let Some(solution) = self.table.choose(product.shape, product.vectors).filter(|_| *refusals < MOST_REFUSALS)
        {
            let Err(cause) = attempt(Some(solution)) else {
                self.tuned += 1;
                return Ok(());
            };
            *refusals += 1;
            if *refusals == MOST_REFUSALS {
                let Shape { rows, columns, .. } = product.shape;
                self.log.warn(format_args!("rocblas_tuning no longer applies to N = {rows}, K = {columns}: {cause}"));
            }
        }
        attempt(None)
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let (tuned, refused) = (self.tuned, self.refusals.values().sum::<u32>());
        if tuned > 0 || refused > 0 {
            self.log.info(format_args!("rocblas_tuning: {tuned} tuned products, {refused} refused"));
        }
    }
}

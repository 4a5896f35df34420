//! A chunk's dense product by way of rocBLAS: expand the weights to FP16, multiply, and widen the outputs.

use std::sync::{Mutex, PoisonError};

use super::Blas;
use crate::config::Settings;
use crate::gpu::Context;
use crate::gpu::args::{Weights, WidenArgs};
use crate::gpu::driver::{DeviceMemory, Gpu, Product, Shape};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::{Log, Result};

/// Room for one matrix. The largest of Qwen3.8-Flash-Next has 30 Mi weights.
const MOST_WEIGHTS: usize = 32 << 20;

pub struct BlasRoute {
    /// `None` once rocBLAS has refused its own choice of kernel.
    blas: Mutex<Option<Blas>>,
    expanded: DeviceMemory,
}

impl BlasRoute {
    pub fn open(gpu: &Gpu, settings: &Settings, log: &Log) -> Result<Option<Self>> {
        let Some(blas) = Blas::open(gpu, settings, log) else { return Ok(None) };
        let expanded = DeviceMemory::new(gpu, MOST_WEIGHTS * size_of::<u16>())?;
        Ok(Some(Self { blas: Mutex::new(Some(blas)), expanded }))
    }

    /// Queues `out = weights · x`, or tells that Strata's own kernel must.
    pub fn multiply(
        &self,
        context: &Context,
        out: Ptr<f32>,
        weights: Weights,
        x: Ptr<u16>,
        vectors: usize,
    ) -> Result<bool> {
        let Context { stream, kernels, log, .. } = context;
        let (rows, columns) = (weights.rows as usize, weights.columns as usize);
        let mut slot = self.blas.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(blas) = slot.as_mut().filter(|_| rows * columns <= MOST_WEIGHTS) else { return Ok(false) };

        kernels.expand_weights(stream, Ptr::at(self.expanded.address()), weights)?;
        let shape = Shape { rows, columns, stride: rows };
        let product = Product { shape, vectors, weights: self.expanded.address(), x: x.address(), out: out.address() };
        // SAFETY: all three lie in the backend's memory, which outlives its stream's work.
        if let Err(cause) = unsafe { blas.multiply(stream, product) } {
            log.warn(format_args!("prompts now run on Strata's own kernels: {cause}"));
            // Closing rocBLAS waits for the GPU without a bound.
            stream.synchronize()?;
            *slot = None;
            return Ok(false);
        }
        kernels.widen_rows.launch(
            stream,
            Grid::new([vectors, 1, 1], 256),
            &WidenArgs { rows: out, width: rows as i64 },
        )?;
        if context.settings.dbg_nan {
            report_overflow(context, product)?;
        }
        Ok(true)
    }
}

fn report_overflow(context: &Context, Product { shape, vectors, out, .. }: Product) -> Result<()> {
    let Shape { rows, columns, .. } = shape;
    let mut outputs = vec![0f32; vectors * rows];
    context.stream.download(bytemuck::cast_slice_mut(&mut outputs), out)?;
    let count = outputs.iter().filter(|output| output.is_infinite()).count();
    if count > 0 {
        context.log.warn(format_args!(
            "dbg_nan: {count} outputs overflowed FP16 at N = {rows}, K = {columns}; set hip_prompt_f16 to false"
        ));
    }
    Ok(())
}

//! The numerical self-check: single operations with made-up weights, on the config's device and on a reference.
//!
//! A whole model would let one operation's rounding grow in the next, until only a gross fault stood out. Here each
//! operation gets the same input on both sides, so every value of its output is held to that operation's own rounding.

mod batch;
mod builtin;
mod compare;
mod encoder;
mod inputs;
mod operation;
mod survey;
#[cfg(test)]
mod tests;
mod timing;
mod weights;
mod workload;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::batch::{Batch, Extent};
use self::compare::{Reading, SINGLE};
use self::operation::Operation;
use self::weights::WeightFile;
use crate::backend::{Capacity, Loader};
use crate::config::{BackendChoice, Settings, SimdChoice};
use crate::cpu::{Compute, CpuLoader};
use crate::error::{ensure, error};
use crate::{Config, ErrorKind, Log, Result, gpu};

/// Checks that the device and kernels that `config` chooses compute what the CPU does; without a GPU, that the
/// CPU's vector code agrees with its portable code. It needs no model and writes no file. If the config names a model,
/// a GPU is also checked with that model's shapes and formats. Each comparison goes to `log`.
///
/// A difference is an error of kind [`Numeric`](crate::ErrorKind::Numeric). The `backend` setting decides as usual
/// whether a GPU that cannot be opened is an error.
pub fn self_check(config: &Config, log: &Log) -> Result<()> {
    let settings = config.resolve()?;
    // Each of several cards is checked alone.
    for &card in settings.gpu.iter().chain(&settings.expert_gpus) {
        let settings = Settings { gpu: vec![card], expert_gpus: Vec::new(), ..settings.clone() };
        // While this is open, the driver keeps its context from one batch to the next.
        match gpu::GpuLoader::open(&settings, Capacity::new(1, 1), log, Compute::new) {
            Ok(gpu) => {
                log.info(format_args!("checking {}", gpu.describe()));
                check_gpu(&settings, log)?;
            }
            Err(reason) if matches!(settings.backend, BackendChoice::Auto | BackendChoice::Cpu) => {
                log.info(format_args!("checking the CPU's vector code against its portable code, because {reason}"));
                check_cpu(&settings, log)?;
            }
            Err(reason) => return Err(reason),
        }
    }
    Ok(())
}

fn check_cpu(settings: &Settings, log: &Log) -> Result<()> {
    let mut operations = builtin::operations();
    operations.retain(|operation| !matches!(operation, Operation::Tiles(..)));
    let portable = Settings { simd: SimdChoice::Portable, ..settings.clone() };
    Batch::gather(operations).iter().try_for_each(|batch| {
        let run = batch.prepare(Extent::Brief)?;
        let mut found = run(cpu(batch, settings)?)?;
        // Both round alike at every step.
        found.iter_mut().for_each(|reading| reading.tolerance = reading.tolerance.min(SINGLE));
        judge(batch, &found, &run(cpu(batch, &portable)?)?, log)
    })
}

fn check_gpu(settings: &Settings, log: &Log) -> Result<()> {
    let check = |operations| check_operations(operations, settings, Extent::Full, log);
    check(builtin::operations())?;
    let Some(model) = &settings.model else { return Ok(()) };
    match survey::operations(settings).and_then(check) {
        // A file that is not there yet, or one that a GPU cannot run, is no fault of the card.
        Err(error) if matches!(error.kind(), ErrorKind::File | ErrorKind::Config) => {
            log.warn(format_args!("the shapes of {} were not checked: {error}", model.display()));
            Ok(())
        }
        outcome => outcome,
    }
}

fn check_operations(operations: Vec<Operation>, settings: &Settings, extent: Extent, log: &Log) -> Result<()> {
    Batch::gather(operations).iter().try_for_each(|batch| check_batch(batch, settings, extent, log))
}

fn check_batch(batch: &Batch, settings: &Settings, extent: Extent, log: &Log) -> Result<()> {
    if matches!(batch.0[0], Operation::Tiles(..)) {
        return check_tiles(batch, settings, log);
    }
    let run = batch.prepare(extent)?;
    let gpu = gpu::GpuLoader::open(&batch.settings(settings), batch.capacity(), &Log::default(), Compute::new)?;
    // The host trusts the counts and indices that kernels send it, and a faulty card may send any.
    let found = catch_unwind(AssertUnwindSafe(|| run(Box::new(gpu))))
        .unwrap_or_else(|_| Err(error!(Device, "the GPU's results for {} are out of range", batch.0[0])))?;
    judge(batch, &found, &run(cpu(batch, settings)?)?, log)
}

fn cpu(batch: &Batch, settings: &Settings) -> Result<Box<dyn Loader>> {
    Ok(Box::new(CpuLoader::new(&batch.settings(settings), batch.capacity(), &Log::default())?))
}

/// Other operations compare one tile of each route with the CPU. All tiles of a route must give the same bits.
fn check_tiles(batch: &Batch, settings: &Settings, log: &Log) -> Result<()> {
    let tiles = gpu::TileCheck::open(&batch.settings(settings))?;
    for operation in &batch.0 {
        let Operation::Tiles(matrix, is_routed) = *operation else { continue };
        let source = WeightFile::new()?.random(matrix)?;
        let count = tiles.compare(source, is_routed).map_err(|error| error.about(operation))?;
        log.info(format_args!("{operation}: {count} give the same bits"));
    }
    Ok(())
}

/// Logs the error of each operation that comes nearest to its tolerance, and fails at the first that is past it.
fn judge(batch: &Batch, found: &[Reading], expected: &[Reading], log: &Log) -> Result<()> {
    for (index, operation) in batch.0.iter().enumerate() {
        let pairs = found.iter().zip(expected).filter(|(found, _)| found.operation == index);
        let errors = pairs.map(|(found, expected)| (found, found.error(expected)));
        let share = |&(reading, error): &(&Reading, f32)| error / reading.tolerance.max(f32::MIN_POSITIVE);
        let Some((reading, error)) = errors.max_by(|a, b| share(a).total_cmp(&share(b))) else { continue };

        let tolerance = reading.tolerance;
        let path = if reading.is_chunk { "a prompt" } else { "decoding" };
        let finding = format!("{operation}: {} off by {error:.1e} in {path}, of {tolerance:.1e} allowed", reading.name);
        ensure!(error <= tolerance, Numeric, "{finding}");
        log.info(finding);
    }
    Ok(())
}

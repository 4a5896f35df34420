//! The numerical self-check: made-up models in every weight format, on the config's device and on a reference.

mod sample;

use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::{fs, io};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{Engine, ScoreOptions};
use crate::error::{ensure, error};
use crate::quant::Format;
use crate::{Config, Log, Result};

/// With more layers, one format's fault would fade in the logits.
const LAYERS: usize = 3;
/// Tokens read in decode windows, and as a prompt that is long enough for the indexer to leave cells out.
const GPU_LENGTHS: [usize; 2] = [7, 70];
/// The portable code is slow, and it shares all but the products with the vector code.
const CPU_LENGTHS: [usize; 2] = [1, 9];
/// Rounding stays far below this, and a wrong kernel lands far above.
const TOLERANCE: f32 = 0.1;

/// Checks that the device and kernels that `config` chooses compute what the CPU does; without a GPU, that the
/// CPU's vector code agrees with its portable code. It needs no model and writes no file.
/// Each comparison goes to `log`.
///
/// A difference is an error of kind [`Numeric`](crate::ErrorKind::Numeric). The `backend` setting decides as usual
/// whether a GPU that cannot be opened is an error.
pub fn self_check(config: &Config, log: &Log) -> Result<()> {
    // Only the n-gram table is ever stored in F8, and the CPU reads that.
    let formats: Vec<_> = Format::ALL.iter().copied().filter(|&format| format != Format::F8_E4M3).collect();
    // Each of several cards is checked alone.
    config.resolve()?.gpu.iter().try_for_each(|gpu| {
        let mut config = config.clone();
        config.set("gpu", &gpu.to_string())?;
        formats.chunks(LAYERS).try_for_each(|formats| check(formats, &config, log))
    })
}

fn check(formats: &[Format], config: &Config, log: &Log) -> Result<()> {
    let (_file, path) = memory_file()?;
    sample::write(formats, &path)?;
    let (model, half) = (path.to_string_lossy(), (LAYERS * sample::EXPERTS / 2).to_string());
    let mut subject = config.clone();
    // Experts lie in VRAM, are read over the link and are computed by the CPU, and nothing lossy is on.
    let placement = [("expert_cache", &*half), ("pcie_frac", "0.5"), ("route_resident", "0"), ("route_tail_skip", "0")];
    let files = [("model", &*model), ("mtp", ""), ("expert_profile", "")];
    let sizes = [("max_context", "auto"), ("parallel", "1"), ("prefill", "128"), ("short_read", "8")];
    placement.iter().chain(&files).chain(&sizes).try_for_each(|(key, value)| subject.set(key, value))?;
    let (mut reference, subject) = (subject.clone(), Engine::open(&subject)?);
    let (simd, lengths) = if subject.plan().on_gpu { ("auto", GPU_LENGTHS) } else { ("portable", CPU_LENGTHS) };
    reference.set("backend", "cpu")?;
    reference.set("simd", simd)?;
    let reference = Engine::open(&reference)?;

    let (device, names) =
        (&subject.plan().device, Vec::from_iter(formats.iter().map(|format| format.name())).join(", "));
    for (path, length) in ["decoding", "a prompt"].into_iter().zip(lengths) {
        let tokens: Vec<_> = (0..length).map(|at| ((length + 31 * at * at + at) % sample::VOCABULARY) as u32).collect();
        let difference = difference(&logits(&subject, &tokens)?, &logits(&reference, &tokens)?);
        let finding = format!("{path} with {names} on {device} is off by {:.2}%", 100.0 * difference);
        ensure!(difference <= TOLERANCE, Numeric, "{finding}");
        log.info(finding);
    }
    Ok(())
}

/// A file that exists only in memory, and a path to it.
fn memory_file() -> Result<(fs::File, PathBuf)> {
    let file = fs::File::from(memfd_create("strata-check", MemfdFlags::CLOEXEC).map_err(|cause| failed(cause.into()))?);
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok((file, path.into()))
}

fn failed(cause: io::Error) -> crate::Error {
    error!(Internal, "the self-check cannot use a file in memory: {cause}")
}

fn logits(engine: &Engine, tokens: &[u32]) -> Result<Vec<f32>> {
    let (mut file, mut bytes) = (memory_file()?.0, Vec::new());
    let sink = Box::new(file.try_clone().map_err(failed)?);
    engine.score_with(tokens, ScoreOptions { logits: Some(sink), ..ScoreOptions::default() })?;
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map_err(failed)?;
    Ok(bytemuck::pod_collect_to_vec(&bytes))
}

/// The relative distance within which three quarters of the rows stay. In the rest, a near tie among experts or
/// attention blocks may have gone the other way.
fn difference(found: &[f32], expected: &[f32]) -> f32 {
    let rows = found.chunks(sample::VOCABULARY).zip(expected.chunks(sample::VOCABULARY));
    let mut distances: Vec<f32> = rows
        .map(|(found, expected)| {
            let misses: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            (misses / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
        })
        .collect();
    distances.sort_by(f32::total_cmp);
    let is_finite = distances.iter().all(|distance| distance.is_finite());
    distances.get(distances.len() * 3 / 4).copied().filter(|_| is_finite).unwrap_or(f32::INFINITY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_gpu_passes() {
        for settings in strata_sim::gpus() {
            let mut config = Config::new();
            settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
            let log = Log::new(|_, finding| {
                println!("{finding}");
                assert!(!finding.contains("on CPU"), "{finding}");
            });
            self_check(&config, &log).unwrap();
        }
    }
}

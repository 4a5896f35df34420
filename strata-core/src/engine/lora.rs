//! LoRA adapters in llama.cpp's GGUF format. They are merged into the weights as a model loads, so every backend runs
//! them at no cost for each token.
//!
//! For a tensor W, an adapter has `W.lora_a` and `W.lora_b`, and W becomes W + scale · alpha / rank · B A. The merged
//! tensors lie in a file without a name, from which the model reads them in place of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;
use std::{panic, thread};

use crate::Result;
use crate::backend::{Progress, read_values};
use crate::config::Settings;
use crate::convert::encode;
use crate::error::{ensure, error};
use crate::gguf::{Fingerprint, Gguf, Rows, Shard, Tensor};
use crate::os::{self, At, TEMP_VARIABLE};
use crate::quant::Format;

const EMBEDDINGS: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";
/// A thread merges so many rows at a time.
const BLOCK_ROWS: usize = 128;
const ALIGNMENT: u64 = 4096;

/// One adapter's change of one tensor.
struct Update {
    a: Rows,
    b: Rows,
    scale: f32,
}

/// A tensor and its updates. It is a stack of `matrices`, one for each expert.
struct Merge {
    base: Rows,
    merged: Rows,
    matrices: usize,
    updates: Vec<Update>,
}

#[derive(Default)]
pub struct Adapters {
    files: Vec<(Gguf, f32)>,
    merges: Vec<Merge>,
}

impl Adapters {
    /// Checks the settings' adapters against the model, and points it at the places that [`Adapters::merge`] will fill.
    pub fn open(settings: &Settings, model: &mut Gguf) -> Result<Self> {
        let Settings { lora: paths, lora_scale: scales, .. } = settings;
        if paths.is_empty() {
            return Ok(Self::default());
        }
        let has_scales = [1, paths.len()].contains(&scales.len());
        ensure!(has_scales, Config, "lora_scale has {} numbers for {} adapters", scales.len(), paths.len());
        // Tied embeddings are two tensors to an adapter.
        if let (None, Some(embeddings)) = (model.tensor(OUTPUT)?, model.tensor(EMBEDDINGS)?) {
            model.replace_tensor(OUTPUT, embeddings);
        }
        let mut adapters = Self::default();
        let mut updates = BTreeMap::<String, Vec<Update>>::new();
        for (path, &scale) in paths.iter().zip(scales.iter().cycle()) {
            let file = Gguf::open(path).map_err(|error| error.about("lora"))?;
            let own = read_updates(&file, model, scale).map_err(|error| error.about(path.display()))?;
            for (name, update) in own.into_iter().filter(|_| scale != 0.0) {
                updates.entry(name).or_default().push(update);
            }
            adapters.files.push((file, scale));
        }

        let file = tempfile::tempfile().map_err(unwritable)?;
        let shard = Arc::new(Shard { path: "the weights with their adapters".into(), file });
        let mut offset = 0;
        for (name, updates) in updates {
            let Tensor { shape, rows: base } = model.tensor(&name)?.expect("its update was checked against it");
            let merged = Rows::new(shard.clone(), &name, offset, merged_format(base.format), base.count, base.columns);
            offset += (merged.bytes() as u64).next_multiple_of(ALIGNMENT);
            adapters.merges.push(Merge { base, merged: merged.clone(), matrices: axes(&shape)[2], updates });
            model.replace_tensor(&name, Tensor { shape, rows: merged });
        }
        shard.file.set_len(offset).map_err(unwritable)?;
        Ok(adapters)
    }

    /// Computes the merged tensors. No bytes count as loaded yet, but `progress` can cancel.
    pub fn merge(&self, threads: Option<usize>, progress: Progress) -> Result<()> {
        let threads = threads.unwrap_or_else(os::allowed_threads);
        let total = self.merges.iter().map(|merge| merge.merged.bytes() as u64).sum();
        for merge in &self.merges {
            for matrix in 0..merge.matrices {
                progress(0, total)?;
                merge.merge_matrix(matrix, threads)?;
            }
        }
        self.files.iter().flat_map(|(file, _)| file.snapshots()).try_for_each(|file| file.check())
    }

    pub fn fingerprint(&self, hasher: &mut Fingerprint) {
        for (file, scale) in &self.files {
            file.fingerprint(hasher);
            hasher.add(scale.to_le_bytes());
        }
    }
}

/// An adapter's updates by the names of their tensors. It is refused unless all of it can be applied.
fn read_updates(adapter: &Gguf, model: &Gguf, scale: f32) -> Result<Vec<(String, Update)>> {
    let text = |key| adapter.get::<String>(key).map(Option::unwrap_or_default);
    let is_lora = text("general.type")? == "adapter" && text("adapter.type")? == "lora";
    ensure!(is_lora, File, "this is no LoRA adapter; make one with llama.cpp's convert_lora_to_gguf.py");
    let architecture = text("general.architecture")?;
    let needed: String = model.require("general.architecture")?;
    ensure!(architecture == needed, File, "the adapter is for a {architecture} model, but this one is {needed}");
    let invocation = "adapter.alora.invocation_tokens";
    ensure!(!adapter.has(invocation), File, "the key {invocation} asks for an activated LoRA, which Strata lacks");
    let alpha = adapter.get::<f32>("adapter.lora.alpha")?.filter(|&alpha| alpha != 0.0);

    let mut names = BTreeSet::new();
    for tensor in BTreeSet::from_iter(adapter.tensor_names()) {
        let name = tensor.strip_suffix(".lora_a").or(tensor.strip_suffix(".lora_b"));
        names.insert(
            name.ok_or_else(|| error!(File, "Strata cannot apply the tensor {tensor}, which is no LoRA factor"))?,
        );
    }
    ensure!(!names.is_empty(), File, "the adapter has no tensors");
    let update = |name: &str| {
        let factor = |ending| {
            adapter
                .tensor(&format!("{name}.{ending}"))?
                .ok_or_else(|| error!(File, "tensor {name}.{ending} is missing"))
        };
        let a = factor("lora_a")?;
        let b = factor("lora_b")?;
        let base = model.tensor(name)?.ok_or_else(|| error!(File, "the model has no tensor {name} to adapt"))?;
        let [columns, rows, matrices] = axes(&base.shape);
        let rank = b.rows.columns;
        let expected = match name {
            EMBEDDINGS => [[rank, rows, 1], [rank, columns, 1]],
            _ => [[columns, rank, matrices], [rank, rows, matrices]],
        };
        ensure!(
            rank > 0
                && [&a, &b, &base].iter().all(|tensor| tensor.shape.len() <= 3)
                && [axes(&a.shape), axes(&b.shape)] == expected,
            File,
            "the factors {:?} and {:?} do not fit tensor {name} of the shape {:?}; the adapter is for another model",
            a.shape,
            b.shape,
            base.shape
        );
        let scale = scale * alpha.map_or(1.0, |alpha| alpha / rank as f32);
        Ok((name.to_owned(), Update { a: a.rows, b: b.rows, scale }))
    };
    names.into_iter().map(update).collect()
}

/// Columns, rows and matrices.
fn axes(shape: &[usize]) -> [usize; 3] {
    [0, 1, 2].map(|axis| shape.get(axis).copied().unwrap_or(1))
}

/// Finer than the base. In its own format, an update of less than half a step would be rounded away.
fn merged_format(base: Format) -> Format {
    match base {
        Format::F32 => Format::F32,
        Format::Q8_0 => Format::F16,
        _ if base.is_quantised() => Format::Q8_0,
        _ => Format::F16,
    }
}

/// An update of one matrix: row r gains the rows of `right`, weighted by row r of `left`.
struct Factors {
    left: Vec<f32>,
    right: Vec<f32>,
    rank: usize,
}

impl Merge {
    fn rows(&self) -> usize {
        self.base.count / self.matrices
    }

    fn factors(&self, Update { a, b, scale }: &Update, matrix: usize) -> Result<Factors> {
        let rank = b.columns;
        let (mut left, right) = if &*a.name == "token_embd.weight.lora_a" {
            let b = read_values(b)?;
            (read_values(a)?, (0..rank).flat_map(|row| b.iter().copied().skip(row).step_by(rank)).collect())
        } else {
            let own = |factor: &Rows, rows: usize| read_values(&factor.slice(matrix * rows..(matrix + 1) * rows));
            (own(b, self.rows())?, own(a, rank)?)
        };
        left.iter_mut().for_each(|value| *value *= scale);
        Ok(Factors { left, right, rank })
    }

    fn merge_matrix(&self, matrix: usize, threads: usize) -> Result<()> {
        let factors = self.updates.iter().map(|update| self.factors(update, matrix)).collect::<Result<Vec<_>>>()?;
        let starts = Vec::from_iter((0..self.rows()).step_by(BLOCK_ROWS));
        let merge_share =
            |share: &[usize]| share.iter().try_for_each(|&start| self.merge_block(matrix, start, &factors));
        thread::scope(|scope| {
            let shares = starts.chunks(starts.len().div_ceil(threads).max(1));
            let workers = Vec::from_iter(shares.map(|share| scope.spawn(move || merge_share(share))));
            workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|bug| panic::resume_unwind(bug)))
        })
    }

    fn merge_block(&self, matrix: usize, start: usize, factors: &[Factors]) -> Result<()> {
        let Rows { columns, ref name, .. } = self.base;
        let first = matrix * self.rows() + start;
        let block = first..first + BLOCK_ROWS.min(self.rows() - start);
        let base = self.base.slice(block.clone());
        let mut values = read_values(&base)?;
        base.scale().inspect(|scale| values.iter_mut().for_each(|value| *value *= scale));
        for Factors { left, right, rank } in factors {
            for (row, weights) in values.chunks_mut(columns).zip(left.chunks(*rank).skip(start)) {
                for (weight, direction) in weights.iter().zip(right.chunks(columns)) {
                    row.iter_mut().zip(direction).for_each(|(value, step)| *value += weight * step);
                }
            }
        }
        let is_sound = values.iter().all(|value| value.abs() <= half::f16::MAX.to_f32());
        ensure!(is_sound, File, "lora: with its adapter, tensor {name} has a weight that is not finite or too large");
        let merged = self.merged.slice(block);
        let mut bytes = vec![0; merged.bytes()];
        encode(merged.format, &values, &mut bytes);
        At(&merged.shard.file, merged.offset).write_all(&bytes).map_err(unwritable)
    }
}

fn unwritable(cause: std::io::Error) -> crate::Error {
    let folder = std::env::temp_dir();
    error!(
        File,
        "lora: cannot write the merged weights in {}: {cause}; set {TEMP_VARIABLE} to another folder",
        folder.display()
    )
}

//! Converts a safetensors checkpoint to a GGUF file.

mod blocks;
mod config;
mod encode;
mod encoder;
mod families;
mod fit;
mod layout;
mod options;
mod pre_tokenizer;
mod rope;
mod safetensors;
mod source;
mod survey;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::path::Path;
use std::{panic, thread};

use self::config::Config;
pub(crate) use self::encode::encode;
pub use self::encoder::convert_encoder;
use self::families::lay_out;
use self::layout::{Care, Layout, Tensor};
pub use self::safetensors::checkpoint_files;
use self::safetensors::{Checkpoint, read_json};
use self::source::Source;
pub use self::survey::Survey;
use crate::error::{ensure, error};
use crate::gguf::{Snapshot, Writer};
use crate::quant::Format;
use crate::{Result, os};

/// How many values each thread converts between two writes. This bounds the memory in use.
const VALUES_PER_THREAD: usize = 1 << 22;

/// How finely [`convert`] stores weights. Norms, biases and routers always stay in f32, and weights in MXFP4 stay so.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 16-bit floats.
    F16,
    /// 8.5 bits a weight.
    Q8_0,
    /// Q4_K, with Q6_K for the tensors that matter most: about 5 bits a weight.
    Q4K,
}

impl Precision {
    /// The first of a few formats, none coarser than the one before, whose blocks fit the tensor's rows.
    fn format(self, tensor: &Tensor) -> Format {
        let choices: &[Format] = match (self, tensor.care) {
            _ if matches!(tensor.source, Source::Mxfp4(_)) => &[Format::MXFP4],
            (_, Care::Exact) => &[Format::F32],
            (Self::F16, _) => &[],
            (Self::Q8_0, _) => &[Format::Q8_0],
            (Self::Q4K, Care::High) => &[Format::Q6_K, Format::Q8_0],
            (Self::Q4K, Care::Normal) => &[Format::Q4_K, Format::Q5_0],
        };
        let fits = |format: &Format| tensor.shape[0].is_multiple_of(format.block_values());
        choices.iter().copied().find(fits).unwrap_or(Format::F16)
    }

    /// Bits a weight, on average.
    fn bits(self) -> f64 {
        match self {
            Self::F16 => 16.0,
            Self::Q8_0 => 8.5,
            Self::Q4K => 5.0,
        }
    }

    /// The label `general.file_type`, which has a numbering of its own.
    fn file_type(self) -> u32 {
        match self {
            Self::F16 => 1,
            Self::Q8_0 => 7,
            Self::Q4K => 15,
        }
    }
}

impl Survey {
    /// Estimates what [`convert`] would make of the checkpoint with this `config.json`, or says why it would refuse.
    pub fn of_checkpoint(config: &str, precision: Precision) -> Result<Self> {
        let config =
            serde_json::from_str(config.trim_start_matches('\u{feff}')).map_err(|cause| error!(File, "{cause}"))?;
        lay_out(&Config::new(&config), None)?.survey(precision.bits())
    }
}

/// Says why [`convert`] would refuse the config or the tokenizer in `folder`. The weights need not be there yet.
pub fn check_checkpoint(folder: &Path) -> Result<()> {
    read_config(folder, &mut Writer::default()).map(drop)
}

/// Reads and judges the config, and writes the tokenizer's keys.
fn read_config(folder: &Path, writer: &mut Writer) -> Result<Config> {
    let path = folder.join("config.json");
    let config = Config::new(&read_json(&path)?);
    let size = lay_out(&config, None).map_err(|error| error.about(path.display()))?.vocabulary;
    vocabulary::write_keys(folder, &config, size, writer).map(|()| config)
}

/// Writes the checkpoint in `folder`, with its tokenizer and chat template, to the GGUF file `output`. `progress` is
/// told the bytes of weights written and their total.
///
/// The checkpoint is checked before `output` is created, but a failure to read or write leaves it incomplete.
pub fn convert(folder: &Path, output: &Path, precision: Precision, progress: impl FnMut(u64, u64)) -> Result<()> {
    let mut writer = Writer::default();
    let config = read_config(folder, &mut writer)?;
    let mut checkpoint = Checkpoint::open(folder, options::fp8_block(&config))?;
    let snapshots = std::mem::take(&mut checkpoint.snapshots);
    let Layout { architecture, keys, tensors, .. } =
        lay_out(&config, Some(checkpoint)).map_err(|error| error.about(folder.display()))?;

    writer.key("general.architecture", architecture);
    writer.key("general.file_type", precision.file_type()).key("general.quantization_version", 2u32);
    for (key, value) in keys {
        writer.key(format!("{architecture}.{key}"), value);
    }
    write_tensors(writer, &tensors, &snapshots, output, precision, progress)
}

/// Writes a file with the writer's keys. `snapshots` are those of the checkpoint.
fn write_tensors(
    mut writer: Writer,
    tensors: &[Tensor],
    snapshots: &[Snapshot],
    output: &Path,
    precision: Precision,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    let mut total = 0;
    for tensor in tensors {
        writer.tensor(&tensor.name, &tensor.shape, precision.format(tensor));
        total += precision.format(tensor).bytes(tensor.shape.iter().product()) as u64;
    }

    let threads = os::allowed_threads();
    let mut data = writer.create(output)?;
    let mut batch = Vec::new();
    let mut written = 0;
    for tensor in tensors {
        let format = precision.format(tensor);
        let columns = tensor.shape[0];
        let batch_rows = threads * VALUES_PER_THREAD.div_ceil(columns);
        let rows: usize = tensor.shape[1..].iter().product();
        for first in (0..rows).step_by(batch_rows) {
            batch.resize(batch_rows.min(rows - first) * format.bytes(columns), 0);
            let converted = convert_batch(tensor, format, first, &mut batch, threads);
            snapshots.iter().try_for_each(Snapshot::check).and(converted)?;
            data.write(&batch)?;
            written += batch.len() as u64;
            progress(written, total);
        }
    }
    data.finish()
}

fn convert_batch(tensor: &Tensor, format: Format, first: usize, out: &mut [u8], threads: usize) -> Result<()> {
    let row_bytes = format.bytes(tensor.shape[0]);
    let share = (out.len() / row_bytes).div_ceil(threads);
    thread::scope(|scope| {
        let workers: Vec<_> = (out.chunks_mut(share * row_bytes).enumerate())
            .map(|(index, out)| scope.spawn(move || convert_rows(tensor, format, first + index * share, out)))
            .collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

fn convert_rows(tensor: &Tensor, format: Format, first: usize, out: &mut [u8]) -> Result<()> {
    let Tensor { name, shape, source, .. } = tensor;
    let columns = shape[0];
    let rows = out.chunks_mut(format.bytes(columns));
    let mut values = vec![0.0; rows.len() * columns];
    let file = match source {
        Source::View(view) => view.read(first, columns, &mut values).map(|()| &*view.parts[0].rows.shard.path)?,
        Source::Mxfp4(stored) => {
            let stored = stored.as_ref().expect("it was laid out with its checkpoint");
            return (first..).zip(rows).try_for_each(|(row, out)| stored.read(row, out));
        }
        Source::Computed(vector) => {
            values.copy_from_slice(vector);
            Path::new("config.json")
        }
    };
    // Every other format keeps values or scales in f16.
    let limit = if format == Format::F32 { f32::MAX } else { half::f16::MAX.to_f32() };
    let sound = values.iter().fold(true, |sound, value: &f32| sound & (value.abs() <= limit));
    ensure!(sound, File, "{}: {name} has a weight that is not finite or too large", file.display());
    values.chunks(columns).zip(rows).for_each(|(values, out)| encode(format, values, out));
    Ok(())
}

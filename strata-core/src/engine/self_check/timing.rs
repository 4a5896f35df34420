//! Times a model's hot operations on made-up weights, and compares each with the card's bandwidth.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::batch::Batch;
use super::inputs::conversation;
use super::operation::{Mixture, Operation, format};
use super::survey;
use super::workload::Workload;
use crate::backend::*;
use crate::config::{Prefill, Settings};
use crate::cpu::Compute;
use crate::engine::Device;
use crate::gpu::driver::{self, DeviceMemory, Event, PinnedMemory, Stream};
use crate::{Config, Log, Result, gpu};

/// Several times the largest cache of any card, so that what is timed comes from VRAM.
const STREAMED_BYTES: usize = 512 << 20;
const PCIE_BYTES: usize = 64 << 20;
const MOST_OPERATIONS: usize = 12;
const LONGEST_CONTEXT: usize = 4096;
const CHUNK_ROWS: usize = 512;
/// The fastest of this many runs counts.
const RUNS: usize = 5;

impl Device {
    /// Measures this GPU's bandwidth, and times the operations that read the most in a decode step of the config's
    /// model. No weights are loaded. Each figure goes to `log`.
    pub fn time_kernels(&self, config: &Config, log: &Log) -> Result<()> {
        let backend = Self::choice(self.backend);
        let settings = Settings { backend, gpu: vec![self.index], expert_gpus: Vec::new(), ..config.resolve()? };
        let [vram, pcie] = bandwidths(&settings)?;
        log.info(format_args!("filling VRAM: {:.1} GB/s; copying from pinned RAM: {:.1} GB/s", vram / 1e9, pcie / 1e9));

        let context = settings.max_context.unwrap_or(LONGEST_CONTEXT).clamp(2, LONGEST_CONTEXT);
        for Hot { operation, count, bytes } in hottest(survey::operations(&settings)?, context) {
            let copies = count.min(STREAMED_BYTES.div_ceil(bytes));
            let [decode, prefill] = time(&Batch(vec![operation.clone(); copies]), context, &settings)?;
            let [decode, prefill] = [decode, prefill].map(|all| all / copies as u32);
            let rate = bytes as f64 / decode.as_secs_f64();
            log.info(format_args!(
                "{operation}, {count} times: decode {decode:.1?}, {:.1} GB/s, {:.0}% of VRAM's; prefill {prefill:.2?} a token",
                rate / 1e9,
                100.0 * rate / vram
            ));
        }
        Ok(())
    }
}

/// Bytes a second that the driver's own routines reach within VRAM, and from the host.
fn bandwidths(settings: &Settings) -> Result<[f64; 2]> {
    let gpu = driver::open(settings)?;
    let vram = DeviceMemory::new(&gpu, STREAMED_BYTES)?;
    let host = PinnedMemory::new(&gpu, PCIE_BYTES)?;
    let stream = Stream::new(&gpu)?;
    let [start, end] = [Event::timed(&gpu)?, Event::timed(&gpu)?];
    let rate = |bytes: usize, queue: &dyn Fn() -> Result<()>| -> Result<f64> {
        let time = fastest(|| {
            stream.record(&start).and_then(|()| queue()).and_then(|()| stream.record(&end))?;
            end.synchronize().and_then(|()| end.since(&start))
        })?;
        Ok(bytes as f64 / time.as_secs_f64())
    };
    // SAFETY: both ranges are whole allocations or less, and nothing writes to the pinned one.
    let copy = || unsafe { stream.copy_to_device(vram.address(), host.as_ptr(), PCIE_BYTES) };
    Ok([rate(STREAMED_BYTES, &|| stream.fill(vram.address(), 0x5a, STREAMED_BYTES))?, rate(PCIE_BYTES, &copy)?])
}

fn fastest(mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..RUNS).try_fold(Duration::MAX, |best, _| Ok(best.min(run()?)))
}

struct Hot {
    operation: Operation,
    /// How often the model has it.
    count: usize,
    /// What it reads for one token.
    bytes: usize,
}

fn hottest(operations: Vec<Operation>, context: usize) -> Vec<Hot> {
    let mut all = Vec::<Hot>::new();
    for operation in operations.into_iter().map(in_vram) {
        match all.iter_mut().find(|hot| hot.operation.to_string() == operation.to_string()) {
            Some(hot) => hot.count += 1,
            None => all.push(Hot { bytes: bytes_read(&operation, context), operation, count: 1 }),
        }
    }
    all.retain(|hot| hot.bytes > 0);
    all.sort_by_key(|hot| Reverse(hot.count * hot.bytes));
    all.truncate(MOST_OPERATIONS);
    all
}

/// The operation in a form that reads only VRAM, and the same amount whatever its input.
fn in_vram(operation: Operation) -> Operation {
    match operation {
        Operation::Moe(mixture) => Operation::Moe(Mixture { all_in_vram: true, ..mixture }),
        Operation::Head(head) => Operation::Project(vec![head.matrix.into()]),
        Operation::Attention(mut layer, mut kv) => {
            layer.shape.indexer = None;
            kv.paged = false;
            Operation::Attention(layer, kv)
        }
        other => other,
    }
}

fn bytes_read(operation: &Operation, context: usize) -> usize {
    let weights = operation.matrices().iter().map(|&matrix| format(matrix).bytes(matrix.rows * matrix.columns)).sum();
    match operation {
        Operation::Tiles(..) => 0,
        Operation::Moe(mixture) => {
            let shared = mixture.shared.map_or(0, |shared| bytes_read(&Operation::Ffn(shared.ffn), context));
            mixture.router.used * weights + shared
        }
        Operation::DeltaNet(shape, _) => shape.value_heads * shape.head_width.pow(2) * size_of::<f32>(),
        Operation::Attention(Attention { shape, .. }, kv) => {
            let positions = shape.window.map_or(context, |window| window.min(context));
            positions * shape.kv_heads * (shape.key_width + shape.value_width) * kv.format.bits() / 8
        }
        _ => weights,
    }
}

/// The time of a decode step at the end of the context, and that of a token of the prefill that led there.
fn time(batch: &Batch, context: usize, settings: &Settings) -> Result<[Duration; 2]> {
    let settings = Settings { prefill: Prefill::Fixed(CHUNK_ROWS), ..batch.settings(settings) };
    let workload = Workload::new(&batch.0)?;
    let gpu = gpu::GpuLoader::open(&settings, Capacity::new(1, context), &Log::default(), Compute::new)?;
    let mut loader: Box<dyn Loader> = Box::new(gpu);
    *loader.declared() = workload.declared.clone();
    let mut backend = loader.load(1, &|_, _| Ok(()))?;

    // After the embedding, each copy has the same number of steps. All but its last only make up its inputs.
    let (embed, steps) = workload.target.split_first().expect("a workload starts with the embedding");
    let own_steps = steps.chunks(steps.len() / batch.0.len()).filter_map(<[_]>::last);
    let steps = Vec::from_iter([embed].into_iter().chain(own_steps));
    let width = batch.0[0].input_width();
    let chunk_rows = backend.max_rows().min(CHUNK_ROWS).min(context);
    let inputs = conversation(chunk_rows, width, &mut [])?;
    let mut run = |positions: std::ops::Range<usize>, is_chunk| {
        let rows = Vec::from_iter(positions.map(|position| Row { position, ..Row::default() }));
        let pass = Pass {
            stage: Stage::Target,
            rows: &rows,
            is_chunk,
            is_short_prompt: false,
            outputs: 0..0,
            embeddings: &&inputs[..rows.len() * width],
            ngrams: &[],
            cancelled: None,
            meanwhile: None,
        };
        let start = Instant::now();
        backend.run(&pass, &|ops| steps.iter().try_for_each(|step| step(ops)))?;
        // A pass without logits may return before the GPU has ended.
        let last = workload.outputs.last().expect("every operation has an output").buffer;
        backend.read_buffer(last, &mut vec![0.0; last.width]).map(|()| start.elapsed())
    };

    let prompt = context.saturating_sub(RUNS).max(1);
    let mut prefill = Duration::ZERO;
    for first in (0..prompt).step_by(chunk_rows) {
        prefill += run(first..prompt.min(first + chunk_rows), true)?;
    }
    let mut positions = (prompt..).map(|position| position.min(context - 1));
    let decode = fastest(|| positions.next().map_or(Ok(Duration::MAX), |position| run(position..position + 1, false)))?;
    Ok([decode, prefill / prompt as u32])
}

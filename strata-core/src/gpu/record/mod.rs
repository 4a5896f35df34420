//! Turns a model's operations into kernel launches.
//!
//! Two things are tracked between operations, to save launches. A branch's addition waits for the norm or mixer that
//! reads the residual next. And a kernel whose output feeds a matrix writes its quantised form too.

mod attention;
mod chunk;
mod diagnosis;
mod experts;
mod feed_forward;
mod flash;
mod head;
mod mixer;
mod projection;
mod recurrent;

use super::Context;
use super::args::*;
use super::driver::{Event, Stream};
use super::gemm::Vectors;
use super::inputs::Inputs;
use super::launcher::{Catalogue, Grid};
use super::micro_batch::Part;
use super::offload::{ExpertOffload, Ring};
use super::plan::Layout;
use super::pointer::Ptr;
use super::workspace::{Workspace, header_bytes};
use crate::Result;
use crate::backend::{
    Activation, Attention, AttentionInputs, Buffer, DeltaInputs, DeltaNet, Embeddings, Ffn, Head, Linear, Matrix,
    Mixer, Moe, Ngram, Norm, Ops, Pass, Program, Scale, Stage,
};
use crate::experts::ExpertCompute;
use crate::quant::arithmetic::GROUP;

/// A pass, and the memory that it runs in.
#[derive(Clone, Copy)]
pub struct PassContext<'a> {
    pub context: &'a Context,
    pub layout: &'a Layout,
    pub workspace: &'a Workspace,
    /// That of the pass which `gather` reads.
    pub earlier: &'a Workspace,
    pub ring: Ring,
    pub inputs: Inputs<'a>,
    pub pass: &'a Pass<'a>,
    pub part: Part,
    /// Whether the launches are captured as a graph. Otherwise the host serves each expert layer as it comes.
    pub replayed: bool,
}

/// What the host must know of the launches.
#[derive(Default)]
pub struct Recorded {
    /// The expert layers in order.
    pub layers: Vec<usize>,
    /// A micro-batch leaves this to a [`Part::Head`].
    pub head: Option<(Buffer, Head)>,
}

pub struct Recorder<'a> {
    context: &'a Context,
    kernels: &'a Catalogue,
    stream: &'a Stream,
    layout: &'a Layout,
    workspace: &'a Workspace,
    pass_context: PassContext<'a>,
    offload: &'a mut ExpertOffload,
    cpu: &'a mut dyn ExpertCompute,
    pass: &'a Pass<'a>,
    rows: usize,
    /// The buffer whose quantised forms are in `workspace.quantised`.
    quantised: Option<Buffer>,
    /// A residual, and the branch that has yet to join it.
    pending: Option<(Buffer, Branch)>,
    recorded: Recorded,
    /// For `dbg_nan`: the last operation and what it wrote. `None` once something has been reported.
    suspects: Option<(&'static str, Vec<Buffer>)>,
    /// For `prefill_timing`: where each operation starts.
    starts: Vec<(&'static str, Event)>,
}

impl<'a> Recorder<'a> {
    /// Queues a part of a pass on that part's stream.
    pub fn record(
        pass_context: PassContext<'a>,
        offload: &'a mut ExpertOffload,
        cpu: &'a mut dyn ExpertCompute,
        program: Program,
    ) -> Result<Recorded> {
        let PassContext { context, layout, workspace, pass, part, .. } = pass_context;
        let mut recorder = Self {
            context,
            kernels: &context.kernels,
            stream: part.stream(context),
            layout,
            workspace,
            pass_context,
            offload,
            cpu,
            pass,
            rows: part.rows(pass.rows.len()).len(),
            quantised: None,
            pending: None,
            recorded: Recorded::default(),
            suspects: context.settings.dbg_nan.then(|| ("the start", Vec::new())),
            starts: Vec::new(),
        };
        if part != Part::Head {
            let floats = header_bytes(recorder.rows) / size_of::<f32>();
            let header = pass_context.inputs.headers[part.micro_batch()];
            recorder.repeat(workspace.pass.header.cast(), floats, header.cast(), floats, 1)?;
        }
        program(&mut recorder)?;
        recorder.enter("the end", None)?;
        recorder.report_times()?;
        Ok(recorder.recorded)
    }

    fn is_chunk(&self) -> bool {
        self.pass.is_chunk
    }

    /// Once a layer, lets a chunk be cancelled. What is queued must still run, so little may be.
    fn pace(&self) -> Result<()> {
        if !self.is_chunk() || self.pass.cancelled.is_none() {
            return Ok(());
        }
        self.context.milestone.synchronize()?;
        self.pass.check_cancelled()?;
        self.stream.record(&self.context.milestone)
    }

    /// Starts an operation. If it reads `residual` and can add the pending branch itself, it gets that branch.
    fn enter(&mut self, operation: &'static str, residual: Option<(Buffer, usize)>) -> Result<Branch> {
        self.diagnose(operation)?;
        let Some((target, branch)) = self.pending.take() else { return Ok(Branch::default()) };
        let stream_width = target.width / branch.streams as usize;
        if residual == Some((target, stream_width)) {
            return Ok(branch);
        }
        let norm = NormWeights { group: stream_width as i32, ..NormWeights::default() };
        self.add_and_norm(NormArgs { x: self.values(target), branch, norm, ..NormArgs::default() }, target)?;
        Ok(Branch::default())
    }

    fn values(&self, buffer: Buffer) -> Ptr<f32> {
        self.workspace.buffers[buffer.id]
    }

    /// A buffer that is about to be written.
    fn output(&mut self, buffer: Buffer) -> Ptr<f32> {
        self.quantised = self.quantised.filter(|&quantised| quantised != buffer);
        self.suspects.iter_mut().for_each(|(_, written)| written.push(buffer));
        self.values(buffer)
    }

    /// A buffer that is about to be written in runs of `run` values: with its quantised form, if those are whole groups.
    fn quantised_output(&mut self, buffer: Buffer, run: usize) -> Activations {
        let values = self.output(buffer);
        if !run.is_multiple_of(GROUP) {
            return Activations { values, ..Activations::default() };
        }
        self.quantised = Some(buffer);
        Activations { values, ..self.workspace.quantised }
    }

    /// A buffer in the forms that these matrices need.
    fn input(&mut self, buffer: Buffer, matrices: &[Weights]) -> Result<Activations> {
        let x = Activations { values: self.values(buffer), ..self.workspace.quantised };
        let needs_codes = self.is_chunk() || matrices.iter().any(|weights| weights.format().is_quantised());
        if needs_codes && self.quantised != Some(buffer) {
            let width = matrices.first().map_or(buffer.width, |weights| weights.columns as usize);
            let vectors = self.rows * buffer.width / width;
            let args = QuantiseArgs { x, rests: Ptr::NULL, width: width as i64 };
            match self.is_chunk() {
                true => self.kernels.quantise_vectors.launch(self.stream, Grid::per_vector(width, vectors), &args),
                false => self.kernels.quantise.launch(self.stream, Grid::over(width, vectors), &args),
            }?;
            self.quantised = Some(buffer);
        }
        Ok(x)
    }

    fn repeat(&self, out: Ptr<f32>, width: usize, from: Ptr<f32>, from_width: usize, rows: usize) -> Result<()> {
        let args = RepeatArgs { out, from, width: width as i32, from_width: from_width as i32, gap: 0 };
        self.kernels.repeat.launch(self.stream, Grid::over(from_width / 4, rows), &args)
    }

    /// Fills each row of `out` with its embedding, by way of `place`.
    fn spread(&mut self, out: Buffer, embeddings: &dyn Embeddings, place: Ptr<f32>) -> Result<()> {
        // Looked up only now, while the GPU works on what is queued. A graph's are written before each launch.
        if !self.pass_context.replayed {
            // SAFETY: earlier passes have ended, and this one has yet to queue the kernel that reads `place`.
            unsafe { self.pass_context.inputs.write(place, embeddings, self.cpu.pool()) }?;
        }
        let to = self.output(out);
        let width = embeddings.floats() / self.pass.rows.len();
        let first_row = self.pass_context.part.rows(self.pass.rows.len()).start;
        self.repeat(to, out.width, place.skip(first_row * width), width, self.rows)
    }

    /// `out = weights · x` for each part.
    fn multiply(&self, parts: &[(Ptr<f32>, Weights)], x: Activations, vectors: usize) -> Result<()> {
        if self.is_chunk() {
            self.gemm().multiply(parts, x, &Vectors::Dense(vectors), false)
        } else {
            let projections: Vec<_> = parts.iter().map(|&(out, weights)| (out, weights, 1)).collect();
            self.multiply_window(&projections, x, vectors, 1.0)
        }
    }

    /// A matrix with the place of its bias, which a window's matmul adds.
    fn biased(&self, linear: &Linear) -> Weights {
        let weights = self.layout.weights.matrix(linear.matrix);
        let offset = |bias| self.layout.weights.vector(bias).address() as i64 - weights.data.address() as i64;
        Weights { bias_offset: linear.bias.map_or(0, offset), ..weights }
    }

    /// Adds the bias, if there is one, to the outputs of a chunk's matmul.
    fn add_bias(&self, out: Ptr<f32>, vectors: usize, &Linear { matrix, bias }: &Linear) -> Result<()> {
        let Some(bias) = bias else { return Ok(()) };
        let args =
            AdjustArgs { rows: out, bias: self.layout.weights.vector(bias), width: matrix.rows as i32, soft_cap: 0.0 };
        self.kernels.adjust.launch(self.stream, Grid::per_vector(matrix.rows, vectors), &args)
    }

    fn norm_args(&self, out: Activations, x: Buffer, branch: Branch, norm: &Norm) -> NormArgs {
        let weights = &self.layout.weights;
        NormArgs { out, x: self.values(x), branch, norm: weights.norm(norm), bound: weights.bound(norm), unused: 0 }
    }

    fn add_and_norm(&self, args: NormArgs, x: Buffer) -> Result<()> {
        let group = args.norm.group as usize;
        let threads = group.div_ceil(if self.is_chunk() { 16 } else { 4 }).next_multiple_of(32).min(1024);
        self.kernels.add_and_norm.launch(self.stream, Grid::new([x.width / group, self.rows, 1], threads), &args)
    }
}

impl Ops for Recorder<'_> {
    fn embed(&mut self, out: Buffer) -> Result<()> {
        self.enter("the embedding", None)?;
        if self.is_chunk() && self.pass.stage == Stage::Target {
            self.offload.start_early(self.context, self.pass_context.ring)?;
        }
        self.spread(out, self.pass.embeddings, self.pass_context.inputs.embeddings)
    }

    fn embed_ngrams(&mut self, out: Buffer) -> Result<()> {
        self.enter("the n-gram embedding", None)?;
        self.spread(out, self.pass.ngrams, self.pass_context.inputs.ngrams)
    }

    fn gather(&mut self, out: Buffer, from: Buffer) -> Result<()> {
        self.enter("the draft's input", None)?;
        let from = self.pass_context.earlier.buffers[from.id];
        let args = GatherArgs { out: self.output(out), from, pass: self.workspace.pass, width: out.width as i64 };
        self.kernels.gather.launch(self.stream, Grid::over(out.width, self.rows), &args)
    }

    fn concatenate(&mut self, out: Buffer, shared: Buffer, streams: Buffer) -> Result<()> {
        self.enter("the draft's input", None)?;
        let (width, stream_count) = (shared.width, streams.width / shared.width);
        // The kernel makes only codes, which cannot serve a chunk.
        let out = match self.is_chunk() {
            true => Activations { values: self.output(out), ..Activations::default() },
            false => self.quantised_output(out, width),
        };
        let args = ConcatenateArgs {
            out,
            shared: self.values(shared),
            streams: self.values(streams),
            width: width as i32,
            stream_count: stream_count as i32,
        };
        self.kernels.concatenate.launch(
            self.stream,
            Grid::new([width.div_ceil(256), self.rows, stream_count], 256),
            &args,
        )
    }

    fn norm(&mut self, out: Buffer, x: Buffer, norm: &Norm) -> Result<()> {
        let branch = self.enter("a norm", Some((x, norm.group)))?;
        let out = self.quantised_output(out, norm.group);
        self.add_and_norm(self.norm_args(out, x, branch, norm), x)
    }

    fn mix(&mut self, x: Buffer, inject: Option<Buffer>, residual: Buffer, mixer: &Mixer) -> Result<()> {
        let branch = self.enter("a mixer", Some((residual, mixer.norm.group)))?;
        if self.is_chunk() {
            self.mix_chunk(x, inject, residual, branch, mixer)
        } else {
            self.mix_window(x, inject, residual, branch, mixer)
        }
    }

    fn add(&mut self, residual: Buffer, y: Buffer, scale: Scale) -> Result<()> {
        self.enter("an addition", None)?;
        let (factors, constant, sum_factor) = match scale {
            Scale::Constant(constant) => (Ptr::NULL, constant, 1.0),
            Scale::PerStream(factors) => (self.values(factors), 0.0, 1.0),
            Scale::Sum(factor) => (Ptr::NULL, 1.0, factor),
        };
        self.output(residual);
        let streams = (residual.width / y.width) as i32;
        self.pending =
            Some((residual, Branch { y: self.values(y), factors, constant, streams, sum_factor, unused: 0 }));
        Ok(())
    }

    fn project(&mut self, outputs: &[(Buffer, Linear)], x: Buffer) -> Result<()> {
        self.enter("a projection", None)?;
        let matrices: Vec<_> = outputs.iter().map(|(_, linear)| self.biased(linear)).collect();
        let vectors = self.rows * x.width / outputs[0].1.matrix.columns;
        let x = self.input(x, &matrices)?;
        let parts: Vec<_> = outputs.iter().map(|&(out, _)| self.output(out)).zip(matrices).collect();
        self.multiply(&parts, x, vectors)?;
        if self.is_chunk() {
            outputs.iter().try_for_each(|(out, linear)| self.add_bias(self.values(*out), vectors, linear))?;
        }
        Ok(())
    }

    fn project_heads(&mut self, out: Buffer, x: Buffer, matrix: Matrix) -> Result<()> {
        self.enter("a projection of each head", None)?;
        let weights = self.layout.weights.matrix(matrix);
        let input = self.input(x, &[weights])?;
        let out = self.output(out);
        self.multiply_heads(out, weights, x.width / matrix.columns, input)
    }

    fn activate(&mut self, out: Buffer, gate: Buffer, up: Buffer, first: usize, activation: Activation) -> Result<()> {
        self.enter("an activation", None)?;
        let args = ActivateArgs {
            out: self.quantised_output(out, out.width),
            gate: self.values(gate),
            up: self.values(up).skip(first),
            up_stride: up.width as i32,
            activation: activation.into(),
            width: out.width as i32,
            scale: 1.0,
            ..ActivateArgs::default()
        };
        self.gemm().activate(args, &Vectors::Dense(self.rows))
    }

    fn delta_net(&mut self, out: Buffer, inputs: &DeltaInputs, layer: &DeltaNet) -> Result<()> {
        self.enter("a DeltaNet", None)?;
        self.recur(out, inputs, layer)
    }

    fn attention(&mut self, out: Option<Buffer>, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        self.enter("attention", None)?;
        self.attend(out, inputs, layer)
    }

    fn ngram(&mut self, residual: Buffer, key: Buffer, value: Buffer, layer: &Ngram) -> Result<()> {
        self.enter("the n-gram layer", None)?;
        self.convolve_ngrams(residual, key, value, layer)
    }

    fn ffn(&mut self, y: Buffer, x: Buffer, ffn: &Ffn) -> Result<()> {
        self.pace()?;
        self.enter("a feed-forward network", None)?;
        self.feed_forward(y, x, ffn)
    }

    fn moe(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()> {
        self.pace()?;
        self.enter("a mixture of experts", None)?;
        self.recorded.layers.push(moe.experts.id);
        if self.is_chunk() { self.experts_chunk(y, x, moe) } else { self.experts_window(y, x, moe) }
    }

    fn head(&mut self, x: Buffer, head: &Head) -> Result<()> {
        self.enter("the head", None)?;
        if matches!(self.pass_context.part, Part::MicroBatch { .. }) {
            self.recorded.head = Some((x, *head));
            return Ok(());
        }
        self.compute_logits(x, head)
    }
}

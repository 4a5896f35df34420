//! A model in VRAM, and how a pass goes through it.
//!
//! A window is recorded once for each shape and replayed as a graph, while the host serves its missed experts.
//! A prefill chunk is queued afresh, in a workspace that it borrows from the expert cache.

mod slots;

use std::collections::HashMap;
use std::time::Instant;

use self::slots::Slots;
use super::Context;
use super::args::WINDOW;
use super::driver::{DeviceMemory, Graph, Stream};
use super::encoder::{self, Encoding, MatrixStream};
use super::header::Headers;
use super::inputs::InputBuffers;
use super::micro_batch::{MICRO_BATCH_ROWS, Part, Splitter};
use super::offload::{ExpertOffload, RetainedState, RunningWindow};
use super::plan::{ChunkSizes, Layout, Plan, PrefillWorkspace};
use super::pointer::{Cursor, Ptr};
use super::record::{PassContext, Recorded, Recorder};
use super::summaries::Summaries;
use super::weights::Uploader;
use crate::backend::{
    Buffer, EncoderPass, EncoderProgram, Footprint, Pass, PassShape, Program, Progress, Stage, Summary,
};
use crate::error::{ensure, error};
use crate::experts::ExpertCompute;
use crate::pool::Pool;
use crate::{ErrorKind, Result};

/// How a pass is launched.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Launch {
    /// Kernel by kernel. None of them waits for the host.
    Stepped,
    /// As a graph for each of so many micro-batches.
    Graphs(usize),
}

pub struct Loaded {
    graphs: HashMap<(PassShape, Part), (Graph, Recorded)>,
    pub layout: Layout,
    pub slots: Slots,
    pub offload: ExpertOffload,
    pub footprint: Footprint,
    chunk_sizes: ChunkSizes,
    prefill: Option<PrefillWorkspace>,
    /// The most that the expert cache can lend to a workspace.
    workspace_bytes: usize,
    /// For a vision encoder.
    matrices: Option<MatrixStream>,
    /// The first slot of a chunk that waits in that workspace for its next layers.
    pub paused: Option<usize>,
    /// Whether the last target pass, and the last draft pass, left their results in the prefill workspace.
    in_prefill: [bool; 2],
    splitter: Splitter,
    headers: Headers,
    summaries: Summaries,
    input_buffers: InputBuffers,
    logits: Vec<f32>,
    _fixed: DeviceMemory,
}

impl Loaded {
    pub fn new(
        context: &Context,
        pool: &mut Pool,
        vocabulary: usize,
        retained: &mut RetainedState,
        progress: Progress,
    ) -> Result<Self> {
        let Context { gpu, stream, declared, .. } = context;
        let Plan { fixed_bytes, region_bytes, workspace_bytes, slots, pool: pool_plan, chunk_sizes, footprint } =
            Plan::new(context, vocabulary, retained.profile.as_ref())?.with_expert_cards(context)?;
        let max_rows = chunk_sizes.rows(0);
        let fixed = DeviceMemory::new(gpu, fixed_bytes)?;
        let mut layout = Layout::new(&mut Cursor::at(fixed.address()), context, vocabulary);
        let input_buffers = InputBuffers::new(context, max_rows)?;
        let headers = Headers::new(context, max_rows)?;
        let summaries = Summaries::new(gpu, context.capacity.window_rows)?;
        let matrices =
            declared.encoder.map(|shape| MatrixStream::new(gpu, encoder::matrix_halves(&shape))).transpose()?;
        layout.logits.summaries = summaries.summaries;
        layout.shortlists = summaries.shortlists;
        stream.fill(fixed.address(), 0, fixed_bytes)?;
        layout.kv_cache.allocate_ram(gpu)?;

        let total = declared.file_bytes();
        let mut done = 0;
        let mut advance = |bytes| {
            done += bytes;
            progress(done, total)
        };
        // A lone matrix of a few rows is padded to a tile that is larger than its file, and a buffer must hold that.
        let staged_bytes = declared.matrices.iter().map(super::weights::tile_bytes).fold(total as usize, usize::max);
        let mut uploader = Uploader::new(gpu, stream, pool, &mut advance, staged_bytes)?;
        layout.weights.load(declared, &mut uploader)?;
        layout.weights.make_coarse_head(context)?;
        let region = DeviceMemory::new(gpu, region_bytes)?;
        let conversations = Slots::new(context, pool_plan, Ptr::at(region.address()))?;
        let offload = ExpertOffload::load(context, slots, region, max_rows, retained, &mut uploader)?;
        Ok(Self {
            graphs: HashMap::new(),
            // RAM tiers that were retained are not those that the memory left now would get.
            footprint: Footprint {
                ram: footprint.ram - footprint.expert_ram + offload.store.ram_bytes(),
                expert_ram: offload.store.ram_bytes(),
                ..footprint
            },
            layout,
            slots: conversations,
            offload,
            chunk_sizes,
            prefill: None,
            workspace_bytes,
            matrices,
            paused: None,
            in_prefill: [false; 2],
            splitter: Splitter::default(),
            headers,
            summaries,
            input_buffers,
            logits: vec![0.0; vocabulary],
            _fixed: fixed,
        })
    }

    pub fn run(&mut self, context: &Context, cpu: &mut dyn ExpertCompute, pass: &Pass, program: Program) -> Result<()> {
        pass.runs().try_for_each(|(slot, positions)| self.require(context, slot, positions))?;
        pass.runs().try_for_each(|(slot, _)| self.upload_tables(context, slot))?;
        self.settle_workspace(context, pass)?;
        let prefers_log = !pass.is_chunk && self.offload.gives_up_soon(context);
        let can_repeat = self.headers.begin(context, pass, &mut self.layout.recurrent, prefers_log)?;
        // A draft that goes wrong is only a poor guess: its KV cache entry is written before its experts are asked for.
        let is_draft = pass.stage.is_draft();
        let how = self.choose_launch(context, pass, is_draft || can_repeat);
        self.launch(context, cpu, pass, program, how)?;
        if self.offload.is_abandoned() {
            if matches!(how, Launch::Graphs(2..)) {
                self.splitter.pause();
            }
            self.offload.recover(context)?;
            if !is_draft {
                ensure!(can_repeat, Internal, "the GPU waited for the CPU for longer than gpu_timeout_ms");
                context.log.debug("the GPU could wait no longer for the CPU, so a window is computed again");
                self.headers.rewind();
                self.launch(context, cpu, pass, program, Launch::Stepped)?;
            }
        }
        if self.layout.weights.coarse_head_for(pass).is_some() {
            self.summaries.merge_shortlists(pass.outputs.len());
        }
        Ok(())
    }

    /// Whether a draft pass continues from results in the prefill workspace.
    fn gathers_from_prefill(&self, pass: &Pass) -> bool {
        pass.stage.is_draft() && self.in_prefill[usize::from(pass.stage == Stage::Chain)]
    }

    fn choose_launch(&mut self, context: &Context, pass: &Pass, can_abandon: bool) -> Launch {
        let settings = &context.settings;
        let wants_graph = settings.graphs && !settings.stepped && !settings.dbg_nan;
        let has_graph = !pass.is_chunk && !self.gathers_from_prefill(pass);
        if !(wants_graph && has_graph && self.offload.may_wait(context, can_abandon)) {
            return Launch::Stepped;
        }
        let may_split = can_abandon && self.can_split(pass);
        Launch::Graphs(if may_split { self.splitter.limit(settings.micro_batches).min(pass.rows.len()) } else { 1 })
    }

    fn can_split(&self, pass: &Pass) -> bool {
        pass.stage == Stage::Target
            && (2..=2 * MICRO_BATCH_ROWS).contains(&pass.rows.len())
            && self.offload.serves_several()
    }

    fn launch(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        pass: &Pass,
        program: Program,
        how: Launch,
    ) -> Result<()> {
        let began = Instant::now();
        let rows = pass.rows.len();
        let count = if let Launch::Graphs(count) = how { count } else { 1 };
        // SAFETY: no pass is running.
        unsafe { self.headers.write(context, pass, Part::each(count).map(|part| part.rows(rows))) };
        self.offload.begin_pass(self.headers.sequence, count, cpu.pool())?;
        let graphs = self.graphs.len();
        let has_graphs = how != Launch::Stepped
            && match Part::each(count).try_for_each(|part| self.record_graph(context, cpu, pass, program, part)) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    return self.launch(context, cpu, pass, program, Launch::Stepped);
                }
                recorded => recorded.map(|()| true)?,
            };
        if has_graphs {
            self.replay(context, cpu, pass, count)?;
        } else {
            let recorded = self.record(context, cpu, pass, program, Part::Whole, false)?;
            self.offload.end_pass(context, cpu.pool(), pass, &recorded.layers)?;
        }
        self.in_prefill[usize::from(pass.stage.is_draft())] = pass.is_chunk;
        if let Some(work) = pass.meanwhile {
            context.stream.flush()?;
            work();
        }
        context.stream.synchronize()?;
        let is_typical = has_graphs && self.graphs.len() == graphs;
        self.splitter.measure(is_typical.then(|| began.elapsed()), self.offload.least_miss_time());
        Ok(())
    }

    /// Records a part's graph, and that of a head which it leaves out, unless they are there.
    fn record_graph(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        pass: &Pass,
        program: Program,
        part: Part,
    ) -> Result<()> {
        let key = (pass.shape(), part);
        if !self.graphs.contains_key(&key) {
            let mut recorded = Recorded::default();
            let record = || self.record(context, cpu, pass, program, part, true).map(|found| recorded = found);
            let graph = part.stream(context).capture(record)?;
            self.graphs.insert(key.clone(), (graph, recorded));
        }
        let head = self.graphs[&key].1.head;
        head.map_or(Ok(()), |(x, head)| self.record_graph(context, cpu, pass, &|ops| ops.head(x, &head), Part::Head))
    }

    /// Queues a part's kernels.
    fn record(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        pass: &Pass,
        program: Program,
        part: Part,
        replayed: bool,
    ) -> Result<Recorded> {
        let gathers_from_prefill = self.gathers_from_prefill(pass);
        let layout = &self.layout;
        let workspace = |in_prefill| {
            self.prefill.as_ref().filter(|_| in_prefill).map_or(&layout.window, |prefill| &prefill.workspace)
        };
        let first_row = part.rows(pass.rows.len()).start;
        let later = part.micro_batch().checked_sub(1).map(|index| &layout.later[index]);
        let later = later.map(|own| own.with_rows_of(&layout.window, first_row, &context.declared));
        let pass_context = PassContext {
            context,
            layout,
            workspace: later.as_ref().unwrap_or(workspace(pass.is_chunk)),
            earlier: workspace(gathers_from_prefill),
            ring: self.prefill.as_ref().map(|prefill| prefill.ring).unwrap_or_default(),
            inputs: self.input_buffers.inputs(&context.gpu, self.headers.places, pass)?,
            pass,
            part,
            replayed,
        };
        Recorder::record(pass_context, &mut self.offload, cpu, program)
    }

    /// Launches the parts' graphs, and serves their misses.
    fn replay(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        pass: &Pass,
        micro_batches: usize,
    ) -> Result<()> {
        let inputs = self.input_buffers.inputs(&context.gpu, self.headers.places, pass)?;
        for (place, embeddings) in [(inputs.embeddings, pass.embeddings), (inputs.ngrams, pass.ngrams)] {
            // SAFETY: no pass is running.
            unsafe { inputs.write(place, embeddings, cpu.pool()) }?;
        }
        let graph = |part| self.graphs.get(&(pass.shape(), part));
        let launch = |part: Part| graph(part).map_or(Ok(()), |(graph, _)| part.stream(context).launch_graph(graph));
        let first = Part::each(micro_batches).next().expect("a pass has a part");
        let layers = graph(first).map_or(&[][..], |(_, recorded)| &recorded.layers);
        launch(first)?;
        self.offload.serve(
            context,
            cpu,
            &RunningWindow { rows: pass.rows.len(), micro_batches, layers, launch: &launch },
        )?;
        if micro_batches > 1 {
            context.stream_of(micro_batches - 1).record(&context.joined)?;
            context.stream.wait(&context.joined)?;
            launch(Part::Head)?;
        }
        self.offload.end_pass(context, cpu.pool(), pass, layers)
    }

    /// The rows of the largest chunk that has a workspace or could have one now.
    pub fn max_rows(&self) -> usize {
        self.chunk_sizes.rows(self.slots.lent_soon()).max(self.prefill.as_ref().map_or(0, |prefill| prefill.rows))
    }

    fn drop_workspace(&mut self, context: &Context) -> Result<()> {
        (self.prefill, self.in_prefill) = (None, [false; 2]);
        self.offload.borrow_workspace(context, 0).map(drop)
    }

    /// A chunk borrows memory, and keeps it for the draft passes that read its results.
    fn settle_workspace(&mut self, context: &Context, pass: &Pass) -> Result<()> {
        let rows = pass.rows.len();
        if pass.is_chunk && self.prefill.as_ref().is_none_or(|prefill| rows > prefill.rows) {
            ensure!(
                pass.stage == Stage::Target || !self.in_prefill[0],
                Internal,
                "a draft pass outgrew its target pass"
            );
            let rows = (rows + WINDOW).min(self.max_rows()).max(rows);
            let streams = !self.offload.holds_all();
            let bytes = PrefillWorkspace::bytes(context, rows, streams);
            ensure!(self.slots.leaves(bytes), Internal, "the KV pool has taken the VRAM for a chunk of {rows} rows");
            let start = self.offload.borrow_workspace(context, bytes)?;
            self.prefill = Some(PrefillWorkspace::new(&mut Cursor::at(start), context, rows, streams));
        } else if !pass.is_chunk && pass.stage == Stage::Target && self.paused.is_none() && self.prefill.is_some() {
            self.drop_workspace(context)?;
        }
        Ok(())
    }

    /// Encodes an image in memory that it borrows, in place of a chunk's workspace.
    pub fn encode(
        &mut self,
        context: &Context,
        pool: &mut Pool,
        pass: &EncoderPass,
        program: EncoderProgram,
    ) -> Result<Vec<f32>> {
        let matrices = self.matrices.as_mut().filter(|_| self.paused.is_none());
        let matrices = matrices.ok_or_else(|| error!(Internal, "no image can be encoded now"))?;
        let bytes = encoder::Workspace::bytes(&pass.shape, pass.patches());
        ensure!(
            bytes <= self.workspace_bytes,
            OutOfMemory,
            "the image needs {} MiB of VRAM, but the model leaves {}; lower image_max_tokens or max_context",
            bytes.div_ceil(1 << 20),
            self.workspace_bytes >> 20
        );
        (self.prefill, self.in_prefill) = (None, [false; 2]);
        let start = self.offload.borrow_workspace(context, bytes)?;
        let workspace = encoder::Workspace::new(&mut Cursor::at(start), &pass.shape, pass.patches());
        let embeddings = Encoding::run(context, pool, matrices, workspace, pass, program);
        self.offload.borrow_workspace(context, 0).and(embeddings)
    }

    pub fn read_buffer(&self, stream: &Stream, buffer: Buffer, out: &mut [f32]) -> Result<()> {
        let workspace = self
            .prefill
            .as_ref()
            .filter(|_| self.in_prefill[0])
            .map_or(&self.layout.window, |prefill| &prefill.workspace);
        stream.download(bytemuck::cast_slice_mut(out), workspace.buffers[buffer.id].address())
    }

    pub fn summary(&self, output: usize) -> Summary<'_> {
        // SAFETY: kernels write summaries only during `run`, which borrows `self` mutably.
        unsafe { self.summaries.get(output) }
    }

    pub fn logits(&mut self, stream: &Stream, output: usize) -> Result<&[f32]> {
        let row = self.layout.logits.logits.skip(output * self.logits.len());
        stream.download(bytemuck::cast_slice_mut(&mut self.logits), row.address())?;
        Ok(&self.logits)
    }
}

//! The mixture of experts, for a window and for a chunk.

use super::Recorder;
use super::projection::Projection;
use crate::Result;
use crate::backend::{Buffer, ExpertGroups, Moe, Router, Scoring, Stage};
use crate::error::ensure;
use crate::gpu::args::*;
use crate::gpu::feed_forward::Jobs;
use crate::gpu::gemm::Vectors;
use crate::gpu::launcher::Grid;
use crate::gpu::matmul::MatmulBlock;
use crate::gpu::offload::{ChunkLayer, Turn};
use crate::gpu::pointer::Ptr;

/// The most shared memory that the block which routes a window takes, unless one router needs more.
const ROUTING_BYTES: usize = 48 << 10;
/// The size of a `Vote` in `kernels/route.cu`.
const VOTE_BYTES: usize = 8;

/// The shared memory of a warp that routes a row.
fn router_bytes(moe: &Moe) -> usize {
    let experts = moe.experts.count;
    (experts + experts / 2 + ROUTER_WORDS) * size_of::<u32>()
}

impl Recorder<'_> {
    fn routed_part(&self, moe: &Moe) -> FfnPart {
        let scratch = self.workspace.ffn[1];
        let layer = &self.context.declared.expert_layers[moe.experts.id];
        let part = FfnPart::routed(layer, &self.layout.weights, scratch.hidden, scratch.out);
        FfnPart { activation: moe.activation.into(), ..part }
    }

    fn router_rule(&self, router: &Router) -> Result<RouterRule> {
        let groups = router.groups.unwrap_or(ExpertGroups { count: 0, used: 0, ranked_by: 1 });
        ensure!(groups.count <= 32, Config, "a GPU takes up to 32 groups of experts, not {}", groups.count);
        Ok(RouterRule {
            choice_bias: self.layout.weights.optional(router.choice_bias),
            expert_scales: self.layout.weights.optional(router.expert_scales),
            sigmoid: (router.scoring == Scoring::Sigmoid).into(),
            renormalises: router.renormalise.into(),
            groups: groups.count as i32,
            used_groups: groups.used as i32,
            ranks_by_two: (groups.ranked_by == 2).into(),
            scale: router.scale,
        })
    }

    /// The matrices of the router and of the shared expert's weight, each with the place of its logits.
    fn scorers(&self, moe: &Moe) -> Vec<(Ptr<f32>, Weights)> {
        let router = (self.workspace.router_logits, moe.router.logits.matrix);
        let shared = moe.shared.and_then(|shared| shared.gate).map(|gate| (self.workspace.shared_logit, gate));
        [router].into_iter().chain(shared).map(|(out, matrix)| (out, self.layout.weights.matrix(matrix))).collect()
    }

    fn moe_args(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<MoeArgs> {
        let workspace = self.workspace;
        Ok(MoeArgs {
            y: self.output(y),
            x: self.values(x),
            logits: workspace.router_logits,
            outputs: workspace.ffn[1].out,
            shared_output: moe.shared.map_or(Ptr::NULL, |_| workspace.ffn[0].out),
            shared_logit: moe.shared.and_then(|shared| shared.gate).map_or(Ptr::NULL, |_| workspace.shared_logit),
            rule: self.router_rule(&moe.router)?,
            resident: self.offload.resident(moe.experts.id),
            routing: workspace.routing,
            pass: workspace.pass,
            expert_bytes: self.context.declared.expert_layers[moe.experts.id].layout().bytes as i64,
            turn: self.recorded.layers.len() as u32,
            slices: [1, 1],
            strides: [moe.experts.count as i32, 1],
            rows: self.rows as i32,
            width: x.width as i32,
            experts: moe.experts.count as i32,
            used: moe.router.used as i32,
            ..MoeArgs::default()
        })
    }

    pub(super) fn experts_window(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()> {
        let context = self.context;
        let settings = &context.settings;
        let layer = moe.experts.id;
        let most_groups = (self.rows * moe.router.used).min(moe.experts.count);
        let mut args = MoeArgs {
            mailbox: self.offload.mailbox(self.pass_context.part),
            cached: self.offload.cached_flags(layer),
            max_groups: most_groups as i32,
            resident_margin: settings.route_resident,
            tail_rank: settings.route_tail_skip as i32,
            ..self.moe_args(y, x, moe)?
        };
        let mut projections: Vec<Projection> = Vec::new();
        for (index, (out, weights)) in self.scorers(moe).into_iter().enumerate() {
            let (weights, slices) = weights.sliced();
            args.slices[index] = slices as i32;
            args.strides[index] = weights.rows;
            projections.push((out, weights, slices));
        }

        if let Some(own) = moe.router_input {
            let own = self.input(own, &Vec::from_iter(projections.iter().map(|&(_, weights, _)| weights)))?;
            self.multiply_window(&std::mem::take(&mut projections), own, self.rows, 1.0)?;
        }

        // The shared expert runs beside the router and the routing, or else is one more job among the experts.
        let mut shared = moe.shared.map(|shared| self.dense_part(&shared.ffn, args.shared_output));
        let is_early = if self.pass.stage == Stage::Target { settings.sh_stream } else { settings.mtp_shared_branch };
        let early = shared.take_if(|_| is_early);
        let scratch = self.workspace.ffn[0];
        projections.extend(early.iter().flat_map(|part| [(scratch.gate, part.gate, 1), (scratch.up, part.up, 1)]));
        let part = self.routed_part(moe);
        let later = shared.iter().chain([&part]).flat_map(|part| [part.gate, part.up]);
        let x = self.input(x, &projections.iter().map(|&(_, weights, _)| weights).chain(later).collect::<Vec<_>>())?;
        self.multiply_window(&projections, x, self.rows, 1.0)?;

        let can_miss = !self.offload.holds_all();
        let is_stepped = can_miss && !self.pass_context.replayed;
        self.route(&args, moe, early, can_miss && !is_stepped)?;
        let turn = Turn { micro_batch: 0, number: args.turn, layer, rows: self.rows };
        if is_stepped {
            self.stream.synchronize()?;
            self.offload.plan(context, turn)?;
            let answered = RouteArgs { moe: args, is_answered: 1, waits: 1, ..RouteArgs::default() };
            self.kernels.route.launch(self.stream, Grid::new([1; 3], PROJECT_THREADS), &answered)?;
        }
        let fetched_bytes = can_miss.then_some(args.expert_bytes as usize);
        self.ffn_launcher().expert_ffns(Jobs { dense: shared, routed: Some((part, most_groups)) }, fetched_bytes, x)?;
        if is_stepped {
            self.stream.flush()?;
            self.offload.compute(context, self.cpu, |_| Ok(()))?;
        }
        self.combine(&args)
    }

    /// Routes the rows, and meanwhile finishes a shared expert whose gate and up matrices have been multiplied.
    fn route(&self, moe_args: &MoeArgs, moe: &Moe, shared: Option<FfnPart>, waits: bool) -> Result<()> {
        let experts = moe.experts.count;
        let router_bytes = router_bytes(moe) + experts.next_multiple_of(4) * size_of::<f32>();
        let tables = (self.rows * moe.router.used).next_multiple_of(2) * VOTE_BYTES + 2 * experts * size_of::<u32>();
        let warps = PROJECT_THREADS / 32;
        let is_wide = self.rows > warps;
        let routers =
            if is_wide { 0 } else { ((ROUTING_BYTES - tables) / router_bytes).clamp(1, self.rows.min(warps)) };
        let mut bytes = tables + routers * router_bytes;
        let mut args = RouteArgs {
            moe: *moe_args,
            bias: self.layout.weights.optional(moe.router.logits.bias),
            gate: self.workspace.ffn[0].gate,
            up: self.workspace.ffn[0].up,
            routers: routers as i32,
            waits: waits.into(),
            ..RouteArgs::default()
        };
        if is_wide {
            let grid = Grid::new([self.rows, 1, 1], 32).sharing(router_bytes);
            self.kernels.choose_experts.launch(self.stream, grid, &args)?;
        }
        if let Some(FfnPart { down, activation, .. }) = shared {
            let block = MatmulBlock::full(self.context.gpu.device(), PROJECT_THREADS);
            let down = block.part(down.out, down.weights, 1, self.rows);
            args.down = ProjectPart { end_block: down.blocks() as i32, ..down };
            args.shared_blocks = (down.blocks() * down.batches(self.rows)) as i32;
            args.activation = activation;
            bytes = bytes.max(down.shared_bytes());
        }
        let senders = if self.offload.holds_all() { 0 } else { self.rows };
        let grid = Grid::new([1 + args.shared_blocks as usize + senders, 1, 1], PROJECT_THREADS);
        self.kernels.route.launch(self.stream, grid.sharing(bytes), &args)
    }

    pub(super) fn experts_chunk(&mut self, y: Buffer, x: Buffer, moe: &Moe) -> Result<()> {
        let context = self.context;
        let kernels = self.kernels;
        let stream = self.stream;
        let workspace = self.workspace;
        let layer = moe.experts.id;
        let experts = moe.experts.count;
        let rows = self.rows;
        let outputs = self.rows * moe.router.used;
        let gemm = self.gemm();
        let routing = workspace.chunk_routing;
        let router_input = self.input(moe.router_input.unwrap_or(x), &[])?;
        self.multiply(&self.scorers(moe), router_input, rows)?;
        let input = self.input(x, &[])?;
        self.add_bias(workspace.router_logits, rows, &moe.router.logits)?;
        let args = self.moe_args(y, x, moe)?;
        let route = ChunkRouteArgs { moe: args, routing, counts: workspace.expert_counts, order: self.offload.order() };
        stream.fill(route.counts.address(), 0, experts * size_of::<i32>())?;
        let grid = Grid::new([rows.div_ceil(8), 1, 1], 256).sharing(rows.min(8) * router_bytes(moe));
        kernels.route_rows.launch(stream, grid, &route)?;
        self.offload.request_counts(context, route.counts, experts)?;

        // The host plans meanwhile.
        if let Some(shared) = moe.shared {
            let part = self.dense_part(&shared.ffn, args.shared_output);
            gemm.feed_forward(&part, workspace.ffn[0], input, &Vectors::Dense(rows))?;
        }
        let routed = self.routed_part(moe);
        let sort = || {
            kernels.group_rows.launch(stream, Grid::new([1; 3], experts.next_multiple_of(32)), &route)?;
            kernels.place_rows.launch(stream, Grid::over(outputs, 1), &route)
        };
        let queue = |some| {
            let vectors = Vectors::Routed { routing, experts: some, all_experts: experts, outputs, rows };
            gemm.feed_forward(&routed, workspace.ffn[1], input, &vectors)
        };
        if self.offload.holds_all() {
            sort()?;
            queue(0..experts)?;
        } else {
            let matrices = [routed.gate, routed.up, routed.down.weights];
            let cpu_may_help = matrices.iter().all(|weights| gemm.arithmetic.matches_the_cpu(weights));
            let chunk = ChunkLayer { layer, route, ring: self.pass_context.ring, cpu_may_help };
            self.offload.stream(context, self.cpu, &chunk, sort, queue)?;
        }
        self.combine(&args)
    }

    fn combine(&self, args: &MoeArgs) -> Result<()> {
        let grid = Grid::new([(args.width as usize).div_ceil(512), self.rows, 1], 128);
        self.kernels.combine.launch(self.stream, grid, args)
    }
}

//! Serves a running decode window: places each layer's experts, and has the CPU and any further cards compute theirs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::card::ExpertCard;
use super::cpu::CpuWork;
use super::mailbox::WATCHDOG_LIMIT;
use super::{ExpertOffload, Turn};
use crate::Result;
use crate::experts::{ExpertCompute, GpuTimes, Job, Load, Place, Route, Routed};
use crate::gpu::Context;
use crate::gpu::args::{ExpertGroup, MOST_DELAY_NS, Mailbox, SLOT_UNIT};
use crate::gpu::micro_batch::{MICRO_BATCHES, Part};
use crate::gpu::pointer::Ptr;
use crate::quant::arithmetic::Summation;

/// What the host keeps from one layer's plan to the next.
#[derive(Default)]
pub struct WindowScratch {
    groups: Vec<ExpertGroup>,
    routed: Vec<Routed>,
    places: Vec<Place>,
    /// When the latest fetches that have been reported ended, by the GPU's clock.
    fetches_ended: u32,
    /// The turns that wait for the CPU or a further card, each with the CPU's number of experts.
    waiting: VecDeque<(Turn, usize)>,
    /// The CPU's share of each micro-batch's latest turn.
    routes: [Vec<Route>; MICRO_BATCHES],
}

/// A window whose first part has been launched.
pub struct RunningWindow<'a> {
    pub rows: usize,
    pub micro_batches: usize,
    /// Its expert layers in order.
    pub layers: &'a [usize],
    pub launch: &'a dyn Fn(Part) -> Result<()>,
}

/// The turns that each micro-batch has had its plan for.
type Planned = [usize; MICRO_BATCHES];

impl ExpertOffload {
    /// All null if nothing can miss.
    ///
    /// Serving micro-batches or further cards takes driver calls, which another thread may hold up while it waits for
    /// the GPU to be idle. So the kernels then give up soon.
    pub fn mailbox(&self, part: Part) -> Mailbox {
        let mailbox = if self.holds_all() { Mailbox::default() } else { self.mailboxes.each[part.micro_batch()] };
        let is_patient = part == Part::Whole && self.cards.is_empty();
        let most_ns = if is_patient { u64::MAX } else { WATCHDOG_LIMIT.as_nanos() as u64 };
        Mailbox { timeout_ns: mailbox.timeout_ns.min(most_ns), ..mailbox }
    }

    /// Whether kernels that wait for the host have a watchdog to fear.
    fn is_watched(&self, context: &Context) -> bool {
        !self.holds_all() && context.gpu.device().has_watchdog
    }

    /// Whether even a whole window's kernels soon give up waiting for the host.
    pub fn gives_up_soon(&self, context: &Context) -> bool {
        self.is_watched(context) || !self.cards.is_empty()
    }

    /// Whether the next window's kernels may wait for the host. If they give up soon, that must be harmless and
    /// unlikely.
    pub fn may_wait(&self, context: &Context, can_abandon: bool) -> bool {
        !self.gives_up_soon(context) || can_abandon && !self.is_slow
    }

    /// Whether micro-batches can be served side by side. While the host reads the disk for one, the others would wait.
    pub fn serves_several(&self) -> bool {
        !self.holds_all() && self.staging.is_none()
    }

    /// Answers a window, and launches its later micro-batches, until it ends or is abandoned.
    pub fn serve(&mut self, context: &Context, cpu: &mut dyn ExpertCompute, window: &RunningWindow) -> Result<()> {
        if self.holds_all() {
            return Ok(());
        }
        let mut planned = Planned::default();
        while planned[window.micro_batches - 1] < window.layers.len() && !self.gives_up(context) {
            self.mailboxes.wait(context, || Ok(self.next_turn(context, window, planned)?.is_some()))?;
            let mut plan_next = |this: &mut Self| this.plan_next(context, window, &mut planned);
            plan_next(self)?;
            // A further card takes one turn at a time.
            self.compute(context, cpu, |this| if this.cards.is_empty() { plan_next(this) } else { Ok(()) })?;
        }
        // A pass without expert layers has no turns by which to keep its parts apart.
        for part in Part::each(window.micro_batches).skip(1).filter(|_| window.layers.is_empty()) {
            context.stream_of(part.micro_batch() - 1).synchronize()?;
            (window.launch)(part)?;
        }
        Ok(())
    }

    /// A turn that has been posted and may go on.
    ///
    /// A micro-batch may go on towards a layer's experts only once the one before has got there, and so has stored what
    /// it reads on the way. Of several that are ready the earliest goes ahead, which keeps their waits apart.
    fn next_turn(&self, context: &Context, window: &RunningWindow, planned: Planned) -> Result<Option<Turn>> {
        for part in Part::each(window.micro_batches) {
            let micro_batch = part.micro_batch();
            let done = planned[micro_batch];
            let Some(&layer) = window.layers.get(done) else { continue };
            let turn = Turn { micro_batch, number: done as u32 + 1, layer, rows: part.rows(window.rows).len() };
            let may_follow = |earlier: usize| match done + 1 == window.layers.len() {
                true => Ok(planned[earlier] > done && context.stream_of(earlier).is_idle()?),
                false => Ok::<_, crate::Error>(planned[earlier] > done + 1),
            };
            if self.mailboxes.is_posted(turn) && micro_batch.checked_sub(1).map_or(Ok(true), may_follow)? {
                return Ok(Some(turn));
            }
        }
        Ok(None)
    }

    /// Plans a turn if one is ready. A micro-batch's first turn starts the next micro-batch.
    fn plan_next(&mut self, context: &Context, window: &RunningWindow, planned: &mut Planned) -> Result<()> {
        // An abandoned micro-batch posts without waiting for the CPU.
        let Some(turn) = self.next_turn(context, window, *planned)?.filter(|_| !self.is_abandoned()) else {
            return Ok(());
        };
        self.plan(context, turn)?;
        planned[turn.micro_batch] += 1;
        let next = Part::each(window.micro_batches).nth(turn.micro_batch + 1);
        next.filter(|_| turn.number == 1).map_or(Ok(()), window.launch)
    }

    /// A watchdog times the whole graph, so many short waits are as bad as a long one.
    fn gives_up(&self, context: &Context) -> bool {
        let gives_up = self.is_abandoned() || self.is_watched(context) && self.pass_start.elapsed() > WATCHDOG_LIMIT;
        // One micro-batch may have given up alone.
        if gives_up {
            self.abandon();
        }
        gives_up
    }

    /// Waits for a layer's routing, and tells the GPU where its experts are.
    pub fn plan(&mut self, context: &Context, turn: Turn) -> Result<()> {
        if !self.mailboxes.receive_groups(context, turn, &mut self.scratch.groups)? {
            return Ok(());
        }
        let WindowScratch { groups, routed, places, waiting, routes, .. } = &mut self.scratch;
        let routes = &mut routes[turn.micro_batch];
        routes.clear();
        routed.clear();
        routed.extend(groups.iter().map(|group| Routed { expert: group.expert, rows: group.rows }));
        places.resize(routed.len(), Place::Cpu);
        // An APU has no PCIe to cross: it reads an expert where it lies.
        let in_place = context.gpu.device().integrated;
        let delay = self.store.place(turn.layer, turn.micro_batch, routed, in_place, places);

        let ram = &self.store.ram[turn.layer];
        let slot = |offset: usize| (offset / SLOT_UNIT + 1) as u32;
        for (index, (group, &place)) in groups.iter().zip(&*places).enumerate() {
            let expert = group.expert as usize;
            let (from, slot) = match place {
                Place::Resident(offset) => (Ptr::NULL, slot(offset)),
                Place::Fetch(offset) => (ram.mapped(expert), if in_place { 0 } else { slot(offset) }),
                Place::OnCard { card, offset } => {
                    self.cards[card - 1].assign(*group, offset);
                    (Ptr::NULL, 0)
                }
                Place::Cpu => {
                    // Each one's row comes with the inputs.
                    let outputs = (group.first_output as usize..).take(group.rows as usize);
                    routes.extend(outputs.map(|output| Route { expert, input: 0, output }));
                    (Ptr::NULL, 0)
                }
            };
            self.mailboxes.send_placement(turn, index, from, slot);
        }
        self.mailboxes.send_placement(
            turn,
            groups.len(),
            Ptr::NULL,
            delay.as_nanos().min(MOST_DELAY_NS as u128) as u32,
        );
        if !routes.is_empty() || self.cards.iter().any(ExpertCard::has_work) {
            waiting.push_back((turn, places.iter().filter(|&&place| place == Place::Cpu).count()));
        }
        if turn.number > 1 {
            self.take_report(turn.micro_batch);
        }
        Ok(())
    }

    /// Learns from the GPU's times for a micro-batch's last turn.
    fn take_report(&mut self, micro_batch: usize) {
        let report = self.mailboxes.report(micro_batch);
        let between = |start: u32, end: u32| Duration::from_nanos((end.wrapping_sub(start) as i32).max(0) as u64);
        let mut first_part = between(report.began, report.ended);
        if report.count > 0 {
            // Until another micro-batch's fetches had ended, PCIe was not these ones' alone.
            let earlier = std::mem::replace(&mut self.scratch.fetches_ended, report.ended);
            first_part = first_part.min(Duration::from_nanos(report.ended.wrapping_sub(earlier).into()));
        }
        let second_part = between(report.ended, report.computed);
        self.store.pcie.measure_gpu(GpuTimes { fetches: report.count as usize, first_part, second_part });
    }

    /// Computes the experts that plans have given the CPU and the further cards. `attend` may make more plans meanwhile.
    pub fn compute(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        mut attend: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        while let Some((turn, experts)) = self.scratch.waiting.pop_front() {
            let start = Instant::now();
            if !self.mailboxes.await_inputs(context, turn)? {
                self.cards.iter_mut().try_for_each(ExpertCard::await_outputs)?;
                continue;
            }
            let mailbox = &self.mailboxes.each[turn.micro_batch];
            for card in &self.cards {
                card.start(&context.declared.expert_layers[turn.layer], mailbox, turn.rows)?;
            }
            if experts > 0 {
                self.compute_routes(context, cpu, turn, &mut attend)?;
            }
            let cpu_time = start.elapsed();
            self.cards.iter_mut().try_for_each(ExpertCard::await_outputs)?;
            self.mailboxes.announce_outputs(turn);
            let waiting = self.scratch.waiting.iter().map(|&(_, experts)| experts).sum();
            self.store.pcie.measure_cpu(experts, cpu_time, waiting, Instant::now());
        }
        Ok(())
    }

    /// Has `cpu` compute a turn's routes, from its mailbox's inputs to its outputs.
    fn compute_routes(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        Turn { micro_batch, layer, rows, .. }: Turn,
        attend: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut routes = std::mem::take(&mut self.scratch.routes[micro_batch]);
        routes.iter_mut().for_each(|route| route.input = self.mailboxes.source(micro_batch, route.output));
        let outputs = routes.iter().map(|route| route.output + 1).max().unwrap_or(0);
        let width = self.store.ram[layer].layout.columns;
        let memory = &self.mailboxes.memory;
        let mailbox = self.mailboxes.each[micro_batch];
        let job = Job {
            // SAFETY: the memory outlives the job. The GPU does not touch the outputs until it is told that they are computed.
            out: unsafe { &mut *memory.host(mailbox.outputs, outputs * width) },
            // SAFETY: it has sent the inputs, and leaves them alone for as long.
            x: unsafe { &*memory.host(mailbox.inputs, rows * width) },
            activation: context.declared.expert_layers[layer].activation,
            summation: Summation::BySpan,
        };
        let computed = self.compute_on_cpu(cpu, CpuWork { layer, job, routes: &routes, is_chunk: false }, attend);
        self.scratch.routes[micro_batch] = routes;
        computed
    }

    /// Ends every wait of the GPU's, until [`Self::recover`].
    pub fn abandon(&self) {
        self.mailboxes.set_abandoned(true);
    }

    pub fn is_abandoned(&self) -> bool {
        self.mailboxes.is_abandoned()
    }

    /// Returns to a known state after a pass that has failed or was abandoned.
    pub fn recover(&mut self, context: &Context) -> Result<()> {
        self.abandon();
        self.scratch.waiting.clear();
        self.drain(context)?;
        for Load { layer, expert, offset, .. } in self.store.take_unfinished_fetches() {
            // SAFETY: RAM holds every expert, so none moves.
            unsafe { self.store.ram[layer].send(&context.copies, &[(expert, self.slot(offset))]) }?;
        }
        context.copies.synchronize()?;
        self.mailboxes.set_abandoned(false);
        Ok(())
    }
}

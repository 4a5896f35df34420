//! Serves a running decode window: places each layer's experts, and has the CPU and any further cards compute theirs.

use std::time::{Duration, Instant};

use super::card::ExpertCard;
use super::mailbox::{Mailboxes, WATCHDOG_LIMIT};
use super::{ExpertOffload, Turn};
use crate::Result;
use crate::experts::{ExpertCompute, GpuTimes, Job, Load, Place, Route, Routed};
use crate::gpu::Context;
use crate::gpu::args::{ExpertGroup, MOST_DELAY_NS, Mailbox, SLOT_UNIT};
use crate::gpu::micro_batch::Part;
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
}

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

    /// Whether two micro-batches can be served at once. While the host reads the disk for one, the other would wait.
    pub fn serves_two(&self) -> bool {
        !self.holds_all() && self.staging.is_none()
    }

    /// Answers a window that has been launched whole, until it ends or is abandoned.
    pub fn serve(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        layers: &[usize],
        rows: usize,
    ) -> Result<()> {
        for (number, &layer) in (1..).zip(layers) {
            if self.holds_all() || self.gives_up(context) {
                break;
            }
            let turn = Turn { micro_batch: 0, number, layer, rows };
            self.plan(context, turn)?;
            self.compute(context, cpu, turn)?;
        }
        Ok(())
    }

    /// The same for two micro-batches, of which the first has been launched.
    ///
    /// The second may go on towards a layer's experts only once the first has got there, and so has stored what the
    /// second reads on the way. Where both are ready the first goes ahead, which keeps their waits apart.
    pub fn serve_two(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        layers: &[usize],
        rows: [usize; 2],
        launch_second: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut launch_second = Some(launch_second);
        let mut served = [0; 2];
        while served[1] < layers.len() && !self.gives_up(context) {
            let next = |micro_batch: usize| {
                let layer = *layers.get(served[micro_batch])?;
                let turn = Turn { micro_batch, number: served[micro_batch] as u32 + 1, layer, rows: rows[micro_batch] };
                self.mailboxes.is_posted(turn).then_some(turn)
            };
            let ready = || -> Result<_> {
                let second = next(1).filter(|_| served[0] >= layers.len().min(served[1] + 2));
                let is_last = served[1] + 1 == layers.len();
                Ok(next(0).or(if second.is_some() && is_last && !context.stream.is_idle()? { None } else { second }))
            };
            self.mailboxes.wait(context, || Ok(ready()?.is_some()))?;
            let Some(turn) = ready()? else { continue };
            self.plan(context, turn)?;
            launch_second.take().map_or(Ok(()), |launch| launch())?;
            self.compute(context, cpu, turn)?;
            served[turn.micro_batch] += 1;
        }
        // A pass without expert layers has no turns by which to keep the two apart.
        match launch_second.filter(|_| layers.is_empty()) {
            Some(launch) => context.stream.synchronize().and_then(|()| launch()),
            None => Ok(()),
        }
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
        self.routes.clear();
        if !self.mailboxes.receive_groups(context, turn, &mut self.scratch.groups)? {
            return Ok(());
        }
        let WindowScratch { groups, routed, places, .. } = &mut self.scratch;
        routed.clear();
        routed.extend(groups.iter().map(|group| Routed { expert: group.expert, rows: group.rows.count_ones() }));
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
                    let inputs = (0..turn.rows).filter(|row| group.rows >> row & 1 == 1);
                    let routes = inputs.zip(group.first_output as usize..);
                    self.routes.extend(routes.map(|(input, output)| Route { expert, input, output }));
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
            // Until the other micro-batch's fetches had ended, PCIe was not these ones' alone.
            let earlier = std::mem::replace(&mut self.scratch.fetches_ended, report.ended);
            first_part = first_part.min(Duration::from_nanos(report.ended.wrapping_sub(earlier).into()));
        }
        let second_part = between(report.ended, report.computed);
        self.store.pcie.measure_gpu(GpuTimes { fetches: report.count as usize, first_part, second_part });
    }

    /// Computes the experts that the plan gave the CPU and the further cards, all at once.
    pub fn compute(&mut self, context: &Context, cpu: &mut dyn ExpertCompute, turn: Turn) -> Result<()> {
        let start = Instant::now();
        let has_work = !self.routes.is_empty() || self.cards.iter().any(ExpertCard::has_work);
        if !has_work || !self.mailboxes.await_inputs(context, turn)? {
            return self.cards.iter_mut().try_for_each(ExpertCard::await_outputs);
        }
        for card in &self.cards {
            card.start(&context.declared.expert_layers[turn.layer], &self.mailboxes.each[turn.micro_batch], turn.rows)?;
        }
        if !self.routes.is_empty() {
            self.compute_routes(context, cpu, turn)?;
        }
        let cpu_time = start.elapsed();
        self.cards.iter_mut().try_for_each(ExpertCard::await_outputs)?;
        self.mailboxes.announce_outputs(turn);
        let experts = self.scratch.places.iter().filter(|&&place| place == Place::Cpu).count();
        self.store.pcie.measure_cpu(experts, cpu_time);
        Ok(())
    }

    /// Has `cpu` compute `routes`, from a mailbox's inputs to its outputs.
    fn compute_routes(&mut self, context: &Context, cpu: &mut dyn ExpertCompute, turn: Turn) -> Result<()> {
        let outputs = self.routes.iter().map(|route| route.output + 1).max().unwrap_or(0);
        let width = self.store.ram[turn.layer].layout.columns;
        let Mailboxes { memory, each, .. } = &self.mailboxes;
        let mailbox = each[turn.micro_batch];
        let mut job = Job {
            // SAFETY: the GPU does not touch the outputs until it is told that they are computed.
            out: unsafe { memory.slice_mut(mailbox.outputs, outputs * width) },
            // SAFETY: it has sent the inputs, and leaves them alone for as long.
            x: unsafe { memory.slice(mailbox.inputs, turn.rows * width) },
            activation: context.declared.expert_layers[turn.layer].activation,
            summation: Summation::BySpan,
        };
        self.store.compute_misses(cpu, turn.layer, &mut job, &self.routes, false)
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

//! Several cards as one backend. Each owns a run of layers, and the last also the output and the draft layer.
//!
//! Only the residual crosses from card to card, through the host and unrounded, so a split changes no bit and needs no
//! peer access. Handles are each card's own, as a card is only ever given the operations of its layers.

use std::ops::Range;

use super::backend::{GpuBackend, GpuLoader};
use crate::Result;
use crate::backend::*;
use crate::error::error;
use crate::experts::divide_ram;

pub struct SplitLoader {
    cards: Vec<(GpuLoader, Range<usize>)>,
    /// The card that takes declarations now.
    declaring: usize,
}

impl SplitLoader {
    /// The cards' layers follow one another and cover the target model.
    pub fn new(mut cards: Vec<(GpuLoader, Range<usize>)>) -> Self {
        cards.iter_mut().for_each(|(loader, _)| loader.context.is_one_of_several = true);
        Self { declaring: cards.len() - 1, cards }
    }

    fn loaders(&self) -> impl Iterator<Item = &GpuLoader> {
        self.cards.iter().map(|(loader, _)| loader)
    }

    /// Gives each card its part of the RAM for experts, once, before any of them takes some.
    fn share_ram(&self, vocabulary: usize) -> Result<()> {
        let first = &self.cards[0].0.context;
        if first.expert_ram.get().is_none() {
            let demands = self.loaders().map(|loader| loader.ram_demand(vocabulary)).collect::<Result<Vec<_>>>()?;
            let shares = divide_ram(&first.settings, &demands, first.capacity.ram);
            for (loader, bytes) in self.loaders().zip(shares) {
                loader.context.expert_ram.get_or_init(|| bytes);
            }
        }
        Ok(())
    }
}

impl Declare for SplitLoader {
    fn declared(&mut self) -> &mut Declared {
        self.cards[self.declaring].0.declared()
    }

    fn declare_layer(&mut self, layer: Option<usize>) {
        let owner = layer.and_then(|layer| self.cards.iter().position(|(_, layers)| layers.contains(&layer)));
        self.declaring = owner.unwrap_or(self.cards.len() - 1);
    }

    fn spans_devices(&self) -> bool {
        true
    }

    /// Layers share their buffers, so every card has them all, under the same ids.
    fn declare_buffer(&mut self, width: usize) -> Buffer {
        self.cards.iter_mut().fold(Buffer { id: 0, width }, |_, (loader, _)| loader.declare_buffer(width))
    }

    fn declare_temporary(&mut self, block: &'static str, buffer: Buffer) {
        self.cards.iter_mut().for_each(|(loader, _)| loader.declare_temporary(block, buffer));
    }

    fn declare_inputs(&mut self, embeddings: usize, ngrams: usize, residual: Buffer) {
        for (loader, layers) in &mut self.cards {
            loader.declare_inputs(if layers.start == 0 { embeddings } else { residual.width }, ngrams, residual);
        }
    }
}

impl Loader for SplitLoader {
    fn describe(&self) -> String {
        let describe = |(loader, layers): &(GpuLoader, Range<usize>)| {
            format!("{} for layers {} to {}", loader.describe(), layers.start, layers.end - 1)
        };
        self.cards.iter().map(describe).collect::<Vec<_>>().join(", and ")
    }

    fn place_weights(&mut self, vocabulary: usize) -> Result<()> {
        self.cards.iter_mut().try_for_each(|(loader, _)| loader.place_weights(vocabulary))
    }

    fn footprint(&self, vocabulary: usize) -> Result<Footprint> {
        self.share_ram(vocabulary)?;
        self.loaders().try_fold(Footprint::default(), |sum, loader| Ok(add(sum, loader.footprint(vocabulary)?)))
    }

    fn load(self: Box<Self>, vocabulary: usize, progress: Progress) -> Result<Box<dyn Backend>> {
        self.share_ram(vocabulary)?;
        let weight_bytes = self.loaders().map(|loader| loader.context.declared.file_bytes()).sum();
        let mut split =
            Split { cards: Vec::new(), weight_bytes, carried: Default::default(), fault: FaultLatch::default() };
        let mut before = 0;
        for (loader, layers) in self.cards {
            let bytes = loader.context.declared.file_bytes();
            let backend = loader.finish(vocabulary, &|done, _| progress(before + done.min(bytes), weight_bytes))?;
            split.cards.push(Card { backend, layers });
            before += bytes;
        }
        split.pin_experts()?;
        Ok(Box::new(split))
    }
}

fn add(sum: Footprint, own: Footprint) -> Footprint {
    Footprint {
        ram: sum.ram + own.ram,
        expert_ram: sum.expert_ram + own.expert_ram,
        checkpoint: sum.checkpoint + own.checkpoint,
        page: sum.page + own.page,
        vram: sum.vram + own.vram,
        experts_in_vram: sum.experts_in_vram + own.experts_in_vram,
        offloaded_dense: sum.offloaded_dense + own.offloaded_dense,
        experts: sum.experts + own.experts,
    }
}

struct Card {
    backend: GpuBackend,
    layers: Range<usize>,
}

struct Split {
    cards: Vec<Card>,
    weight_bytes: u64,
    /// The residual on its way between two cards: a window's, and a chunk's, which may be paused there.
    carried: [Vec<f32>; 2],
    /// One dead card ends them all, even for a call that needs only the others.
    fault: FaultLatch,
}

impl Split {
    /// Calls each card in turn, until one fails.
    fn each(&mut self, mut call: impl FnMut(&mut GpuBackend) -> Result<()>) -> Result<()> {
        self.fault.guard(|| self.cards.iter_mut().try_for_each(|card| call(&mut card.backend)))
    }

    fn backends(&mut self) -> impl Iterator<Item = &mut GpuBackend> {
        self.cards.iter_mut().map(|card| &mut card.backend)
    }

    /// Calls the card that has the output.
    fn last<'a, T>(&'a mut self, call: impl FnOnce(&'a mut GpuBackend) -> Result<T>) -> Result<T> {
        let card = self.cards.last_mut().expect("a split has cards");
        self.fault.guard(|| call(&mut card.backend))
    }

    fn pin_experts(&mut self) -> Result<()> {
        let weight_bytes = self.weight_bytes;
        self.each(|backend| backend.pin_experts(weight_bytes))
    }

    /// Each card's bytes in turn, of which there are `total`.
    fn join(&mut self, total: usize, mut read: impl FnMut(&mut dyn Backend) -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let mut joined = Vec::with_capacity(total);
        self.each(|backend| read(backend).map(|part| joined.extend(part))).map(|()| joined)
    }

    /// Gives each card its part of what [`Split::join`] made.
    fn deal(
        &mut self,
        mut bytes: &[u8],
        length: impl Fn(Footprint) -> usize,
        mut write: impl FnMut(&mut dyn Backend, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.each(|backend| {
            let part = bytes.split_off(..length(backend.footprint()));
            write(backend, part.ok_or_else(|| error!(Internal, "saved state is cut short"))?)
        })
    }
}

impl Backend for Split {
    fn footprint(&self) -> Footprint {
        self.cards.iter().map(|card| card.backend.footprint()).fold(Footprint::default(), add)
    }

    fn max_rows(&self) -> usize {
        self.cards.iter().map(|card| card.backend.max_rows()).min().unwrap_or(MAX_WINDOW)
    }

    fn run(&mut self, pass: &Pass, program: Program) -> Result<()> {
        self.last(|backend| backend.run(pass, program))
    }

    fn run_target(&mut self, pass: &Pass, target: &Target) -> Result<()> {
        self.backends().last().into_iter().for_each(|backend| backend.pause());
        let carried = &mut self.carried[usize::from(pass.is_chunk)];
        let run_card = |Card { backend, layers }: &mut Card| {
            let part = layers.start.max(target.part.start)..layers.end.min(target.part.end);
            if part.is_empty() {
                return Ok(());
            }
            let own = Target { layers: layers.clone(), part, ..*target };
            let is_last = layers.end == target.layers.end;
            let embeddings = if layers.start == 0 { pass.embeddings } else { &*carried };
            let outputs = if is_last { pass.outputs.clone() } else { 0..0 };
            backend.run_target(&Pass { embeddings, outputs, ..*pass }, &own)?;
            if !is_last {
                backend.pause();
            }
            if !is_last && !own.pauses() {
                carried.resize(pass.rows.len() * target.residual.width, 0.0);
                backend.read_buffer(target.residual, carried)?;
            }
            Ok(())
        };
        self.fault.guard(|| self.cards.iter_mut().try_for_each(run_card))
    }

    fn encode(&mut self, pass: &EncoderPass, program: EncoderProgram) -> Result<Vec<f32>> {
        self.last(|backend| backend.encode(pass, program))
    }

    fn read_buffer(&mut self, buffer: Buffer, out: &mut [f32]) -> Result<()> {
        self.last(|backend| backend.read_buffer(buffer, out))
    }

    fn commit(&mut self, slot: usize, rows: usize) {
        self.backends().for_each(|backend| backend.commit(slot, rows));
    }

    fn summary(&self, output: usize) -> Summary<'_> {
        self.cards[self.cards.len() - 1].backend.summary(output)
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.last(|backend| backend.logits(output))
    }

    fn reserve(&mut self, slot: usize, positions: Range<usize>) -> Result<bool> {
        let mut all = true;
        self.each(|backend| backend.reserve(slot, positions.clone()).map(|has_room| all &= has_room)).map(|()| all)
    }

    fn truncate(&mut self, slot: usize, positions: usize) -> Result<()> {
        self.each(|backend| backend.truncate(slot, positions))
    }

    fn share_pages(&mut self, from: usize, to: usize, positions: usize) -> Result<()> {
        self.each(|backend| backend.share_pages(from, to, positions))
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.each(|backend| backend.copy_state(from, to))
    }

    fn is_crowded(&self) -> bool {
        self.cards.iter().any(|card| card.backend.is_crowded())
    }

    fn checkpoint(&mut self, slot: usize) -> Result<Vec<u8>> {
        self.join(self.footprint().checkpoint, |backend| backend.checkpoint(slot))
    }

    fn restore(&mut self, slot: usize, checkpoint: &[u8]) -> Result<()> {
        self.deal(checkpoint, |own| own.checkpoint, |backend, part| backend.restore(slot, part))
    }

    fn read_pages(&mut self, slot: usize, pages: Range<usize>) -> Result<Vec<u8>> {
        self.join(pages.len() * self.footprint().page, |backend| backend.read_pages(slot, pages.clone()))
    }

    fn write_pages(&mut self, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()> {
        let pages = bytes.len() / self.footprint().page.max(1);
        self.deal(bytes, |own| pages * own.page, |backend, part| backend.write_pages(slot, first_page, part))
    }

    fn set_pcie_share(&mut self, share: Option<f32>) {
        self.backends().for_each(|backend| backend.set_pcie_share(share));
    }

    fn rest(&mut self) {
        self.backends().for_each(|backend| backend.rest());
    }

    fn vram_grant(&self) -> VramGrant {
        self.cards.iter().map(|card| card.backend.vram_grant()).fold(VramGrant::Fits, Ord::max)
    }

    fn release_vram(&mut self) -> Result<()> {
        self.each(|backend| backend.release_vram())
    }

    fn reclaim_vram(&mut self) -> Result<()> {
        let reclaimed = self.each(|backend| backend.reclaim_vram()).and_then(|()| self.pin_experts());
        // The cards are of use only together, so none keeps its VRAM if one gets none.
        reclaimed.or_else(|error| self.release_vram().and(Err(error)))
    }

    fn occupancy(&self) -> Occupancy {
        self.cards.iter().map(|card| card.backend.occupancy()).fold(Occupancy::default(), Occupancy::join)
    }

    fn counters(&self) -> Counters {
        self.cards.iter().map(|card| card.backend.counters()).fold(Counters::default(), |sum, own| Counters {
            routed_to_vram: sum.routed_to_vram + own.routed_to_vram,
            bytes_from_files: sum.bytes_from_files + own.bytes_from_files,
            routed_over_pcie: sum.routed_over_pcie + own.routed_over_pcie,
            routed_to_cpu: sum.routed_to_cpu + own.routed_to_cpu,
            routed_to_expert_gpus: sum.routed_to_expert_gpus + own.routed_to_expert_gpus,
            swaps: sum.swaps + own.swaps,
            cpu_expert_seconds: sum.cpu_expert_seconds + own.cpu_expert_seconds,
        })
    }
}

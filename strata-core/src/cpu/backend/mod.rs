//! A whole model on the CPU. A row has the same bits in any pass, on any number of threads and at any vector width.

mod attention;
mod convolution;
mod delta_net;
mod encoder;
mod head;
mod indexer;
mod kv_cache;
mod loader;
mod memories;
mod moe;
mod ngram;
mod ops;
mod rope;
mod router;
mod rows;
#[cfg(test)]
mod tests;
mod watch;
mod weights;

use std::ops::Range;

use self::head::Logits;
pub use self::loader::CpuLoader;
use self::memories::Memories;
use self::ops::{Buffers, Offload, Runner, Workspace};
use self::watch::Watch;
use self::weights::Weights;
use super::Compute;
use crate::Result;
use crate::backend::{
    Backend, Buffer, Capacity, Counters, EncoderPass, EncoderProgram, Footprint, MemoryUse, Occupancy, PAGE, Pass,
    Program, Summary, Target,
};
use crate::error::ensure;

struct CpuBackend {
    compute: Compute,
    capacity: Capacity,
    max_rows: usize,
    footprint: Footprint,
    weights: Weights,
    offload: Offload,
    buffers: Buffers,
    /// While this slot's chunk is paused, its buffers have traded places with the spare ones, which serve windows.
    paused: Option<usize>,
    spare_buffers: Buffers,
    memories: Memories,
    workspace: Workspace,
    logits: Logits,
    watch: Watch,
}

impl CpuBackend {
    fn set_paused(&mut self, slot: Option<usize>) {
        if std::mem::replace(&mut self.paused, slot).is_some() != slot.is_some() {
            std::mem::swap(&mut self.buffers, &mut self.spare_buffers);
        }
    }
}

impl Backend for CpuBackend {
    fn footprint(&self) -> Footprint {
        self.footprint
    }

    fn max_rows(&self) -> usize {
        self.max_rows
    }

    fn run(&mut self, pass: &Pass, program: Program) -> Result<()> {
        let Capacity { slots, context, .. } = self.capacity;
        let fits = pass.rows.iter().all(|row| row.slot < slots && row.position < context);
        ensure!(fits, Internal, "a row lies outside the {slots} conversations of {context} positions");
        pass.check_rows(self.capacity.window_rows)?;
        pass.runs().try_for_each(|(slot, positions)| self.memories.require(slot, positions))?;
        self.workspace.begin(pass);
        self.watch.begin(pass);
        let Self { compute, weights, offload, buffers, memories, workspace, logits, watch, .. } = self;
        let simd = compute.simd;
        program(&mut Runner { pass, simd, compute, weights, offload, buffers, memories, workspace, logits, watch })
    }

    fn run_target(&mut self, pass: &Pass, target: &Target) -> Result<()> {
        if !target.begins() {
            self.set_paused(None);
        }
        self.run(pass, &|ops| target.run(ops))?;
        if target.pauses() {
            self.set_paused(Some(pass.rows[0].slot));
        }
        Ok(())
    }

    fn encode(&mut self, pass: &EncoderPass, program: EncoderProgram) -> Result<Vec<f32>> {
        encoder::Encoding::run(&mut self.compute, pass, program)
    }

    fn read_buffer(&mut self, buffer: Buffer, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.buffers.rows(buffer, 0..out.len() / buffer.width));
        Ok(())
    }

    fn commit(&mut self, slot: usize, rows: usize) {
        delta_net::commit(&mut self.compute, &mut self.memories, slot, rows);
    }

    fn summary(&self, output: usize) -> Summary<'_> {
        self.logits.summary(output)
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        Ok(self.logits.row(output))
    }

    fn reserve(&mut self, slot: usize, positions: Range<usize>) -> Result<bool> {
        self.memories.reserve(slot, positions)
    }

    fn truncate(&mut self, slot: usize, positions: usize) -> Result<()> {
        self.set_paused(self.paused.filter(|&paused| paused != slot));
        self.memories.truncate(slot, positions);
        Ok(())
    }

    fn share_pages(&mut self, from: usize, to: usize, positions: usize) -> Result<()> {
        self.memories.tables.share(from, to, positions);
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.memories.copy_state(from, to);
        Ok(())
    }

    fn checkpoint(&mut self, slot: usize) -> Result<Vec<u8>> {
        Ok(self.memories.state(slot).to_vec())
    }

    fn restore(&mut self, slot: usize, checkpoint: &[u8]) -> Result<()> {
        self.memories.logged[slot] = false;
        let state = self.memories.state(slot);
        ensure!(state.len() == checkpoint.len(), Internal, "the checkpoint belongs to another model");
        state.copy_from_slice(checkpoint);
        Ok(())
    }

    fn read_pages(&mut self, slot: usize, pages: Range<usize>) -> Result<Vec<u8>> {
        self.memories.require(slot, pages.end * PAGE..pages.end * PAGE)?;
        let mut bytes = Vec::with_capacity(pages.len() * self.memories.page_bytes());
        pages.for_each(|page| bytes.extend_from_slice(self.memories.page(slot, page)));
        Ok(bytes)
    }

    fn write_pages(&mut self, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()> {
        let pages = bytes.chunks(self.memories.page_bytes().max(1));
        self.memories.require(slot, first_page * PAGE..(first_page + pages.len()) * PAGE)?;
        (first_page..).zip(pages).for_each(|(page, bytes)| self.memories.page(slot, page).copy_from_slice(bytes));
        Ok(())
    }

    fn rest(&mut self) {
        self.compute.pool.rest();
        self.watch.report();
    }

    fn occupancy(&self) -> Occupancy {
        let Footprint { ram, expert_ram, .. } = self.footprint;
        Occupancy {
            vram: MemoryUse::default(),
            ram: MemoryUse::of(ram, self.weights.dense_bytes() as u64, expert_ram, self.memories.bytes() as u64),
            experts: self.offload.ram.iter().map(|layer| layer.expert_uses()).collect(),
        }
    }

    fn counters(&self) -> Counters {
        let Offload { files, routed, .. } = &self.offload;
        Counters { bytes_from_files: files.bytes_read, routed_to_cpu: *routed, ..Counters::default() }
    }
}

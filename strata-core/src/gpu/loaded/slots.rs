//! The conversations' VRAM: one pool, from which each slot takes its recurrent state and its KV pages as it needs them.
//!
//! The pool's first blocks are its own. The next are lent by the expert cache, and any further ones are allocated while
//! the card has VRAM to spare. Kernels find everything through tables, so anything may move between passes.

use std::ops::Range;

use super::Loaded;
use crate::backend::{PAGE, PageTables, pool_is_full};
use crate::error::ensure;
use crate::gpu::Context;
use crate::gpu::args::KvPage;
use crate::gpu::blocks::{BlockShape, Blocks, Move, PoolPlan};
use crate::gpu::driver::{Address, DeviceMemory};
use crate::gpu::pointer::Ptr;
use crate::{ErrorKind, Result};

/// Conversations that nobody is using may keep this part of the expert cache.
const IDLE_SHARE: usize = 8;

struct PoolMemory {
    plan: PoolPlan,
    own: DeviceMemory,
    region: Ptr<u8>,
    /// The blocks that the expert cache has lent now.
    lent: usize,
    allocated: Vec<DeviceMemory>,
}

impl PoolMemory {
    /// Null for no offset.
    fn at(&self, offset: Option<usize>) -> Ptr<u8> {
        let Some(offset) = offset else { return Ptr::NULL };
        let PoolPlan { shape, own_blocks, lent_blocks, lent_from, .. } = self.plan;
        let block = offset / shape.bytes();
        if block < own_blocks {
            Ptr::at(self.own.address() + offset as Address)
        } else if block < own_blocks + lent_blocks {
            self.region.skip(lent_from + offset - own_blocks * shape.bytes())
        } else {
            Ptr::at(self.allocated[block - own_blocks - lent_blocks].address()).skip(offset % shape.bytes())
        }
    }

    /// Of so many blocks, those that must be allocated.
    fn beyond_plan(&self, blocks: usize) -> usize {
        blocks.saturating_sub(self.plan.own_blocks + self.plan.lent_blocks)
    }

    /// Tells whether there can be so many blocks.
    fn allocate(&mut self, Context { gpu, settings, .. }: &Context, blocks: usize) -> Result<bool> {
        let bytes = self.plan.shape.bytes();
        let lacking = self.beyond_plan(blocks).saturating_sub(self.allocated.len());
        if lacking > 0 && gpu.free_bytes()? < lacking * bytes + (settings.vram_reserve_mib << 20) {
            return Ok(false);
        }
        for _ in 0..lacking {
            match DeviceMemory::new(gpu, bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(false),
                block => self.allocated.push(block?),
            }
        }
        Ok(true)
    }
}

pub struct Slots {
    tables: PageTables,
    blocks: Blocks,
    memory: PoolMemory,
    /// For each slot, whether the GPU's copy of its page table is out of date; and the same for the table of states.
    stale_pages: Vec<bool>,
    stale_states: bool,
}

impl Slots {
    /// `region` is the experts' VRAM.
    pub fn new(context: &Context, plan: PoolPlan, region: Ptr<u8>) -> Result<Self> {
        let own = DeviceMemory::new(&context.gpu, plan.own_blocks * plan.shape.bytes())?;
        Ok(Self {
            tables: PageTables::new(context.capacity),
            blocks: Blocks::new(plan.shape, context.capacity.slots),
            memory: PoolMemory { plan, own, region, lent: 0, allocated: Vec::new() },
            stale_pages: vec![false; context.capacity.slots],
            stale_states: false,
        })
    }

    pub fn is_crowded(&self) -> bool {
        self.memory.lent * self.blocks.shape.bytes() > self.memory.plan.region_bytes / IDLE_SHARE
    }

    /// Its lent blocks once each conversation has taken one more page, as it may while a chunk pauses.
    pub fn lent_soon(&self) -> usize {
        self.memory.plan.lent_of(self.blocks.count_with(0, self.stale_pages.len()))
    }

    /// Whether the region's last `bytes` are free of it.
    pub fn leaves(&self, bytes: usize) -> bool {
        self.memory.lent <= self.memory.plan.lendable_beside(bytes)
    }

    /// The VRAM that it has taken since the load.
    pub fn allocated_bytes(&self) -> usize {
        self.memory.allocated.len() * self.blocks.shape.bytes()
    }

    /// Its VRAM, but for blocks that experts have now.
    pub fn bytes(&self) -> usize {
        (self.memory.plan.own_blocks + self.memory.lent) * self.blocks.shape.bytes() + self.allocated_bytes()
    }

    /// Frees the allocated blocks that are not in use. That waits for the whole GPU, so it is left for idle moments.
    pub fn free_unused(&mut self) {
        self.memory.allocated.truncate(self.memory.beyond_plan(self.blocks.count()));
    }

    fn state(&self, slot: usize) -> Ptr<u8> {
        self.memory.at(self.blocks.state(slot))
    }
}

/// Queues a copy within VRAM.
fn copy(context: &Context, to: Ptr<u8>, from: Ptr<u8>, bytes: usize) -> Result<()> {
    context.copy_by_kernel(&context.stream, to.cast(), from.cast(), bytes / size_of::<f32>())
}

/// What [`Backend`](crate::backend::Backend) offers for slots. All that is queued here has ended when a call returns.
impl Loaded {
    pub fn reserve(&mut self, context: &Context, slot: usize, positions: Range<usize>) -> Result<bool> {
        let Slots { tables, blocks, memory, .. } = &mut self.slots;
        let lacks_state = blocks.lacks_state(slot);
        let Some(pages) = tables.needed(slot, &positions) else { return Ok(false) };
        if pages == 0 && !lacks_state {
            return Ok(true);
        }
        let count = blocks.count_with(lacks_state.into(), pages);
        let plan = memory.plan;
        let needs_workspace =
            self.prefill.as_ref().is_some_and(|held| plan.lent_of(count) > plan.lendable_beside(held.bytes));
        if (needs_workspace && self.paused.is_some()) || !memory.allocate(context, count)? {
            return Ok(false);
        }
        if needs_workspace {
            self.drop_workspace(context)?;
        }
        self.borrow_from_experts(context, count)?;

        let Slots { tables, blocks, memory, stale_pages, stale_states } = &mut self.slots;
        let BlockShape { state: state_bytes, page: page_bytes } = blocks.shape;
        let stream = &context.stream;
        stale_pages[slot] |= pages > 0;
        if lacks_state {
            *stale_states = true;
            blocks.add_state(slot);
            self.layout.recurrent.set_replay(slot, 0);
            stream.fill(memory.at(blocks.state(slot)).address(), 0, state_bytes)?;
        }
        tables.reserve(slot, &positions, |page, original| {
            blocks.add_page(page);
            self.layout.kv_cache.fill_in_ram(page, original);
            let to = memory.at(blocks.page(page));
            match original {
                _ if to.is_null() => Ok(()),
                Some(original) => copy(context, to, memory.at(blocks.page(original)), page_bytes),
                None => stream.fill(to.address(), 0, page_bytes),
            }
        })?;
        stream.synchronize().map(|()| true)
    }

    /// [`Loaded::reserve`] for what cannot do without.
    pub fn require(&mut self, context: &Context, slot: usize, positions: Range<usize>) -> Result<()> {
        let is_inside = slot < context.capacity.slots && positions.end <= context.capacity.pages_per_slot() * PAGE;
        ensure!(is_inside, Internal, "a row lies outside the conversations' memory");
        if self.reserve(context, slot, positions)? { Ok(()) } else { Err(pool_is_full()) }
    }

    /// Has the expert cache lend its part of so many blocks, and take back the rest.
    fn borrow_from_experts(&mut self, context: &Context, blocks: usize) -> Result<()> {
        let PoolMemory { plan, lent, .. } = &mut self.slots.memory;
        let needed = plan.lent_of(blocks);
        if needed != *lent {
            self.offload.lend_until(context, plan.lent_from + needed * plan.shape.bytes())?;
            *lent = needed;
        }
        Ok(())
    }

    pub fn truncate(&mut self, context: &Context, slot: usize, positions: usize) -> Result<()> {
        self.paused.take_if(|paused| *paused == slot);
        let Slots { tables, blocks, memory, stale_pages, stale_states } = &mut self.slots;
        let moves = blocks.remove(tables.truncate(slot, positions), (positions == 0).then_some(slot));
        if !moves.is_empty() {
            stale_pages.fill(true);
            *stale_states = true;
            for Move { from, to, bytes } in moves {
                copy(context, memory.at(Some(to)), memory.at(Some(from)), bytes)?;
            }
            context.stream.synchronize()?;
        }
        self.borrow_from_experts(context, self.slots.blocks.count())
    }

    pub fn share_pages(&mut self, context: &Context, from: usize, to: usize, positions: usize) -> Result<()> {
        self.slots.tables.share(from, to, positions);
        self.slots.stale_pages[to] = true;
        self.layout.kv_cache.forget_lines(&context.stream)
    }

    pub fn copy_state(&mut self, context: &Context, from: usize, to: usize) -> Result<()> {
        self.require(context, to, 0..0)?;
        let recurrent = &mut self.layout.recurrent;
        recurrent.set_replay(to, recurrent.replay(from));
        copy(context, self.slots.state(to), self.slots.state(from), recurrent.slot_bytes())?;
        context.stream.synchronize()
    }

    /// The slot's state as it lies in VRAM, and then its number of rows to replay.
    pub fn checkpoint(&mut self, context: &Context, slot: usize) -> Result<Vec<u8>> {
        self.require(context, slot, 0..0)?;
        let mut bytes = vec![0; self.footprint.checkpoint];
        if let Some((replay, state)) = bytes.split_last_mut() {
            *replay = self.layout.recurrent.replay(slot);
            context.stream.download(state, self.slots.state(slot).address())?;
        }
        Ok(bytes)
    }

    pub fn restore(&mut self, context: &Context, slot: usize, checkpoint: &[u8]) -> Result<()> {
        ensure!(checkpoint.len() == self.footprint.checkpoint, Internal, "the checkpoint belongs to another model");
        let Some((&replay, state)) = checkpoint.split_last() else { return Ok(()) };
        self.require(context, slot, 0..0)?;
        self.layout.recurrent.set_replay(slot, replay);
        context.stream.upload(self.slots.state(slot).address(), state)
    }

    /// Each page's part in RAM, if it has one, and then its part in VRAM.
    pub fn read_pages(&mut self, context: &Context, slot: usize, pages: Range<usize>) -> Result<Vec<u8>> {
        self.require(context, slot, pages.end * PAGE..pages.end * PAGE)?;
        let Slots { tables, blocks, memory, .. } = &self.slots;
        let mut bytes = vec![0; pages.len() * self.footprint.page];
        for (&page, bytes) in tables.of(slot)[pages].iter().zip(bytes.chunks_mut(self.footprint.page.max(1))) {
            let (in_ram, in_vram) = bytes.split_at_mut(bytes.len() - blocks.shape.page);
            in_ram.copy_from_slice(self.layout.kv_cache.in_ram(page));
            context.stream.download(in_vram, memory.at(blocks.page(page)).address())?;
        }
        Ok(bytes)
    }

    pub fn write_pages(&mut self, context: &Context, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()> {
        let pages = bytes.chunks(self.footprint.page.max(1));
        self.require(context, slot, first_page * PAGE..(first_page + pages.len()) * PAGE)?;
        self.layout.kv_cache.forget_lines(&context.stream)?;
        let Slots { tables, blocks, memory, .. } = &self.slots;
        for (&page, bytes) in tables.of(slot)[first_page..].iter().zip(pages) {
            let (in_ram, in_vram) = bytes.split_at(bytes.len() - blocks.shape.page);
            self.layout.kv_cache.in_ram(page).copy_from_slice(in_ram);
            context.stream.upload(memory.at(blocks.page(page)).address(), in_vram)?;
        }
        Ok(())
    }

    /// Brings the GPU's tables up to date for a pass of this slot.
    pub fn upload_tables(&mut self, context: &Context, slot: usize) -> Result<()> {
        let slots = &self.slots;
        if slots.stale_states {
            let states = Vec::from_iter((0..context.capacity.slots).map(|slot| slots.state(slot)));
            context.stream.upload(self.layout.recurrent.table.address(), bytemuck::cast_slice(&states))?;
        }
        if slots.stale_pages[slot] {
            let kv_cache = &self.layout.kv_cache;
            let addresses = |&page: &usize| kv_cache.addresses(page, slots.memory.at(slots.blocks.page(page)));
            let pages: Vec<KvPage> = slots.tables.of(slot).iter().map(addresses).collect();
            context.stream.upload(kv_cache.table_of(slot).address(), bytemuck::cast_slice(&pages))?;
        }
        self.slots.stale_states = false;
        self.slots.stale_pages[slot] = false;
        Ok(())
    }
}
